//! The bounds of a text column, found several times faster than the Parquet writer does.

use arrow::array::{Array, StringArray};
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics, ValueStatistics};

const LONGEST_BOUND_BYTES: usize = 64;

/// Orders like the text, but most comparisons end at the number.
type Keyed<'a> = (u128, &'a str);

pub(crate) fn text_statistics<'a>(arrays: impl Iterator<Item = &'a StringArray>) -> Statistics {
    let (mut bounds, mut nulls): (Option<(Keyed, Keyed)>, _) = (None, 0);
    for array in arrays {
        nulls += array.null_count() as u64;
        let (bytes, offsets) = (array.value_data(), array.value_offsets());
        for row in (0..array.len()).filter(|row| array.is_valid(*row)) {
            let text = array.value(row);
            let value = (prefix(&bytes[offsets[row] as usize..], text.len()), text);
            let (min, max) = bounds.get_or_insert((value, value));
            // Equal prefixes of short texts leave only the length to compare.
            let is_repeat = |bound: &Keyed| {
                bound.0 == value.0 && text.len() <= 16 && bound.1.len() == text.len()
            };
            if value.0 <= min.0 && !is_repeat(min) && value < *min {
                *min = value;
            } else if value.0 >= max.0 && !is_repeat(max) && value > *max {
                *max = value;
            }
        }
    }
    let (min, max) = bounds.map(|(min, max)| (min.1, max.1)).unzip();
    let (lower, upper) = (min.map(|min| shortened(min).to_owned()), max.map(rounded_up));
    let is_exact = |text: Option<&str>| text.is_some_and(|text| text.len() <= LONGEST_BOUND_BYTES);
    let bytes = |text: Option<String>| text.map(|text| ByteArray::from(text.into_bytes()));
    let statistics = ValueStatistics::new(bytes(lower), bytes(upper), None, Some(nulls), false);
    Statistics::ByteArray(
        statistics.with_min_is_exact(is_exact(min)).with_max_is_exact(is_exact(max)),
    )
}

/// The first 16 of `length` bytes as a number. What follows them in `bytes` is masked off.
#[inline]
fn prefix(bytes: &[u8], length: usize) -> u128 {
    let block = bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut block = [0; 16];
        block[..bytes.len()].copy_from_slice(bytes);
        block
    });
    u128::from_be_bytes(block) & !u128::MAX.checked_shr(8 * length.min(16) as u32).unwrap_or(0)
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_BOUND_BYTES)]
}

/// A short text that is not below this one.
fn rounded_up(text: &str) -> String {
    let short = shortened(text);
    let raised = short.char_indices().rev().find_map(|(at, last)| {
        Some(format!("{}{}", &short[..at], char::from_u32(u32::from(last) + 1)?))
    });
    raised.filter(|_| short.len() < text.len()).unwrap_or_else(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_hold_every_text_and_are_exact_for_short_ones() {
        let mut rng = fastrand::Rng::with_seed(1);
        let letters = ['\0', 'a', 'b', 'é', '\u{D7FF}', char::MAX];
        for _ in 0..2000 {
            let (stem, length) = ("a".repeat(rng.usize(..20)), [2, 6, 40][rng.usize(..3)]);
            let mut text =
                || (0..rng.usize(..length)).map(|_| letters[rng.usize(..6)]).collect::<String>();
            let texts: Vec<String> = (0..5).map(|_| stem.clone() + &text()).collect();
            let array: StringArray = texts.iter().map(Some).chain([None]).collect();
            let statistics = text_statistics([&array].into_iter());
            let (min, max) =
                (texts.iter().min().unwrap().as_bytes(), texts.iter().max().unwrap().as_bytes());
            let (lower, upper) =
                (statistics.min_bytes_opt().unwrap(), statistics.max_bytes_opt().unwrap());
            assert!(lower <= min && upper >= max);
            assert!(min.len() > LONGEST_BOUND_BYTES || lower == min);
            assert!(max.len() > LONGEST_BOUND_BYTES || upper == max);
            assert_eq!(statistics.null_count_opt(), Some(1));
        }
    }
}
