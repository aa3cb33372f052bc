//! Intervals and schedules in the project's time zone.

use anyhow::Result;
use chrono::{
    DateTime, Datelike, Days, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, TimeZone,
    Timelike, Utc,
};
use chrono_tz::Tz;
use lakefeed_project::{Interval, Schedule};
use serde::{Deserialize, Serialize};

use crate::Invalid;

pub(crate) type Time = DateTime<Utc>;

/// Every offset and daylight-saving shift in use is a multiple of this.
const ZONE_STEP: TimeDelta = TimeDelta::minutes(15);

/// From `start` up to, but without, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Span {
    pub start: Time,
    pub end: Time,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Calendar(pub Tz);

impl Calendar {
    /// The interval that holds `time`. A day may have 23 or 25 hours.
    pub fn interval(self, length: Interval, time: Time) -> Span {
        let date = time.with_timezone(&self.0).date_naive();
        let (first, next) = match length {
            Interval::Hour => {
                let step = ZONE_STEP.num_seconds();
                let grid = Time::UNIX_EPOCH + ZONE_STEP * time.timestamp().div_euclid(step) as i32;
                let start = self.whole_hour(grid, -ZONE_STEP);
                return Span { start, end: self.whole_hour(grid + ZONE_STEP, ZONE_STEP) };
            }
            Interval::Day => (date, date + Days::new(1)),
            Interval::Month => {
                let first = date - Days::new(date.day0().into());
                (first, first + Months::new(1))
            }
        };
        Span { start: self.instant(first.into()), end: self.instant(next.into()) }
    }

    /// The intervals from the one that holds `time` onward.
    pub fn intervals(self, length: Interval, time: Time) -> impl Iterator<Item = Span> {
        let first = self.interval(length, time);
        std::iter::successors(Some(first), move |span| Some(self.interval(length, span.end)))
    }

    /// The schedule's first time after `time`. One in a skipped hour moves to that hour's end.
    pub fn next_run(self, schedule: &Schedule, time: Time) -> Option<Time> {
        let whole_second = time.with_nanosecond(0)?.with_timezone(&self.0);
        schedule.0.iter_after(whole_second).map(|run| run.to_utc()).find(|run| *run > time)
    }

    /// Reads a date, a local time or a time with an offset.
    pub fn parse(self, text: &str) -> Result<Time> {
        let spelled = text.trim().replacen(' ', "T", 1);
        let local = spelled
            .parse::<NaiveDateTime>()
            .or_else(|_| NaiveDateTime::parse_from_str(&spelled, "%Y-%m-%dT%H:%M"))
            .or_else(|_| spelled.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN)));
        let time = match local {
            Ok(local) => (1..=9999).contains(&local.year()).then(|| self.instant(local)),
            Err(_) => DateTime::parse_from_rfc3339(&spelled).ok().map(|time| time.to_utc()),
        };
        time.ok_or_else(|| {
            Invalid(format!("`{text}` is not a time such as 2026-03-01 or 2026-03-01T14:30")).into()
        })
    }

    pub fn show(self, time: Time) -> String {
        time.with_timezone(&self.0).format("%Y-%m-%d %H:%M:%S%:z").to_string()
    }

    /// The first instant at which clocks show `local` or later.
    fn instant(self, mut local: NaiveDateTime) -> Time {
        loop {
            if let Some(time) = self.0.from_local_datetime(&local).earliest() {
                return time.to_utc();
            }
            local += ZONE_STEP;
        }
    }

    fn whole_hour(self, from: Time, step: TimeDelta) -> Time {
        let mut near = (0..8).map(|steps| from + step * steps);
        near.find(|time| time.with_timezone(&self.0).minute() == 0).unwrap_or(from)
    }
}

/// A set of instants, as ordered spans that do not touch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spans(Vec<Span>);

impl Spans {
    pub fn insert(&mut self, mut span: Span) {
        self.0.retain(|other| {
            let apart = other.end < span.start || span.end < other.start;
            if !apart {
                span = Span { start: span.start.min(other.start), end: span.end.max(other.end) };
            }
            apart
        });
        self.0.insert(self.0.partition_point(|other| *other < span), span);
    }

    pub fn remove(&mut self, span: Span) {
        let sides = self.0.iter().flat_map(|other| {
            [
                Span { start: other.start, end: other.end.min(span.start) },
                Span { start: other.start.max(span.end), end: other.end },
            ]
        });
        self.0 = sides.filter(|side| side.start < side.end).collect();
    }

    pub fn contains(&self, span: Span) -> bool {
        self.0.iter().any(|other| other.start <= span.start && span.end <= other.end)
    }

    pub fn overlaps(&self, span: Span) -> bool {
        self.0.iter().any(|other| other.start < span.end && span.start < other.end)
    }

    /// The first instant from `time` on that is not in the set.
    pub fn first_gap(&self, time: Time) -> Time {
        let holder = self.0.iter().find(|span| span.start <= time && time < span.end);
        holder.map_or(time, |span| span.end)
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> + '_ {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours(zone: Tz, length: Interval, from: &str, count: usize) -> Vec<f64> {
        let calendar = Calendar(zone);
        let spans = calendar.intervals(length, calendar.parse(from).unwrap()).take(count);
        spans.map(|span| (span.end - span.start).num_minutes() as f64 / 60.0).collect()
    }

    #[test]
    fn intervals_follow_the_local_clock() {
        assert_eq!(hours(Tz::Europe__Berlin, Interval::Day, "2026-03-28", 3), [24.0, 23.0, 24.0]);
        assert_eq!(hours(Tz::Europe__Berlin, Interval::Day, "2026-10-25 13:00", 1), [25.0]);
        assert_eq!(hours(Tz::Europe__Berlin, Interval::Hour, "2026-10-25 01:10", 4), [1.0; 4]);
        assert_eq!(hours(Tz::UTC, Interval::Month, "2028-02-29", 1), [29.0 * 24.0]);
        // Santiago skips midnight itself, and Lord Howe shifts by half an hour.
        assert_eq!(hours(Tz::America__Santiago, Interval::Day, "2026-09-05", 2), [24.0, 23.0]);
        let lord_howe = hours(Tz::Australia__Lord_Howe, Interval::Hour, "2026-10-04 00:00", 3);
        assert_eq!(lord_howe, [1.0, 1.5, 1.0]);
    }

    #[test]
    fn a_daily_schedule_runs_once_on_each_day_of_a_clock_change() {
        let calendar = Calendar(Tz::Europe__Berlin);
        let schedule = "30 2 * * *".parse().unwrap();
        let next = |from| {
            calendar.show(calendar.next_run(&schedule, calendar.parse(from).unwrap()).unwrap())
        };
        assert_eq!(next("2026-03-29"), "2026-03-29 03:00:00+02:00");
        assert_eq!(next("2026-10-25"), "2026-10-25 02:30:00+02:00");
        assert_eq!(next("2026-10-25T02:10:00+01:00"), "2026-10-26 02:30:00+01:00");
    }

    #[test]
    fn spans_merge_and_split() {
        let at = |hour| Time::UNIX_EPOCH + TimeDelta::hours(hour);
        let span = |start, end| Span { start: at(start), end: at(end) };
        let mut spans = Spans::default();
        [span(4, 6), span(0, 2), span(2, 4), span(8, 9)].into_iter().for_each(|s| spans.insert(s));
        spans.remove(span(1, 2));
        assert_eq!(spans.0, [span(0, 1), span(2, 6), span(8, 9)]);
        assert_eq!(spans.first_gap(at(3)), at(6));
        assert!(spans.overlaps(span(5, 7)) && !spans.contains(span(5, 7)));
    }
}
