//! From a schema's type to a declared one, under the rules that CSV text is read by.

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, AsArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use indexmap::IndexMap;
use lakefeed_project::{EpochUnit, Format, normalize_name};

use crate::DecodeOptions;
use crate::column::Column;
use crate::scalar::Style;
use crate::shape::{Kind, Node};

pub(super) struct Conversions {
    style: Style,
    epochs: IndexMap<String, EpochUnit>,
}

impl Conversions {
    pub fn new(options: &DecodeOptions) -> Self {
        let DecodeOptions { decoding, timezone, .. } = options;
        let date_format = decoding.date_format.clone();
        let style = Style {
            format: Format::Csv,
            timezone: *timezone,
            date_format,
            decimal_comma: Some(false),
            has_serial_dates: false,
        };
        let epochs = decoding.epochs.iter().map(|(name, unit)| (normalize_name(name), *unit));
        Self { style, epochs: epochs.collect() }
    }

    /// Text is how decimals and times often travel. As a plain number or truth it is a mistake.
    pub fn is_allowed(from: &DataType, to: &DataType) -> bool {
        let travels_as_text = matches!(to, DataType::Decimal128(..)) || to.is_temporal();
        *from != DataType::Utf8 || travels_as_text
    }

    /// A value that would not survive becomes NULL.
    pub fn convert(&self, name: &str, array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        if array.data_type().is_nested() || to.is_nested() {
            return Ok(new_null_array(to, array.len()));
        }
        let texts = cast(array, &DataType::Utf8)?;
        if *to == DataType::Utf8 {
            return Ok(texts);
        }
        let node = Node { unit: self.epochs.get(name).copied(), ..Node::declared(to) };
        let root = Node { children: vec![node], ..Node::fixed(Kind::Struct) };
        let mut row = Column::new(&root);
        for text in texts.as_string::<i32>() {
            let column = &mut row.children[0];
            if text.and_then(|text| column.push_cell(text.as_bytes(), &self.style)).is_none() {
                column.push_null();
            }
        }
        row.len = array.len();
        row.finish_children().pop().context("a declared column has no type")
    }
}
