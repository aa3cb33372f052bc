//! Older entries of an index: an immutable file, sorted by hash and mapped into memory.
//!
//! It holds the entries (hash, id), then a directory, then the set of its ids. The directory has a
//! bucket for every few entries: where they start, and a small Bloom filter of their hashes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::buffer::{Buffer, ScalarBuffer};
use arrow::datatypes::ToByteSlice;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tempfile::TempPath;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::table::prefetch;
use crate::ids::IdSet;
use crate::scratch::{Scratch, map_file};

/// Keeps a merge short, and positions within 32 bits.
pub(super) const MAX_ENTRIES: u64 = 1 << 28;
const BUCKET_ENTRIES: usize = 4;
/// Whole huge pages, which the page cache can then map as such.
const WRITE_BYTES: usize = 2 << 20;

/// What it takes to open a run again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Label {
    pub name: Uuid,
    entries: usize,
    checksum: u64,
}

pub(super) struct Run {
    pub label: Label,
    pub ids: IdSet,
    entries: ScalarBuffer<u64>,
    /// A position in the low half and the filter in the high one. The last marks the end.
    buckets: ScalarBuffer<u64>,
    /// The name under which it was written, if it may be kept.
    pub draft_path: Option<TempPath>,
}

fn bucket_count(entries: usize) -> usize {
    entries / BUCKET_ENTRIES + 1
}

#[inline]
fn bucket_of(hash: u64, buckets: usize) -> usize {
    ((u128::from(hash) * buckets as u128) >> 64) as usize
}

#[inline]
fn filter_of(hash: u64) -> u64 {
    (1 << (hash & 31) | 1 << (hash >> 5 & 31)) << 32
}

/// Words that go to one stretch of a file.
struct Section<'a> {
    file: &'a File,
    offset: usize,
    words: Vec<u64>,
}

impl<'a> Section<'a> {
    fn new(file: &'a File, offset: usize, words: usize) -> Self {
        Self { file, offset, words: Vec::with_capacity(words.min(WRITE_BYTES / 8)) }
    }

    #[inline]
    fn push(&mut self, word: u64) -> Result<()> {
        self.words.push(word);
        if (self.offset + self.words.len() * 8).is_multiple_of(WRITE_BYTES) {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write_all_at(self.words.to_byte_slice(), self.offset as u64)?;
        self.offset += self.words.len() * 8;
        self.words.clear();
        Ok(())
    }
}

/// Takes entries in the order of their hashes.
pub(super) struct RunWriter<'a> {
    entries: Section<'a>,
    directory: Section<'a>,
    written: u64,
    buckets: usize,
    bucket: usize,
    open_bucket: u64,
}

impl RunWriter<'_> {
    #[inline]
    pub(super) fn push(&mut self, hash: u64, id: u64) -> Result<()> {
        self.close_buckets_before(bucket_of(hash, self.buckets))?;
        self.open_bucket |= filter_of(hash);
        self.written += 1;
        self.entries.push(hash)?;
        self.entries.push(id)
    }

    #[inline]
    fn close_buckets_before(&mut self, bucket: usize) -> Result<()> {
        while self.bucket < bucket {
            self.directory.push(std::mem::replace(&mut self.open_bucket, self.written))?;
            self.bucket += 1;
        }
        Ok(())
    }
}

impl Run {
    /// `fill` must give exactly one entry for each of the ids.
    pub(super) fn write(
        scratch: &Scratch,
        ids: &IdSet,
        fill: impl FnOnce(&mut RunWriter) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let entries = ids.len() as usize;
        let buckets = bucket_count(entries);
        let (file, draft_path) = scratch.run_file()?;
        let mut writer = RunWriter {
            entries: Section::new(&file, 0, entries * 2),
            directory: Section::new(&file, entries * 16, buckets + 1),
            written: 0,
            buckets,
            bucket: 0,
            open_bucket: 0,
        };
        fill(&mut writer)?;
        ensure!(writer.written == entries as u64, "an index lost track of its rows; this is a bug");
        writer.close_buckets_before(buckets + 1)?;
        writer.entries.flush()?;
        writer.directory.flush()?;
        let mut encoded = Vec::new();
        ids.encode(&mut encoded);
        file.write_all_at(&encoded, writer.directory.offset as u64)?;

        let bytes = Buffer::from(map_file(&file)?);
        let label = Label { name: Uuid::new_v4(), entries, checksum: xxh3_64(&bytes) };
        Ok(Arc::new(Self { draft_path, ..Self::over(label, &bytes, ids.clone()) }))
    }

    /// The entries of several runs whose ids are among `kept`.
    pub(super) fn merge(scratch: &Scratch, runs: &[Arc<Self>], kept: &IdSet) -> Result<Arc<Self>> {
        Self::write(scratch, kept, |writer| {
            let entries = runs.iter().map(|run| run.entries().iter());
            let merged = entries.kmerge_by(|a, b| a[0] < b[0]);
            merged.filter(|[_, id]| kept.contains(*id)).try_for_each(|[h, id]| writer.push(*h, *id))
        })
    }

    /// Reads the whole file, since nothing synced it.
    pub(super) fn open(folder: &Path, label: Label) -> Result<Arc<Self>> {
        let bytes = Buffer::from(map_file(&File::open(label.path(folder))?)?);
        let ids_at = label.entries * 16 + (bucket_count(label.entries) + 1) * 8;
        ensure!(bytes.len() >= ids_at && xxh3_64(&bytes) == label.checksum, "it is damaged");
        Ok(Arc::new(Self::over(label, &bytes, IdSet::decode(&bytes[ids_at..])?)))
    }

    fn over(label: Label, bytes: &Buffer, ids: IdSet) -> Self {
        let words = label.entries * 2;
        let entries = ScalarBuffer::new(bytes.clone(), 0, words);
        let buckets = ScalarBuffer::new(bytes.clone(), words, bucket_count(label.entries) + 1);
        Self { label, ids, entries, buckets, draft_path: None }
    }

    #[inline]
    pub(super) fn entries(&self) -> &[[u64; 2]] {
        self.entries.as_chunks().0
    }

    #[inline]
    fn bucket(&self, hash: u64) -> usize {
        bucket_of(hash, self.buckets.len() - 1)
    }

    /// The positions of the entries that may have the hash.
    #[inline]
    fn candidates(&self, hash: u64) -> Range<usize> {
        let (bucket, filter) = (self.bucket(hash), filter_of(hash));
        let start = self.buckets[bucket] as u32 as usize;
        let passes = self.buckets[bucket] & filter == filter;
        start..if passes { self.buckets[bucket + 1] as u32 as usize } else { start }
    }

    #[inline]
    fn narrow(&self, candidates: Range<usize>, hash: u64) -> Range<usize> {
        let entries = &self.entries()[candidates.clone()];
        let start = entries.partition_point(|[other, _]| *other < hash);
        let length = entries[start..].partition_point(|[other, _]| *other == hash);
        candidates.start + start..candidates.start + start + length
    }

    /// Gives each of the probes whose hash is here, with the positions of its entries. It goes over
    /// them step by step, so that their waits for memory overlap.
    pub(super) fn search(
        &self,
        hashes: &[u64],
        probes: &[u32],
        mut found: impl FnMut(u32, Range<usize>),
    ) {
        let hash = |probe: &u32| hashes[*probe as usize];
        probes.iter().for_each(|probe| prefetch(&self.buckets[self.bucket(hash(probe))]));
        let mut passed = Vec::with_capacity(probes.len());
        for probe in probes {
            let candidates = self.candidates(hash(probe));
            if !candidates.is_empty() {
                prefetch(&self.entries()[candidates.start]);
                prefetch(&self.entries()[candidates.end - 1]);
                passed.push((probe, candidates));
            }
        }
        for (probe, candidates) in passed {
            let positions = self.narrow(candidates, hash(probe));
            if !positions.is_empty() {
                found(*probe, positions);
            }
        }
    }
}

impl Label {
    pub(super) fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}.run", self.name.simple()))
    }
}
