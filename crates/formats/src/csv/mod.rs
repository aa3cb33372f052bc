//! CSV as RFC 4180 has it, and as spreadsheets and people bend it.

mod detect;

use std::borrow::Cow;

use memchr::memchr;
use serde::{Deserialize, Serialize};

use crate::Split;
use crate::block::find;
use crate::column::Column;
use crate::infer::{Fit, Found, Misfit};
use crate::json::scan::not_utf8;
use crate::scalar::Style;
use crate::shape::Kind;

/// How one file is written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    pub line_end: u8,
    /// Spaces around fields are only there for the eye.
    pub padded: bool,
    pub decimal_comma: Option<bool>,
    /// The name of each field, no two alike.
    pub header: Vec<String>,
    /// The header as written, since files that were joined together repeat it.
    #[serde(skip)]
    header_line: Vec<u8>,
}

struct Cell<'a> {
    text: Cow<'a, [u8]>,
    quoted: bool,
}

impl Dialect {
    /// For records that were made with [`Self::record`].
    pub fn plain(header: Vec<String>) -> Self {
        Self { delimiter: b',', line_end: b'\n', header, ..Self::default() }
    }

    pub fn record<'a>(cells: impl Iterator<Item = Option<&'a str>>) -> String {
        let quote = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
        cells.map(|cell| cell.map(quote).unwrap_or_default()).collect::<Vec<_>>().join(",")
    }

    pub(crate) fn split(&self, input: &[u8], is_last: bool) -> Split {
        let mut split = Split::default();
        while split.consumed < input.len() {
            let start = split.consumed;
            let Some(end) = self.record_end(input, start, is_last) else { break };
            let record = without_returns(&input[start..end]);
            if !self.is_empty(record) && (record != self.header_line || self.header.len() == 1) {
                split.records.push(start..start + record.len());
            }
            split.consumed = input.len().min(end + 1);
        }
        split
    }

    /// Spreadsheets save an empty row as its delimiters, and DOS ends a file with Ctrl-Z.
    fn is_empty(&self, record: &[u8]) -> bool {
        record.iter().all(|byte| *byte == self.delimiter || b" \t\r\x1a".contains(byte))
    }

    /// Line ends inside quotes belong to the field. If such a quote never closes properly, only
    /// its own line is the record, so that one stray quote does not swallow good rows.
    fn record_end(&self, input: &[u8], start: usize, is_last: bool) -> Option<usize> {
        let line_end = |from: usize| {
            let end = memchr(self.line_end, &input[from..]).map(|len| from + len);
            end.or(is_last.then_some(input.len()))
        };
        let mut position = start;
        loop {
            let at = find(input, position, |block| block.equal(self.line_end) | block.equal(b'"'));
            if input.get(at) != Some(&b'"') {
                return (at < input.len() || is_last).then_some(at);
            }
            let before = input[start..at].iter().rfind(|byte| !(self.padded && **byte == b' '));
            if before.is_some_and(|byte| *byte != self.delimiter) {
                position = at + 1;
                continue;
            }
            let Some((close, _)) = closing_quote(input, at) else {
                let is_hopeless = is_last || input.len() - start > crate::RECORD_LIMIT_BYTES;
                return is_hopeless.then(|| line_end(at))?;
            };
            position = self.skip_padding(input, close + 1);
            let ends_field = |next: &u8| [self.delimiter, b'\r', b'\n'].contains(next);
            if !input.get(position).is_none_or(ends_field) {
                return line_end(at);
            }
        }
    }

    pub(crate) fn is_whole(&self, record: &[u8]) -> bool {
        self.cells(record).is_ok_and(|cells| cells.len() >= self.header.len())
    }

    #[inline(always)]
    fn skip_padding(&self, input: &[u8], mut position: usize) -> usize {
        while self.padded && input.get(position) == Some(&b' ') {
            position += 1;
        }
        position
    }

    /// The field at `start`, and where its delimiter or the end of the record is.
    #[inline(always)]
    fn cell<'a>(&self, record: &'a [u8], start: usize) -> Fit<(Cell<'a>, usize)> {
        let start = self.skip_padding(record, start);
        if record.get(start) == Some(&b'"') {
            return self.quoted_cell(record, start);
        }
        let end = find(record, start, |block| block.equal(self.delimiter));
        let text = &record[start..end];
        let text = if self.padded { text.trim_ascii_end() } else { text };
        Ok((Cell { text: text.into(), quoted: false }, end))
    }

    #[inline(always)]
    fn quoted_cell<'a>(&self, record: &'a [u8], start: usize) -> Fit<(Cell<'a>, usize)> {
        let (close, has_quotes) = closing_quote(record, start)
            .ok_or_else(|| Misfit::malformed("a field's opening quote is never closed"))?;
        let end = self.skip_padding(record, close + 1);
        if record.get(end).is_some_and(|next| *next != self.delimiter) {
            return Err(Misfit::malformed(
                "text follows a field's closing quote; a quote inside a field must be doubled",
            ));
        }
        let mut text = Cow::from(&record[start + 1..close]);
        if has_quotes {
            let mut is_first = false;
            text.to_mut().retain(|byte| {
                is_first ^= *byte == b'"';
                *byte != b'"' || is_first
            });
        }
        Ok((Cell { text, quoted: true }, end))
    }

    fn cells(&self, record: &[u8]) -> Fit<Vec<String>> {
        let (mut cells, mut start) = (Vec::new(), 0);
        while start <= record.len() {
            let (cell, end) = self.cell(record, start)?;
            cells.push(String::from_utf8_lossy(&cell.text).into_owned());
            start = end + 1;
        }
        Ok(cells)
    }
}

/// Python on Windows often ends a row with two carriage returns.
fn without_returns(mut record: &[u8]) -> &[u8] {
    while let [rest @ .., b'\r'] = record {
        record = rest;
    }
    record
}

/// Where the quote at `open` is closed, and whether doubled quotes lie between.
#[inline(always)]
fn closing_quote(input: &[u8], open: usize) -> Option<(usize, bool)> {
    let mut from = open + 1;
    loop {
        let at = find(input, from, |block| block.equal(b'"'));
        if input.get(at + 1) != Some(&b'"') {
            return (at < input.len()).then_some((at, from > open + 1));
        }
        from = at + 2;
    }
}

pub(crate) struct RowReader<'a> {
    pub dialect: &'a Dialect,
    /// For each field, the index of its column.
    pub columns: &'a [usize],
    pub nulls: &'a [String],
}

impl RowReader<'_> {
    pub fn read(&self, root: &mut Column, record: &[u8], style: &Style) -> Fit {
        if !record.is_ascii() && simdutf8::basic::from_utf8(record).is_err() {
            return Err(not_utf8());
        }
        let mut start = 0;
        for &index in self.columns {
            if start > record.len() {
                return Err(self.wrong_count(record));
            }
            let (Cell { text, quoted }, end) = self.dialect.cell(record, start)?;
            let column = &mut root.children[index];
            let is_null = match text.is_empty() {
                true => !quoted,
                false => self.nulls.iter().any(|null| null.as_bytes() == &*text),
            };
            if is_null {
                column.push_null();
            } else if column.kind == Kind::Text
                && end - start == text.len() + 2 * usize::from(quoted)
            {
                // The record, unlike the cell, has bytes to spare for a copy of fixed size.
                let first = start + usize::from(quoted);
                column.append_bytes(record, first..first + text.len());
            } else if column.kind == Kind::Text
                || (column.kind == Kind::Blank && text.trim_ascii().is_empty())
            {
                column.append_bytes(&text, 0..text.len());
            } else if column.push_cell(&text, style).is_none() {
                return Err(self.misfit(record, &text, index));
            }
            start = end + 1;
        }
        if start <= record.len() && self.has_wrong_count(record) {
            return Err(self.wrong_count(record));
        }
        root.len += 1;
        Ok(())
    }

    /// Empty fields beyond the header's do no harm.
    fn has_wrong_count(&self, record: &[u8]) -> bool {
        let cells = self.dialect.cells(record).unwrap_or_default();
        let extra = cells.get(self.columns.len()..);
        extra.is_none_or(|extra| extra.iter().any(|cell| !cell.trim().is_empty()))
    }

    /// A delimiter too many or too few shifts values into columns where they do not fit.
    #[cold]
    fn misfit(&self, record: &[u8], text: &[u8], index: usize) -> Box<Misfit> {
        if self.has_wrong_count(record) {
            return self.wrong_count(record);
        }
        Misfit::value(Found::String, text).within(index)
    }

    #[cold]
    fn wrong_count(&self, record: &[u8]) -> Box<Misfit> {
        let (wanted, delimiter) = (self.columns.len(), char::from(self.dialect.delimiter));
        match self.dialect.cells(record).map(|cells| cells.len()) {
            Ok(found) => Misfit::malformed(format!(
                "the row has {found} fields separated by {delimiter:?}, but the header has {wanted}"
            )),
            Err(misfit) => misfit,
        }
    }
}
