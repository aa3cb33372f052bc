//! Numbers from their digits, never by way of a float.

use std::borrow::Cow;

use crate::types::DOUBLE_DIGITS;

/// So many digits always fit 64 bits.
pub(crate) const SHORT_DIGITS: u8 = 18;
pub(crate) const MOST_DIGITS: u8 = 38;

pub(crate) static POWERS: [i128; 39] = {
    let mut powers = [1; 39];
    let mut index = 1;
    while index < powers.len() {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};

/// The powers of ten that a double holds exactly.
const FLOAT_POWERS: [f64; 23] = {
    let (mut powers, mut index) = ([1.0; 23], 1);
    while index < powers.len() {
        powers[index] = powers[index - 1] * 10.0;
        index += 1;
    }
    powers
};

/// A number of at most 18 digits in JSON's spelling, without an exponent: nearly every number.
#[derive(Clone, Copy)]
pub(crate) struct Short {
    pub unscaled: i64,
    pub scale: u8,
}

impl Short {
    /// Reads one at `start`, and gives the position after it.
    #[inline(always)]
    pub fn read(input: &[u8], start: usize) -> Option<(Self, usize)> {
        let negative = input.get(start) == Some(&b'-');
        let first = start + usize::from(negative);
        let mut unscaled = 0;
        let mut end = read_digits(input, first, &mut unscaled);
        let whole = end - first;
        if whole == 0 || (whole > 1 && input[first] == b'0') {
            return None;
        }
        let mut scale = 0;
        if input.get(end) == Some(&b'.') {
            let point = end;
            end = read_digits(input, point + 1, &mut unscaled);
            scale = end - point - 1;
            if scale == 0 {
                return None;
            }
        }
        let is_long = whole + scale > SHORT_DIGITS.into();
        if (is_long && !is_small_fraction(&input[first..end]))
            || matches!(input.get(end), Some(b'e' | b'E'))
        {
            return None;
        }
        let unscaled = if negative { -unscaled } else { unscaled };
        Some((Self { unscaled, scale: scale as u8 }, end))
    }

    /// The nearest double, and whether it prints as these digits again. `None` where that is
    /// not quick to tell.
    #[inline]
    pub fn double(self) -> Option<(f64, bool)> {
        let (magnitude, scale) = (self.unscaled.unsigned_abs(), usize::from(self.scale));
        let estimate = magnitude as f64 / FLOAT_POWERS[scale];
        let signed = |value: f64| if self.unscaled < 0 { -value } else { value };
        // Both operands are exact, so the quotient is the nearest double. Zero may be signed.
        if magnitude < 10u64.pow(DOUBLE_DIGITS.into()) {
            return (magnitude != 0).then_some((signed(estimate), true));
        }
        // Otherwise it may be one step off. In integers, a step is 5^scale and a digit 2^shift.
        let bits = estimate.to_bits();
        let (mantissa, exponent) = (bits & ((1 << 52) - 1) | 1 << 52, bits >> 52);
        let shift =
            1075u64.checked_sub(exponent + scale as u64).filter(|it| (1..64).contains(it))?;
        let step = POWERS[scale] >> scale;
        let error = (i128::from(magnitude) << shift) - i128::from(mantissa) * step;
        let steps = i64::from(2 * error > step) - i64::from(2 * error < -step);
        let error = (error - i128::from(steps) * step).abs();
        let is_sure = 2 * error < step && ((1 << 52) + 2..(1 << 53) - 2).contains(&mantissa);
        let survives = magnitude < 10u64.pow(17) && error < 1 << (shift - 1);
        is_sure.then(|| (signed(f64::from_bits(bits.wrapping_add_signed(steps))), survives))
    }
}

/// Zeros that lead a fraction take no room.
#[inline(never)]
fn is_small_fraction(digits: &[u8]) -> bool {
    digits.strip_prefix(b"0.").is_some_and(|fraction| {
        let zeros = fraction.iter().take_while(|digit| **digit == b'0').count();
        fraction.len() < FLOAT_POWERS.len() && fraction.len() - zeros <= SHORT_DIGITS.into()
    })
}

/// Takes up to eight digits at a step, so that no branch depends on how many there are.
#[inline(always)]
fn read_digits(input: &[u8], mut position: usize, value: &mut i64) -> usize {
    const ONES: u64 = u64::MAX / 255;
    while let Some(chunk) = input.get(position..).and_then(<[u8]>::first_chunk) {
        let digits = u64::from_le_bytes(*chunk) ^ (ONES * u64::from(b'0'));
        let others = (digits.wrapping_add(ONES * (0x80 - 10)) | digits) & (ONES * 0x80);
        let count = others.trailing_zeros() / 8;
        let digits = digits.unbounded_shl(64 - 8 * count);
        let pairs = (digits.wrapping_mul(10) + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
        let fours = (pairs.wrapping_mul(100) + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
        let eight = (fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff;
        *value = value.wrapping_mul(POWERS[count as usize] as i64).wrapping_add(eight as i64);
        position += count as usize;
        if count < 8 {
            return position;
        }
    }
    while let Some(digit) = input.get(position).map(|byte| byte.wrapping_sub(b'0'))
        && digit < 10
    {
        *value = value.wrapping_mul(10).wrapping_add(digit.into());
        position += 1;
    }
    position
}

/// Any number, as `significand` × 10^`exponent` with no trailing zero in the significand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Number<'a> {
    text: &'a str,
    negative: bool,
    /// Meaningless beyond 38 digits.
    significand: i128,
    pub digits: i64,
    exponent: i64,
    /// The digits after the point, trailing zeros included.
    pub written_scale: i64,
    pub has_exponent: bool,
    /// It starts with `+` or a needless zero, as codes do.
    pub padded: bool,
}

impl<'a> Number<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let text = simdutf8::basic::from_utf8(bytes).ok()?;
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mut significand, mut digits, mut zeros) = (0, 0, 0);
        let (mut point, mut length, mut power) = (None, 0, None);
        for (index, byte) in unsigned.bytes().enumerate() {
            match byte {
                b'0' => zeros += i64::from(digits > 0),
                b'1'..=b'9' => {
                    digits += zeros + 1;
                    if digits <= MOST_DIGITS.into() {
                        significand *= POWERS[zeros as usize + 1];
                        significand += i128::from(byte - b'0');
                    }
                    zeros = 0;
                }
                b'.' if point.is_none() => point = Some(index),
                b'e' | b'E' => {
                    power = Some(unsigned[index + 1..].parse::<i32>().ok()?);
                    break;
                }
                _ => return None,
            }
            length += 1;
        }
        if length == usize::from(point.is_some()) {
            return None;
        }
        let fraction = point.map_or(0, |point| length - point - 1) as i64;
        let scale = fraction - i64::from(power.unwrap_or(0));
        Some(Self {
            text,
            negative: text.starts_with('-'),
            significand,
            digits,
            exponent: if digits == 0 { 0 } else { zeros - scale },
            written_scale: scale.max(0),
            has_exponent: power.is_some(),
            padded: text.starts_with('+')
                || (unsigned.starts_with('0') && point.unwrap_or(length) > 1),
        })
    }

    pub fn is_plain_integer(&self) -> bool {
        self.written_scale == 0 && !self.has_exponent
    }

    pub fn whole_digits(&self) -> i64 {
        (self.digits + self.exponent).max(0)
    }

    /// The digits after the point that matter.
    pub fn scale(&self) -> i64 {
        (-self.exponent).max(0)
    }

    /// The number times 10^`scale`, if that is whole and has at most `digits` digits.
    pub fn unscaled(&self, digits: u8, scale: u8) -> Option<i128> {
        let shift = self.exponent + i64::from(scale);
        if shift < 0 || self.digits + shift > digits.into() {
            return None;
        }
        let magnitude = self.significand * POWERS[shift as usize];
        Some(if self.negative { -magnitude } else { magnitude })
    }

    pub fn integer(&self) -> Option<i64> {
        self.unscaled(MOST_DIGITS, 0)?.try_into().ok()
    }

    pub fn nearest_double(&self) -> Option<f64> {
        self.text.parse().ok().filter(|value: &f64| value.is_finite())
    }

    /// The double that prints as these digits again, if there is one.
    pub fn surviving_double(&self) -> Option<f64> {
        let value = self.nearest_double()?;
        let survives = match self.digits {
            0 => true,
            digits if digits <= DOUBLE_DIGITS.into() && value.is_normal() => true,
            1..=17 => {
                self.short().is_some_and(|(_, survives)| survives) || self.is_printed_from(value)
            }
            _ => false,
        };
        survives.then_some(value)
    }

    fn short(&self) -> Option<(f64, bool)> {
        let scale = u8::try_from(-self.exponent).ok();
        let scale = scale.filter(|scale| usize::from(*scale) < FLOAT_POWERS.len())?;
        Short { unscaled: self.significand as i64, scale }.double()
    }

    fn is_printed_from(&self, value: f64) -> bool {
        let decimals = self.digits as usize - 1;
        [format!("{value:e}"), format!("{value:.decimals$e}")].iter().any(|printed| {
            Number::parse(printed.as_bytes()).is_some_and(|number| {
                (number.significand, number.exponent) == (self.significand, self.exponent)
            })
        })
    }
}

/// Rewrites a number as people type it, such as `1.234,5` or `(17)`, with a point and no grouping.
/// With `grouped` false, only the decimal mark may differ.
pub(crate) fn plain_spelling(text: &[u8], comma: bool, grouped: bool) -> Option<Cow<'_, [u8]>> {
    let (mark, group) = if comma { (',', '.') } else { ('.', ',') };
    let is_group = |letter: char| [group, ' ', '\'', '\u{a0}', '\u{202f}'].contains(&letter);
    if !comma && !grouped {
        return Some(text.into());
    }
    let text = std::str::from_utf8(text).ok()?;
    let bracketed = text.strip_prefix('(').and_then(|it| it.strip_suffix(')'));
    let negative = bracketed.or(text.strip_suffix('-')).or(text.strip_prefix('\u{2212}'));
    let negative = negative.filter(|_| grouped).map(|magnitude| format!("-{magnitude}"));
    let text = negative.as_deref().unwrap_or(text);
    let (whole, fraction) = text.split_once(mark).map_or((text, None), |(a, b)| (a, Some(b)));
    let mut groups = whole.split(is_group);
    let mut plain = groups.next()?.to_owned();
    for digits in groups {
        let leads = plain.trim_start_matches('-').starts_with(|first| matches!(first, '1'..='9'));
        if !grouped || !leads || digits.len() != 3 {
            return None;
        }
        plain += digits;
    }
    if let Some(fraction) = fraction {
        plain.push('.');
        plain += fraction;
    }
    Some(plain.into_bytes().into())
}

/// The value of big-endian two's complement bytes.
pub(crate) fn twos_complement(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first()?;
    rest.iter().try_fold(i128::from(*first as i8), |value, byte| {
        Some(value.checked_mul(256)? + i128::from(*byte))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(text: &str) -> Number<'_> {
        Number::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn scaling_never_rounds() {
        assert_eq!(number("-12.50").unscaled(5, 3), Some(-12_500));
        assert_eq!(number("1.2e3").unscaled(4, 0), Some(1200));
        assert_eq!(number("0.000").unscaled(38, 38), Some(0));
        assert_eq!(number("1.005").unscaled(12, 2), None);
        assert_eq!(number("1000").unscaled(5, 2), None);
        assert_eq!(number("-9223372036854775808").integer(), Some(i64::MIN));
        assert_eq!(number("9223372036854775808").integer(), None);
    }

    #[test]
    fn every_printed_double_survives_and_finer_numbers_do_not() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let value = (random.f64() - 0.5) * 10f64.powi(random.i32(-25..25));
            for printed in [format!("{value}"), format!("{value:.16e}")] {
                assert_eq!(number(&printed).surviving_double(), Some(value), "{printed}");
            }
        }
        for text in ["9007199254740993", "1.0000000000000001", "0.123456789012345678", "1e-400"] {
            assert_eq!(number(text).surviving_double(), None, "{text}");
        }
    }

    #[test]
    fn the_quick_double_is_the_nearest() {
        let (mut random, mut quick) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..50_000 {
            let digits = random.u32(1..=18);
            let mut text = format!("{:023}", random.u64(..10u64.pow(digits)));
            text.insert(23 - random.usize(1..=22), '.');
            let text = format!("-{}", text.trim_start_matches('0')).replace("-.", "-0.");
            let Some((short, end)) = Short::read(text.as_bytes(), 0) else { continue };
            assert_eq!(end, text.len());
            if let Some((value, survives)) = short.double() {
                assert_eq!(Ok(value), text.parse(), "{text}");
                assert!(!survives || number(&text).is_printed_from(value), "{text}");
                quick += 1;
            }
        }
        assert!(quick > 45_000, "{quick}");
    }

    #[test]
    fn grouping_must_be_in_threes() {
        let plain = |text: &str, comma| plain_spelling(text.as_bytes(), comma, true).map(Vec::from);
        assert_eq!(plain("-1,234,567.5", false), Some(b"-1234567.5".into()));
        assert_eq!(plain("1.234,5", true), Some(b"1234.5".into()));
        assert_eq!(plain("(1,234.5)", false), Some(b"-1234.5".into()));
        assert_eq!(plain("12,5", false), None);
        assert_eq!(plain("0,125", false), None);
    }
}
