//! Read-only SQL at the newest snapshot or a past one.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use chrono_tz::Tz;
use futures::StreamExt;
use futures::stream::BoxStream;
use lakefeed_lake::{Snapshot, Table};
use lakefeed_project::{Period, matches_pattern};
use lakefeed_sql::{Catalog, ScalarValue, SqlError};

use crate::model::hidden_name;
use crate::stored::{DEFINITIONS, STANDINGS, TAGS};
use crate::{Engine, Invalid, system, threads};

#[derive(Clone, Debug, Default)]
pub struct Query {
    pub sql: String,
    /// For `$1`, `$2` and so on.
    pub params: Vec<ScalarValue>,
    /// A snapshot number, a time or a tag.
    pub at: Option<String>,
    /// The snapshot to read, for a caller that holds it already. It overrides `at`.
    pub snapshot: Option<Arc<Snapshot>>,
    /// Patterns of the tables that exist for this query. `None` means all.
    pub readable: Option<Vec<String>>,
    /// Takes the place of the project's time zone.
    pub zone: Option<Tz>,
}

pub struct Answer {
    pub snapshot: u64,
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Engine {
    /// A mistake in the query is an [`Invalid`].
    pub async fn query(&self, query: Query) -> Result<Answer> {
        let (Query { sql, params, at, snapshot, readable, zone }, started) =
            (query, Instant::now());
        let session = &self.context.session;
        let session = zone.map_or_else(|| Ok(session.clone()), |zone| session.in_zone(zone))?;
        let reads_storage = snapshot.is_none() && (at.is_some() || !self.is_writer());
        let reads_storage = reads_storage || views(&self.snapshot()).next().is_some();
        let (engine, text) = (self.clone(), sql.clone());
        let prepare = move || {
            let snapshot = snapshot.map_or_else(|| engine.snapshot_at(at.as_deref()), Ok)?;
            Ok((snapshot.number(), engine.catalog_for(&snapshot, &text, readable.as_deref())?))
        };
        let (snapshot, catalog) =
            if reads_storage { threads::unblock(prepare).await? } else { prepare()? };
        let rows = session.query(&catalog, &sql, params).await.map_err(blame_user)?;
        let (schema, live) = (rows.schema(), self.live.clone());
        let end = futures::stream::poll_fn(move |_| {
            live.latencies.lock().record(started.elapsed());
            Poll::Ready(None)
        });
        Ok(Answer { snapshot, schema, batches: rows.chain(end).boxed() })
    }

    /// The type that each placeholder's context gives it, by its name such as `$1`.
    pub async fn parameter_types(
        &self,
        sql: &str,
        readable: Option<&[String]>,
    ) -> Result<HashMap<String, Option<DataType>>> {
        let catalog = self.catalog_for(&self.snapshot(), sql, readable)?;
        self.context.session.parameter_types(&catalog, sql).await
    }

    /// Gives each table that is named without a schema the first one on `path` that has it.
    pub fn qualify(&self, sql: &str, path: &[String], readable: Option<&[String]>) -> String {
        let snapshot = self.snapshot();
        let stored = snapshot.tables().filter(|table| !table.is_hidden()).map(Table::name);
        let names = stored
            .chain(views(&snapshot).map(|(name, _)| name))
            .chain(system::schemas().map(|(name, _)| name));
        let on_path: Vec<_> = (names.filter(|name| may_read(readable, name)))
            .filter_map(|name| name.split_once('.'))
            .filter(|(schema, _)| path.iter().any(|listed| listed == schema))
            .collect();
        if on_path.is_empty() {
            return sql.into();
        }
        lakefeed_sql::qualify(sql, |table| {
            path.iter().map(String::as_str).find(|schema| on_path.contains(&(*schema, table)))
        })
    }

    /// The name and columns of each table and view that these patterns let a query read.
    pub async fn tables(&self, readable: Option<&[String]>) -> Result<Vec<(String, SchemaRef)>> {
        let snapshot = self.snapshot();
        let stored = snapshot.tables().filter(|table| !table.is_hidden());
        let mut tables: Vec<_> =
            stored.map(|table| (table.name().to_owned(), table.schema().clone())).collect();
        let computed = system::schemas().filter(|(name, _)| snapshot.table(name).is_none());
        tables.extend(computed.map(|(name, schema)| (name.to_owned(), schema)));
        for (name, sql) in views(&snapshot) {
            let query =
                Query { sql: format!("select * from ({sql}\n) limit 0"), ..Query::default() };
            tables.extend(self.query(query).await.map(|answer| (name.to_owned(), answer.schema)));
        }
        tables.retain(|(name, _)| may_read(readable, name));
        tables.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(tables)
    }

    /// The snapshot that a person means by a number, a time or a tag, or else the newest.
    pub(crate) fn snapshot_at(&self, when: Option<&str>) -> Result<Arc<Snapshot>> {
        let head = self.newest()?;
        match when.map(|when| self.number_at(&head, when)).transpose()? {
            Some(number) if number != head.number() => self.context.lake.at(number).map(Arc::new),
            _ => Ok(head),
        }
    }

    /// Moves a handle that only reads on to the writer's newest snapshot.
    pub async fn catch_up(&self) -> Result<()> {
        let engine = self.clone();
        threads::unblock(move || engine.newest().map(drop)).await
    }

    fn newest(&self) -> Result<Arc<Snapshot>> {
        let head = self.snapshot();
        if !self.is_writer() {
            self.live.publish(Arc::new(self.context.lake.follow(&head)?));
        }
        Ok(self.snapshot())
    }

    pub(crate) fn number_at(&self, head: &Snapshot, when: &str) -> Result<u64> {
        let (lake, calendar) = (&self.context.lake, self.context.calendar);
        if let Some(number) = TAGS.get(head, when)?.or(when.parse().ok()) {
            let is_kept = number <= head.number() && !lake.records(&[number])?.is_empty();
            let missing = || {
                Invalid(format!(
                    "the lake has no snapshot {number}; `lakefeed log` lists those it has"
                ))
            };
            return is_kept.then_some(number).with_context(missing);
        }
        let ago = when.strip_suffix(" ago").and_then(|period| period.parse::<Period>().ok());
        let time =
            ago.map(|period| self.context.now() - period.0).or_else(|| calendar.parse(when).ok());
        let time = time.with_context(|| Invalid(format!("`{when}` is neither a snapshot number, a tag, nor a time such as 2026-03-01T14:30 or \"5m ago\"")))?;
        // Times are shown in microseconds, and one that `log` shows must name its own snapshot.
        let number = lake
            .number_at(time + std::time::Duration::from_nanos(999))?
            .map(|number| number.min(head.number()));
        number.with_context(|| {
            Invalid(format!("the lake has no snapshot from {} or earlier", calendar.show(time)))
        })
    }

    /// What one statement can name.
    pub(crate) fn catalog_for(
        &self,
        snapshot: &Arc<Snapshot>,
        sql: &str,
        readable: Option<&[String]>,
    ) -> Result<Catalog> {
        let references = views(snapshot).next().and_then(|_| lakefeed_sql::references(sql).ok());
        let names: Vec<String> =
            references.iter().flatten().map(|used| used.name.clone()).collect();
        // A readable view may read any table, so a query that names nothing else gets them all.
        let names_view = views(snapshot).any(|(view, _)| names.iter().any(|name| name == view));
        let is_checked = names_view
            && names
                .iter()
                .all(|name| may_read(readable, name) && !name.contains("information_schema"));
        let limit = readable.filter(|_| !is_checked);

        let mut catalog = Catalog::default();
        system::add_tables(&mut catalog, self, snapshot, |name| may_read(limit, name));
        for table in
            snapshot.tables().filter(|table| !table.is_hidden() && may_read(limit, table.name()))
        {
            catalog.add_table(table.name(), table.clone(), &[]);
        }
        views(snapshot)
            .filter(|(name, _)| may_read(limit, name))
            .for_each(|(name, sql)| catalog.add_view(name, sql));
        for (view, _) in views(snapshot)
            .filter(|(view, _)| names.iter().any(|name| name == view) && may_read(limit, view))
        {
            self.guard_view(view, snapshot, &names, &mut catalog, limit)?;
        }
        let engine = self.clone();
        catalog.set_history(move |table, when| table_in(&*engine.snapshot_at(Some(when))?, table));
        Ok(catalog)
    }

    /// A view is a dependant too, so it reads a source table as its checks last passed it.
    fn guard_view(
        &self,
        view: &str,
        snapshot: &Snapshot,
        named: &[String],
        catalog: &mut Catalog,
        limit: Option<&[String]>,
    ) -> Result<()> {
        let built =
            STANDINGS.get(snapshot, view)?.and_then(|standing| standing.built).unwrap_or_default();
        let holds = lakefeed_ingest::holds(snapshot);
        for input in built
            .columns
            .keys()
            .filter(|name| !DEFINITIONS.has(snapshot, name) && may_read(limit, name))
        {
            let held =
                || Invalid(format!("{view} is held, since {input} is; `lakefeed status` says why"));
            ensure!(!holds.contains_key(input), held());
            let Some(checks) = STANDINGS.get(snapshot, input)? else { continue };
            let passed =
                checks.built.with_context(held)?.hidden.get(&hidden_name(input, "passed")).cloned();
            let table = match (passed, checks.inputs_at.get(input)) {
                (Some(passed), _) => snapshot.table(&passed).with_context(held)?.clone(),
                (None, Some(number)) => table_in(&self.context.lake.at(*number)?, input)?,
                (None, None) => continue,
            };
            let both = format!(
                "{view} leaves out the rows of {input} that fail its checks, so one query cannot name both"
            );
            ensure!(!named.contains(input), Invalid(both));
            catalog.add_table(input, table, &[]);
        }
        Ok(())
    }
}

/// A table that a person named.
pub(crate) fn table_in(snapshot: &Snapshot, name: &str) -> Result<Table> {
    let table = snapshot.table(name).filter(|table| !table.is_hidden());
    table.cloned().with_context(|| {
        let names: Vec<String> =
            crate::stored::user_tables(snapshot).map(|table| table.name().into()).collect();
        Invalid(format!(
            "at snapshot {} {}",
            snapshot.number(),
            crate::graph::unknown("table", name, &names)
        ))
    })
}

/// Marks a mistake in SQL as the user's.
pub(crate) fn blame_user(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<SqlError>() {
        Ok(mistake) => Invalid(mistake.to_string()).into(),
        Err(other) => other,
    }
}

/// Each view's name and query, without the cost of reading every definition.
fn views(snapshot: &Snapshot) -> impl Iterator<Item = (&str, &str)> {
    let views = snapshot
        .state(DEFINITIONS.namespace)
        .iter()
        .filter(|(_, model)| model["header"]["view"] == true);
    views.filter_map(|(name, model)| Some((name.as_str(), model["sql"].as_str()?)))
}

fn may_read(patterns: Option<&[String]>, table: &str) -> bool {
    patterns.is_none_or(|patterns| patterns.iter().any(|pattern| matches_pattern(pattern, table)))
}
