//! The numbers behind `/metrics`.

use crate::Engine;
use crate::sinks::sink_rows;
use crate::system::{check_rows, source_rows, table_rows};

pub struct Figure {
    /// By the conventions of Prometheus.
    pub name: &'static str,
    pub help: &'static str,
    /// It only rises. Otherwise it is a gauge.
    pub counter: bool,
    pub labels: Vec<(&'static str, String)>,
    pub value: f64,
}

impl Engine {
    pub fn figures(&self) -> Vec<Figure> {
        let mut figures = Vec::new();
        let mut add =
            |name: &'static str, help, labels: &[(&'static str, &str)], value: Option<f64>| {
                let labels =
                    labels.iter().map(|(label, text)| (*label, (*text).to_owned())).collect();
                figures.extend(value.map(|value| Figure {
                    name,
                    help,
                    counter: name.ends_with("_total"),
                    labels,
                    value,
                }));
            };
        let count = |count: u64| Some(count as f64);
        let (head, totals) = (self.snapshot(), self.live.totals.lock().clone());
        add("lakefeed_snapshot", "The number of the newest snapshot.", &[], count(head.number()));
        add(
            "lakefeed_tail_bytes",
            "Committed rows that wait for a flush.",
            &[],
            count(head.tail_bytes() as u64),
        );
        add("lakefeed_ticks_total", "Ticks of the loop.", &[], count(totals.ticks));
        add("lakefeed_flushes_total", "Flushes that the loop started.", &[], count(totals.flushes));
        for (stage, time) in &totals.time {
            add(
                "lakefeed_stage_seconds_total",
                "Time spent in each stage.",
                &[("stage", stage)],
                Some(time.as_secs_f64()),
            );
        }
        for (table, counts) in &totals.counts {
            let labels = [("table", table.as_str())];
            add("lakefeed_records_total", "Records decoded.", &labels, count(counts.received));
            add(
                "lakefeed_repeats_total",
                "Records dropped by `keep`.",
                &labels,
                count(counts.repeats),
            );
            add(
                "lakefeed_dead_letters_total",
                "Records rejected.",
                &labels,
                count(counts.rejected),
            );
        }
        for table in table_rows(self, &head).unwrap_or_default() {
            let labels = [("table", table.name.as_str())];
            let age = table.updated_at.map(|time| (self.context.now() - time).as_seconds_f64());
            add(
                "lakefeed_model_refresh_seconds",
                "How long the last refresh took.",
                &labels,
                table.refresh_seconds,
            );
            add("lakefeed_table_rows", "Rows in the table.", &labels, table.rows.and_then(count));
            add("lakefeed_table_age_seconds", "Time since the table changed.", &labels, age);
            add(
                "lakefeed_table_state",
                "1 for the state that the table is in.",
                &[labels[0], ("state", table.state)],
                count(1),
            );
        }
        for source in source_rows(self, &head).unwrap_or_default() {
            let (labels, progress) = ([("source", source.name.as_str())], &source.progress);
            add(
                "lakefeed_source_up",
                "1 while the source runs.",
                &labels,
                count((source.state == "running").into()),
            );
            add(
                "lakefeed_source_lag_seconds",
                "How far the source is behind, in time.",
                &labels,
                progress.lag_seconds,
            );
            add(
                "lakefeed_source_lag_records",
                "How far the source is behind, in records.",
                &labels,
                progress.lag_records.and_then(count),
            );
            add(
                "lakefeed_source_lag_bytes",
                "How far the source is behind, in bytes.",
                &labels,
                progress.lag_bytes.and_then(count),
            );
            add(
                "lakefeed_source_retained_bytes",
                "Log that the server keeps for the source.",
                &labels,
                progress.retained_bytes.and_then(count),
            );
        }
        for sink in sink_rows(self, &head).unwrap_or_default() {
            let labels = [("sink", sink.name.as_str()), ("table", sink.table.as_str())];
            let is_up = count((sink.state != "failing").into());
            add("lakefeed_sink_up", "0 while the sink fails with the table.", &labels, is_up);
            add(
                "lakefeed_sink_lag_seconds",
                "How far the sink is behind.",
                &labels,
                sink.lag_seconds,
            );
            add(
                "lakefeed_sink_rows_total",
                "Rows that the sink added or removed.",
                &labels,
                count(sink.rows_written),
            );
        }
        for (table, check) in check_rows(self, &head).unwrap_or_default() {
            let labels = [("table", table.as_str()), ("check", check.name.as_str())];
            add(
                "lakefeed_check_failing",
                "1 while the check fails.",
                &labels,
                count(check.failure.is_some().into()),
            );
        }
        figures
    }
}
