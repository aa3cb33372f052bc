//! Rows as aligned columns, for people.

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use lakefeed_server::CellText;
use unicode_width::UnicodeWidthStr;

/// A longer result is aligned page by page, so that it need not fit in memory.
const PAGE_ROWS: usize = 10_000;
/// A wider value overflows its column instead of widening it for every row.
const WIDEST_COLUMN: usize = 120;

pub struct TableEncoder {
    header: Option<Vec<String>>,
    right_aligned: Vec<bool>,
    null: &'static str,
    widths: Vec<usize>,
    page: Vec<Vec<String>>,
}

impl TableEncoder {
    pub fn new(schema: &Schema, null: &'static str) -> Self {
        let fields = schema.fields();
        let has_names = fields.iter().any(|field| !field.name().is_empty());
        Self {
            header: has_names.then(|| fields.iter().map(|field| printable(field.name())).collect()),
            right_aligned: fields.iter().map(|field| field.data_type().is_numeric()).collect(),
            null,
            widths: vec![0; fields.len()],
            page: Vec::new(),
        }
    }

    /// The text that is ready to print, which may be none.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<String> {
        let mut columns = CellText::of(batch)?;
        for row in 0..batch.num_rows() {
            let cells =
                columns.iter_mut().map(|cell| Ok(printable(cell.get(row)?.unwrap_or(self.null))));
            self.page.push(cells.collect::<Result<_>>()?);
        }
        Ok(if self.page.len() >= PAGE_ROWS { self.finish() } else { String::new() })
    }

    /// The rows that are not printed yet.
    pub fn finish(&mut self) -> String {
        for row in self.header.iter().chain(&self.page) {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                let widest = cell.lines().map(str::width).max().unwrap_or(0);
                *width = widest.min(WIDEST_COLUMN).max(*width);
            }
        }
        let mut text = String::new();
        if let Some(header) = self.header.take() {
            self.render(&header, &mut text);
            self.render(&Vec::from_iter(self.widths.iter().map(|n| "-".repeat(*n))), &mut text);
        }
        for row in std::mem::take(&mut self.page) {
            self.render(&row, &mut text);
        }
        text
    }

    fn render(&self, row: &[String], text: &mut String) {
        let mut cells: Vec<_> = row.iter().map(|cell| cell.split('\n').peekable()).collect();
        while cells.iter_mut().any(|lines| lines.peek().is_some()) {
            for (column, lines) in cells.iter_mut().enumerate() {
                let line = lines.next().unwrap_or_default();
                let padding = " ".repeat(self.widths[column].saturating_sub(line.width()));
                let [first, second] =
                    if self.right_aligned[column] { [&padding, line] } else { [line, &padding] };
                text.extend([first, second, "  "]);
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
    }
}

/// Spells out control characters, so that data cannot steer the terminal.
fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
