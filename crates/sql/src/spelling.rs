//! Forms that the parser accepts but DataFusion misreads, respelled as it understands them.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, Expr, SelectFlavor, SelectItem, Subscript, Value, VisitMut, VisitorMut,
};

use crate::parse::normalize;

const DECIMAL_DIGITS: usize = 38;

pub(crate) fn respell(statement: &mut ast::Statement) {
    let ControlFlow::Continue(()) = statement.visit(&mut Respeller);
}

struct Respeller;

impl VisitorMut for Respeller {
    type Break = Infallible;

    /// A bare `FROM t` selects every column.
    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Infallible> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        ControlFlow::Continue(())
    }

    /// `items[2].sku` is `items[2]['sku']`.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        if let Expr::CompoundFieldAccess { root, access_chain } = expr {
            // Dots straight after a name may still be part of that name.
            let is_name = matches!(**root, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
            let in_name =
                |access: &&mut AccessExpr| is_name && matches!(access, AccessExpr::Dot(_));
            for access in access_chain.iter_mut().skip_while(in_name) {
                if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                    let index = Expr::value(Value::SingleQuotedString(normalize(field)));
                    *access = AccessExpr::Subscript(Subscript::Index { index });
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// A number such as `1e300` is a float, since no decimal holds it.
    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        if let Expr::Value(literal) = expr
            && let Value::Number(text, _) = &literal.value
            && let Some((digits, exponent)) = text.split_once(['e', 'E'])
            && exponent
                .parse::<i32>()
                .is_ok_and(|n| n.unsigned_abs() as usize + digits.len() > DECIMAL_DIGITS)
        {
            *expr = Expr::TypedString(ast::TypedString {
                data_type: ast::DataType::DoublePrecision,
                value: Value::SingleQuotedString(text.clone()).into(),
                uses_odbc_syntax: false,
            });
        }
        ControlFlow::Continue(())
    }
}
