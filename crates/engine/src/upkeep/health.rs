//! The five figures to look at each day.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use arrow::array::RecordBatch;
use bytesize::ByteSize;
use itertools::Itertools;
use lakefeed_lake::Snapshot;

use crate::Engine;
use crate::columns::Columns;
use crate::live::SourceState;
use crate::report::counted;
use crate::stored::{DEFINITIONS, STANDINGS};
use crate::system::source_rows;

const STALE_SECONDS: f64 = 900.0;
const BLOAT_PERCENT: f64 = 30.0;
const SLOWDOWN_PERCENT: f64 = 20.0;
/// Below these, a ratio is noise.
const BLOAT_FLOOR_BYTES: u64 = 16 << 20;
const SLOWDOWN_FLOOR: Duration = Duration::from_millis(10);

const RECENT_QUERIES: usize = 500;
const BASELINE_QUERIES: usize = 5000;

pub(crate) struct Figure {
    pub name: &'static str,
    /// `None` where this process cannot know it.
    pub value: Option<f64>,
    unit: &'static str,
    limit: f64,
    pub is_healthy: bool,
    pub detail: String,
}

/// How long the latest served queries took, oldest first.
#[derive(Default)]
pub(crate) struct Latencies(VecDeque<Duration>);

impl Latencies {
    pub fn record(&mut self, time: Duration) {
        if self.0.len() == BASELINE_QUERIES + RECENT_QUERIES {
            self.0.pop_front();
        }
        self.0.push_back(time);
    }

    /// The 99th percentile of the earlier queries, and of the recent ones.
    fn baseline_and_recent(&self) -> Option<[Duration; 2]> {
        let edge =
            self.0.len().checked_sub(RECENT_QUERIES).filter(|edge| *edge >= RECENT_QUERIES)?;
        Some([0..edge, edge..self.0.len()].map(|range| {
            let times = self.0.range(range).sorted().collect_vec();
            *times[times.len() * 99 / 100]
        }))
    }
}

impl Figure {
    fn new(
        name: &'static str,
        value: Option<f64>,
        unit: &'static str,
        limit: f64,
        detail: String,
    ) -> Self {
        Self {
            name,
            value,
            unit,
            limit,
            is_healthy: value.is_none_or(|value| value <= limit),
            detail,
        }
    }
}

impl Engine {
    pub(crate) fn health(&self, snapshot: &Snapshot) -> Result<Vec<Figure>> {
        Ok(vec![
            self.freshness(snapshot)?,
            self.positions(snapshot)?,
            self.bloat(snapshot)?,
            self.query_time(),
            self.memory(),
        ])
    }

    /// The longest that a source lags, or that a live model has been left at an old snapshot.
    fn freshness(&self, snapshot: &Snapshot) -> Result<Figure> {
        let sources = source_rows(self, snapshot)?.into_iter();
        let mut lags = sources
            .filter_map(|source| Some((source.progress.lag_seconds?, source.name)))
            .collect_vec();
        for (name, standing) in STANDINGS.all(snapshot)? {
            let Some(number) = standing.inputs_at.values().min() else { continue };
            let is_timed = DEFINITIONS.get(snapshot, &name)?.is_some_and(|model| {
                model.header.schedule.is_some() || model.header.interval.is_some()
            });
            // Its inputs moved on with the next snapshot, if that is still kept.
            let since = self.time_of(number + 1).or_else(|| self.time_of(*number));
            lags.extend(
                since
                    .filter(|_| !is_timed)
                    .map(|time| ((self.context.now() - time).as_seconds_f64(), name)),
            );
        }
        let (lag, detail) = match lags.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((lag, name)) => (lag, format!("{name} is {lag:.1} s behind")),
            None => (0.0, "nothing is behind".into()),
        };
        Ok(Figure::new("freshness", Some(lag), "seconds", STALE_SECONDS, detail))
    }

    /// Positions commit with their rows, so the two can only part ways at the source's end.
    fn positions(&self, snapshot: &Snapshot) -> Result<Figure> {
        let stopped = source_rows(self, snapshot)?.into_iter().filter(|source| {
            source.state == SourceState::Failed.name() || !source.progress.stopped_tables.is_empty()
        });
        let stopped = stopped.map(|source| source.name).collect_vec();
        let detail = match &stopped[..] {
            _ if !self.is_writer() => "known only while running".into(),
            [] => "every source goes on from its committed position".into(),
            names => format!("{} cannot go on from the committed position", names.join(", ")),
        };
        Ok(Figure::new(
            "positions",
            self.is_writer().then_some(stopped.len() as f64),
            "sources",
            0.0,
            detail,
        ))
    }

    fn bloat(&self, snapshot: &Snapshot) -> Result<Figure> {
        let tables = self.lake().health(snapshot.number())?;
        let (bytes, dead, files) =
            tables.values().fold((0, 0, 0), |(bytes, dead, files), table| {
                (
                    bytes + table.bytes,
                    dead + table.dead_bytes,
                    files + table.data_files + table.delete_files,
                )
            });
        let percent = 100.0 * dead as f64 / bytes.max(1) as f64;
        let size = ByteSize(bytes).display().si();
        let detail =
            format!("{percent:.0}% of {size} in {} is dead", counted(files as u64, "file"));
        let figure = Figure::new("bloat", Some(percent), "percent", BLOAT_PERCENT, detail);
        Ok(Figure { is_healthy: figure.is_healthy || dead < BLOAT_FLOOR_BYTES, ..figure })
    }

    fn query_time(&self) -> Figure {
        let figure = |value, detail| {
            Figure::new("query_p99", value, "percent over baseline", SLOWDOWN_PERCENT, detail)
        };
        let Some([baseline, recent]) = self.live.latencies.lock().baseline_and_recent() else {
            return figure(None, format!("known after {} served queries", 2 * RECENT_QUERIES));
        };
        let percent = 100.0 * (recent.div_duration_f64(baseline) - 1.0);
        let figure = figure(Some(percent), format!("{recent:.1?}, against {baseline:.1?} before"));
        Figure { is_healthy: figure.is_healthy || recent < baseline + SLOWDOWN_FLOOR, ..figure }
    }

    fn memory(&self) -> Figure {
        let (used, budget) =
            (unreclaimable_bytes().filter(|_| self.is_writer()), self.context.memory_bytes as u64);
        let detail = match used {
            Some(used) => {
                format!("{} of {}", ByteSize(used).display().si(), ByteSize(budget).display().si())
            }
            None => "known only while running on Linux".into(),
        };
        Figure::new("memory", used.map(|used| used as f64), "bytes", budget as f64, detail)
    }
}

/// Resident memory without mapped files, which the system can take back.
fn unreclaimable_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

impl std::fmt::Display for Figure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let verdict = if !self.is_healthy {
            "BAD"
        } else if self.value.is_some() {
            "ok"
        } else {
            "-"
        };
        write!(formatter, "  {:<10} {verdict:<4}{}", self.name, self.detail)
    }
}

pub(crate) fn health_batch(figures: &[Figure]) -> Result<RecordBatch> {
    Columns::of(figures)
        .text("name", |figure| figure.name)
        .flag("healthy", |figure| figure.is_healthy)
        .number("value", |figure| figure.value)
        .number("threshold", |figure| Some(figure.limit))
        .text("unit", |figure| figure.unit)
        .text("detail", |figure| &figure.detail)
        .finish()
}
