//! Enough of `pg_catalog` and `information_schema` for clients to list tables and columns.
//!
//! These queries run in a context of their own, which holds names and types and no data.

mod functions;
mod rewrite;
mod tables;

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::prelude::SQLOptions;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, VisitMut};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use futures::StreamExt;
use lakefeed_engine::{Answer, Engine, Invalid, Query};
use lakefeed_sql::shown_name;

use self::rewrite::Rewriter;
use super::settings::Settings;
use crate::sql_text::tokens;

/// Also the name of the one user.
pub(super) const DATABASE: &str = "lakefeed";

/// Whether the query reads the catalog, or asks about the session without reading any table.
pub(super) fn is_about_catalog(sql: &str) -> bool {
    let words: Vec<_> = tokens(sql).map(|word| word.trim_matches('"').to_lowercase()).collect();
    let is_catalog = |word: &str| {
        ["pg_catalog", "information_schema"].contains(&word) || tables::is_catalog_table(word)
    };
    let reads = words.windows(2).filter(|pair| ["from", "join"].contains(&pair[0].as_str()));
    match reads.map(|pair| is_catalog(&pair[1])).reduce(|a, b| a || b) {
        Some(reads_catalog) => reads_catalog,
        None => words.iter().any(|word| is_catalog(word) || functions::is_about_session(word)),
    }
}

pub(super) async fn query(
    engine: Engine,
    query: Query,
    settings: Arc<Settings>,
    pid: i32,
) -> Result<Answer> {
    let invalid = |error: &dyn std::fmt::Display| Invalid(error.to_string());
    let parser = Parser::new(&PostgreSqlDialect {}).try_with_sql(&query.sql);
    let mut parsed = parser.and_then(|mut parser| parser.parse_query()).map_err(|e| invalid(&e))?;
    let relations = tables::relations(engine.tables(query.readable.as_deref()).await?);
    let mut rewriter =
        Rewriter { relations: &relations, parameters: &query.params, settings: &settings, pid };
    if let ControlFlow::Break(error) = parsed.visit(&mut rewriter) {
        return Err(error);
    }

    let context = tables::context(&relations, &settings)?;
    let statement = Statement::Statement(Box::new(ast::Statement::Query(parsed)));
    let plan = context.state().statement_to_plan(statement).await.map_err(|e| invalid(&e))?;
    let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false);
    read_only.verify_plan(&plan).map_err(|e| invalid(&e))?;
    let rows = context.execute_logical_plan(plan).await?.execute_stream().await?;

    let planned = rows.schema();
    let fields = planned.fields().iter().map(|field| {
        field.as_ref().clone().with_name(shown_name(field.name())).with_nullable(true)
    });
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let shown = schema.clone();
    let batches =
        rows.map(move |batch| Ok(RecordBatch::try_new(shown.clone(), batch?.columns().into())?));
    Ok(Answer { snapshot: 0, schema, batches: batches.boxed() })
}
