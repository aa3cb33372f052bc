//! The parts of a Parquet file that one read needs.

use std::ops::Range;

use bytes::{Buf, Bytes};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};

use crate::data_file::FileMeta;
use crate::lake::Lake;

pub(crate) struct Stretches {
    file_bytes: u64,
    /// Each with its offset, in order.
    stretches: Vec<(u64, Bytes)>,
}

impl Stretches {
    /// A file that is mapped needs no request.
    pub(crate) fn fetch(
        lake: &Lake,
        meta: &FileMeta,
        mapped: &Option<Bytes>,
        ranges: impl Iterator<Item = Range<u64>>,
    ) -> anyhow::Result<Self> {
        let stretches = match mapped {
            Some(bytes) => vec![(0, bytes.clone())],
            None => {
                let ranges: Vec<_> = ranges.collect();
                let fetched = lake.location().get_ranges(&meta.path, ranges.clone())?;
                ranges.iter().map(|range| range.start).zip(fetched).collect()
            }
        };
        Ok(Self { file_bytes: meta.bytes, stretches })
    }

    fn at(&self, start: u64, length: usize) -> Result<Bytes> {
        let (offset, bytes) = self.stretches
            [..self.stretches.partition_point(|(at, _)| *at <= start)]
            .last()
            .filter(|(offset, bytes)| (start - offset) as usize + length <= bytes.len())
            .ok_or_else(|| ParquetError::EOF(format!("no {length} bytes at offset {start}")))?;
        Ok(bytes.slice((start - offset) as usize..))
    }
}

impl Length for Stretches {
    fn len(&self) -> u64 {
        self.file_bytes
    }
}

impl ChunkReader for Stretches {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        Ok(self.at(start, 0)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        Ok(self.at(start, length)?.slice(..length))
    }
}
