//! Reads a Parquet file.

use std::fs::File;

use anyhow::Context;
use lakefeed_formats::read_parquet;

use super::ledger::Entry;
use super::listing::Found;
use super::outbox::Outbox;
use super::reader::{Reader, Stop};
use crate::intake::Place;

impl Reader {
    /// Parquet cannot grow, so it becomes visible whole.
    pub fn read_parquet(
        &mut self,
        file: &Found,
        handle: File,
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        let entry = Entry::of_whole(&handle)?;
        let old = self.ledger.get(&file.name).map(|old| (old.offset, old.checksum));
        if old != Some((entry.offset, entry.checksum)) || entry.offset == 0 {
            let batches = read_parquet(handle).context("it is not a complete Parquet file")?;
            let mut batches = batches.peekable();
            if let Some(Ok(first)) = batches.peek() {
                self.intake.try_batch(first)?;
            }
            if old.is_some() {
                self.replace(file, outbox);
            }
            let origin = self.origin(file);
            let place = Place { name: &file.name, origin: Some(&origin), lines_before: 0 };
            for batch in batches {
                let batch = batch?;
                self.intake.add_batches(
                    &mut outbox.delivery,
                    std::slice::from_ref(&batch),
                    place,
                )?;
                outbox.bytes += batch.get_array_memory_size();
                if outbox.bytes >= self.start.delivery_bytes {
                    self.hand_over(Some(file), None, outbox).map_err(Stop::Failed)?;
                }
            }
        }
        self.record(file, entry, outbox);
        Ok(())
    }
}
