//! Files of records: Avro containers, and Protobuf messages each led by its length.

use std::io::{BufRead, Read};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use lakefeed_project::Format;

use crate::RECORD_LIMIT_BYTES;
use crate::avro::container::{Container, MAGIC};

const BLOCK_BYTES: usize = 8 << 20;
const CUT_SHORT: &str = "it ends in the middle of a record";

pub struct RecordFile<R> {
    input: R,
    container: Option<Container>,
    /// Reported after the records that came before it.
    failure: Option<anyhow::Error>,
}

#[derive(Default)]
pub struct Block {
    pub(crate) bytes: Vec<u8>,
    pub(crate) records: Vec<Range<usize>>,
}

impl Block {
    /// The memory that it takes.
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.records[..])
    }

    pub fn records(&self) -> Vec<&[u8]> {
        self.records.iter().map(|range| &self.bytes[range.clone()]).collect()
    }
}

pub fn is_avro_container(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

impl<R: BufRead> RecordFile<R> {
    pub fn open(mut input: R, format: Format) -> Result<Self> {
        let container = (format == Format::Avro).then(|| Container::open(&mut input));
        Ok(Self { container: container.transpose()?, input, failure: None })
    }

    /// The Avro schema that the records were written with.
    pub fn schema(&self) -> Option<&str> {
        self.container.as_ref().map(|container| container.schema.as_str())
    }

    pub fn next_block(&mut self) -> Result<Option<Block>> {
        let mut block = Block::default();
        if self.failure.is_none() {
            self.failure = self.fill(&mut block).err();
        }
        match block.records.is_empty() {
            true => self.failure.take().map_or(Ok(None), Err),
            false => Ok(Some(block)),
        }
    }

    fn fill(&mut self, block: &mut Block) -> Result<()> {
        while block.size() < BLOCK_BYTES && !self.input.fill_buf()?.is_empty() {
            if let Some(container) = &self.container {
                container.read(&mut self.input, block)?;
            } else {
                let (start, length) = (block.bytes.len(), read_varint(&mut self.input)?);
                read_bytes(&mut self.input, length, RECORD_LIMIT_BYTES, &mut block.bytes)?;
                block.records.push(start..block.bytes.len());
            }
        }
        Ok(())
    }
}

pub(crate) fn read_varint(input: &mut impl BufRead) -> Result<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.fill_buf()?.first().context(CUT_SHORT)?;
        input.consume(1);
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    bail!("a length has more than 64 bits")
}

pub(crate) fn read_bytes(
    input: &mut impl BufRead,
    length: u64,
    limit: usize,
    into: &mut Vec<u8>,
) -> Result<()> {
    ensure!(length <= limit as u64, "it gives a length of {length} bytes; the limit is {limit}");
    ensure!(input.take(length).read_to_end(into)? as u64 == length, CUT_SHORT);
    Ok(())
}
