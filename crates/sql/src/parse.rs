//! What can be learned from SQL text alone.

use std::ops::ControlFlow;

use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{self, Ident, Query, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Tokenizer;
use itertools::Itertools;

use crate::{Place, SqlError, history};

/// One mention of a table or view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// As written, such as `ods.orders`, lower-cased where not quoted.
    pub name: String,
    pub line: u64,
    pub column: u64,
}

impl Reference {
    pub(crate) fn place(&self) -> Place {
        Place { line: self.line, column: self.column }
    }
}

/// The tables and views that a SELECT reads, each at its first mention. CTEs are left out.
pub fn references(sql: &str) -> Result<Vec<Reference>, SqlError> {
    Ok(references_in(select(sql)?.as_ref()))
}

/// A hash of a SELECT that comments, layout and the case of keywords do not change.
pub fn fingerprint(sql: &str) -> Result<String, SqlError> {
    Ok(hash(&select(sql)?.to_string()))
}

pub(crate) fn hash(text: &str) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(text.as_bytes()))
}

pub(crate) fn statement(sql: &str) -> Result<Statement, SqlError> {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location();
    let tokens = history::respell(tokens.map_err(ParserError::from)?);
    let mut parser = DFParserBuilder::new(tokens).with_dialect(&GenericDialect).build()?;
    parser.parse_statements()?.into_iter().exactly_one().map_err(|found| {
        SqlError::new(format!("expected one SQL statement, found {}", found.count()))
    })
}

pub(crate) fn select(sql: &str) -> Result<Box<ast::Statement>, SqlError> {
    match statement(sql)? {
        Statement::Statement(inner) if matches!(*inner, ast::Statement::Query(_)) => Ok(inner),
        _ => Err(SqlError::new("a model must be one SELECT")),
    }
}

pub(crate) fn references_in(node: &impl Visit) -> Vec<Reference> {
    mentions_in(node).into_iter().unique_by(|reference| reference.name.clone()).collect()
}

pub(crate) fn mentions_in(node: &impl Visit) -> Vec<Reference> {
    let mut finder = Finder::default();
    let ControlFlow::Continue(()) = node.visit(&mut finder);
    finder.found
}

pub(crate) fn normalize(ident: &Ident) -> String {
    match ident.quote_style {
        Some(_) => ident.value.clone(),
        None => ident.value.to_ascii_lowercase(),
    }
}

/// The dotted name of a table.
pub(crate) fn table_name(name: &ast::ObjectName) -> String {
    name.0.iter().filter_map(|part| part.as_ident()).map(normalize).join(".")
}

#[derive(Default)]
struct Finder {
    /// The CTE names of each enclosing query. Tables have a schema, so no CTE can hide one.
    scopes: Vec<Vec<String>>,
    found: Vec<Reference>,
}

impl Visitor for Finder {
    type Break = std::convert::Infallible;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Self::Break> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        self.scopes.push(ctes.map(|cte| normalize(&cte.alias.name)).collect());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Self::Break> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Self::Break> {
        if let TableFactor::Table { name: written, args: None, .. } = factor
            && let Some(first) = written.0.first().and_then(|part| part.as_ident())
        {
            let name = table_name(written);
            if !self.scopes.iter().flatten().contains(&name) {
                let start = first.span.start;
                self.found.push(Reference { name, line: start.line, column: start.column });
            }
        }
        ControlFlow::Continue(())
    }
}
