//! Dates and times from text.

use chrono::format::{Parsed, StrftimeItems};
use chrono::{DateTime, NaiveDate, Offset, TimeZone, Timelike};
use chrono_tz::Tz;

pub(crate) const DAY_MICROS: i64 = 86_400_000_000;
const SECOND_MICROS: i64 = 1_000_000;

/// Forms that can be read in only one way.
const DATE_FORMS: [&str; 9] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%Y年%m月%d日",
];
const CLOCK_FORMS: [&str; 7] = [
    "",
    " %H:%M",
    " %H:%M:%S%.f",
    " %I:%M %p",
    " %I:%M:%S %p",
    " %H:%M:%S%.f %#z",
    " %H:%M:%S%.f UTC",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Moment {
    /// As written, since 1970-01-01 00:00.
    pub micros: i64,
    pub has_clock: bool,
    pub offset_seconds: Option<i32>,
    /// It has digits beyond microseconds, which tables cannot hold.
    pub finer: bool,
}

impl Moment {
    /// Reads `2024-01-31`, optionally with a clock after `T` or a space, and an offset.
    #[inline]
    pub fn iso(text: &[u8]) -> Option<Self> {
        let (&[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1], rest) = text.split_first_chunk()?
        else {
            return None;
        };
        let days = days(pair(y0, y1)? * 100 + pair(y2, y3)?, pair(m0, m1)?, pair(d0, d1)?)?;
        let (clock, finer, zone) = match rest {
            [] => (0, false, rest),
            [b'T' | b' ' | b't', clock @ ..] => clock_and_rest(clock)?,
            _ => return None,
        };
        let offset_seconds = if zone.is_empty() { None } else { Some(offset(zone)?) };
        let micros = days * DAY_MICROS + clock;
        Some(Self { micros, has_clock: !rest.is_empty(), offset_seconds, finer })
    }

    /// Reads a number such as 20240131.
    pub fn compact(number: i64) -> Option<Self> {
        let number =
            u32::try_from(number).ok().filter(|it| (10_000_000..100_000_000).contains(it))?;
        let micros = days(number / 10_000, number / 100 % 100, number % 100)? * DAY_MICROS;
        Some(Self { micros, has_clock: false, offset_seconds: None, finer: false })
    }

    /// Reads the form that the settings name, alone or followed by a clock.
    pub fn in_form(text: &[u8], form: &str) -> Option<Self> {
        let text = std::str::from_utf8(text).ok()?;
        let mut date = Parsed::new();
        let rest = chrono::format::parse_and_remainder(&mut date, text, StrftimeItems::new(form));
        let rest = rest.ok()?;
        CLOCK_FORMS.iter().find_map(|clock| {
            let mut parsed = date.clone();
            chrono::format::parse(&mut parsed, rest, StrftimeItems::new(clock)).ok()?;
            let has_clock = parsed.hour_mod_12().is_some();
            let time = if has_clock { parsed.to_naive_time().ok()? } else { Default::default() };
            Some(Self {
                micros: parsed.to_naive_date().ok()?.and_time(time).and_utc().timestamp_micros(),
                has_clock,
                offset_seconds: parsed.offset().or(clock.ends_with("UTC").then_some(0)),
                finer: time.nanosecond() % 1000 != 0,
            })
        })
    }

    /// Reads the forms that people and spreadsheets write, as far as they are unambiguous.
    pub fn as_typed(text: &[u8]) -> Option<Self> {
        // Without this, a version such as 1.2.3 would be a day in the year 1.
        let year_1000 = NaiveDate::from_ymd_opt(1000, 1, 1)?.and_hms_opt(0, 0, 0)?.and_utc();
        let plausible = |moment: &Self| moment.micros >= year_1000.timestamp_micros();
        // Trying a form is slow, and the mark after the first number rules most of them out.
        let mark = *text.iter().find(|byte| !byte.is_ascii_digit())?;
        let may_fit = |form: &&&str| match text[0].is_ascii_digit() {
            true => form.as_bytes()[2] == mark || form.starts_with("%d %B"),
            false => form.starts_with("%B"),
        };
        DATE_FORMS
            .iter()
            .filter(may_fit)
            .find_map(|form| Self::in_form(text, form).filter(plausible))
    }

    /// A value without an offset is taken to be in `zone`. Where the clocks go back it is the
    /// earlier of the two, and where they skip it there is none.
    #[inline]
    pub fn instant(self, zone: Tz) -> Option<i64> {
        match self.offset_seconds {
            Some(offset) => Some(self.micros - i64::from(offset) * SECOND_MICROS),
            None if zone == Tz::UTC => Some(self.micros),
            None => {
                let local = DateTime::from_timestamp_micros(self.micros)?.naive_utc();
                Some(zone.from_local_datetime(&local).earliest()?.timestamp_micros())
            }
        }
    }

    /// A value with an offset becomes what the clocks in `zone` showed.
    #[inline]
    pub fn wall_clock(self, zone: Tz) -> Option<i64> {
        if self.offset_seconds.is_none() {
            return Some(self.micros);
        }
        let instant = self.instant(zone)?;
        if zone == Tz::UTC {
            return Some(instant);
        }
        let utc = DateTime::from_timestamp_micros(instant)?.naive_utc();
        let offset = zone.offset_from_utc_datetime(&utc).fix().local_minus_utc();
        Some(instant + i64::from(offset) * SECOND_MICROS)
    }
}

/// Microseconds since midnight. One with an offset is moved to UTC.
pub(crate) fn time_of_day(text: &[u8]) -> Option<i64> {
    let (micros, _, zone) = clock_and_rest(text)?;
    let offset = if zone.is_empty() { 0 } else { offset(zone)? };
    Some((micros - i64::from(offset) * SECOND_MICROS).rem_euclid(DAY_MICROS))
}

/// A spreadsheet's count of days, to its own precision of milliseconds. `has_date` counts from 1970.
pub(crate) fn serial_micros(serial: f64, has_date: bool) -> Option<i64> {
    const SERIAL_OF_1970: f64 = 25_569.0;
    // Excel counts a 29 February 1900, so spreadsheets disagree about the days before it.
    const FIRST_AGREED: f64 = 61.0;
    let days = if has_date {
        (serial >= FIRST_AGREED).then_some(serial - SERIAL_OF_1970)?
    } else {
        serial
    };
    ((days * (DAY_MICROS / 1000) as f64).round() as i64).checked_mul(1000)
}

/// Whether it is a date such as `01/02/2024`, where day and month could be either way round.
pub(crate) fn is_ambiguous_date(text: &[u8]) -> bool {
    let forms = ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%B-%y"];
    forms
        .iter()
        .any(|form| text.contains(&form.as_bytes()[2]) && Moment::in_form(text, form).is_some())
}

#[inline(always)]
fn pair(tens: u8, ones: u8) -> Option<u32> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| u32::from(tens) * 10 + u32::from(ones))
}

#[inline(always)]
fn days(year: u32, month: u32, day: u32) -> Option<i64> {
    Some(NaiveDate::from_ymd_opt(year as i32, month, day)?.to_epoch_days().into())
}

/// The microseconds of `12:30`, `12:30:05` or `12:30:05.25`, whether digits were dropped, and
/// what follows.
#[inline(always)]
fn clock_and_rest(text: &[u8]) -> Option<(i64, bool, &[u8])> {
    let (&[h0, h1, b':', m0, m1], rest) = text.split_first_chunk()? else { return None };
    let (second, mut rest) = match rest {
        [b':', s0, s1, rest @ ..] => (pair(*s0, *s1)?, rest),
        _ => (0, rest),
    };
    let (hour, minute) = (pair(h0, h1)?, pair(m0, m1)?);
    if hour > 23 || minute > 59 || second > 59 {
        return None;
    }
    let mut micros = i64::from(hour * 3600 + minute * 60 + second) * SECOND_MICROS;
    let mut finer = false;
    if let [b'.' | b',', b'0'..=b'9', ..] = rest {
        rest = &rest[1..];
        let mut units = [100_000, 10_000, 1000, 100, 10, 1].into_iter();
        while let [digit @ b'0'..=b'9', tail @ ..] = rest {
            match units.next() {
                Some(unit) => micros += unit * i64::from(digit - b'0'),
                None => finer |= *digit != b'0',
            }
            rest = tail;
        }
    }
    Some((micros, finer, rest))
}

#[inline]
fn offset(text: &[u8]) -> Option<i32> {
    let (sign, hours, minutes) = match *text {
        [b'Z' | b'z'] => return Some(0),
        [sign, h0, h1] => (sign, pair(h0, h1)?, 0),
        [sign, h0, h1, m0, m1] | [sign, h0, h1, b':', m0, m1] => {
            (sign, pair(h0, h1)?, pair(m0, m1)?)
        }
        _ => return None,
    };
    let seconds = (hours < 24 && minutes < 60).then_some((hours * 3600 + minutes * 60) as i32)?;
    match sign {
        b'+' => Some(seconds),
        b'-' => Some(-seconds),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iso_instants_agree_with_chrono() {
        for text in [
            "2024-02-29T23:59:59.999999Z",
            "0001-01-01T00:00:00+05:30",
            "9999-12-31 12:00:00.5-08:00",
            "1969-12-31T23:59:59.120000000Z",
        ] {
            let expected = DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros();
            let moment = Moment::iso(text.as_bytes()).unwrap();
            assert_eq!((moment.instant(Tz::Asia__Tokyo), moment.finer), (Some(expected), false));
        }
        for text in ["2023-02-29", "2024-01-01T24:00:00", "2024-01-01T", "2024-01-01 10:00 x"] {
            assert_eq!(Moment::iso(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn typed_forms_are_read_only_if_unambiguous() {
        let day = Moment::iso(b"2024-03-05");
        for text in ["2024/3/5", "05.03.2024", "5 March 2024", "Mar 5, 2024", "2024年3月5日"] {
            assert_eq!(Moment::as_typed(text.as_bytes()), day, "{text}");
        }
        assert_eq!(Moment::as_typed(b"2024/03/05 1:30 PM"), Moment::iso(b"2024-03-05T13:30"));
        for text in ["05/03/2024", "1.2.3", "10.11.12"] {
            assert_eq!(Moment::as_typed(text.as_bytes()), None, "{text}");
        }
        assert_eq!(Moment::in_form(b"05/03/2024", "%d/%m/%Y"), day);
    }
}
