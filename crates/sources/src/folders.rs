//! Columns from folders named like `dt=2024-01-31`.

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{Field, Schema};
use lakefeed_formats::{Decoded, Dialect, Output, TableDecoder};
use percent_encoding::percent_decode_str;

const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The one value of each column that a file's path gives.
#[derive(Default)]
pub(crate) struct FolderColumns {
    values: Vec<(String, ArrayRef)>,
    retyped: Vec<(String, Output)>,
}

/// The name and value of each such folder, innermost first.
pub(crate) fn named_folders(path: &str) -> impl Iterator<Item = (&str, &str)> {
    path.rsplit(std::path::is_separator).skip(1).filter_map(|folder| folder.split_once('='))
}

impl FolderColumns {
    /// The values are typed as CSV fields are, by a decoder of their own.
    pub fn of(path: &str, decoder: &mut TableDecoder) -> Result<Self> {
        let mut pairs: Vec<(&str, _)> = Vec::new();
        for (name, value) in named_folders(path) {
            if !name.is_empty() && pairs.iter().all(|(inner, _)| *inner != name) {
                pairs.insert(0, (name, percent_decode_str(value).decode_utf8_lossy()));
            }
        }
        if pairs.is_empty() {
            return Ok(Self::default());
        }
        let dialect = Dialect::plain(pairs.iter().map(|(name, _)| name.to_string()).collect());
        let cells = pairs.iter().map(|(_, value)| Some(&**value).filter(|it| *it != HIVE_NULL));
        let decoded = decoder.csv(&dialect, &[Dialect::record(cells).as_bytes()]);
        if let Some(reject) = decoded.rejects.first() {
            bail!("in the name of its folder, {}", reject.reason);
        }
        let mut columns = Self::default();
        for (table, output) in decoded.outputs {
            let Output::Rows(records) = output else {
                columns.retyped.push((table, output));
                continue;
            };
            let names = pairs.iter().filter_map(|(name, _)| decoder.column_of(name));
            let value =
                |name: &str| Some((name.into(), records.rows.column_by_name(name)?.clone()));
            columns.values.extend(names.filter_map(value));
        }
        Ok(columns)
    }

    /// A column that the file fills itself is left as it is.
    pub fn add_to(self, decoded: &mut Decoded) -> Result<()> {
        if self.values.is_empty() {
            return Ok(());
        }
        for (_, output) in &mut decoded.outputs {
            let Output::Rows(records) = output else { continue };
            let (schema, mut arrays, rows) = records.rows.clone().into_parts();
            let mut fields = schema.fields().to_vec();
            for (name, value) in &self.values {
                let repeated = take(value, &UInt32Array::from(vec![0; rows]), None)?;
                let field = Arc::new(Field::new(name, value.data_type().clone(), true));
                match schema.index_of(name) {
                    Ok(own) if arrays[own].null_count() < rows => {}
                    Ok(own) => (fields[own], arrays[own]) = (field, repeated),
                    Err(_) => {
                        fields.push(field);
                        arrays.push(repeated);
                    }
                }
            }
            records.rows = RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?;
        }
        decoded.outputs.splice(0..0, self.retyped);
        Ok(())
    }
}
