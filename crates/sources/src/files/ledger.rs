//! What is remembered of each file.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{DeadLetter, SourceState};

const PREFIX: &str = "file:";
/// The context of a dead letter that stands for more than it holds.
pub(super) const WHOLE_FILE: &str = "file";

/// Differs after any write, even one that keeps the size and sets the old modification time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub size: u64,
    pub inode: u64,
    pub changed_nanos: i64,
    /// Tells the file from a later one that is given its inode. Not every file system has it.
    created_nanos: Option<u64>,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let changed_nanos =
            file.ctime().wrapping_mul(1_000_000_000).wrapping_add(file.ctime_nsec());
        let created = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let created_nanos = created.map(|since| since.as_nanos() as u64);
        Self { size: file.len(), inode: file.ino(), changed_nanos, created_nanos }
    }

    /// The same for all versions and names of one file.
    pub fn identity(&self) -> (u64, Option<u64>) {
        (self.inode, self.created_nanos)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    /// The version of the file that was last read, and whether to its end.
    pub stamp: Option<Stamp>,
    pub is_complete: bool,
    /// What its rows are known by, if a rename has made that differ from its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// The bytes that were read. In a text file they are counted after decompression.
    pub offset: u64,
    pub checksum: u32,
    pub lines: u64,
    /// The bytes by which its layout was judged.
    pub sample: usize,
    pub ending: Ending,
}

/// What more bytes in the file would mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ending {
    /// More records.
    #[default]
    Closed,
    /// Unless they start with a line end, the last record was cut off when it was read.
    Open,
    /// It could not be read, so any change is a reason to start over.
    Broken,
}

impl Entry {
    pub fn load(state: &SourceState) -> Result<HashMap<String, Self>> {
        let files =
            state.iter().filter_map(|(key, entry)| Some((key.strip_prefix(PREFIX)?, entry)));
        let entries = files.map(|(name, entry)| {
            let entry = Self::deserialize(entry);
            Ok((name.into(), entry.with_context(|| format!("the record of {name} is damaged"))?))
        });
        entries.collect()
    }

    pub fn stored_as(&self, name: &str) -> (String, Option<Value>) {
        (format!("{PREFIX}{name}"), Some(json!(self)))
    }

    /// The entry of a file that was read whole.
    pub fn of_whole(content: impl Read) -> io::Result<Self> {
        let mut entry = Self { is_complete: true, ..Self::default() };
        let mut bytes = BufReader::with_capacity(1 << 18, content);
        while let chunk @ [_, ..] = bytes.fill_buf()? {
            entry.advance(chunk);
            let len = chunk.len();
            bytes.consume(len);
        }
        Ok(entry)
    }

    pub fn origin<'a>(&'a self, name: &'a str) -> &'a str {
        self.origin.as_deref().unwrap_or(name)
    }

    pub fn to_read_again() -> Self {
        Self { ending: Ending::Broken, ..Self::default() }
    }

    pub fn is_about_file(letter: &DeadLetter) -> bool {
        letter.context.as_deref() == Some(WHOLE_FILE)
    }

    pub fn advance(&mut self, bytes: &[u8]) {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.checksum);
        checksum.update(bytes);
        self.checksum = checksum.finalize();
        self.offset += bytes.len() as u64;
    }
}
