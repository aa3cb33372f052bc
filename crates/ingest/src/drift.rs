//! The drift guard: notices when a source's records stop looking as they did.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use lakefeed_sources::DeadLetter;
use serde::{Deserialize, Serialize};

use crate::{INGESTED_AT, Stamp};

/// Before so many good records there is nothing to drift from.
const LEARNING_RECORDS: u64 = 20;
/// Fewer bad records than this are strays, however quiet the source.
const FEWEST_BAD: u64 = 5;
/// It takes a bad record for each thousand seen, up to this many.
const MOST_BAD: u64 = 100;
/// The share of bad records that never adds up to an alarm.
const TOLERATED_SHARE: f64 = 0.02;
/// A column is nearly always filled if at most one value in so many is NULL.
const FILLED_RATIO: u64 = 100;
/// Counts are halved past this, so that they follow the recent past.
const REMEMBERED_RECORDS: u64 = 400_000;

/// For each model that reads a table, the columns that it reads.
pub(crate) type Readers = [BTreeSet<String>];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Guard {
    usual: Tally,
    surge: Option<Surge>,
    /// By column, with dots for the fields of a struct.
    columns: BTreeMap<String, Filling>,
    alarms: Vec<Alarm>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tally {
    good: u64,
    bad: u64,
}

/// A stretch with more rejects than usual. Its score is a cumulative sum: each reject adds one,
/// each good record takes away what is tolerated, and at zero the stretch is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Surge {
    score: f64,
    tally: Tally,
    since: Stamp,
    first: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Filling {
    usual: Tally,
    /// The NULLs since the last value.
    #[serde(skip_serializing_if = "is_zero")]
    streak: u64,
    /// The recent NULLs in rows where a new column had a value.
    #[serde(skip_serializing_if = "is_zero")]
    swapped: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Alarm {
    cause: Cause,
    message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Cause {
    Rejects { since: Stamp },
    Missing { column: String, renamed_to: Option<String> },
    SchemaChange,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Tally {
    fn add(&mut self, Self { good, bad }: Self) {
        (self.good, self.bad) = (self.good + good, self.bad + bad);
        while self.good + self.bad > REMEMBERED_RECORDS {
            (self.good, self.bad) = (self.good / 2, self.bad / 2);
        }
    }

    fn threshold(self) -> u64 {
        (self.good / 1000).clamp(FEWEST_BAD, MOST_BAD)
    }
}

impl Guard {
    /// Why the table's dependants are held.
    pub fn hold(&self) -> Option<String> {
        let messages: Vec<_> = self.alarms.iter().map(|alarm| alarm.message.as_str()).collect();
        (!messages.is_empty()).then(|| messages.join("\n"))
    }

    pub fn saw_good(&mut self, records: usize) {
        let good = records as u64;
        let Some(surge) = &mut self.surge else { return self.usual.add(Tally { good, bad: 0 }) };
        // One is added for what a short history may have missed.
        let usual_odds = (self.usual.bad + 1) as f64 / self.usual.good as f64;
        surge.score -= good as f64 * (TOLERATED_SHARE + 3.0 * usual_odds);
        surge.tally.good += good;
        if surge.score <= 0.0 {
            self.usual.add(surge.tally);
            self.surge = None;
        }
    }

    pub fn saw_bad(&mut self, table: &str, letter: &DeadLetter, stamp: Stamp) {
        if self.usual.good < LEARNING_RECORDS {
            return self.usual.add(Tally { good: 0, bad: 1 });
        }
        let surge = self.surge.get_or_insert_with(|| {
            let DeadLetter { position, reason, field, .. } = letter;
            let unnamed = field.as_ref().filter(|field| !reason.contains(&format!("`{field}`")));
            let field = unnamed.map(|field| format!(", in the field `{field}`"));
            let first = format!("{position}{}: {reason}", field.unwrap_or_default());
            Surge { score: 0.0, tally: Tally::default(), since: stamp, first }
        });
        surge.score += 1.0;
        surge.tally.bad += 1;
        let is_known = self.alarms.iter().any(|a| matches!(a.cause, Cause::Rejects { .. }));
        if surge.score >= self.usual.threshold() as f64 && !is_known {
            let message = format!(
                "the share of rejected records in {table} has jumped; the first is at {}\n\
                 hint: mend the settings and run `lakefeed dead-letters replay`, or go on without \
                 those records with `lakefeed accept {table}`",
                surge.first
            );
            self.alarms.push(Alarm { cause: Cause::Rejects { since: surge.since }, message });
        }
    }

    /// `upserts` leaves out the rows whose NULLs mean nothing, such as deletes.
    pub fn saw_rows(
        &mut self,
        table: &str,
        rows: &RecordBatch,
        upserts: &BooleanBuffer,
        readers: &Readers,
        place: impl Fn(usize) -> String,
    ) {
        let mut leaves = Vec::new();
        for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            if field.name() != INGESTED_AT {
                filled_leaves(field.name().clone(), column, upserts, &mut leaves);
            }
        }
        let total = upserts.count_set_bits() as u64;
        let before = |name: &str| self.columns.get(name).cloned().unwrap_or_default();
        let mut updates = Vec::new();
        for (name, filled) in &leaves {
            let mut filling = before(name);
            let good = filled.count_set_bits() as u64;
            let Tally { good: usual, bad: usual_nulls } = filling.usual;
            let is_watched = usual >= LEARNING_RECORDS
                && usual_nulls * FILLED_RATIO <= usual
                && readers.iter().any(|columns| columns.contains(top_level(name)));
            filling.swapped = filling.swapped.saturating_sub(good.div_ceil(FILLED_RATIO));
            let mut nulls = total - good + filling.streak;
            let old_streak = std::mem::take(&mut filling.streak);
            if is_watched && good < total {
                let missing = &!filled & upserts;
                let newcomers = leaves
                    .iter()
                    .filter(|(other, _)| other != name && before(other).usual.good * 2 < usual);
                let rename = likely_rename(name, &missing, filled, newcomers);
                filling.swapped += rename.as_ref().map_or(0, |(_, rows)| *rows);
                let after_last = filled.set_indices().last().map_or(0, |row| row + 1);
                let trailing = missing.slice(after_last, missing.len() - after_last);
                filling.streak = trailing.count_set_bits() as u64;
                filling.streak += if good == 0 { old_streak } else { 0 };
                // Suspect NULLs must not teach the guard that NULLs are usual.
                nulls = nulls.saturating_sub(filling.streak.max(filling.swapped));
                if filling.streak.max(filling.swapped) >= filling.usual.threshold() {
                    let first = match rename {
                        Some(_) => missing.set_indices().next(),
                        None => trailing.set_indices().next().map(|row| after_last + row),
                    };
                    let (first, renamed_to) = (place(first.unwrap_or(0)), rename.map(|(to, _)| to));
                    raise_missing(&mut self.alarms, table, name, renamed_to, &first);
                }
            }
            filling.usual.add(Tally { good, bad: nulls });
            updates.push((name.clone(), filling));
        }
        if total > 0 {
            self.columns = updates.into_iter().collect();
        }
    }

    pub fn saw_schema_change(&mut self, table: &str, changes: &str) {
        let message = format!(
            "the schema of {table} has changed: {changes}\n\
             hint: `lakefeed accept {table}` lets it through"
        );
        self.alarms.push(Alarm { cause: Cause::SchemaChange, message });
    }

    /// Takes what raised the alarms as the new normal.
    pub fn accept(&mut self) {
        if let Some(surge) = self.surge.take() {
            self.usual.add(surge.tally);
        }
        self.lift(|_| true);
    }

    /// `left` gives the stamps of the dead letters that a replay or discard has left.
    pub fn letters_settled(&mut self, left: &[Stamp]) {
        let mended =
            |since| left.iter().filter(|stamp| **stamp >= since).count() < FEWEST_BAD as usize;
        self.surge.take_if(|surge| mended(surge.since));
        self.lift(|cause| matches!(cause, Cause::Rejects { since } if mended(*since)));
    }

    /// A missing column stops mattering once each model has left it or reads its new name too.
    pub fn readers_changed(&mut self, readers: &Readers) {
        self.lift(|cause| {
            let Cause::Missing { column, renamed_to } = cause else { return false };
            let (column, renamed_to) = (top_level(column), renamed_to.as_deref().map(top_level));
            let follows = |reads: &BTreeSet<String>| {
                renamed_to.is_some_and(|new| new != column && reads.contains(new))
            };
            !readers.is_empty() && readers.iter().all(|r| !r.contains(column) || follows(r))
        });
    }

    /// Lifts the alarms that the settings no longer ask for.
    pub fn keep_only(&mut self, drift: bool, schema_changes: bool) {
        self.lift(|cause| if *cause == Cause::SchemaChange { !schema_changes } else { !drift });
    }

    fn lift(&mut self, is_over: impl Fn(&Cause) -> bool) {
        for alarm in self.alarms.extract_if(.., |alarm| is_over(&alarm.cause)) {
            if let Cause::Missing { column, .. } = alarm.cause {
                self.columns.remove(&column);
            }
        }
    }
}

fn top_level(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

fn filled_leaves(
    path: String,
    column: &ArrayRef,
    among: &BooleanBuffer,
    leaves: &mut Vec<(String, BooleanBuffer)>,
) {
    let filled = column.nulls().map_or_else(|| among.clone(), |valid| valid.inner() & among);
    match column.as_struct_opt() {
        Some(record) => {
            for (field, child) in record.fields().iter().zip(record.columns()) {
                filled_leaves(format!("{path}.{}", field.name()), child, &filled, leaves);
            }
        }
        None => leaves.push((path, filled)),
    }
}

/// The new column that has values where this one lost them, and in how many rows.
fn likely_rename<'a>(
    name: &str,
    missing: &BooleanBuffer,
    filled: &BooleanBuffer,
    newcomers: impl Iterator<Item = &'a (String, BooleanBuffer)>,
) -> Option<(String, u64)> {
    let stand_ins = newcomers.filter_map(|(other, values)| {
        let instead = (values & missing).count_set_bits() as u64;
        let beside = (values & filled).count_set_bits() as u64;
        (instead > beside).then(|| (instead, strsim::sorensen_dice(name, other), other))
    });
    let best = stand_ins.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    best.map(|(rows, _, other)| (other.clone(), rows))
}

fn raise_missing(
    alarms: &mut Vec<Alarm>,
    table: &str,
    column: &str,
    renamed_to: Option<String>,
    first: &str,
) {
    if alarms.iter().any(|a| matches!(&a.cause, Cause::Missing { column: c, .. } if c == column)) {
        return;
    }
    let (guess, mend) = match &renamed_to {
        Some(new) => (
            format!("; it was probably renamed to `{new}`"),
            format!("make the models read coalesce({column}, {new})"),
        ),
        None => (String::new(), "mend the producer or the models".into()),
    };
    let message = format!(
        "the field `{column}` of {table} was nearly always filled and has gone missing, first at \
         {first}{guess}\nhint: {mend}, or go on with `lakefeed accept {table}`"
    );
    alarms.push(Alarm { cause: Cause::Missing { column: column.into(), renamed_to }, message });
}
