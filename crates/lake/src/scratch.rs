//! Memory for caches: the heap up to a budget, and beyond it unnamed mapped files, which the
//! system can evict and which vanish with the process.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use arrow::array::{Array, ArrayData, ArrayRef, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use bytes::Bytes;
use memmap2::{Mmap, MmapMut};

const ALIGNMENT: usize = 64;
/// Below this a mapping costs more than it saves.
const SMALL_BYTES: usize = 32 << 10;

pub(crate) struct Scratch {
    folder: PathBuf,
    free_bytes: Arc<AtomicUsize>,
}

/// A share of the budget, given back on drop.
pub(crate) struct Lease {
    bytes: usize,
    free_bytes: Arc<AtomicUsize>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.free_bytes.fetch_add(self.bytes, Ordering::Relaxed);
    }
}

pub(crate) fn map_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: neither the lake's objects nor scratch files are ever changed in place.
    unsafe { Mmap::map(file) }.map(Bytes::from_owner)
}

impl Scratch {
    pub(crate) fn new(folder: PathBuf, budget_bytes: usize) -> Self {
        Self { folder, free_bytes: Arc::new(AtomicUsize::new(budget_bytes)) }
    }

    fn lease(&self, bytes: usize) -> Option<Lease> {
        self.free_bytes
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(bytes))
            .ok()
            .map(|_| Lease { bytes, free_bytes: self.free_bytes.clone() })
    }

    fn file(&self, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<File> {
        let create = || -> io::Result<File> {
            std::fs::create_dir_all(&self.folder)?;
            let mut file = BufWriter::new(tempfile::tempfile_in(&self.folder)?);
            fill(&mut file)?;
            Ok(file.into_inner()?)
        };
        create().with_context(|| format!("cannot write to the cache in {}", self.folder.display()))
    }

    pub(crate) fn keep_array(&self, array: ArrayRef) -> Result<(ArrayRef, Option<Lease>)> {
        let bytes = array.get_buffer_memory_size();
        let lease = self.lease(bytes);
        if lease.is_some() || bytes <= SMALL_BYTES {
            return Ok((array, lease));
        }
        let data = array.to_data();
        let file = self.file(|file| {
            map_buffers(&data, &mut |buffer| {
                let padding = buffer.len().next_multiple_of(ALIGNMENT) - buffer.len();
                file.write_all(buffer)?;
                file.write_all(&[0; ALIGNMENT][..padding]).map(|()| buffer.clone())
            })
            .map(drop)
        })?;
        let (mapped, mut offset) = (Buffer::from(map_file(&file)?), 0);
        let data = map_buffers(&data, &mut |buffer| {
            let copy = mapped.slice_with_length(offset, buffer.len());
            offset += buffer.len().next_multiple_of(ALIGNMENT);
            Ok(copy)
        })?;
        Ok((make_array(data), None))
    }

    /// Zeroed pairs of words.
    pub(crate) fn pairs(&self, count: usize) -> Result<Pairs> {
        let bytes = count * size_of::<[u64; 2]>();
        let lease = self.lease(bytes);
        let map = if lease.is_some() || bytes <= SMALL_BYTES {
            let map = MmapMut::map_anon(bytes)?;
            // Scattered probes are bound by address translation.
            #[cfg(target_os = "linux")]
            map.advise(memmap2::Advice::HugePage).ok();
            map
        } else {
            // Written out, since a full disk under a sparse mapping would kill the process.
            let zeros = |file: &mut BufWriter<File>| {
                io::copy(&mut io::Read::take(io::repeat(0), bytes as u64), file).map(drop)
            };
            // SAFETY: the file has no name, so nothing else can reach it.
            unsafe { MmapMut::map_mut(&self.file(zeros)?) }?
        };
        Ok(Pairs { map, count, _lease: lease })
    }
}

/// Rebuilds an array on buffers that hold the same bytes.
fn map_buffers(
    data: &ArrayData,
    copy: &mut dyn FnMut(&Buffer) -> io::Result<Buffer>,
) -> io::Result<ArrayData> {
    let nulls = data.nulls().map(|nulls| {
        let bits = BooleanBuffer::new(copy(nulls.buffer())?, nulls.offset(), nulls.len());
        io::Result::Ok(NullBuffer::new(bits))
    });
    let builder = data.clone().into_builder().nulls(nulls.transpose()?);
    let buffers = data.buffers().iter().map(&mut *copy).collect::<io::Result<_>>()?;
    let children = data.child_data().iter().map(|child| map_buffers(child, copy));
    let builder = builder.buffers(buffers).child_data(children.collect::<io::Result<_>>()?);
    // SAFETY: each buffer is an aligned copy of one from a valid array.
    Ok(unsafe { builder.build_unchecked() })
}

pub(crate) struct Pairs {
    map: MmapMut,
    count: usize,
    _lease: Option<Lease>,
}

impl Deref for Pairs {
    type Target = [[u64; 2]];

    #[inline]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the mapping is page-aligned and holds `count` pairs; any bits are a valid pair.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.count) }
    }
}

impl DerefMut for Pairs {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().cast(), self.count) }
    }
}
