//! Numbers, dates and times as SQL servers print them. `None` means that no lake value equals it.

use std::str::FromStr;

pub const DAY_MICROS: i64 = 86_400_000_000;

fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    text.strip_prefix(b"-").map_or((false, text), |digits| (true, digits))
}

fn split_at_byte(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    match text.iter().position(|&byte| byte == separator) {
        Some(at) => (&text[..at], &text[at + 1..]),
        None => (text, &[]),
    }
}

#[inline]
fn unsigned(digits: &[u8]) -> Option<u64> {
    digits.iter().try_fold(0u64, |value, byte| {
        let digit = byte.wrapping_sub(b'0');
        (digit < 10).then_some(())?;
        value.checked_mul(10)?.checked_add(digit.into())
    })
}

#[inline]
pub fn integer(text: &[u8]) -> Option<i64> {
    match split_sign(text) {
        (_, []) => None,
        (true, digits) => 0i64.checked_sub_unsigned(unsigned(digits)?),
        (false, digits) => unsigned(digits)?.try_into().ok(),
    }
}

pub fn float<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// The number times ten to the power of `scale`.
pub fn decimal(text: &[u8], scale: i8) -> Option<i128> {
    let (negative, digits) = split_sign(text);
    let (whole, fraction) = split_at_byte(digits, b'.');
    let padding = u32::try_from(i64::from(scale) - fraction.len() as i64).ok()?;
    let mut value = 0i128;
    for chunk in whole.chunks(18).chain(fraction.chunks(18)) {
        let shifted = value.checked_mul(10i64.pow(chunk.len() as u32).into())?;
        value = shifted.checked_add(unsigned(chunk)?.into())?;
    }
    value = value.checked_mul(10i128.checked_pow(padding)?)?;
    Some(if negative { -value } else { value })
}

/// Days since 1970 in the proleptic Gregorian calendar, if there is such a day.
#[inline]
pub fn civil_days(year: i32, month: u32, day: u32) -> Option<i64> {
    chrono::NaiveDate::from_ymd_opt(year, month, day).map(|date| date.to_epoch_days().into())
}

fn split_era(text: &[u8]) -> (bool, &[u8]) {
    text.strip_suffix(b" BC").map_or((false, text), |rest| (true, rest))
}

fn date_in_era(text: &[u8], before_christ: bool) -> Option<i64> {
    let (year, &[b'-', m1, m2, b'-', d1, d2]) = text.split_last_chunk()? else { return None };
    let year = i32::try_from(unsigned(year)?).ok()?;
    let year = if before_christ { 1 - year } else { year };
    civil_days(year, unsigned(&[m1, m2])? as u32, unsigned(&[d1, d2])? as u32)
}

/// Days since 1970.
pub fn date(text: &[u8]) -> Option<i64> {
    let (before_christ, text) = split_era(text);
    date_in_era(text, before_christ)
}

/// Microseconds since midnight.
pub fn time(text: &[u8]) -> Option<i64> {
    let (&[h1, h2, b':', m1, m2, b':', s1, s2], rest) = text.split_first_chunk()? else {
        return None;
    };
    let seconds = unsigned(&[h1, h2])? * 3600 + unsigned(&[m1, m2])? * 60 + unsigned(&[s1, s2])?;
    let micros = match rest {
        [] => 0,
        [b'.', digits @ ..] => {
            unsigned(digits)? * 10u64.pow(6u32.checked_sub(digits.len() as u32)?)
        }
        _ => return None,
    };
    Some((seconds * 1_000_000 + micros) as i64)
}

/// Microseconds since 1970. Sessions are in UTC, so `+00` is the only offset.
pub fn timestamp(text: &[u8]) -> Option<i64> {
    let (before_christ, text) = split_era(text);
    let (day, clock) = split_at_byte(text.strip_suffix(b"+00").unwrap_or(text), b' ');
    date_in_era(day, before_christ)?.checked_mul(DAY_MICROS)?.checked_add(time(clock)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_at_the_ends_of_their_range() {
        assert_eq!(integer(b"-9223372036854775808"), Some(i64::MIN));
        assert_eq!(integer(b"9223372036854775808"), None);
        assert_eq!(integer(b""), None);
        assert_eq!(decimal("9".repeat(38).as_bytes(), 0), Some(10i128.pow(38) - 1));
        assert_eq!(decimal(b"-0.05", 3), Some(-50));
        assert_eq!(decimal(b"1.005", 2), None);
        assert_eq!(decimal(b"NaN", 2), None);
    }

    #[test]
    fn dates_and_times() {
        assert_eq!(date(b"1970-01-02"), Some(1));
        assert_eq!(date(b"0001-12-31 BC"), date(b"0001-01-01").map(|days| days - 1));
        assert_eq!(date(b"0000-00-00"), None);
        assert_eq!(date(b"infinity"), None);
        assert_eq!(time(b"00:00:01.5"), Some(1_500_000));
        assert_eq!(timestamp(b"1969-12-31 23:59:59.999999+00"), Some(-1));
        assert_eq!(timestamp(b"-infinity"), None);
    }
}
