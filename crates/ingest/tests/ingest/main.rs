//! Drives an `Ingest` against a lake in memory, as the loop would.

mod drift;
mod letters;
mod random;
mod tables;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::util::display::array_value_to_string;
use chrono::{DateTime, TimeDelta, Utc};
use lakefeed_formats::Records;
use lakefeed_ingest::{Ingest, Prepared, system_drafts};
use lakefeed_lake::{Commit, IdSet, Lake, Writer};
use lakefeed_project::SourceSettings;
use lakefeed_sources::{Action, Change, Checkpoint, Delivery};
use serde_json::{Value, json};

const TABLE: &str = "ods.events";

struct Pipeline {
    writer: Writer,
    ingest: Ingest,
    now: DateTime<Utc>,
}

fn settings(mut options: Value) -> SourceSettings {
    options["type"] = json!("http");
    serde_json::from_value(options).unwrap()
}

impl Pipeline {
    fn new(options: Value) -> Self {
        let writer = Writer::open(&Lake::in_memory()).unwrap();
        let ingest = Ingest::new("events", &settings(options), writer.lake());
        Self { writer, ingest, now: DateTime::UNIX_EPOCH + TimeDelta::days(20_000) }
    }

    fn restart(&mut self, options: Value) {
        self.ingest = Ingest::new("events", &settings(options), self.writer.lake());
    }

    fn read_by_a_model(&mut self, columns: &[&str]) {
        let columns: BTreeSet<_> = columns.iter().map(|name| name.to_string()).collect();
        self.ingest.set_readers([(TABLE.into(), vec![columns])].into());
    }

    /// Commits until nothing is left to do, and gives the last tick.
    fn try_ticks(&mut self) -> anyhow::Result<Prepared> {
        let mut last = Prepared::default();
        while self.ingest.has_work() {
            let head = self.writer.head();
            last = self.ingest.prepare(&head, self.now)?;
            let notes = vec![std::mem::take(&mut last.notes)];
            let mut drafts = system_drafts(self.writer.lake(), &head, notes)?;
            drafts.append(&mut last.drafts);
            self.writer.commit(Commit {
                drafts,
                state: last.state.clone(),
                ..Commit::default()
            })?;
        }
        Ok(last)
    }

    fn ticks(&mut self) -> Prepared {
        self.try_ticks().unwrap()
    }

    fn send(&mut self, actions: impl IntoIterator<Item = Action>) -> Prepared {
        self.ingest.push(0, delivery(actions));
        self.ticks()
    }

    /// Sorted, with `|` between the values and nothing for NULL.
    fn select(&self, table: &str, columns: &[&str]) -> Vec<String> {
        let head = self.writer.head();
        let Some(table) = head.table(table) else { return Vec::new() };
        let mut rows = Vec::new();
        for batch in table.scan(&table.all_columns()) {
            let batch = batch.unwrap();
            rows.extend((0..batch.num_rows()).map(|row| {
                let text = |name: &&str| array_value_to_string(&batch[*name], row).unwrap();
                columns.iter().map(text).collect::<Vec<_>>().join("|")
            }));
        }
        rows.sort();
        rows
    }

    fn pairs(&self) -> Vec<String> {
        self.select(TABLE, &["id", "v"])
    }

    fn ids(&self) -> IdSet {
        self.writer.head().table(TABLE).unwrap().ids().clone()
    }

    fn hold(&self) -> Option<String> {
        lakefeed_ingest::holds(&self.writer.head()).remove(TABLE)
    }
}

fn delivery(actions: impl IntoIterator<Item = Action>) -> Delivery {
    let changes = actions.into_iter().map(|action| Change { table: TABLE.into(), action });
    let checkpoint = Some(Checkpoint::default());
    Delivery { changes: changes.collect(), checkpoint, ..Delivery::default() }
}

fn integers<T: Into<Option<i64>>>(values: impl IntoIterator<Item = T>) -> ArrayRef {
    Arc::new(values.into_iter().map(Into::into).collect::<Int64Array>())
}

fn records<const N: usize>(columns: [(&str, ArrayRef); N]) -> Records {
    let columns = columns.map(|(name, values)| (name, values, true));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap().into()
}

fn pairs(pairs: &[(i64, i64)]) -> Records {
    let (ids, values): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    records([("id", integers(ids)), ("v", integers(values))])
}

fn rows(records: Records) -> Action {
    Action::Rows { records, origin: None }
}

fn deletes(records: Records) -> Action {
    let deleted = Some(vec![true; records.rows.num_rows()].into());
    rows(Records { deleted, ..records })
}
