//! A condition on the rows of one table, apart from any query.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::AsArray;
use arrow::datatypes::{DataType, Schema, SchemaRef, UInt64Type};
use datafusion::common::DFSchema;
use datafusion::logical_expr::ExprSchemable;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, visit_expressions, visit_expressions_mut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use lakefeed_lake::{IdSet, ROW_ID, Table};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::types::{assemble, sql_schema};
use crate::{Session, SqlError};

/// Compiled for one set of columns.
pub struct Condition {
    test: Arc<dyn PhysicalExpr>,
    columns: Vec<usize>,
    schema: SchemaRef,
}

impl Session {
    /// `text` is what would follow WHERE, without subqueries.
    pub fn condition(&self, table: &Schema, text: &str) -> Result<Condition, SqlError> {
        let whole = sql_schema(table, self.zone());
        let test = self
            .state()
            .create_logical_expr(&parse(text)?.to_string(), &DFSchema::try_from(whole.clone())?)?;
        let mut columns: Vec<usize> = test
            .column_refs()
            .iter()
            .filter_map(|column| whole.index_of(&column.name).ok())
            .collect();
        columns.sort_unstable();
        let schema =
            Arc::new(whole.project(&columns).map_err(|error| SqlError::new(error.to_string()))?);
        let names = DFSchema::try_from(schema.clone())?;
        if test.get_type(&names)? != DataType::Boolean || test.is_volatile() {
            return Err(SqlError::new(
                "the condition must give true or false, and the same each time",
            ));
        }
        Ok(Condition { test: self.state().create_physical_expr(test, &names)?, columns, schema })
    }
}

impl Condition {
    /// The rows for which it is true.
    pub fn matching(&self, table: &Table) -> Result<IdSet> {
        let columns = [&self.columns[..], &[ROW_ID]].concat();
        let of_parts = table.parts().into_par_iter().map(|part| {
            let mut matched = Vec::new();
            for batch in part.read(&columns)? {
                let batch = batch?;
                let (values, ids) = batch.columns().split_at(self.columns.len());
                let rows = assemble(&self.schema, values, batch.num_rows())?;
                let verdicts = self.test.evaluate(&rows)?.into_array(batch.num_rows())?;
                let ids = ids[0].as_primitive::<UInt64Type>().values().iter();
                matched.extend(
                    ids.zip(verdicts.as_boolean())
                        .filter(|(_, holds)| *holds == Some(true))
                        .map(|(id, _)| *id),
                );
            }
            Ok(matched.into_iter().collect::<IdSet>())
        });
        of_parts.try_reduce(IdSet::default, |a, b| Ok(a.union(&b)))
    }

    /// The texts and numbers that the condition names.
    pub fn literals(text: &str) -> Result<Vec<String>, SqlError> {
        let mut literals = Vec::new();
        let _ = visit_expressions(&parse(text)?, |expr| {
            if let Expr::Value(literal) = expr
                && let ast::Value::SingleQuotedString(value) | ast::Value::Number(value, _) =
                    &literal.value
            {
                literals.push(value.clone());
            }
            ControlFlow::<()>::Continue(())
        });
        Ok(literals)
    }

    /// The same condition with hashes in place of the texts that a text column is to equal, so
    /// that it can be stored without them.
    pub fn concealed(table: &Schema, text: &str) -> Result<String, SqlError> {
        let is_text_column = |expr: &Expr| {
            let Expr::Identifier(name) = expr else { return false };
            let name = if name.quote_style.is_some() {
                name.value.clone()
            } else {
                name.value.to_lowercase()
            };
            table.field_with_name(&name).is_ok_and(|field| *field.data_type() == DataType::Utf8)
        };
        let hashed = |expr: &Expr| match expr {
            Expr::Value(literal) => match &literal.value {
                ast::Value::SingleQuotedString(value) => {
                    Some(format!("'{:x}'", Sha256::digest(value)))
                }
                _ => None,
            },
            _ => None,
        };
        let mut condition = parse(text)?;
        let _ = visit_expressions_mut(&mut condition, |expr| {
            let (column, values) = match &*expr {
                Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                    (left, std::slice::from_ref(&**right))
                }
                Expr::InList { expr, list, negated: false } => (expr, &list[..]),
                _ => return ControlFlow::<()>::Continue(()),
            };
            if let Some(hashes) = values.iter().map(hashed).collect::<Option<Vec<_>>>()
                && is_text_column(column)
                && let Ok(hidden) =
                    parse(&format!("encode(sha256({column}), 'hex') in ({})", hashes.join(", ")))
            {
                *expr = hidden;
            }
            ControlFlow::Continue(())
        });
        Ok(condition.to_string())
    }
}

fn parse(text: &str) -> Result<Expr, SqlError> {
    let parse = || {
        let mut parser = Parser::new(&GenericDialect).try_with_sql(text)?;
        let condition = parser.parse_expr()?;
        parser.expect_token(&Token::EOF).map(|_| condition)
    };
    parse().map_err(|error| datafusion::error::DataFusionError::from(error).into())
}
