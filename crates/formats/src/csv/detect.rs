//! Works out a file's delimiter, header and decimal mark from its first rows.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{Dialect, without_returns};
use crate::DecodeOptions;
use crate::framing::line_end;
use crate::infer::{MOST_FIELDS, quoted};
use crate::number::{Number, plain_spelling};

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 100;

struct Row<'a> {
    line: &'a [u8],
    /// The position after its line end.
    end: usize,
    cells: Vec<String>,
}

impl Row<'_> {
    /// Its cells up to the last that is not empty.
    fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1)
    }

    fn is_padded(&self, delimiter: u8) -> bool {
        let pads = |pair: &&[u8]| pair.contains(&delimiter) && pair.contains(&b' ');
        self.line.windows(2).filter(pads).count() >= self.width().saturating_sub(1).max(1)
    }
}

impl Dialect {
    /// Also gives where the first row after the header starts.
    pub(crate) fn detect(text: &[u8], options: &DecodeOptions) -> (Self, usize) {
        let settings = &options.decoding;
        let line_end = line_end(text);
        let mut lines = text.split_inclusive(|byte| *byte == line_end);
        let skipped = lines.by_ref().take(settings.skip_rows.unwrap_or(0));
        let mut start: usize = skipped.map(<[u8]>::len).sum();
        let mut named = settings.delimiter.map(|delimiter| delimiter as u8);
        // Excel's own way to name the delimiter.
        if let Some(line) = lines.next()
            && let [b's', b'e', b'p', b'=', delimiter, ending @ ..] = line
            && delimiter.is_ascii()
            && ending.trim_ascii().is_empty()
        {
            named.get_or_insert(*delimiter);
            start += line.len();
        }
        let occurring = DELIMITERS.into_iter().filter(|it| *it == b',' || text.contains(it));
        let delimiters = named.map_or_else(|| occurring.collect(), |delimiter| vec![delimiter]);
        // Of equals the last is taken, and the commonest delimiter should win.
        let candidates = delimiters.into_iter().rev().map(|delimiter| {
            let dialect =
                Self { delimiter, line_end, padded: delimiter != b' ', ..Self::default() };
            let rows = dialect.sample(text, start);
            (dialect, rows)
        });
        let best = candidates.max_by_key(|(_, rows)| regularity(rows));
        let (mut dialect, rows) = best.unwrap_or_default();

        let has_header = settings.header != Some(false);
        let titles = if has_header && settings.skip_rows.is_none() { titles(&rows) } else { 0 };
        let Some(first) = rows.get(titles) else { return (dialect, text.len()) };
        if titles > 0 {
            let title = quoted(rows[0].line);
            tracing::info!("{}: passed over {title} above the header", options.table);
        }
        let data = &rows[titles + usize::from(has_header)..];
        dialect.padded &= first.is_padded(dialect.delimiter);
        dialect.decimal_comma =
            settings.decimal_comma.or_else(|| decimal_mark(data, dialect.delimiter));
        if has_header {
            // Unnamed fields at the end are columns only if a row fills them.
            let filled = data.iter().map(Row::width).filter(|width| *width <= first.cells.len());
            dialect.header = distinct(&first.cells[..filled.fold(first.width(), usize::max)]);
            dialect.header_line = first.line.into();
            return (dialect, first.end);
        }
        let declared = options.settings.table_options(&options.table).columns;
        let mut names: Vec<_> = declared.into_keys().collect();
        names.resize(names.len().max(first.cells.len()), String::new());
        dialect.header = distinct(&names);
        (dialect, start)
    }

    /// Refuses a header that cannot name columns, or that would swallow a record.
    pub fn check_header(&self, options: &DecodeOptions) -> Result<()> {
        let is_text = str::from_utf8(&self.header_line).is_ok_and(|line| !line.contains('\0'));
        ensure!(is_text, "the header is not UTF-8; for a file, set `encoding`");
        ensure!(self.header.len() <= MOST_FIELDS, "it has over {MOST_FIELDS} columns");
        // Whole numbers and dates after a name are the columns of a pivot table.
        let is_fraction =
            |name: &String| name.contains('.') && Number::parse(name.as_bytes()).is_some();
        let is_record = self.header.first().is_some_and(|first| is_value(first))
            || self.header.iter().any(is_fraction);
        ensure!(
            !is_record || options.decoding.header.is_some(),
            "its first line, {}, looks like a record; set `header: false` and name the fields \
             under `columns`, or `header: true` if these are names",
            quoted(&self.header_line)
        );
        Ok(())
    }

    fn sample<'a>(&self, text: &'a [u8], mut start: usize) -> Vec<Row<'a>> {
        let mut rows = Vec::new();
        while start < text.len() && rows.len() < SAMPLE_ROWS {
            let stop = self.record_end(text, start, true).unwrap_or(text.len());
            let line = without_returns(&text[start..stop]);
            start = text.len().min(stop + 1);
            if !self.is_empty(line) {
                let unsplit = |_| vec![String::from_utf8_lossy(line).into_owned()];
                rows.push(Row {
                    line,
                    end: start,
                    cells: self.cells(line).unwrap_or_else(unsplit),
                });
            }
        }
        rows
    }
}

/// How many rows have the commonest number of cells, and that number.
fn usual_count(rows: &[Row]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| *counts.entry(row.cells.len()).or_insert(0) += 1);
    counts.into_iter().map(|(cells, rows)| (rows, cells)).max().unwrap_or_default()
}

/// The right delimiter cuts most rows, among them a header, into one number of cells.
fn regularity(rows: &[Row]) -> (usize, usize) {
    let (agreeing, cells) = usual_count(rows);
    let has_header = rows.get(titles(rows)).is_some_and(|header| header.cells.len() > 1);
    if cells > 1 && has_header { (agreeing, cells) } else { (0, 0) }
}

/// How many rows above the header are a title or notes. These are narrow or mostly empty.
fn titles(rows: &[Row]) -> usize {
    let (_, cells) = usual_count(rows);
    let regular = rows.iter().filter(|row| row.cells.len() == cells);
    let width = regular.map(Row::width).max().unwrap_or(0);
    let is_title = |row: &&Row| {
        let is_sparse = 2 * row.cells.iter().filter(|it| !it.trim().is_empty()).count() <= width;
        match row.width() < width {
            true => is_sparse || row.cells.len() != cells,
            false => is_sparse && width > 3,
        }
    };
    let titles = rows.iter().take_while(is_title).count();
    // A row with numbers or dates is data, so the narrow row above it was the header after all.
    match rows.get(titles) {
        Some(header) if !header.cells.iter().any(|cell| is_value(cell)) => titles,
        _ => 0,
    }
}

fn is_value(cell: &str) -> bool {
    cell.contains(char::is_numeric) && !cell.contains(char::is_alphabetic)
}

/// `Some(true)` if some cell is a number only with a decimal comma, and none only with a point.
fn decimal_mark(rows: &[Row], delimiter: u8) -> Option<bool> {
    let is_number = |cell: &String, comma: bool| {
        let plain = plain_spelling(cell.trim().as_bytes(), comma, true);
        plain.is_some_and(|plain| Number::parse(&plain).is_some())
    };
    let needs = |comma: bool| {
        let mut cells = rows.iter().flat_map(|row| &row.cells);
        cells.any(|cell| is_number(cell, comma) && !is_number(cell, !comma))
    };
    // Between commas, a quoted `1,2` is as likely a list.
    (delimiter != b',' && needs(true) && !needs(false)).then_some(true)
}

fn distinct(cells: &[String]) -> Vec<String> {
    let mut names = indexmap::IndexSet::new();
    for (cell, place) in cells.iter().map(|cell| cell.trim()).zip(1..) {
        let base = if cell.is_empty() { format!("column_{place}") } else { cell.into() };
        let numbered = (2..).map(|number| format!("{base} {number}"));
        let free = std::iter::once(base.clone()).chain(numbered).find(|it| !names.contains(it));
        names.extend(free);
    }
    names.into_iter().collect()
}
