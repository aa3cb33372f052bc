//! Reading the primitives that Avro and Protobuf share.

/// Why one message cannot be read. Boxed, so that results on the hot path stay small.
#[derive(Debug)]
pub(crate) struct Fault(Box<Detail>);

#[derive(Debug)]
struct Detail {
    reason: String,
    field: Option<String>,
}

pub(crate) type Read<T> = Result<T, Fault>;

impl Fault {
    #[cold]
    pub fn new(reason: impl Into<String>) -> Self {
        Self(Box::new(Detail { reason: reason.into(), field: None }))
    }

    /// Names the column that encloses the fault.
    #[cold]
    pub fn within(mut self, column: &str) -> Self {
        self.0.field = Some(match self.0.field {
            Some(inner) => format!("{column}.{inner}"),
            None => column.into(),
        });
        self
    }

    pub fn field(&self) -> Option<String> {
        self.0.field.clone()
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.0.field {
            Some(field) => write!(f, "field `{field}`: {}", self.0.reason),
            None => f.write_str(&self.0.reason),
        }
    }
}

impl std::error::Error for Fault {}

/// The deepest nesting of a schema or a value.
pub(crate) const DEEPEST_NESTING: usize = 30;

/// About 250,000 years on either side of 1970. No calendar library can print what lies beyond.
pub(crate) const FARTHEST_DAYS: u64 = 91_000_000;

#[cold]
fn cut_short() -> Fault {
    Fault::new("the message ends in the middle of a value")
}

#[inline]
pub(crate) fn take<'a>(input: &mut &'a [u8], length: usize) -> Read<&'a [u8]> {
    input.split_off(..length).ok_or_else(cut_short)
}

#[inline]
pub(crate) fn array<const N: usize>(input: &mut &[u8]) -> Read<[u8; N]> {
    let (bytes, rest) = input.split_first_chunk().ok_or_else(cut_short)?;
    *input = rest;
    Ok(*bytes)
}

#[inline]
pub(crate) fn varint(input: &mut &[u8]) -> Read<u64> {
    match input.split_first() {
        Some((&byte, rest)) if byte < 0x80 => {
            *input = rest;
            Ok(byte.into())
        }
        _ => long_varint(input),
    }
}

fn long_varint(input: &mut &[u8]) -> Read<u64> {
    let mut value = 0;
    for (index, &byte) in input.iter().enumerate() {
        if index == 9 && byte > 1 {
            return Err(Fault::new("an integer has more than 64 bits"));
        }
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *input = &input[index + 1..];
            return Ok(value);
        }
    }
    Err(cut_short())
}

#[inline]
pub(crate) fn zigzag(input: &mut &[u8]) -> Read<i64> {
    varint(input).map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
}

/// A big-endian two's complement integer, as decimals are written.
pub(crate) fn unscaled(bytes: &[u8]) -> Read<i128> {
    let sign = if bytes.first().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
    bytes
        .iter()
        .try_fold(sign, |value: i128, &byte| Some(value.checked_mul(256)? | i128::from(byte)))
        .ok_or_else(|| Fault::new("the decimal has more than 38 digits"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_read_to_both_ends_of_their_range() {
        let mut lowest = [0xff; 10];
        lowest[9] = 1;
        assert_eq!(zigzag(&mut &lowest[..]).unwrap(), i64::MIN);
        lowest[0] = 0xfe;
        assert_eq!(zigzag(&mut &lowest[..]).unwrap(), i64::MAX);
        assert!(varint(&mut &[0xff; 11][..]).is_err());
        assert!(varint(&mut &[0x80][..]).is_err());
    }

    #[test]
    fn decimals_keep_their_sign_at_any_padding() {
        assert_eq!(unscaled(&[0xff, 0x38]).unwrap(), -200);
        assert_eq!(unscaled(&[0x00, 0xc8]).unwrap(), 200);
        assert_eq!(unscaled(&[0xff; 20]).unwrap(), -1);
        assert!(unscaled(&[0x01; 17]).is_err());
    }
}
