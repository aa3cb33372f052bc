//! Finding rows by key. NULL equals NULL here.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use arrow::array::{Array, ArrayRef, AsArray, make_comparator};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::table::Table;

/// Random, so that nobody can prepare keys that collide.
static SEED: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
/// Stands in for a NULL's value.
const NULL_WORD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Pairs of a row of the keys and a row id, ordered by the former.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    pub probes: Vec<u32>,
    pub ids: Vec<u64>,
}

/// One to one, so equal hashes of a single word mean equal words.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let word = (hash ^ word).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 32).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 29
}

fn fold(hashes: &mut [u64], array: &dyn Array, word: impl Fn(usize) -> u64) {
    let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0);
    for (row, hash) in hashes.iter_mut().enumerate() {
        let is_null = nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        *hash = mix(*hash, if is_null { NULL_WORD } else { word(row) });
    }
}

/// A hash for each row, which holds within this process and for these exact types.
pub fn hash_keys(keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
    hash_with(*SEED, keys, rows)
}

fn hash_with(seed: u64, keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
    let mut hashes = vec![seed; rows];
    let digest = |bytes: &[u8]| xxh3_64_with_seed(bytes, seed);
    for array in keys {
        let data = array.to_data();
        match (array.data_type(), array.data_type().primitive_width()) {
            (DataType::Utf8, _) => {
                let texts = array.as_string::<i32>();
                fold(&mut hashes, array, |row| digest(texts.value(row).as_bytes()));
            }
            (_, Some(4)) => {
                let words = data.buffer::<u32>(0);
                fold(&mut hashes, array, |row| words[row].into());
            }
            (_, Some(8)) => {
                let words = data.buffer::<u64>(0);
                fold(&mut hashes, array, |row| words[row]);
            }
            (DataType::Decimal128(..), _) => {
                let words = data.buffer::<i128>(0);
                fold(&mut hashes, array, |row| {
                    mix(seed, (words[row] >> 64) as u64) ^ words[row] as u64
                });
            }
            (other, _) => {
                let converter = RowConverter::new(vec![SortField::new(other.clone())])?;
                let rows = converter.convert_columns(std::slice::from_ref(array))?;
                fold(&mut hashes, array, |row| digest(rows.row(row).data()));
            }
        }
    }
    Ok(hashes)
}

/// Tells whether a row of `left` equals a row of `right`.
pub fn keys_comparator(
    left: &[ArrayRef],
    right: &[ArrayRef],
) -> Result<impl Fn(usize, usize) -> bool + Send + Sync + use<>> {
    let columns = left.iter().zip(right);
    let columns = columns.map(|(left, right)| make_comparator(left, right, SortOptions::default()));
    let columns = columns.collect::<Result<Vec<_>, _>>()?;
    Ok(move |left, right| columns.iter().all(|compare| compare(left, right).is_eq()))
}

impl Table {
    /// As random as [`SEED`], and the same in every process, so that indexes can be kept.
    fn seed(&self) -> u64 {
        let (high, low) = self.uuid().as_u64_pair();
        mix(high, low)
    }

    /// The hashes by which this table's indexes go.
    pub(crate) fn hash_keys(&self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
        hash_with(self.seed(), keys, rows)
    }

    /// Every live row whose `columns` equal a row of `keys`, which must have the same types.
    /// The first call for a set of columns builds their index.
    pub fn find(&self, columns: &[usize], keys: &[ArrayRef]) -> Result<Matches> {
        Ok(self.search(columns, keys, false)?.0)
    }

    /// For each row of `keys`, one live row that has that key. Quicker than [`Self::find`].
    pub fn find_one(&self, columns: &[usize], keys: &[ArrayRef]) -> Result<Vec<Option<u64>>> {
        let matches = match self.search(columns, keys, true)? {
            (matches, false) => matches,
            (_, true) => self.find(columns, keys)?,
        };
        let mut ids = vec![None; keys[0].len()];
        for (probe, id) in matches.probes.iter().zip(matches.ids) {
            ids[*probe as usize] = Some(id);
        }
        Ok(ids)
    }

    /// Also says whether some candidate had the hash but not the key.
    fn search(
        &self,
        columns: &[usize],
        keys: &[ArrayRef],
        one_each: bool,
    ) -> Result<(Matches, bool)> {
        let wanted: Vec<_> = columns.iter().map(|column| self.wanted(*column)).collect();
        let types = wanted.iter().map(|(_, data_type)| data_type);
        ensure!(
            !keys.is_empty() && types.eq(keys.iter().map(|key| key.data_type())),
            "the keys do not have the types of the columns searched in {}",
            self.name()
        );
        let one_word =
            matches!(keys, [key] if matches!(key.data_type().primitive_width(), Some(4 | 8)));
        if !one_word {
            self.mark_hot(columns);
        }
        if self.live.is_empty() || keys[0].is_empty() {
            return Ok((Matches::default(), false));
        }

        let hashes = self.hash_keys(keys, keys[0].len())?;
        let index = self.identity.indexes.lock().entry(wanted).or_default().clone();
        let matches = index.find(self, columns, &hashes, one_each)?;
        if matches.ids.is_empty() || one_word && !hashes.contains(&mix(self.seed(), NULL_WORD)) {
            return Ok((matches, false));
        }

        let equal = keys_comparator(keys, self.take(&matches.ids, columns)?.columns())?;
        let candidates = matches.probes.iter().zip(&matches.ids).enumerate();
        let (probes, ids): (Vec<u32>, Vec<u64>) = candidates
            .filter(|(row, (probe, _))| equal(**probe as usize, *row))
            .map(|(_, (probe, id))| (*probe, *id))
            .unzip();
        let collided = ids.len() < matches.ids.len();
        Ok((Matches { probes, ids }, collided))
    }
}
