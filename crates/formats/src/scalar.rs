//! Single values into a column. Each method says whether the value fitted, and if not leaves the
//! column as it was.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono_tz::Tz;
use lakefeed_project::{EpochUnit, Format};

use crate::column::Column;
use crate::number::{Number, POWERS, Short, plain_spelling, twos_complement};
use crate::shape::{Kind, Spelling};
use crate::time::{DAY_MICROS, Moment, serial_micros, time_of_day};

/// The years 1 to 9999. A count outside them was written in another unit.
const PLAUSIBLE_MICROS: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;

/// The serial numbers of the years 1970 to 2099. Days since 1970 get there only in 2040.
const LIKELY_SERIALS: std::ops::Range<f64> = 25_569.0..73_051.0;

/// How a source spells its values.
#[derive(Clone, Debug)]
pub(crate) struct Style {
    pub format: Format,
    pub timezone: Tz,
    pub date_format: Option<String>,
    /// `None` if nothing tells which mark is the decimal one.
    pub decimal_comma: Option<bool>,
    /// A spreadsheet may have written it, and then writes a date as a number.
    pub has_serial_dates: bool,
}

impl Style {
    /// Whether every value comes as text.
    pub fn is_textual(&self) -> bool {
        matches!(self.format, Format::Csv | Format::Canal)
    }

    pub fn has_decimal_comma(&self) -> bool {
        self.decimal_comma == Some(true)
    }

    /// Text that merely looks like a date in a form other than ISO is one only in CSV.
    #[inline(always)]
    pub fn moment(&self, text: &[u8], declared: bool) -> Option<Moment> {
        if let Some(form) = &self.date_format
            && let Some(moment) = Moment::in_form(text, form)
        {
            return Some(moment);
        }
        Moment::iso(text)
            .or_else(|| (declared || self.format == Format::Csv).then(|| Moment::as_typed(text))?)
    }
}

impl Column<'_> {
    /// The quick way for common numbers. What it turns down may still fit [`Self::push_number`].
    #[inline(always)]
    pub fn push_short(&mut self, Short { unscaled, scale }: Short) -> bool {
        match self.kind {
            Kind::Int64 if scale == 0 => self.push_int(unscaled),
            Kind::Int32 if scale == 0 && i32::try_from(unscaled).is_ok() => self.push_int(unscaled),
            Kind::Decimal(digits, wanted) if scale <= wanted => {
                let shift = usize::from(wanted - scale);
                if i128::from(unscaled.abs()) >= POWERS[usize::from(digits) - shift] {
                    return false;
                }
                self.push_decimal(i128::from(unscaled) * POWERS[shift]);
            }
            Kind::Float64 => match (Short { unscaled, scale }).double() {
                Some((value, survives)) if survives || self.node.fixed => self.push_float(value),
                _ => return false,
            },
            _ => return false,
        }
        true
    }

    pub fn push_number(&mut self, number: &Number, style: &Style) -> Option<()> {
        let fixed = self.node.fixed;
        let integer = || number.integer().filter(|_| fixed || number.is_plain_integer());
        match self.kind {
            Kind::Int64 => self.push_int(integer()?),
            Kind::Int32 => self.push_int(i32::try_from(integer()?).ok()?.into()),
            Kind::Decimal(digits, scale) => self.push_decimal(number.unscaled(digits, scale)?),
            Kind::Float64 if fixed => self.push_float(number.nearest_double()?),
            Kind::Float64 => self.push_float(number.surviving_double()?),
            Kind::Float32 => {
                self.push_float(number.nearest_double().filter(|wide| (*wide as f32).is_finite())?);
            }
            // MySQL's booleans are tiny integers.
            Kind::Boolean if fixed && style.format != Format::Json => {
                self.push_int(integer().filter(|bit| matches!(bit, 0 | 1))?);
            }
            _ => return self.push_count(number, style),
        }
        Some(())
    }

    #[inline(always)]
    fn push_float(&mut self, value: f64) {
        self.push_int(value.to_bits() as i64);
    }

    /// A time as a count of some unit. Its size is no guide to seconds or their fractions.
    fn push_count(&mut self, number: &Number, style: &Style) -> Option<()> {
        let debezium = style.format == Format::Debezium;
        let unit = match (self.kind, self.node.unit) {
            (Kind::Date, None) if debezium && self.node.fixed => {
                self.push_int(i32::try_from(number.integer()?).ok()?.into());
                return Some(());
            }
            (Kind::Date | Kind::Time | Kind::Timestamp | Kind::Instant, Some(unit)) => unit,
            (Kind::Time, None) if debezium && self.node.fixed => EpochUnit::Us,
            (Kind::Timestamp | Kind::Instant, None) if debezium && self.node.fixed => EpochUnit::Ms,
            (Kind::Date | Kind::Timestamp | Kind::Instant, None)
                if self.node.fixed
                    && style.has_serial_dates
                    && LIKELY_SERIALS.contains(&number.nearest_double()?) =>
            {
                EpochUnit::Excel
            }
            (Kind::Date, None) if self.node.fixed => {
                return self.push_moment(Moment::compact(number.integer()?)?, style);
            }
            _ => return None,
        };
        let in_micros = |digits| i64::try_from(number.unscaled(38, digits)?.div_euclid(1000)).ok();
        let micros = match unit {
            EpochUnit::S => in_micros(9),
            EpochUnit::Ms => in_micros(6),
            EpochUnit::Us => in_micros(3),
            EpochUnit::Ns => in_micros(0),
            EpochUnit::Days => number.integer()?.checked_mul(DAY_MICROS),
            EpochUnit::Excel => serial_micros(number.nearest_double()?, self.kind != Kind::Time),
        }?;
        if self.kind == Kind::Time {
            return (0..DAY_MICROS).contains(&micros).then(|| self.push_int(micros));
        }
        // Debezium counts a wall-clock value as if it were in UTC.
        let is_wall_clock = matches!(unit, EpochUnit::Days | EpochUnit::Excel)
            || (debezium && self.kind != Kind::Instant);
        let offset_seconds = (!is_wall_clock).then_some(0);
        let moment = Moment { micros, has_clock: true, offset_seconds, finer: false };
        PLAUSIBLE_MICROS.contains(&micros).then(|| self.push_moment(moment, style))?
    }

    #[inline]
    fn push_moment(&mut self, moment: Moment, style: &Style) -> Option<()> {
        let zoned = moment.offset_seconds.is_some();
        let as_inferred = match self.kind {
            Kind::Date => !moment.has_clock,
            Kind::Timestamp => !zoned,
            _ => zoned,
        };
        if (moment.finer || !as_inferred) && !self.node.fixed {
            return None;
        }
        let value = match self.kind {
            Kind::Instant => moment.instant(style.timezone)?,
            Kind::Timestamp => moment.wall_clock(style.timezone)?,
            _ => (moment.micros % DAY_MICROS == 0).then_some(moment.micros / DAY_MICROS)?,
        };
        self.push_int(value);
        Some(())
    }

    /// The content of a JSON string, in a column that is not text.
    #[inline]
    pub fn push_string(&mut self, text: &[u8], style: &Style) -> Option<()> {
        let fixed = self.node.fixed;
        match self.kind {
            _ if style.is_textual() => self.push_cell(text, style),
            Kind::Date | Kind::Timestamp | Kind::Instant => {
                self.push_moment(style.moment(text, fixed)?, style)
            }
            Kind::Time => time_of_day(text).map(|micros| self.push_int(micros)),
            Kind::Decimal(digits, _) if self.node.spelling == Spelling::Base64 => {
                let mut bytes = [0; 24];
                let len = BASE64_STANDARD.decode_slice(text, &mut bytes).ok()?;
                let unscaled = twos_complement(&bytes[..len])?;
                let fits = unscaled.unsigned_abs() < POWERS[usize::from(digits)] as u128;
                fits.then(|| self.push_decimal(unscaled))
            }
            Kind::Decimal(..) if fixed => self.push_digits(text, style),
            Kind::Float32 | Kind::Float64 if fixed => self.push_non_finite(text),
            Kind::Binary => {
                self.bytes.extend(BASE64_STANDARD.decode(text).ok()?);
                self.end_bytes();
                Some(())
            }
            _ => None,
        }
    }

    /// A value of a format in which everything is text, in a column that is not text.
    #[inline]
    pub fn push_cell(&mut self, cell: &[u8], style: &Style) -> Option<()> {
        let (text, fixed) = (cell.trim_ascii(), self.node.fixed);
        match self.kind {
            Kind::Binary if style.format == Format::Canal => {
                let letters = std::str::from_utf8(cell).ok()?.chars();
                let latin1: Result<Vec<u8>, _> = letters.map(u8::try_from).collect();
                self.bytes.extend(latin1.ok()?);
                self.end_bytes();
            }
            Kind::Binary => {
                self.bytes.extend_from_slice(cell);
                self.end_bytes();
            }
            Kind::Unknown | Kind::Blank | Kind::List | Kind::Struct | Kind::Map => return None,
            _ if text.is_empty() => self.push_null(),
            Kind::Boolean => self.push_int(boolean(text, fixed)?.into()),
            Kind::Time => self.push_int(time_of_day(text)?),
            Kind::Date | Kind::Timestamp | Kind::Instant => match style.moment(text, fixed) {
                Some(moment) => self.push_moment(moment, style)?,
                None if style.format == Format::Canal && is_zero_date(text) => self.push_null(),
                None => {
                    let plain = plain_spelling(text, style.has_decimal_comma(), false)?;
                    self.push_count(&Number::parse(&plain)?, style)?
                }
            },
            _ => return self.push_digits(text, style),
        }
        Some(())
    }

    #[inline]
    fn push_digits(&mut self, text: &[u8], style: &Style) -> Option<()> {
        if let Some((short, end)) = Short::read(text, 0)
            && end == text.len()
            && (short.scale == 0 || !style.has_decimal_comma())
            && self.push_short(short)
        {
            return Some(());
        }
        let fixed = self.node.fixed;
        // `1,234` is a thousand in one country and not much more than one in the next.
        let is_unambiguous =
            style.decimal_comma.is_some() || text.contains(&b'.') || !text.contains(&b',');
        let plain = plain_spelling(text, style.has_decimal_comma(), fixed && is_unambiguous)?;
        match Number::parse(&plain) {
            Some(number) if fixed || reads_as_number(&number, &plain) => {
                self.push_number(&number, style)
            }
            _ if fixed && matches!(self.kind, Kind::Float32 | Kind::Float64) => {
                self.push_non_finite(text)
            }
            _ => None,
        }
    }

    fn push_non_finite(&mut self, text: &[u8]) -> Option<()> {
        let value: f64 = std::str::from_utf8(text).ok()?.parse().ok()?;
        let is_word = !text.iter().any(u8::is_ascii_digit);
        is_word.then(|| self.push_float(value))
    }
}

/// Whether text of unknown meaning is safely a number. `007`, `+49` and `12E3` are codes.
pub(crate) fn reads_as_number(number: &Number, text: &[u8]) -> bool {
    let marked = || text[1..].iter().any(|byte| b".+-".contains(byte));
    !number.padded && (!number.has_exponent || marked())
}

/// Words other than true and false count only in a declared column.
pub(crate) fn boolean(text: &[u8], declared: bool) -> Option<bool> {
    let count = if declared { 5 } else { 1 };
    let among = |words: [&str; 5]| {
        words[..count].iter().any(|word| word.as_bytes().eq_ignore_ascii_case(text))
    };
    let is_true = among(["true", "1", "t", "yes", "y"]);
    (is_true || among(["false", "0", "f", "no", "n"])).then_some(is_true)
}

/// MySQL allows zero for the month or the day.
fn is_zero_date(text: &[u8]) -> bool {
    text.get(4..8) == Some(b"-00-") || text.get(7..10) == Some(b"-00")
}
