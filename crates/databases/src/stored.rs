//! What a source remembers of each of its lake tables.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use lakefeed_sources::{Action, Checkpoint, Scope, Start};
use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::mapping::Mapping;
use crate::rows::Batch;
use crate::selection::Selected;
use crate::table::Table;

/// The key of the log's position in the source's state.
pub const POSITION: &str = "position";
const TABLE_PREFIX: &str = "table/";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    /// `None` until the first copy.
    pub layout: Option<Layout>,
    /// What fills it.
    pub tables: Vec<Table>,
    /// The fingerprint of the options that it was copied under.
    pub options: String,
    /// It has every change up to the source's position. Otherwise it needs a new copy.
    pub current: bool,
    /// Why it waits for a resync.
    pub stopped: Option<String>,
    /// By column, the values that became NULL since the last copy began.
    pub unfit: BTreeMap<String, u64>,
    /// By database table, the highest cursor value read.
    pub cursors: BTreeMap<String, i64>,
    /// A person asked for the next copy.
    #[serde(skip)]
    pub resync: bool,
    /// The settings no longer select it, so no copy is to be waited for.
    #[serde(skip)]
    pub unselected: bool,
}

impl Stored {
    /// By full table name.
    pub fn load(start: &Start) -> Result<BTreeMap<String, Self>> {
        let mut tables = BTreeMap::<String, Self>::new();
        for (key, value) in &start.state {
            if let Some(name) = key.strip_prefix(TABLE_PREFIX) {
                let stored = Self::deserialize(value);
                tables.insert(name.into(), stored.with_context(|| format!("the state of {name}"))?);
            }
        }
        for (name, stored) in &mut tables {
            if !start.schemas.contains_key(name) {
                *stored = Self::default();
            }
        }
        for name in start.schemas.keys() {
            // A table that something else filled has no layout that a copy could build on.
            let unknown = Layout { columns: Vec::new(), key: vec![String::new()] };
            let stored = tables.entry(name.clone()).or_default();
            stored.layout.get_or_insert(unknown);
            if start.resync.contains(name) {
                (stored.current, stored.stopped, stored.resync) = (false, None, true);
            }
        }
        Ok(tables)
    }

    pub fn save(&self, name: &str, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.state.insert(format!("{TABLE_PREFIX}{name}"), Some(serde_json::to_value(self)?));
        checkpoint.lagging.insert(name.into(), !self.current && !self.unselected);
        Ok(())
    }

    /// Why the stored rows cannot be continued from, judging by what the database has now.
    pub fn outdated_by(&self, selected: &Selected) -> Option<&'static str> {
        let identity = |table: &'_ Table| (table.name.clone(), table.identity.clone());
        if self.options != selected.options.fingerprint() {
            Some("its settings changed")
        } else if !self.tables.iter().map(identity).eq(selected.tables.iter().map(identity)) {
            Some("the tables or partitions behind it changed")
        } else {
            None
        }
    }

    /// Takes the layout of a new copy, and returns the steps that precede its rows.
    pub fn begin_copy(&mut self, selected: &Selected) -> Result<Vec<Action>> {
        let layout = match Layout::of(&selected.tables, &selected.options) {
            Ok(layout) => layout,
            Err(obstacle) => bail!("{}: {obstacle}", selected.name),
        };
        let keeps_rows = selected.options.ignores_deletes();
        let mut steps = match self.layout.as_ref().map(|old| old.steps_to(&layout)) {
            None => vec![layout.define()],
            Some(Some(steps)) => steps,
            Some(None) if keeps_rows && !self.resync => bail!(
                "{0} has new types or a new key, and copying it again would lose the rows that \
                 `ignore_deletes` kept (hint: `lakefeed resync {0}` does so)",
                selected.name
            ),
            Some(None) => {
                vec![Action::Recreate { schema: layout.schema(), key: layout.key.clone() }]
            }
        };
        if !keeps_rows {
            steps.push(Action::BeginReplace(Scope::Table));
            let mut mappings =
                selected.tables.iter().map(|table| Mapping::new(table, &selected.options));
            steps.extend(
                mappings.all(|mapping| mapping.keeps_own_key()).then_some(Action::DistinctKeys),
            );
        }
        *self = Self {
            layout: Some(layout),
            tables: selected.tables.clone(),
            options: selected.options.fingerprint(),
            current: true,
            ..Self::default()
        };
        Ok(steps)
    }

    /// Counts the batch's unfit values on the way.
    pub fn rows(&mut self, mapping: &Mapping, batch: Batch) -> Result<Action> {
        let count = |column: &str, count| *self.unfit.entry(column.into()).or_default() += count;
        Ok(Action::Rows { records: mapping.records(batch, count)?, origin: None })
    }

    pub fn warnings(&self, name: &str) -> impl Iterator<Item = String> {
        self.unfit.iter().map(move |(column, count)| {
            format!("{name}.{column}: {count} values that its type cannot hold were read as NULL")
        })
    }
}
