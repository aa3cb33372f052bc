//! The modes `full` and `cursor`, which read tables on a timer in place of a log.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::row::{RowConverter, SortField};
use lakefeed_project::Mode;
use lakefeed_sources::{Action, Checkpoint, Feed, SourceError, Start};
use xxhash_rust::xxh3::xxh3_128;

use crate::copy::{self, Reading};
use crate::cursor::Cursor;
use crate::driver::{Driver, Snapshot};
use crate::mapping::Mapping;
use crate::rows::Batch;
use crate::selection::{Selected, Selection};
use crate::source::finish_once;
use crate::stored::{POSITION, Stored};

/// Beyond so many, the rows of an overlap are written again although they did not change.
const MAX_REMEMBERED_ROWS: usize = 500_000;

pub struct Poller<'a, D> {
    selection: &'a Selection<D>,
    feed: &'a Feed,
    delivery_bytes: usize,
    stored: BTreeMap<String, Stored>,
    has_position: bool,
    /// By table, the hashes of the rows that the last read by cursor returned.
    last_read: HashMap<String, HashSet<u128>>,
    stopped: BTreeMap<String, String>,
}

impl<'a, D: Driver> Poller<'a, D> {
    pub fn new(selection: &'a Selection<D>, start: &Start, feed: &'a Feed) -> Result<Self> {
        Ok(Self {
            selection,
            feed,
            delivery_bytes: start.delivery_bytes,
            stored: Stored::load(start)?,
            has_position: start.state.contains_key(POSITION),
            last_read: HashMap::new(),
            stopped: BTreeMap::new(),
        })
    }

    /// Without `every`, reads once.
    pub async fn run(mut self, every: Option<Duration>) -> Result<(), SourceError> {
        loop {
            self.read().await?;
            let Some(every) = every else { return finish_once(&self.stopped) };
            tokio::time::sleep(every).await;
        }
    }

    /// Brings every table to one snapshot, and returns that.
    pub async fn read(&mut self) -> Result<(Arc<dyn Snapshot>, Vec<Selected>)> {
        let mut selected = self.selection.find().await?;
        let obstacle =
            |target: &Selected| Some((target.name.clone(), target.obstacle.as_ref()?.to_string()));
        self.stopped = selected.iter().filter_map(obstacle).collect();
        selected.retain(|target| target.obstacle.is_none());
        let names = copy::table_names(&selected);
        let snapshot: Arc<dyn Snapshot> =
            self.selection.driver.snapshot(&names, copy::readers()).await?.into();

        let mut checkpoint = Checkpoint::default();
        if std::mem::take(&mut self.has_position) {
            checkpoint.state.insert(POSITION.into(), None);
        }
        let mut staged = false;
        let mut warnings = Vec::new();
        for target in &mut selected {
            copy::align(target, &*snapshot)?;
            self.feed
                .report(|progress| progress.activity = Some(format!("reading {}", target.name)));
            let before = self.stored.remove(&target.name).unwrap_or_default();
            let mut stored = before.clone();
            staged |= self.read_table(&snapshot, target, &mut stored).await?;
            if stored != before {
                stored.save(&target.name, &mut checkpoint)?;
            }
            warnings.extend(stored.warnings(&target.name));
            warnings.extend(target.tables.iter().flat_map(|table| table.warnings.clone()));
            self.stored.insert(target.name.clone(), stored);
        }
        if staged || !checkpoint.state.is_empty() {
            copy::commit(self.feed, checkpoint).await?;
        }
        self.feed.loaded(selected.iter().map(|target| target.name.clone()).collect());
        self.feed.report(|progress| {
            progress.activity = None;
            progress.last_contact = Some(chrono::Utc::now());
            progress.stopped_tables = self.stopped.clone();
            progress.warnings = warnings;
        });
        Ok((snapshot, selected))
    }

    /// Says whether it staged anything.
    async fn read_table(
        &mut self,
        snapshot: &Arc<dyn Snapshot>,
        selected: &Selected,
        stored: &mut Stored,
    ) -> Result<bool> {
        let by_cursor = selected.options.mode == Mode::Cursor;
        let cursors = selected.tables.iter().filter(|_| by_cursor).map(|table| {
            Cursor::new(&table.shape, &selected.options).map_err(|obstacle| anyhow!("{obstacle}"))
        });
        let cursors = cursors.collect::<Result<Vec<_>>>()?;
        let same_shapes = stored
            .tables
            .iter()
            .map(|table| &table.shape)
            .eq(selected.tables.iter().map(|table| &table.shape));
        let continues =
            by_cursor && stored.current && same_shapes && stored.outdated_by(selected).is_none();

        let mut highest = if continues { stored.cursors.clone() } else { BTreeMap::new() };
        let mut observe = |index: usize, batch: &Batch| {
            if let Some(value) = cursors.get(index).and_then(|cursor| cursor.highest(batch)) {
                let highest =
                    highest.entry(selected.tables[index].name.to_string()).or_insert(value);
                *highest = value.max(*highest);
            }
        };
        let last_read = self.last_read.remove(&selected.name).unwrap_or_default();
        let mut staged = !continues;
        if continues {
            let tables = selected.tables.iter().zip(&cursors).map(|(table, cursor)| {
                let read_to = stored.cursors.get(&table.name.to_string());
                (table.clone(), read_to.and_then(|&highest| cursor.since(highest)))
            });
            let mut reading =
                Reading::start(snapshot, tables.collect(), self.delivery_bytes).await?;
            let read = self.last_read.entry(selected.name.clone()).or_default();
            while let Some((index, batch)) = reading.next().await? {
                observe(index, &batch);
                let mapping = Mapping::new(&selected.tables[index], &selected.options);
                // The overlap returns rows many times, so their unfit values are not added up.
                let unfit = |column: &str, count: u64| {
                    let known = stored.unfit.entry(column.into()).or_default();
                    *known = count.max(*known);
                };
                let rows = without_repeats(&mapping.records(batch, unfit)?.rows, &last_read, read)?;
                if rows.num_rows() > 0 {
                    staged = true;
                    let rows = Action::Rows { records: rows.into(), origin: None };
                    copy::stage(self.feed, &selected.name, [rows]).await?;
                }
            }
        } else {
            let lane = (self.feed, self.delivery_bytes);
            copy::replace(snapshot, (selected, stored), lane, observe).await?;
        }
        stored.cursors = highest;
        Ok(staged)
    }
}

/// Leaves out the rows that `last_read` had too, and notes them all in `read`.
fn without_repeats(
    rows: &RecordBatch,
    last_read: &HashSet<u128>,
    read: &mut HashSet<u128>,
) -> Result<RecordBatch> {
    let fields = rows.columns().iter().map(|column| SortField::new(column.data_type().clone()));
    let encoded = RowConverter::new(fields.collect())?.convert_columns(rows.columns())?;
    let is_new = encoded.iter().map(|row| {
        let hash = xxh3_128(row.as_ref());
        if read.len() < MAX_REMEMBERED_ROWS {
            read.insert(hash);
        }
        !last_read.contains(&hash)
    });
    Ok(filter_record_batch(rows, &BooleanArray::new(is_new.collect(), None))?)
}
