//! The objects of the log: a JSON header, and a body of row ids and Arrow batches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::Schema;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::{Buf, BufMut, Bytes};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use crate::data_file::FileMeta;
use crate::iceberg::Published;
use crate::ids::IdSet;
use crate::shape::Shape;
use crate::snapshot::{StateChange, StateMap};

const MAGIC: &[u8; 8] = b"LAKEFEED";
const FORMAT_VERSION: u32 = 1;
/// The header's length and checksum, the body's checksum, the format version and the magic.
const TRAILER_BYTES: usize = 4 + 8 + 8 + 4 + MAGIC.len();
pub(crate) const LOG_FOLDER: &str = "log";

pub(crate) fn log_path(number: u64) -> String {
    format!("{LOG_FOLDER}/{number:020}")
}

/// What a snapshot says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub snapshot_id: u64,
    /// Tells our own commit from another writer's after a lost reply.
    pub commit_id: Uuid,
    /// Never earlier than that of the snapshot before.
    pub created_at: DateTime<Utc>,
    pub kind: RecordKind,
    /// The tables that it flushed or changed. A change makes this snapshot the table's version.
    pub tables: BTreeMap<String, TableSummary>,
    /// Whatever the writer's caller recorded.
    pub note: Value,
    /// Covers the log object, and through it each data file that it names.
    #[serde(skip)]
    pub checksum: u64,
}

impl Record {
    pub(crate) fn new(snapshot_id: u64, created_at: DateTime<Utc>, kind: RecordKind) -> Self {
        let (commit_id, tables) = (Uuid::new_v4(), BTreeMap::new());
        Self { snapshot_id, commit_id, created_at, kind, tables, note: Value::Null, checksum: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordKind {
    Commit,
    /// Changes no rows.
    Flush,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableSummary {
    pub added: u64,
    pub removed: u64,
    pub rows: u64,
}

/// A stretch of the body.
pub(crate) type Blob = Range<usize>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub record: Record,
    /// The newest flush, which may be this object.
    pub flush: u64,
    pub content: Content,
}

impl Header {
    /// For a flush, the snapshot that it wrote out.
    pub(crate) fn flushed_snapshot(&self) -> u64 {
        match &self.content {
            Content::Flush(checkpoint) => checkpoint.snapshot,
            Content::Commit { .. } => self.record.snapshot_id,
        }
    }

    /// The objects that it names, each with its checksum if it has one.
    pub(crate) fn objects(&self) -> Vec<(String, Option<u64>)> {
        let (tables, published) = match &self.content {
            Content::Commit { tables, .. } => (tables, None),
            Content::Flush(checkpoint) => (&checkpoint.tables, Some(&checkpoint.published)),
        };
        let files = tables.iter().flat_map(|table| &table.files);
        let published = published.into_iter().flatten();
        files
            .map(|file| (file.path.clone(), Some(file.checksum)))
            .chain(published.flat_map(|(table, published)| published.objects(table)))
            .collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Content {
    Commit { tables: Vec<TableEntry>, dropped: Vec<String>, state: Vec<StateChange> },
    Flush(Box<Checkpoint>),
}

/// The whole lake as it was at an earlier snapshot, with every row in files.
#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub snapshot: u64,
    pub created_at: DateTime<Utc>,
    pub owner: Owner,
    pub tables: Vec<TableEntry>,
    pub state: BTreeMap<String, Arc<StateMap>>,
    pub published: BTreeMap<String, Arc<Published>>,
    /// Dropped tables whose Iceberg metadata has to go.
    pub withdrawn: Vec<String>,
}

/// Tells a lake from its copies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub lake_id: Uuid,
    pub url: String,
}

/// A change to a table; in a checkpoint, from nothing.
#[derive(Serialize, Deserialize)]
pub(crate) struct TableEntry {
    pub name: String,
    pub uuid: Uuid,
    pub version: u64,
    /// If it differs from the table's, the earlier files and tail are gone.
    pub generation: u64,
    pub next_id: u64,
    /// If it changed.
    pub shape: Option<Arc<Shape>>,
    pub files: Vec<FileMeta>,
    pub added: Blob,
    pub removed: Blob,
    /// An Arrow stream, and the first id of each of its batches.
    pub rows: Option<(Blob, Vec<u64>)>,
}

#[derive(Default)]
pub(crate) struct BodyWriter(Vec<u8>);

impl BodyWriter {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub(crate) fn ids(&mut self, ids: &IdSet) -> Blob {
        let start = self.0.len();
        ids.encode(&mut self.0);
        start..self.0.len()
    }

    pub(crate) fn batches(&mut self, schema: &Schema, batches: &[RecordBatch]) -> Result<Blob> {
        // Aligned, so that readers use the mapped object without a copy.
        let start = self.0.len().next_multiple_of(64);
        self.0.resize(start, 0);
        let mut stream = StreamWriter::try_new(&mut self.0, schema)?;
        batches.iter().try_for_each(|batch| stream.write(batch))?;
        stream.finish()?;
        Ok(start..self.0.len())
    }

    /// The whole object.
    pub(crate) fn seal(self, header: &Header) -> Result<Bytes> {
        let mut bytes = self.0;
        let (body_bytes, body_checksum) = (bytes.len(), xxh3_64(&bytes));
        serde_json::to_writer(&mut bytes, header)?;
        let header_bytes = u32::try_from(bytes.len() - body_bytes)?;
        bytes.put_u64_le(body_checksum);
        let checksum = xxh3_64(&bytes[body_bytes..]);
        bytes.put_u64_le(checksum);
        bytes.put_u32_le(header_bytes);
        bytes.put_u32_le(FORMAT_VERSION);
        bytes.put_slice(MAGIC);
        Ok(bytes.into())
    }
}

/// A log object whose header has been checked.
pub(crate) struct Entry {
    pub header: Header,
    body: Bytes,
    body_checksum: u64,
}

/// A body that has been checked.
pub(crate) struct Body(Bytes);

impl Entry {
    pub(crate) fn decode(bytes: Bytes) -> Result<Self> {
        let header_end = bytes.len().checked_sub(TRAILER_BYTES).filter(|_| bytes.ends_with(MAGIC));
        let header_end = header_end.context("it is cut short, or is no log object")?;
        let mut trailer = &bytes[header_end..];
        let (body_checksum, checksum) = (trailer.get_u64_le(), trailer.get_u64_le());
        let (header_bytes, version) = (trailer.get_u32_le() as usize, trailer.get_u32_le());
        ensure!(
            version == FORMAT_VERSION,
            "it has format version {version}, and this Lakefeed reads version {FORMAT_VERSION}"
        );
        let start = header_end.checked_sub(header_bytes).context("it is cut short")?;
        ensure!(xxh3_64(&bytes[start..header_end + 8]) == checksum, "its checksum is wrong");
        let mut header: Header = serde_json::from_slice(&bytes[start..header_end])?;
        header.record.checksum = checksum;
        Ok(Self { header, body: bytes.slice(..start), body_checksum })
    }

    pub(crate) fn body(&self) -> Result<Body> {
        ensure!(xxh3_64(&self.body) == self.body_checksum, "its checksum is wrong");
        Ok(Body(self.body.clone()))
    }
}

impl Body {
    fn blob(&self, blob: &Blob) -> Result<Bytes> {
        Ok(self.0.slice_ref(self.0.get(blob.clone()).context("its body is cut short")?))
    }

    pub(crate) fn ids(&self, blob: &Blob) -> Result<IdSet> {
        IdSet::decode(&self.blob(blob)?)
    }

    pub(crate) fn batches(&self, blob: &Blob) -> Result<Vec<RecordBatch>> {
        let (mut bytes, mut decoder) = (Buffer::from(self.blob(blob)?), StreamDecoder::new());
        let mut batches = Vec::new();
        while !bytes.is_empty() {
            batches.extend(decoder.decode(&mut bytes)?);
        }
        Ok(batches)
    }
}
