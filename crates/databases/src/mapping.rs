//! Turns rows of one database table into records of its lake table.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimestampMicrosecondType};
use chrono::{DateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;
use lakefeed_formats::{ColumnNames, Records, widen_array};
use lakefeed_project::Mode;
use lakefeed_sources::{Action, Scope};

use crate::column::instant_type;
use crate::layout::Layout;
use crate::rows::Batch;
use crate::selection::Options;
use crate::table::{Column, Obstacle, Shape, Table, TableName};

/// Under `into:`, the column that names the table a row came from.
const SHARD: &str = "_shard";

pub struct Mapping {
    table: TableName,
    shape: Arc<Shape>,
    options: Arc<Options>,
    /// The shape's columns in order, and then the shard.
    schema: SchemaRef,
}

impl Mapping {
    pub fn new(table: &Table, options: &Arc<Options>) -> Self {
        let mut names = ColumnNames::default();
        // No column has a NUL in its name, so this reserves `_shard` without standing for one.
        let shard = options.is_sharded().then(|| names.column("\0shard"));
        let fields = table.shape.columns.iter().map(|column| {
            let name = names.column(&column.name);
            let data_type = match (options.entry.table.columns.get(&name), &column.data_type) {
                (Some(declared), _) => declared.0.clone(),
                (None, DataType::Timestamp(..)) if options.timezone.is_some() => instant_type(),
                (None, data_type) => data_type.clone(),
            };
            Field::new(name, data_type, true)
        });
        let shard = shard.map(|name| Field::new(name, DataType::Utf8, true));
        Self {
            schema: Arc::new(Schema::new(fields.chain(shard).collect::<Vec<_>>())),
            table: table.name.clone(),
            shape: table.shape.clone(),
            options: options.clone(),
        }
    }

    pub fn shape(&self) -> &Arc<Shape> {
        &self.shape
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The lake's name for one of the shape's columns.
    pub fn name(&self, column: usize) -> &str {
        self.schema.field(column).name()
    }

    pub fn layout(&self) -> Result<Layout, Obstacle> {
        let columns = self.schema.fields().iter().enumerate().map(|(index, field)| Column {
            name: field.name().clone(),
            data_type: field.data_type().clone(),
            encoding: String::new(),
            id: self
                .shape
                .columns
                .get(index)
                .filter(|_| !self.options.is_sharded())
                .and_then(|c| c.id),
        });
        Ok(Layout { columns: columns.collect(), key: self.key()? })
    }

    fn key(&self) -> Result<Vec<String>, Obstacle> {
        let table = &self.table;
        if self.shape.columns.is_empty() {
            let remedy = "leave it out of `tables`, or exclude fewer columns";
            return Err(Obstacle::new(format!("{table} has no columns to read"), remedy));
        }
        let own_key = || {
            let names = self.shape.key.iter().map(|name| {
                let index = self.shape.index_of(name).ok_or_else(|| {
                    let reason = format!("{name} is in the key of {table}");
                    Obstacle::new(reason, "take it out of `exclude_columns`")
                })?;
                Ok(self.name(index).to_owned())
            });
            names.collect::<Result<Vec<_>, Obstacle>>()
        };
        let mut key = self.options.entry.table.key.clone();
        if key.is_empty() {
            let mut key = own_key()?;
            if self.options.is_sharded() && !key.is_empty() {
                key.insert(0, SHARD.into());
            }
            return Ok(key);
        }
        if let Some(name) = key.iter().find(|name| self.schema.index_of(name).is_err()) {
            return Err(Obstacle::new(format!("{table} has no column {name}"), "correct `key`"));
        }
        if self.options.is_sharded() && !key.iter().any(|name| name == SHARD) {
            return Err(Obstacle::new("shards can share a key", "add _shard to `key`"));
        }
        if self.options.mode == Mode::Cdc && !self.shape.key.is_empty() {
            let mut own = own_key()?;
            own.sort();
            key.retain(|name| name != SHARD || !self.options.is_sharded());
            key.sort();
            if key != own {
                let reason = format!("the log identifies rows of {table} by ({})", own.join(", "));
                return Err(Obstacle::new(reason, "remove `key`"));
            }
        }
        Ok(self.options.entry.table.key.clone())
    }

    /// Whether the key is the database's, unconverted, so that no two rows of a copy share it.
    pub fn keeps_own_key(&self) -> bool {
        let mut columns = self.shape.columns.iter().zip(self.schema.fields());
        self.options.entry.table.key.is_empty()
            && columns.all(|(column, field)| {
                column.data_type == *field.data_type() || !self.shape.key.contains(&column.name)
            })
    }

    pub fn truncate(&self) -> Action {
        Action::Truncate(match self.options.is_sharded() {
            true => Scope::Where { column: SHARD.into(), value: self.table.to_string() },
            false => Scope::Table,
        })
    }

    /// Gives values of one of the shape's columns the lake's type.
    pub fn convert(&self, column: usize, mut values: ArrayRef) -> Result<ArrayRef> {
        let to = self.schema.field(column).data_type();
        if values.data_type() == to {
            return Ok(values);
        }
        if let (DataType::Timestamp(_, None), Some(zone)) =
            (values.data_type(), self.options.timezone)
        {
            let clocks = values.as_primitive::<TimestampMicrosecondType>();
            let instants =
                clocks.unary::<_, TimestampMicrosecondType>(|clock| to_instant(clock, zone));
            values = Arc::new(instants.with_data_type(instant_type()));
        }
        cast_exactly(&values, to).with_context(|| {
            format!("{}.{} does not fit its declared type", self.table, self.name(column))
        })
    }

    /// Also tells `count_unfit` of each column with values that became NULL.
    pub fn records(&self, batch: Batch, mut count_unfit: impl FnMut(&str, u64)) -> Result<Records> {
        for (index, &count) in batch.unfit.iter().enumerate().filter(|(_, count)| **count > 0) {
            let name = self.name(index);
            let in_key = self.shape.key.contains(&self.shape.columns[index].name)
                || self.options.entry.table.key.iter().any(|key| key == name);
            ensure!(
                !in_key,
                "key column {}.{name} has a value that its type cannot hold in the lake",
                self.table
            );
            count_unfit(name, count);
        }
        let columns = batch.columns.into_iter().enumerate();
        let mut columns = columns
            .map(|(index, values)| self.convert(index, values))
            .collect::<Result<Vec<_>>>()?;
        if self.options.is_sharded() {
            columns.push(Arc::new(StringArray::new_repeated(self.table.to_string(), batch.count)));
        }
        let unchanged = batch.unchanged.into_iter().enumerate();
        let unchanged =
            unchanged.filter_map(|(index, rows)| Some((self.name(index).into(), rows?)));
        Ok(Records {
            rows: RecordBatch::try_new(self.schema.clone(), columns)?,
            deleted: batch.deleted,
            unchanged: unchanged.collect(),
        })
    }
}

/// Fails where a cast would round.
fn cast_exactly(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let cast = widen_array(values, to)?;
    let compared_as = match (values.data_type(), to) {
        (DataType::Utf8, DataType::Decimal128(..)) => &DataType::Decimal256(76, 38),
        (DataType::Utf8, _) => to,
        (from, _) => from,
    };
    let same = *widen_array(values, compared_as)? == *widen_array(&cast, compared_as)?;
    ensure!(same, "a value would lose digits");
    Ok(cast)
}

/// A repeated reading is its first occurrence, and a skipped one keeps the offset before the gap.
fn to_instant(clock_micros: i64, zone: Tz) -> i64 {
    let offset = DateTime::from_timestamp_micros(clock_micros).map(|clock| {
        let clock = clock.naive_utc();
        let before_gap = || zone.offset_from_utc_datetime(&(clock - TimeDelta::days(1)));
        zone.offset_from_local_datetime(&clock).earliest().unwrap_or_else(before_gap)
    });
    clock_micros - offset.map_or(0, |offset| i64::from(offset.fix().local_minus_utc()) * 1_000_000)
}
