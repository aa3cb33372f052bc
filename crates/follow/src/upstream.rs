//! The other lake, and the deliveries that bring the copies to its newest snapshot.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use arrow::datatypes::SchemaRef;
use chrono::Utc;
use lakefeed_lake::{Lake, Snapshot, Table};
use lakefeed_project::{LakeSource as Settings, matches_pattern};
use lakefeed_sources::{Change, Checkpoint, Delivery, Progress, SourceError, Start};
use serde_json::json;

use crate::columns::Columns;
use crate::difference::{Known, difference};
use crate::position::{Copied, Fate, Mark, POSITION_STATE, Position};

/// How often a lake that seems idle is tested for having been replaced.
const IDLE_CHECK: Duration = Duration::from_secs(5);

pub(crate) struct Upstream<'a> {
    settings: &'a Settings,
    start: &'a Start,
    lake: Lake,
    head: Snapshot,
    mark: Mark,
    checked: Instant,
    /// The snapshot that the copies equal, if it can still be read.
    base: Option<Snapshot>,
    position: Position,
    /// The columns of each copy that exists.
    schemas: BTreeMap<String, SchemaRef>,
}

/// The tables that are followed, by the names of their copies.
pub(crate) fn followed(
    settings: &Settings,
    start: &Start,
    snapshot: &Snapshot,
) -> Result<BTreeMap<String, Table>, SourceError> {
    let refuse = |message, hint: &str| Err(SourceError::NeedsPerson { message, hint: hint.into() });
    if snapshot.lake_id().to_string() == start.lake_id {
        return refuse("a lake cannot follow itself".into(), "name another one as `lake`");
    }
    let (patterns, mut tables) = (settings.followed(), BTreeMap::new());
    for table in snapshot.tables().filter(|table| !table.is_hidden()) {
        let (name, copy) = (table.name(), settings.copy_name(table.name()));
        if patterns.iter().any(|pattern| matches_pattern(pattern, name))
            && let Some(other) = tables.insert(copy.clone(), table.clone())
        {
            let message = format!("both {} and {name} would fill {copy}", other.name());
            return refuse(message, "follow one of them in a source with another `schema`");
        }
    }
    Ok(tables)
}

/// Each table that is named outright and is not there, by the name of its copy, with the reason.
pub(crate) fn missing(settings: &Settings, snapshot: &Snapshot) -> BTreeMap<String, String> {
    let names = settings.followed().into_iter().filter(|name| !name.contains('*'));
    let absent = names.filter(|name| snapshot.table(name).is_none_or(Table::is_hidden));
    let reason = |name| format!("the lake at {} has no stored table {name}", settings.lake);
    absent.map(|name| (settings.copy_name(name), reason(name))).collect()
}

impl<'a> Upstream<'a> {
    pub fn open(lake: Lake, settings: &'a Settings, start: &'a Start) -> Result<Self> {
        let (head, mut position) = (lake.latest()?, Position::stored(start)?);
        let (mark, stored) = (Mark::of(&lake, &head)?, &position.mark);
        let is_earlier = stored.lake_id == mark.lake_id && stored.number <= mark.number;
        let fate = if is_earlier { stored.fate(&lake)? } else { Fate::Rewritten };
        let base = (fate == Fate::Kept).then(|| lake.at(stored.number).ok()).flatten();
        // After mere expiry, a table that still has the copied version need not be read.
        position.tables.retain(|copy, _| fate != Fate::Rewritten && !start.resync.contains(copy));
        position.tables.retain(|copy, _| start.schemas.contains_key(copy));
        let (schemas, checked) = (start.schemas.clone(), Instant::now());
        Ok(Self { settings, start, lake, head, mark, checked, base, position, schemas })
    }

    /// Moves on to the newest snapshot.
    pub fn advance(&mut self) -> Result<()> {
        let head = self.lake.follow(&self.head)?;
        if head.number() == self.head.number() && self.checked.elapsed() < IDLE_CHECK {
            return Ok(());
        }
        // Tested afterwards, so that nothing of another history has been laid over this one.
        let (number, mark) = (self.mark.number, Mark::of(&self.lake, &head)?);
        ensure!(
            self.mark.fate(&self.lake)? == Fate::Kept,
            "snapshot {number} of the lake at {} has expired or was rewritten",
            self.settings.lake
        );
        (self.head, self.mark, self.checked) = (head, mark, Instant::now());
        Ok(())
    }

    /// Sends all that has changed as one transaction, and gives the names of the copies.
    pub fn catch_up(
        &mut self,
        mut send: impl FnMut(Delivery) -> Result<()>,
    ) -> Result<Vec<String>, SourceError> {
        let tables = followed(self.settings, self.start, &self.head)?;
        let (mut delivery, mut bytes, mut is_changed) = (Delivery::default(), 0, false);
        for (copy, table) in &tables {
            let (copied, wanted) = (self.position.tables.get(copy), Copied::of(table));
            if copied == Some(&wanted) {
                continue;
            }
            let old = self.base.as_ref().and_then(|base| base.table(table.name()));
            let old = old.filter(|old| copied == Some(&Copied::of(old)));
            let known = self.schemas.get(copy).map(|schema| Known { schema, copied, table: old });
            if known.is_some() && old.is_none() {
                tracing::info!("comparing all of {copy} with {} of its lake", table.name());
            }
            for action in difference(known, table) {
                let change = Change { table: copy.clone(), action: action? };
                let one = Delivery { changes: vec![change], ..Delivery::default() };
                bytes += one.bytes();
                delivery.changes.extend(one.changes);
                if bytes >= self.start.delivery_bytes {
                    send(std::mem::take(&mut delivery))?;
                    bytes = 0;
                }
            }
            self.schemas.insert(copy.clone(), Columns::of(table).schema);
            self.position.tables.insert(copy.clone(), wanted);
            is_changed = true;
        }
        if is_changed {
            let from = std::mem::replace(&mut self.position.mark, self.mark.clone()).number;
            let range = (from.to_string(), self.mark.number.to_string());
            let checkpoint = Checkpoint {
                state: [(POSITION_STATE.into(), Some(json!(self.position)))].into(),
                ranges: [("snapshot".into(), range)].into(),
                ..Checkpoint::default()
            };
            send(Delivery { checkpoint: Some(checkpoint), ..delivery })?;
        }
        self.base = Some(self.head.clone());
        Ok(tables.into_keys().collect())
    }

    /// The copies lag by as long as the round that `began` took.
    pub fn progress(&self, began: Instant) -> Progress {
        Progress {
            lag_seconds: Some(began.elapsed().as_secs_f64()),
            last_contact: Some(Utc::now()),
            stopped_tables: missing(self.settings, &self.head),
            ..Progress::default()
        }
    }
}
