//! A table's rows as Hudi has them: with a record key, a partition path and Hudi's own columns.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, StringBuilder, make_array,
    new_empty_array,
};
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, Field, Int32Type, Schema, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::DateTime;
use lakefeed_lake::Transform;
use serde::{Deserialize, Serialize};

use super::columns::{avro_name, avro_record, hudi_fields, names_and_types, retype};
use crate::Step;

/// The columns that start each of Hudi's files.
const META_COLUMNS: [&str; 5] = [
    "_hoodie_commit_time",
    "_hoodie_commit_seqno",
    "_hoodie_record_key",
    "_hoodie_partition_path",
    "_hoodie_file_name",
];
pub(super) const KEY_COLUMN: usize = 2;
pub(super) const FILE_NAME_COLUMN: usize = 4;
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED_IN_PATHS: &str = r##""#%'*/:=?\{[]^"##;

pub(super) struct Shape {
    /// The table's columns, and then one for each partition field that is not a column as it is.
    pub data: SchemaRef,
    /// Hudi's columns, and then `data`.
    pub stored: SchemaRef,
    pub data_avro: String,
    pub stored_avro: String,
    pub summary: Summary,
    key: Vec<usize>,
    partitions: Vec<PartitionField>,
}

struct PartitionField {
    source: usize,
    /// None if the source is the field.
    transform: Option<Transform>,
    /// Its position in [`Shape::data`].
    column: usize,
}

/// What a commit records of the shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Summary {
    pub key: Vec<String>,
    pub partition_by: Vec<String>,
    /// Each with its field id and type.
    columns: Vec<String>,
}

impl Summary {
    /// Whether files of the older shape read correctly under this one.
    pub(super) fn extends(&self, older: &Self) -> bool {
        (&self.key, &self.partition_by) == (&older.key, &older.partition_by)
            && older.columns.iter().all(|column| self.columns.contains(column))
    }
}

impl Shape {
    /// `held` is the shape that the Hudi table has so far.
    pub(super) fn new(step: &Step, held: Option<&Summary>) -> Result<Self> {
        let (version, schema) = (&step.after, step.after.schema());
        let (mut partitions, mut derived) = (Vec::new(), Vec::new());
        for partition in &version.table().layout().partition_by {
            let Ok(source) = schema.index_of(&partition.column) else { continue };
            let (transform, data_type) = (partition.transform, schema.field(source).data_type());
            if transform == Transform::Identity && survives_in_paths(step, source, held)? {
                partitions.push(PartitionField { source, transform: None, column: source });
                continue;
            }
            let column = schema.fields().len() + derived.len();
            partitions.push(PartitionField { source, transform: Some(transform), column });
            let suffix = transform.to_string().replace('[', "_").replace(']', "");
            let values = partition_values(transform, &new_empty_array(data_type))?;
            derived.push((format!("{}_{suffix}", partition.column), values.data_type().clone()));
        }
        let derived = derived.iter().map(|(name, data_type)| (name.as_str(), data_type));
        let data = Schema::new(hudi_fields(names_and_types(schema.fields()).chain(derived)));
        let meta = META_COLUMNS.map(|name| Arc::new(Field::new(name, DataType::Utf8, true)));
        let stored = Schema::new([&meta[..], &data.fields()[..]].concat());

        let name = |column: usize| data.field(column).name().clone();
        let columns = data.fields().iter().zip(version.field_ids());
        let columns = columns.map(|(it, id)| format!("{id} {} {}", it.name(), it.data_type()));
        let summary = Summary {
            key: version.key().iter().copied().map(name).collect(),
            partition_by: partitions.iter().map(|field| name(field.column)).collect(),
            columns: columns.collect(),
        };
        let record = format!("{}_record", avro_name(&version.table().name().replace('.', "_")));
        Ok(Self {
            data_avro: avro_record("hoodie", &record, data.fields())?.to_string(),
            stored_avro: avro_record("hoodie", &record, stored.fields())?.to_string(),
            data: Arc::new(data),
            stored: Arc::new(stored),
            summary,
            key: version.key().to_vec(),
            partitions,
        })
    }

    /// The table's rows with the columns of [`Self::data`].
    pub(super) fn data_rows(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let own = rows.columns().iter().zip(self.data.fields());
        let own = own.map(|(it, field)| Ok(make_array(retype(it.to_data(), field.data_type())?)));
        let derived = self.partitions.iter().filter_map(|field| {
            Some(partition_values(field.transform?, rows.column(field.source)))
        });
        Ok(RecordBatch::try_new(self.data.clone(), own.chain(derived).collect::<Result<_>>()?)?)
    }

    /// Hudi's form: the value of a single column, or else `a:1,b:2`. Values are escaped where
    /// Hudi would let two keys become one.
    pub(super) fn record_keys(&self, data: &RecordBatch) -> Result<StringArray> {
        let is_composite = self.key.len() > 1;
        let label = |name: &str| if is_composite { format!("{name}:") } else { String::new() };
        join_columns(data, &self.key, ',', label, |value, key| match value {
            None => key.write_str("__null__"),
            Some("") => key.write_str("__empty__"),
            Some(value) if value.contains(['%', ',']) || value.starts_with("__") => {
                key.write_str(&value.replace('%', "%25").replace(',', "%2C").replace('_', "%5F"))
            }
            Some(value) => key.write_str(value),
        })
    }

    /// Hive's form, `a=1/b=2`.
    pub(super) fn partition_paths(&self, data: &RecordBatch) -> Result<StringArray> {
        let columns: Vec<_> = self.partitions.iter().map(|field| field.column).collect();
        let label = |name: &str| format!("{name}=");
        join_columns(data, &columns, '/', label, |value, path| {
            write_path_segment(value.unwrap_or(NULL_PARTITION), path)
        })
    }
}

/// Spark takes a partition column's values from the paths. It cannot parse empty text there, and
/// readers disagree on how to parse timestamps and decimals.
fn survives_in_paths(step: &Step, column: usize, held: Option<&Summary>) -> Result<bool> {
    let (field, table) = (step.after.schema().field(column), step.after.table());
    match field.data_type() {
        DataType::Utf8 => {}
        other => return Ok(!matches!(other, DataType::Timestamp(..) | DataType::Decimal128(..))),
    }
    let unseen = match step.before.as_ref().zip(held).filter(|_| !step.is_copy) {
        Some((_, held)) if !held.partition_by.contains(&avro_name(field.name())) => {
            return Ok(false);
        }
        Some((before, _)) => table.changes_since(before.table()).added,
        None => table.ids().clone(),
    };
    for rows in table.read(&unseen, &[column]) {
        if rows?.column(0).as_string::<i32>().iter().flatten().any(passes_for_null) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Exactly as Hudi escapes it: to skip partitions, Spark spells out the path of a value.
fn write_path_segment(text: &str, path: &mut StringBuilder) -> std::fmt::Result {
    for character in text.chars() {
        if character.is_ascii_control() || ESCAPED_IN_PATHS.contains(character) {
            write!(path, "%{:02X}", u32::from(character))?;
        } else {
            path.write_char(character)?;
        }
    }
    Ok(())
}

/// Whether a path would make NULL of it.
fn passes_for_null(text: &str) -> bool {
    text.is_empty() || text == NULL_PARTITION
}

/// For each row, the labels and values of these columns in one text.
fn join_columns(
    data: &RecordBatch,
    columns: &[usize],
    separator: char,
    label: impl Fn(&str) -> String,
    write_value: impl Fn(Option<&str>, &mut StringBuilder) -> std::fmt::Result,
) -> Result<StringArray> {
    let mut parts = Vec::new();
    for column in columns {
        let lead = if parts.is_empty() { String::new() } else { separator.into() };
        let label = lead + &label(data.schema_ref().field(*column).name());
        parts.push((label, as_text(data.column(*column))?));
    }
    let mut joined = StringBuilder::with_capacity(data.num_rows(), 16 * data.num_rows());
    for row in 0..data.num_rows() {
        for (label, values) in &parts {
            joined.write_str(label)?;
            write_value(values.is_valid(row).then(|| values.value(row)), &mut joined)?;
        }
        joined.append_value("");
    }
    Ok(joined.finish())
}

/// Distinct values get distinct texts.
fn as_text(values: &ArrayRef) -> Result<StringArray> {
    let values = match values.data_type() {
        DataType::Utf8 => return Ok(values.as_string().clone()),
        DataType::Timestamp(..) => cast(values, &DataType::Int64)?,
        // Nested text is shown without quotes, so two values could look alike.
        nested if nested.is_nested() => {
            let field = arrow::row::SortField::new(nested.clone());
            let rows = arrow::row::RowConverter::new(vec![field])?;
            Arc::new(rows.convert_columns(std::slice::from_ref(values))?.try_into_binary()?)
        }
        _ => values.clone(),
    };
    let formatter = ArrayFormatter::try_new(&values, &FormatOptions::new())?;
    let mut texts = StringBuilder::with_capacity(values.len(), 8 * values.len());
    for row in 0..values.len() {
        if values.is_null(row) {
            texts.append_null();
        } else {
            formatter.value(row).write(&mut texts)?;
            texts.append_value("");
        }
    }
    Ok(texts.finish())
}

/// The values of a partition field, as people would name its folders.
fn partition_values(transform: Transform, source: &ArrayRef) -> Result<ArrayRef> {
    let values = transform.apply(source)?;
    let numbers = || values.as_primitive::<Int32Type>();
    let spell = |write: fn(i32, &mut StringBuilder) -> std::fmt::Result| -> Result<ArrayRef> {
        let mut texts = StringBuilder::new();
        for number in numbers() {
            number.map(|number| write(number, &mut texts)).transpose()?;
            texts.append_option(number.map(|_| ""));
        }
        Ok(Arc::new(texts.finish()))
    };
    match (transform, values.data_type()) {
        (Transform::Year, _) => Ok(Arc::new(numbers().unary::<_, Int32Type>(|year| 1970 + year))),
        (Transform::Month, _) => spell(|month, text| {
            write!(text, "{:04}-{:02}", 1970 + month.div_euclid(12), 1 + month.rem_euclid(12))
        }),
        (Transform::Hour, _) => spell(|hour, text| {
            let time = DateTime::from_timestamp(i64::from(hour) * 3600, 0).unwrap_or_default();
            write!(text, "{}-{:02}", time.date_naive(), hour.rem_euclid(24))
        }),
        (_, DataType::Timestamp(..) | DataType::Decimal128(..)) => {
            Ok(cast(&values, &DataType::Utf8)?)
        }
        (_, DataType::Utf8) => {
            let is_null = BooleanArray::from_unary(values.as_string::<i32>(), passes_for_null);
            Ok(nullif(&values, &is_null)?)
        }
        _ => Ok(values.clone()),
    }
}
