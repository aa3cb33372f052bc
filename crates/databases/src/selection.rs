//! Which tables of the database fill which tables of the lake.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use chrono_tz::Tz;
use lakefeed_formats::column_name;
use lakefeed_project::{DatabaseSource, DatabaseTable, Mode, matches_pattern, normalize_name};

use crate::driver::{Driver, Reader};
use crate::layout::Layout;
use crate::table::{Column, Obstacle, Shape, Table, TableName};

/// The settings of one entry under `tables`.
#[derive(Debug)]
pub struct Options {
    pattern: String,
    pub mode: Mode,
    pub timezone: Option<Tz>,
    pub entry: DatabaseTable,
}

impl Options {
    pub fn is_sharded(&self) -> bool {
        self.entry.into.is_some()
    }

    pub fn ignores_deletes(&self) -> bool {
        self.entry.table.ignore_deletes
    }

    fn excludes(&self, column: &str) -> bool {
        let column = column_name(column);
        self.entry.exclude_columns.iter().any(|excluded| column_name(excluded) == column)
    }

    /// Whether a column of `new` that `old` lacks may be an excluded one under another name.
    pub fn may_reveal(&self, old: &Shape, new: &Shape) -> bool {
        let excluded = new.columns.iter().filter(|column| self.excludes(&column.name)).count();
        let is_added =
            |column: &Column| !self.excludes(&column.name) && old.index_of(&column.name).is_none();
        excluded < self.entry.exclude_columns.len() && new.columns.iter().any(is_added)
    }

    pub fn without_excluded(&self, mut shape: Shape) -> Shape {
        shape.columns.retain(|column| !self.excludes(&column.name));
        shape
    }

    /// Changes with each setting that decides what the stored rows are.
    pub fn fingerprint(&self) -> String {
        let DatabaseTable { exclude_columns, cursor, table, .. } = &self.entry;
        let rows = (exclude_columns, cursor, &table.key, &table.columns, table.ignore_deletes);
        serde_json::json!([self.mode == Mode::Cdc, self.timezone, self.is_sharded(), rows])
            .to_string()
    }
}

/// A table of the lake, and the tables of the database that fill it now.
#[derive(Clone)]
pub struct Selected {
    pub name: String,
    pub options: Arc<Options>,
    /// Sorted by name, and without excluded columns.
    pub tables: Vec<Table>,
    pub obstacle: Option<Obstacle>,
}

/// The tables that the settings select in one database.
pub struct Selection<D> {
    pub driver: D,
    pub reader: Reader,
    schema: String,
    entries: Vec<Arc<Options>>,
}

impl<D: Driver> Selection<D> {
    pub fn new(driver: D, reader: Reader, settings: &DatabaseSource) -> Self {
        let entries = settings.entries().into_iter().map(|(pattern, entry)| {
            let DatabaseSource { mode, timezone, .. } = *settings;
            Arc::new(Options { pattern: pattern.into(), mode, timezone, entry })
        });
        Self { driver, reader, schema: settings.schema.clone(), entries: entries.collect() }
    }

    /// Looks at the database and changes nothing.
    pub async fn find(&self) -> Result<Vec<Selected>> {
        let (mut names, default_schema) = self.driver.list().await?;
        names.sort();
        let mut selected = BTreeMap::<String, Selected>::new();
        let mut targets = HashMap::<TableName, String>::new();
        for options in &self.entries {
            let pattern = &options.pattern;
            let (schema, table) = pattern.split_once('.').unwrap_or((&default_schema, pattern));
            let matches = names.iter().filter(|name| {
                matches_pattern(schema, &name.schema) && matches_pattern(table, &name.name)
            });
            let fresh: Vec<_> = matches.filter(|name| !targets.contains_key(name)).collect();
            let mut select = |table: &str| {
                let name = normalize_name(options.entry.into.as_deref().unwrap_or(table));
                let name = format!("{}.{name}", self.schema);
                selected.entry(name.clone()).or_insert_with(|| Selected {
                    name: name.clone(),
                    options: options.clone(),
                    tables: Vec::new(),
                    obstacle: None,
                });
                name
            };
            if !pattern.contains('*') {
                select(table);
            }
            targets.extend(fresh.into_iter().map(|name| (name.clone(), select(&name.name))));
        }

        names.retain(|name| targets.contains_key(name));
        let mut tables = self.driver.describe(&names).await?;
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        let mut columns = HashMap::<String, HashSet<String>>::new();
        for table in tables {
            if let Some(target) = targets.get(&table.name).and_then(|name| selected.get_mut(name)) {
                let names = table.shape.columns.iter().map(|column| column_name(&column.name));
                columns.entry(target.options.pattern.clone()).or_default().extend(names);
                target.tables.push(table);
            }
        }
        let examined = selected.into_values().map(|target| {
            let known = columns.entry(target.options.pattern.clone()).or_default();
            target.examined(known)
        });
        Ok(examined.collect())
    }

    /// Like [`Selection::find`], and has the log carry the tables.
    pub async fn publish(&self) -> Result<Vec<Selected>> {
        let mut selected = self.find().await?;
        let readable = |target: &&mut Selected| target.obstacle.is_none();
        let mut tables: Vec<_> =
            selected.iter_mut().filter(readable).flat_map(|target| target.tables.clone()).collect();
        self.driver.publish(&self.reader, &mut tables).await?;
        let mut tables = tables.into_iter();
        for target in selected.iter_mut().filter(readable) {
            target.tables = tables.by_ref().take(target.tables.len()).collect();
            target.obstacle = target.tables.iter().find_map(|table| table.obstacle.clone());
        }
        Ok(selected)
    }
}

impl Selected {
    /// `known` has every column of the tables that the same entry selects.
    fn examined(mut self, known: &HashSet<String>) -> Self {
        // Reading on would store a column whose name was mistyped here, or changed there.
        let mut excluded = self.options.entry.exclude_columns.iter();
        let unknown = excluded.find(|name| !known.contains(&column_name(name))).map(|name| {
            Obstacle::new(
                format!("there is no column {name} to exclude"),
                "correct `exclude_columns`",
            )
        });
        for table in &mut self.tables {
            table.shape = Arc::new(self.options.without_excluded(Shape::clone(&table.shape)));
        }
        self.obstacle = self.examine().err().or(unknown);
        self
    }

    fn examine(&self) -> Result<(), Obstacle> {
        match &self.tables[..] {
            [] => {
                return Err(Obstacle::new(
                    "the database has no such table, or this user cannot see it",
                    "check its name and case under `tables`, and the user's privileges",
                ));
            }
            [first, second, ..] if !self.options.is_sharded() => {
                return Err(Obstacle::new(
                    format!("both {} and {} would fill it", first.name, second.name),
                    "merge them with `into:`, or give each a source with its own `schema:`",
                ));
            }
            _ => {}
        }
        let obstacle = self.tables.iter().find_map(|table| table.obstacle.clone());
        if let Some(obstacle) = obstacle.filter(|_| self.options.mode == Mode::Cdc) {
            return Err(obstacle);
        }
        let layout = Layout::of(&self.tables, &self.options)?;
        let upserts = self.options.ignores_deletes() || self.options.mode == Mode::Cursor;
        if upserts && layout.key.is_empty() {
            return Err(Obstacle::new(
                "`mode: cursor` and `ignore_deletes` need a key, and the table has none",
                "give it a primary key, or name its unique columns under `key`",
            ));
        }
        if self.options.mode == Mode::Cursor {
            for table in &self.tables {
                crate::cursor::Cursor::new(&table.shape, &self.options)?;
            }
        }
        Ok(())
    }
}
