//! Reads a file of Avro or Protobuf records.

use std::fs::File;
use std::io::{BufReader, Read};

use lakefeed_formats::RecordFile;

use super::ledger::Entry;
use super::listing::Found;
use super::open;
use super::outbox::Outbox;
use super::reader::{Reader, Stop};
use crate::intake::Place;

impl Reader {
    /// A file that has changed is read again whole, and its rows are replaced by value.
    pub fn read_records(&mut self, file: &Found, outbox: &mut Outbox) -> Result<(), Stop> {
        let entry = Entry::of_whole(File::open(&file.path)?)?;
        let old = self.ledger.get(&file.name).map(|old| (old.offset, old.checksum));
        if old != Some((entry.offset, entry.checksum)) || entry.offset == 0 {
            let content = open::decompressed(File::open(&file.path)?)?;
            // What is appended from now on is not in the checksum, so it is left for next time.
            let limit = if content.is_verbatim { entry.offset } else { u64::MAX };
            let content = BufReader::with_capacity(1 << 18, content.bytes.take(limit));
            let mut records = RecordFile::open(content, file.format)?;
            if old.is_some() {
                self.replace(file, outbox);
            }
            // Until its end is reached, its next reading replaces what this one gave.
            self.record(file, Entry::to_read_again(), outbox);
            let origin = self.origin(file);
            let mut place = Place { name: &file.name, origin: Some(&origin), lines_before: 0 };
            while let Some(block) = records.next_block()? {
                let (first, found) = (outbox.delivery.changes.len(), block.records());
                (self.intake.add_records(&mut outbox.delivery, records.schema(), &found, place))
                    .map_err(Stop::Failed)?;
                place.lines_before += found.len() as u64;
                self.count(first, file, outbox)?;
            }
        }
        self.record(file, entry, outbox);
        Ok(())
    }
}
