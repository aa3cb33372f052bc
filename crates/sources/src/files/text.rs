//! Reads a text file from where the ledger says, one block at a time.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::mem::take;
use std::time::Duration;

use anyhow::anyhow;
use lakefeed_formats::{Framing, RECORD_LIMIT_BYTES, Split, too_large};
use memchr::memchr;

use super::ledger::{Ending, Entry};
use super::listing::Found;
use super::open::{self, Content};
use super::outbox::Outbox;
use super::reader::{QUIET, Reader, Stop};
use crate::delivery::rows_bytes;
use crate::intake::{Place, SAMPLE_BYTES};

pub(super) const BLOCK_BYTES: usize = 8 << 20;
const PIECE_BYTES: usize = 64 << 20;
const SMALLEST_BLOCK_BYTES: usize = 64 << 10;
/// A record that stays cut off for so long will not be finished.
const ABANDONED: Duration = Duration::from_secs(300);
/// Up to this size a file that grows is compared in full with what was read.
const COMPARED_BYTES: u64 = 8 << 20;
const WINDOW_BYTES: usize = 4096;

/// Lets a large file that is being appended to go on after a look at its last bytes.
pub(super) struct Cursor {
    inode: u64,
    size: u64,
    window: Vec<u8>,
    framing: Framing,
}

/// A file's content from some offset, with the bytes that are read but not consumed.
struct Text {
    content: Content,
    buffer: Vec<u8>,
    is_at_end: bool,
    /// The compressed stream stops short.
    is_cut_off: bool,
}

impl Text {
    fn new(content: Content, mut buffer: Vec<u8>) -> Self {
        buffer.clear();
        Self { content, buffer, is_at_end: false, is_cut_off: false }
    }

    /// Reads until the buffer holds `len` bytes or the content ends.
    fn fill(&mut self, len: usize) -> io::Result<()> {
        let wanted = len.saturating_sub(self.buffer.len());
        if !self.is_at_end && wanted > 0 {
            match self.content.bytes.by_ref().take(wanted as u64).read_to_end(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.is_cut_off = true,
                other => _ = other?,
            }
            self.is_at_end = self.buffer.len() < len;
        }
        Ok(())
    }

    fn consume(&mut self, len: usize, entry: &mut Entry) {
        entry.advance(&self.buffer[..len]);
        self.buffer.drain(..len);
    }

    /// Passes over what `entry` has read, and says whether that is still what the file holds.
    fn starts_as(&mut self, entry: &Entry) -> io::Result<bool> {
        let mut seen = Entry::default();
        while seen.offset < entry.offset {
            self.fill(BLOCK_BYTES)?;
            if self.buffer.is_empty() {
                return Ok(false);
            }
            self.consume(self.buffer.len().min((entry.offset - seen.offset) as usize), &mut seen);
        }
        self.fill(1)?;
        let continues_record = self.buffer.first().is_some_and(|next| !b"\r\n".contains(next));
        Ok(seen.checksum == entry.checksum && !(entry.ending == Ending::Open && continues_record))
    }

    /// Passes over the rest of a line that is too long. `false` if it has not ended yet.
    fn skip_line(&mut self, line_end: u8, entry: &mut Entry) -> io::Result<bool> {
        loop {
            if let Some(end) = memchr(line_end, &self.buffer) {
                self.consume(end + 1, entry);
                entry.lines += 1;
                return Ok(true);
            }
            self.consume(self.buffer.len(), entry);
            if self.is_at_end {
                return Ok(false);
            }
            self.fill(BLOCK_BYTES)?;
        }
    }
}

impl Reader {
    pub fn read_text(
        &mut self,
        file: &Found,
        handle: File,
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        let (mut text, mut entry, known) = self.resume(file, handle, outbox)?;
        entry.is_complete = false;
        let framing = match known {
            Some(framing) => framing,
            None => self.begin(file, &mut text, &mut entry, outbox)?,
        };
        let read = self.read_blocks(file, &framing, &mut text, &mut entry, outbox);
        if text.content.is_verbatim && entry.offset > COMPARED_BYTES && !self.start.once {
            let (inode, size) = (file.stamp.inode, file.stamp.size);
            let window = window_before(&mut File::open(&file.path)?, entry.offset)?;
            self.cursors.insert(file.name.clone(), Cursor { inode, size, window, framing });
        }
        self.buffer = text.buffer;
        read
    }

    /// The content after what was read before. If that changed, it is all read again.
    fn resume(
        &mut self,
        file: &Found,
        mut handle: File,
        outbox: &mut Outbox,
    ) -> Result<(Text, Entry, Option<Framing>), Stop> {
        let options = self.intake.options.clone();
        let buffer = take(&mut self.buffer);
        let Some(entry) = self.ledger.get(&file.name).cloned() else {
            return Ok((Text::new(open::text(handle, &options)?, buffer), Entry::default(), None));
        };
        if let Some(cursor) = self.cursors.remove(&file.name)
            && (cursor.inode, entry.ending) == (file.stamp.inode, Ending::Closed)
            && cursor.size < file.stamp.size
            && cursor.window == window_before(&mut handle, entry.offset)?
        {
            let content = Content { bytes: Box::new(handle), is_verbatim: true };
            return Ok((Text::new(content, buffer), entry, Some(cursor.framing)));
        }
        handle.rewind()?;
        let mut text = Text::new(open::text(handle.try_clone()?, &options)?, buffer);
        text.fill(entry.sample)?;
        let sample = &text.buffer[..entry.sample.min(text.buffer.len())];
        let framing = (entry.offset > 0).then(|| Framing::detect(file.format, sample, &options).0);
        // A CSV file that had only its header may show a decimal comma in its first rows.
        let had_no_rows = matches!(framing, Some(Framing::Csv(_))) && entry.lines <= 1;
        if entry.ending != Ending::Broken && !had_no_rows && text.starts_as(&entry)? {
            return Ok((text, entry, framing));
        }
        // The old rows must not give way to a file that turns out to be unreadable.
        if !text.content.is_verbatim {
            handle.rewind()?;
            io::copy(&mut open::decompressed(handle.try_clone()?)?.bytes, &mut io::sink())?;
        }
        if !self.start.once && file.stamp.size == 0 && file.age < QUIET {
            return Err(Stop::Unfinished(QUIET, "is being rewritten"));
        }
        self.replace(file, outbox);
        self.record(file, Entry::default(), outbox);
        handle.rewind()?;
        Ok((Text::new(open::text(handle, &options)?, text.buffer), Entry::default(), None))
    }

    /// Judges a file by its start, and passes over its header.
    fn begin(
        &mut self,
        file: &Found,
        text: &mut Text,
        entry: &mut Entry,
        outbox: &mut Outbox,
    ) -> Result<Framing, Stop> {
        text.fill(SAMPLE_BYTES)?;
        entry.sample = text.buffer.len().min(SAMPLE_BYTES);
        let sample = &text.buffer[..entry.sample];
        open::refuse_binary(sample)?;
        let (framing, header_len) = Framing::detect(file.format, sample, &self.intake.options);
        let header = &sample[..header_len];
        if let Framing::Csv(dialect) = &framing {
            dialect.check_header(&self.intake.options)?;
            if header_len == sample.len() {
                if !self.is_settled(file) {
                    return Err(Stop::Unfinished(QUIET, "has no rows yet"));
                }
                self.intake.define_header(&mut outbox.delivery, dialect);
            }
        }
        entry.lines = header.iter().filter(|byte| **byte == framing.line_end()).count() as u64;
        text.consume(header_len, entry);
        Ok(framing)
    }

    fn is_settled(&self, file: &Found) -> bool {
        self.start.once || file.age >= QUIET
    }

    fn read_blocks(
        &mut self,
        file: &Found,
        framing: &Framing,
        text: &mut Text,
        entry: &mut Entry,
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        let origin = self.origin(file);
        loop {
            text.fill(text.buffer.len() + self.block_bytes)?;
            let mut split = framing.split(&text.buffer, false);
            let rest = &text.buffer[split.consumed..];
            let wait = text.is_at_end.then(|| self.patience(file, framing, text, rest)).flatten();
            if split.consumed > 0 {
                entry.ending = Ending::Closed;
            }
            if text.is_at_end && wait.is_none() && !rest.is_empty() {
                split = framing.split(&text.buffer, true);
                entry.ending = Ending::Open;
            }
            let place =
                Place { name: &file.name, origin: Some(&origin), lines_before: entry.lines };
            let first = self.add_block(file, (framing, &text.buffer, &split), place, outbox)?;
            text.consume(split.consumed, entry);
            entry.lines += split.lines;
            if text.buffer.len() > RECORD_LIMIT_BYTES {
                self.skip_long_record(file, framing, text, entry, outbox)?;
            }
            let is_done = text.is_at_end && (wait.is_some() || text.buffer.is_empty());
            entry.is_complete = is_done && wait.is_none();
            self.record(file, entry.clone(), outbox);
            self.count(first, file, outbox)?;
            match wait {
                Some(wait) => return Err(wait),
                None if is_done && text.is_cut_off => return Err(anyhow!("it is cut off").into()),
                None if is_done => return Ok(()),
                None => {}
            }
        }
    }

    /// Decodes a block, in pieces if its rows are too large for one delivery. Gives the first of
    /// the delivery's changes that is its own.
    fn add_block(
        &mut self,
        file: &Found,
        (framing, input, split): (&Framing, &[u8], &Split),
        place: Place,
        outbox: &mut Outbox,
    ) -> Result<usize, Stop> {
        let (mut first, mut bytes) = (outbox.delivery.changes.len(), 0);
        let pieces = self.intake.unpacked_bytes(framing, input, split).div_ceil(PIECE_BYTES).max(1);
        for (index, records) in
            split.records.chunks(split.records.len().div_ceil(pieces).max(1)).enumerate()
        {
            if index > 0 {
                self.hand_over(Some(file), None, outbox).map_err(Stop::Failed)?;
                first = 0;
            }
            self.intake.add_text(&mut outbox.delivery, framing, input, records, place)?;
            bytes += rows_bytes(&outbox.delivery.changes[first..]);
        }
        self.fit_block(split.consumed, bytes);
        Ok(first)
    }

    /// Short records of a wide table take far more room as columns than as text.
    fn fit_block(&mut self, text_bytes: usize, rows_bytes: usize) {
        if text_bytes >= SMALLEST_BLOCK_BYTES && rows_bytes > 0 {
            let fitting = text_bytes.saturating_mul(self.start.delivery_bytes) / rows_bytes;
            self.block_bytes = fitting.clamp(2 * SMALLEST_BLOCK_BYTES, BLOCK_BYTES);
        }
    }

    /// Whether to wait for more, given what follows the last complete record.
    fn patience(&self, file: &Found, framing: &Framing, text: &Text, rest: &[u8]) -> Option<Stop> {
        // Whole lines after an open quote or bracket are a bad record, not a slow writer.
        let looks_closed = match framing {
            Framing::Values => rest.trim_ascii_end().ends_with(b"]"),
            _ => rest.ends_with(b"\n"),
        };
        let is_stray = looks_closed && self.is_settled(file);
        if text.is_cut_off || !(is_stray || framing.is_whole(rest)) {
            let why = "ends in the middle of a record, which is read once it is complete";
            return (file.age < ABANDONED).then_some(Stop::Unfinished(ABANDONED, why));
        }
        // A JSON object shows that it is complete, but a CSV row's last field could go on.
        let may_go_on = matches!(framing, Framing::Csv(_)) && !rest.is_empty();
        (may_go_on && !self.is_settled(file)).then_some(Stop::Unfinished(QUIET, "is being written"))
    }

    fn skip_long_record(
        &mut self,
        file: &Found,
        framing: &Framing,
        text: &mut Text,
        entry: &mut Entry,
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        let position = format!("{}:{}", file.name, entry.lines + 1);
        if *framing == Framing::Values {
            return Err(anyhow!("at {position}, {}", too_large()).into());
        }
        self.reject_unread(file, position, too_large(), &text.buffer[..WINDOW_BYTES], outbox);
        if !text.skip_line(framing.line_end(), entry)? {
            entry.ending = Ending::Open;
        }
        Ok(())
    }
}

/// Leaves the file at `offset`, if it is that long.
fn window_before(file: &mut File, offset: u64) -> io::Result<Vec<u8>> {
    let (len, mut window) = (offset.min(WINDOW_BYTES as u64), Vec::new());
    file.seek(SeekFrom::Start(offset - len))?;
    file.take(len).read_to_end(&mut window)?;
    Ok(window)
}
