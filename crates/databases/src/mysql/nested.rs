//! Events that do not come straight from the connection, in memory that their number does not affect.

use std::io::{BufRead, BufReader, BufWriter, Cursor, Read, Seek, SeekFrom, Write};

use anyhow::{Result, bail, ensure};
use tempfile::SpooledTempFile;

use super::event::Event;
use super::reader::Reader;

const HEADER_BYTES: usize = 19;
/// Held events beyond this wait in a file.
const HELD_IN_MEMORY_BYTES: usize = 256 << 10;

/// Events that wait for their transaction's outcome.
pub struct Held {
    events: BufWriter<SpooledTempFile>,
    bytes: u64,
    savepoints: Vec<(String, u64)>,
}

impl Default for Held {
    fn default() -> Self {
        let events = BufWriter::new(SpooledTempFile::new(HELD_IN_MEMORY_BYTES));
        Self { events, bytes: 0, savepoints: Vec::new() }
    }
}

impl Held {
    pub fn push(&mut self, event: &Event) -> Result<()> {
        let size = u32::try_from(HEADER_BYTES + event.body.len())?;
        let mut header = [0; HEADER_BYTES];
        header[4] = event.kind;
        header[9..13].copy_from_slice(&size.to_le_bytes());
        self.bytes += u64::from(size);
        self.events.write_all(&header)?;
        Ok(self.events.write_all(event.body)?)
    }

    pub fn mark(&mut self, savepoint: String) {
        self.savepoints.push((savepoint, self.bytes));
    }

    /// Drops the events since a savepoint, and says whether there is one of this name. One that
    /// was not logged lies before them all.
    pub fn roll_back_to(&mut self, savepoint: &str) -> Result<bool> {
        let index = self.savepoints.iter().rposition(|(name, _)| name == savepoint);
        self.bytes = index.map_or(0, |index| self.savepoints[index].1);
        self.savepoints.truncate(index.map_or(0, |index| index + 1));
        self.events.seek(SeekFrom::Start(self.bytes))?;
        self.events.get_mut().set_len(self.bytes)?;
        Ok(index.is_some())
    }

    pub fn into_nested(self) -> Result<Nested> {
        let mut events = self.events.into_inner()?;
        events.rewind()?;
        Ok(Nested(Box::new(BufReader::new(events))))
    }
}

/// Events that come from a compressed transaction or from a held one, read one at a time.
pub struct Nested(Box<dyn BufRead + Send + Sync>);

impl Nested {
    pub fn from_payload(body: &[u8]) -> Result<Self> {
        const COMPRESSION: usize = 2;
        const ZSTD: usize = 0;
        const NONE: usize = 255;
        let (mut reader, mut compression) = (Reader(body), NONE);
        while let field @ 1.. = reader.packed()? {
            let mut value = Reader(reader.packed_bytes()?);
            if field == COMPRESSION {
                compression = value.packed()?;
            }
        }
        let payload = Cursor::new(reader.0.to_vec());
        Ok(Self(match compression {
            ZSTD => Box::new(BufReader::new(zstd::Decoder::with_buffer(payload)?)),
            NONE => Box::new(payload),
            other => bail!("a transaction has the unknown compression {other}"),
        }))
    }

    pub fn is_finished(&mut self) -> Result<bool> {
        Ok(self.0.fill_buf()?.is_empty())
    }

    pub fn next<'a>(&mut self, buffer: &'a mut Vec<u8>) -> Result<Event<'a>> {
        buffer.resize(HEADER_BYTES, 0);
        self.0.read_exact(buffer)?;
        let body_bytes = Reader(buffer).at(9)?.uint(4)?.saturating_sub(HEADER_BYTES as u64);
        let read = self.0.by_ref().take(body_bytes).read_to_end(buffer)?;
        ensure!(read as u64 == body_bytes, "an event inside a transaction is cut short");
        Event::parse(buffer)
    }
}
