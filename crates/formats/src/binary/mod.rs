//! Formats whose messages are written under a schema: Avro and Protobuf.
//!
//! Each message is read with the schema that it was written with, into that schema's own types.
//! Whole columns are then brought to the table's types, and the messages put back in order.

mod chunk;
pub(crate) mod column;
mod convert;
pub(crate) mod file;
mod registry;
mod schemas;
mod text_key;
pub(crate) mod wire;

use anyhow::{Context, Result};
use arrow::datatypes::{DataType, Fields, Schema, TimeUnit};
use indexmap::IndexMap;
use lakefeed_project::{ColumnType, TableOptions, normalize_name};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::chunk::{Job, Reader};
use self::column::{Column, field};
use self::convert::Conversions;
pub use self::registry::{Registry, RegistryUnavailable};
use self::schemas::{Route, Schemas};
use self::wire::Read;
use crate::shape::UTC;
use crate::{
    ColumnNames, DecodeOptions, Decoded, Decoder, Message, Output, RECORD_LIMIT_BYTES, common_type,
};

/// The most fields of one schema, nested ones included.
pub(crate) const MOST_COLUMNS: usize = 10_000;
const CHUNK_MESSAGES: usize = 16 << 10;

pub(crate) fn instant() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))
}

/// How the messages of one schema are read.
pub(crate) trait Layout: Send + Sync {
    fn fields(&self) -> &[SourceField];

    /// Gives each column one value. After a fault they may hold any part of one.
    fn read(&self, input: &[u8], columns: &mut [Column]) -> Read<()>;
}

pub(crate) struct SourceField {
    pub name: String,
    /// Its names in earlier versions of the schema.
    pub aliases: Vec<String>,
    pub data_type: DataType,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Learned {
    source_names: ColumnNames,
    column_types: IndexMap<String, ColumnType>,
}

pub struct BinaryDecoder {
    table: String,
    options: TableOptions,
    schemas: Schemas,
    conversions: Conversions,
    learned: Learned,
}

impl BinaryDecoder {
    pub fn new(options: &DecodeOptions, state: Option<&Value>) -> Result<Self> {
        let table = options.table.clone();
        let learned = state.map(Learned::deserialize).transpose();
        let learned = learned.with_context(|| format!("the stored shape of {table} is damaged"))?;
        let mut learned = learned.unwrap_or_default();
        let own = options.settings.table_options(&table);
        learned.column_types.extend(own.columns.clone());
        let schemas = Schemas::new(options, &own.key)?;
        Ok(Self { table, options: own, schemas, conversions: Conversions::new(options), learned })
    }

    /// Records without keys. `schema` is the Avro schema that came with them, if one did.
    pub fn decode_records(&mut self, schema: Option<&str>, records: &[&[u8]]) -> Result<Decoded> {
        let Some(schema) = schema else {
            return self.decode(&records.iter().copied().map(Message::from).collect::<Vec<_>>());
        };
        let layout = self.schemas.written(schema)?;
        let routes: Vec<_> = records.iter().map(|body| Route::Read { layout, body }).collect();
        self.read(routes)
    }

    fn read(&mut self, mut routes: Vec<Route>) -> Result<Decoded> {
        let mut used = Vec::new();
        for route in &mut routes {
            match route {
                Route::Read { body, .. } if body.len() > RECORD_LIMIT_BYTES => {
                    *route = Route::Reject(crate::too_large());
                }
                Route::Read { layout, .. } if !used.contains(layout) => used.push(*layout),
                _ => {}
            }
        }
        // Values first, since they give the types that keys are read as.
        used.sort_by_key(|layout| self.schemas.is_key(*layout));
        let columns: Vec<_> = used.iter().map(|layout| self.columns_for(*layout)).collect();
        let types = self.learned.column_types.iter();
        let fields: Fields = types.map(|(name, kind)| field(name, kind.0.clone())).collect();
        let readers = used.iter().zip(columns).map(|(id, columns)| Reader {
            id: *id,
            layout: self.schemas.layout(*id),
            deletes: self.schemas.is_key(*id),
            columns,
        });
        let job = Job {
            table: &self.table,
            schema: Schema::new(fields).into(),
            readers: readers.collect(),
            declared: &self.options.columns,
            conversions: &self.conversions,
        };

        let chunks = routes.par_chunks(CHUNK_MESSAGES).map(|routes| job.read(routes));
        let (mut decoded, mut rows) = (Decoded::default(), 0);
        for (index, (records, rejects)) in
            chunks.collect::<Result<Vec<_>>>()?.into_iter().enumerate()
        {
            for mut reject in rejects {
                reject.message += index * CHUNK_MESSAGES;
                reject.rows_before += rows;
                decoded.rejects.push(reject);
            }
            if let Some(records) = records {
                rows += records.rows.num_rows();
                decoded.outputs.push((self.table.clone(), Output::Rows(records)));
            }
        }
        Ok(decoded)
    }

    /// For each field of a layout, the position of its column. Columns are added and widened.
    fn columns_for(&mut self, layout: usize) -> Vec<Option<usize>> {
        let fields = self.schemas.layout(layout).fields();
        let Learned { source_names, column_types } = &mut self.learned;
        if self.schemas.is_key(layout) {
            let key = &self.options.key;
            let column = |field: &SourceField| match (&key[..], fields) {
                ([only], [_]) => only.clone(),
                _ => normalize_name(&field.name),
            };
            let in_key = fields.iter().map(column).map(|name| key.contains(&name).then_some(name));
            return in_key.map(|name| column_types.get_index_of(&name?)).collect();
        }
        let column = |field: &SourceField| {
            let is_stored = |name: &&String| column_types.contains_key(&normalize_name(name));
            let is_free = |name: &&String| fields.iter().all(|other| other.name != **name);
            let earlier = field.aliases.iter().filter(is_free).find(is_stored);
            let name = earlier.filter(|_| !is_stored(&&field.name)).unwrap_or(&field.name);
            let name = source_names.column(name);
            let is_declared = self.options.columns.contains_key(&name);
            let entry = column_types.entry(name);
            let position = entry.index();
            let stored = entry.or_insert_with(|| ColumnType(field.data_type.clone()));
            if let Some(wider) = common_type(&stored.0, &field.data_type).filter(|_| !is_declared) {
                stored.0 = wider;
            }
            Some(position)
        };
        fields.iter().map(column).collect()
    }
}

impl Decoder for BinaryDecoder {
    fn decode(&mut self, messages: &[Message]) -> Result<Decoded> {
        let routes = self.schemas.route(messages)?;
        self.read(routes)
    }

    fn state(&self) -> Value {
        json!(self.learned)
    }
}
