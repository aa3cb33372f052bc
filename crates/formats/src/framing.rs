//! Where the records of a file or a request begin and end.

use std::ops::Range;

use lakefeed_project::Format;
use memchr::{memchr, memchr_iter, memchr2};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Deserializer;

use crate::json::scan::{nested_end, peek, skip_space};
use crate::{DecodeOptions, Dialect};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Framing {
    /// JSON with one record on each line, so a broken one cannot hide the next.
    Lines(u8),
    /// JSON objects in arrays, or one after another over several lines.
    Values,
    Csv(Dialect),
}

#[derive(Debug, Default)]
pub struct Split {
    pub records: Vec<Range<usize>>,
    /// What lies beyond is the start of a record that has not ended yet.
    pub consumed: usize,
    /// The line ends in what was consumed.
    pub lines: u64,
}

impl Framing {
    /// Judges by the first bytes, and also gives how many of them come before the first record.
    pub fn detect(format: Format, start: &[u8], options: &DecodeOptions) -> (Self, usize) {
        let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start);
        let (framing, skipped) = match format {
            Format::Csv => {
                let (dialect, header_end) = Dialect::detect(text, options);
                (Self::Csv(dialect), header_end)
            }
            _ if spans_lines(text) => (Self::Values, 0),
            _ => (Self::Lines(line_end(text)), 0),
        };
        (framing, start.len() - text.len() + skipped)
    }

    pub fn line_end(&self) -> u8 {
        match self {
            Self::Lines(end) => *end,
            Self::Values => b'\n',
            Self::Csv(dialect) => dialect.line_end,
        }
    }

    /// Finds the records, without empty ones. If `is_last`, the end of the input ends one too.
    pub fn split(&self, input: &[u8], is_last: bool) -> Split {
        let mut split = match self {
            Self::Lines(end) => return split_lines(input, *end, is_last),
            Self::Values => split_values(input, is_last),
            Self::Csv(dialect) => dialect.split(input, is_last),
        };
        split.lines = memchr_iter(self.line_end(), &input[..split.consumed]).count() as u64;
        split
    }

    /// Whether text that no line end follows looks like a whole record.
    pub fn is_whole(&self, rest: &[u8]) -> bool {
        let rest = rest.trim_ascii_end();
        match self {
            _ if rest.is_empty() => true,
            Self::Csv(dialect) => dialect.is_whole(rest),
            _ => serde_json::from_slice::<IgnoredAny>(rest).err().is_none_or(|why| !why.is_eof()),
        }
    }
}

/// Old Macintosh programs end lines with a carriage return alone.
pub(crate) fn line_end(text: &[u8]) -> u8 {
    match memchr2(b'\r', b'\n', text) {
        Some(at) if text[at] == b'\r' && !matches!(peek(text, at + 1), b'\n' | b'\r' | 0) => b'\r',
        _ => b'\n',
    }
}

fn spans_lines(text: &[u8]) -> bool {
    let lines = text.split_inclusive(|byte| *byte == b'\n');
    let is_stray = |line: &&[u8]| !b"{[".contains(&peek(line, skip_space(line, 0)));
    let text = &text[lines.take_while(is_stray).map(<[u8]>::len).sum()..];
    let text = &text[skip_space(text, 0)..];
    let (first, rest) = text.split_at(memchr2(b'\n', b'\r', text).unwrap_or(text.len()));
    let (first, next) = (first.trim_ascii_end(), peek(rest, skip_space(rest, 0)));
    match (peek(first, 0), nested_end(first, 0)) {
        (b'[', Some(_)) => next != b'{',
        (b'[', None) => true,
        // More follows on the line, as in `{...}{...}`.
        (b'{', Some(end)) => {
            end < first.len() && matches!(first[skip_space(first, end)], b'{' | b',')
        }
        (b'{', None) if first == b"{" || rest.is_empty() => first == b"{",
        // A cut-off first line is followed by the next record, not by more of itself.
        (b'{', None) => {
            let first_value = IgnoredAny::deserialize(&mut Deserializer::from_slice(text));
            (next != b'{' || first.ends_with(b"["))
                && first_value.err().is_none_or(|it| it.is_eof())
        }
        _ => false,
    }
}

fn split_lines(input: &[u8], line_end: u8, is_last: bool) -> Split {
    let mut split = Split::default();
    let last = is_last.then_some(input.len());
    for end in memchr_iter(line_end, input).chain(last) {
        let line = input[split.consumed..end].trim_ascii_end();
        if !line.is_empty() {
            split.records.push(split.consumed..split.consumed + line.len());
        }
        split.lines += u64::from(end < input.len());
        split.consumed = input.len().min(end + 1);
    }
    split
}

fn split_values(input: &[u8], is_last: bool) -> Split {
    let mut split = Split::default();
    loop {
        let between = |byte: &&u8| byte.is_ascii_whitespace() || b",[]".contains(byte);
        let start = split.consumed + input[split.consumed..].iter().take_while(between).count();
        split.consumed = start;
        let end = match input.get(start) {
            None => return split,
            Some(b'{') => nested_end(input, start),
            Some(_) => stray_end(&input[start..]).map(|len| start + len),
        };
        let Some(end) = end.or(is_last.then_some(input.len())) else { return split };
        split.records.push(start..end);
        split.consumed = end;
    }
}

/// The length of something that stands where an object should.
fn stray_end(text: &[u8]) -> Option<usize> {
    let quoted = if text[0] == b'"' { memchr(b'"', &text[1..])? + 1 } else { 0 };
    Some(quoted + text[quoted..].iter().position(|byte| b",]{\n".contains(byte))?)
}
