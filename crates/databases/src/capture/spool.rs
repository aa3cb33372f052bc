//! Keeps the log's changes to tables that are being copied, until their copy is ready for them.

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;

use super::TableId;
use crate::driver::Position;
use crate::rows::Batch;

pub enum Spooled {
    Rows(Batch),
    Truncate,
    /// A change that only another copy can follow.
    Break,
}

pub struct Entry<P> {
    pub table: TableId,
    pub change: Spooled,
    /// Where its transaction began, if the copy's position was not yet known.
    start: Option<P>,
    /// Where its columns are, if they went to the file.
    offset: Option<u64>,
}

pub struct Spool<P> {
    entries: Vec<Entry<P>>,
    room_bytes: usize,
    folder: PathBuf,
    file: Option<File>,
}

impl<P: Position> Spool<P> {
    pub fn new(folder: PathBuf, room_bytes: usize) -> Self {
        Self { entries: Vec::new(), room_bytes, folder, file: None }
    }

    pub fn push(&mut self, table: TableId, mut change: Spooled, start: Option<P>) -> Result<()> {
        let mut offset = None;
        if let Spooled::Rows(batch) = &mut change {
            let bytes = batch.columns.iter().map(|column| column.get_array_memory_size()).sum();
            match self.room_bytes.checked_sub(bytes) {
                Some(room) => self.room_bytes = room,
                None => {
                    let written = self.write(std::mem::take(&mut batch.columns));
                    let context = || format!("cannot keep changes in {}", self.folder.display());
                    offset = Some(written.with_context(context)?);
                }
            }
        }
        self.entries.push(Entry { table, change, start, offset });
        Ok(())
    }

    fn write(&mut self, columns: Vec<ArrayRef>) -> Result<u64> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => {
                std::fs::create_dir_all(&self.folder)?;
                empty.insert(tempfile::tempfile_in(&self.folder)?)
            }
        };
        let offset = file.seek(SeekFrom::End(0))?;
        let rows = RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?;
        let mut writer = StreamWriter::try_new(BufWriter::new(file), &rows.schema())?;
        writer.write(&rows)?;
        writer.into_inner()?.into_inner().map_err(|error| error.into_error())?;
        Ok(offset)
    }

    /// Forgets what a copy at this position holds already.
    pub fn drop_before(&mut self, position: &P) {
        self.entries
            .retain(|entry| entry.start.as_ref().is_none_or(|start| start.reached(position)));
    }

    /// Removes one table's entries, in order. Pass each to [`Spool::load`].
    pub fn take(&mut self, table: TableId) -> Vec<Entry<P>> {
        self.entries.extract_if(.., |entry| entry.table == table).collect()
    }

    pub fn load(&mut self, mut entry: Entry<P>) -> Result<Spooled> {
        if let (Spooled::Rows(batch), Some(offset), Some(file)) =
            (&mut entry.change, entry.offset, &mut self.file)
        {
            file.seek(SeekFrom::Start(offset))?;
            let mut reader = StreamReader::try_new(BufReader::new(file), None)?;
            let rows = reader.next().context("the file of kept changes ends early")??;
            batch.columns = rows.columns().iter().map(Arc::clone).collect();
        }
        Ok(entry.change)
    }
}
