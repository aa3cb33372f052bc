//! `table FOR SYSTEM_TIME AS OF when`, which lets one query read tables at different times.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, Ident, ObjectNamePart, TableAlias, TableFactor, VisitMut,
    VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::parse::{normalize, table_name};
use crate::{Catalog, Place, SqlError};

const MARKER: &str = "as_of";

/// The parser's dialect lacks the clause, so it is spelled as an argument: `table(as_of => when)`.
pub(crate) fn respell(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let is = |token: &TokenWithSpan, words: &[&str]| {
        matches!(&token.token, Token::Word(word)
            if word.quote_style.is_none() && words.iter().any(|w| word.value.eq_ignore_ascii_case(w)))
    };
    let significant =
        |(_, token): &(usize, &TokenWithSpan)| !matches!(token.token, Token::Whitespace(_));
    for start in (0..tokens.len()).rev() {
        if !is(&tokens[start], &["for"]) {
            continue;
        }
        let mut rest = tokens.iter().enumerate().skip(start + 1).filter(significant).peekable();
        let mut next_is = |words| rest.next_if(|(_, token)| is(token, words)).is_some();
        if !(next_is(&["system_time", "version", "timestamp"])
            && next_is(&["as"])
            && next_is(&["of"]))
        {
            continue;
        }
        next_is(&["timestamp", "timestamptz"]);
        if let Some((end, when)) = rest.next().map(|(end, when)| (end, when.clone())) {
            let argument = [
                Token::LParen,
                Token::make_word(MARKER, None),
                Token::RArrow,
                when.token,
                Token::RParen,
            ];
            tokens.splice(start..=end, argument.map(|token| TokenWithSpan::new(token, when.span)));
        }
    }
    tokens
}

/// Adds each past table that a statement reads to the catalog, and makes the statement name it.
pub(crate) fn resolve(
    statement: &mut ast::Statement,
    catalog: &mut Catalog,
) -> Result<(), SqlError> {
    statement.visit(&mut Resolver(catalog)).break_value().map_or(Ok(()), Err)
}

struct Resolver<'a>(&'a mut Catalog);

impl Resolver<'_> {
    fn resolve(&mut self, factor: &mut TableFactor) -> Result<(), SqlError> {
        let TableFactor::Table { name, alias, args, .. } = factor else { return Ok(()) };
        let Some([FunctionArg::Named { name: marker, arg: FunctionArgExpr::Expr(when), .. }]) =
            args.as_ref().map(|args| &args.args[..])
        else {
            return Ok(());
        };
        let (table, start) = (table_name(name), marker.span.start);
        let (Some(ObjectNamePart::Identifier(last)), MARKER) =
            (name.0.last_mut(), marker.value.as_str())
        else {
            return Ok(());
        };
        let place = Some(Place { line: start.line, column: start.column });
        let when = match when {
            ast::Expr::Value(when) if !matches!(when.value, ast::Value::Placeholder(_)) => {
                when.value.clone().into_string().unwrap_or_else(|| when.to_string())
            }
            _ => {
                let message =
                    "AS OF takes a snapshot number, or a time or a tag in quotes".to_owned();
                return Err(SqlError { message, place });
            }
        };
        let past = self.0.past_table(&table, &when);
        let past = past.map_err(|error| SqlError { message: format!("{error:#}"), place })?;
        // The name must have no further dot, which a time may have.
        let suffix = format!("@{}", when.replace('.', ","));
        self.0.add_table(format!("{table}{suffix}"), past, &[]);
        alias.get_or_insert_with(|| TableAlias {
            explicit: true,
            name: last.clone(),
            columns: Vec::new(),
            at: None,
        });
        *last = Ident::with_quote('"', normalize(last) + &suffix);
        *args = None;
        Ok(())
    }
}

impl VisitorMut for Resolver<'_> {
    type Break = SqlError;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<SqlError> {
        self.resolve(factor).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}
