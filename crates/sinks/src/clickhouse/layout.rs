//! The ReplacingMergeTree that stands for a table.

use arrow::datatypes::{DataType, Field};
use itertools::Itertools;
use lakefeed_project::{ClickhouseTable, PartitionField, Transform};

use super::client::{identifier, literal};
use crate::{SinkError, TableVersion};

pub(super) const VERSION: &str = "_lakefeed_version";
pub(super) const DELETED: &str = "_lakefeed_deleted";
/// How many inserts the server remembers, to drop one that is sent again.
const DEDUPLICATION_WINDOW: usize = 1000;

pub(super) struct Layout {
    /// Each column's name and type, without the two above.
    pub columns: Vec<(String, String)>,
    /// The columns by which ClickHouse finds a row's older versions.
    pub identity: Vec<usize>,
    order_by: String,
    partition_by: String,
}

impl Layout {
    pub fn new(table: &TableVersion, options: &ClickhouseTable) -> Result<Self, SinkError> {
        let (schema, name) = (table.schema(), table.table().name());
        if let Some(taken) = [VERSION, DELETED].into_iter().find(|it| schema.index_of(it).is_ok()) {
            let message = format!("the sink keeps the column name {taken} for itself");
            return Err(SinkError::refused(
                message,
                format!("rename that column of {name} in a model"),
            ));
        }
        let find = |setting: &str, column: &str| {
            schema.index_of(column).map_err(|_| {
                let known = schema.fields().iter().map(|field| field.name()).join(", ");
                let message = format!("`{setting}` names {column}, which {name} lacks");
                SinkError::refused(message, format!("its columns are {known}"))
            })
        };
        let sorted: Vec<_> =
            options.order_by.iter().map(|it| find("order_by", it)).try_collect()?;
        let sorted = sorted.into_iter().chain(table.key().iter().copied()).unique().collect_vec();
        let (mut identity, mut partitions) = (sorted.clone(), Vec::new());
        for partition in &options.partition_by {
            let column = find("partition_by", &partition.column)?;
            identity.push(column);
            partitions.push(partition_expression(partition, schema.field(column))?);
        }
        let column = |field: &Field| (field.name().clone(), column_type(field.data_type()));
        Ok(Self {
            columns: schema.fields().iter().map(|field| column(field)).collect(),
            identity: identity.into_iter().unique().collect(),
            order_by: sorted.iter().map(|at| identifier(schema.field(*at).name())).join(", "),
            partition_by: partitions.join(", "),
        })
    }

    pub fn create(&self, table: &str, comment: &str) -> String {
        let columns =
            self.columns.iter().map(|(name, kind)| format!("{} {kind}", identifier(name)));
        let partition_by = match &*self.partition_by {
            "" => String::new(),
            expressions => format!("PARTITION BY ({expressions}) "),
        };
        format!(
            "CREATE TABLE {table} ({}, {VERSION} UInt64, {DELETED} UInt8) \
             ENGINE = ReplacingMergeTree({VERSION}, {DELETED}) {partition_by}ORDER BY ({}) \
             SETTINGS allow_nullable_key = 1, non_replicated_deduplication_window = {DEDUPLICATION_WINDOW} \
             COMMENT {}",
            columns.format(", "),
            self.order_by,
            literal(comment)
        )
    }
}

/// As `system.columns` spells it. Nested values travel as JSON, since an Array, a Map or a Tuple
/// would turn NULL into an empty value.
fn column_type(data_type: &DataType) -> String {
    let plain = match data_type {
        DataType::Boolean => "Bool",
        DataType::Int32 => "Int32",
        DataType::Int64 => "Int64",
        DataType::Float32 => "Float32",
        DataType::Float64 => "Float64",
        DataType::Decimal128(digits, scale) => &format!("Decimal({digits}, {scale})"),
        DataType::Date32 => "Date32",
        // A wall-clock value reads as it was written in a zone without jumps.
        DataType::Timestamp(..) => "DateTime64(6, 'UTC')",
        _ => "String",
    };
    format!("Nullable({plain})")
}

fn partition_expression(partition: &PartitionField, field: &Field) -> Result<String, SinkError> {
    let column = identifier(field.name());
    let has_time = matches!(field.data_type(), DataType::Timestamp(..));
    let has_date = has_time || *field.data_type() == DataType::Date32;
    Ok(match partition.transform {
        Transform::Identity if !field.data_type().is_floating() => column,
        Transform::Hour if has_time => format!("intDiv(toYYYYMMDDhhmmss({column}), 10000)"),
        Transform::Day if has_date => format!("toYYYYMMDD({column})"),
        Transform::Month if has_date => format!("toYYYYMM({column})"),
        Transform::Year if has_date => format!("toYear({column})"),
        _ => {
            return Err(SinkError::refused(
                format!(
                    "the sink cannot partition by {partition}, where the column is {}",
                    field.data_type()
                ),
                "use a column that is no float, or hour, day, month or year of a time",
            ));
        }
    })
}
