//! DECIMAL values as the binlog packs them, nine digits to four bytes.

use std::fmt::Write;

use anyhow::{Result, bail};

use super::reader::Reader;

const GROUP_DIGITS: u8 = 9;
const BYTES_FOR_DIGITS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
const POWERS_OF_TEN: [u32; 10] =
    [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decimal {
    pub precision: u8,
    pub scale: u8,
}

impl Decimal {
    /// The packed value without its decimal point. The precision must be at most 38.
    #[inline]
    pub fn read(self, reader: &mut Reader) -> Result<i128> {
        let mut value = 0i128;
        let negative = self.groups(reader, |digits, group| {
            let shifted = value.wrapping_mul(POWERS_OF_TEN[usize::from(digits)].into());
            value = shifted.wrapping_add(group.into());
        })?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// Writes the packed value as the server prints it.
    pub fn read_text(self, reader: &mut Reader, out: &mut String) -> Result<()> {
        let start = out.len();
        out.push('0');
        let negative = self.groups(reader, |digits, group| {
            write!(out, "{group:0width$}", width = usize::from(digits)).ok();
        })?;
        if self.scale > 0 {
            out.insert(out.len() - usize::from(self.scale), '.');
        }
        let zeros = out.len() - start - without_zerofill(&out[start..]).len();
        out.replace_range(start..start + zeros, if negative { "-" } else { "" });
        Ok(())
    }

    /// Visits each group with its count of digits, and says whether the value is negative.
    #[inline]
    fn groups(self, reader: &mut Reader, mut visit: impl FnMut(u8, u32)) -> Result<bool> {
        let Some(whole) = self.precision.checked_sub(self.scale) else {
            bail!("a decimal has a scale above its precision");
        };
        // The top bit is set for a positive value; a negative one has all its bits inverted.
        let negative = reader.0.first().is_some_and(|first| first & 0x80 == 0);
        let mut sign_bit = 0x80u32;
        let mut group = |digits: u8| -> Result<()> {
            if digits > 0 {
                let width = BYTES_FOR_DIGITS[usize::from(digits)];
                let inverted = if negative { u32::MAX >> (32 - 8 * width) } else { 0 };
                let sign = std::mem::take(&mut sign_bit) << (8 * (width - 1));
                visit(digits, reader.big_endian(width)? as u32 ^ inverted ^ sign);
            }
            Ok(())
        };
        group(whole % GROUP_DIGITS)?;
        for _ in 0..whole / GROUP_DIGITS + self.scale / GROUP_DIGITS {
            group(GROUP_DIGITS)?;
        }
        group(self.scale % GROUP_DIGITS)?;
        Ok(negative)
    }
}

pub fn packed_bytes(precision: u8, scale: u8) -> usize {
    let bytes = |digits: u8| {
        usize::from(digits / GROUP_DIGITS) * 4
            + BYTES_FOR_DIGITS[usize::from(digits % GROUP_DIGITS)]
    };
    bytes(precision.saturating_sub(scale)) + bytes(scale)
}

pub fn without_zerofill(mut text: &str) -> &str {
    while let [b'0', b'0'..=b'9', ..] = text.as_bytes() {
        text = &text[1..];
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_and_text_forms_agree() {
        let cases: [(u8, u8, &[u8], &str); 4] = [
            (14, 4, &[0x81, 0x0d, 0xfb, 0x38, 0xd2, 0x04, 0xd2], "1234567890.1234"),
            (14, 4, &[0x7e, 0xf2, 0x04, 0xc7, 0x2d, 0xfb, 0x2d], "-1234567890.1234"),
            (2, 2, &[0x7a], "-0.05"),
            (10, 0, &[0x80, 0, 0, 0, 0], "0"),
        ];
        for (precision, scale, packed, text) in cases {
            let decimal = Decimal { precision, scale };
            let mut written = String::new();
            decimal.read_text(&mut Reader(packed), &mut written).unwrap();
            assert_eq!(written, text);
            assert_eq!(
                decimal.read(&mut Reader(packed)).ok(),
                crate::text::decimal(text.as_bytes(), scale as i8)
            );
        }
    }
}
