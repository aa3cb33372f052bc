//! A Hive Metastore, with entries as Iceberg's own Hive catalog makes them.

use anyhow::{Context, Result};
use itertools::Itertools;
use lakefeed_project::HiveSink;
use serde_json::Value as Json;

use super::thrift::{Client, Struct, Value};
use super::{folder_of, is_ours, require_ours};
use crate::Catalog;

const METADATA_LOCATION: &str = "metadata_location";

// Ids from the metastore's Thrift definition. A method's arguments count from 1.
const TABLE_NAME: i16 = 1;
const TABLE_DATABASE: i16 = 2;
const TABLE_OWNER: i16 = 3;
const TABLE_STORAGE: i16 = 7;
const TABLE_PARTITION_KEYS: i16 = 8;
const TABLE_PARAMETERS: i16 = 9;
const TABLE_TYPE: i16 = 12;
const STORAGE_COLUMNS: i16 = 1;
const STORAGE_LOCATION: i16 = 2;
const STORAGE_INPUT_FORMAT: i16 = 3;
const STORAGE_OUTPUT_FORMAT: i16 = 4;
const STORAGE_SERDE: i16 = 7;
const SERDE_CLASS: i16 = 2;
const SERDE_PARAMETERS: i16 = 3;
const COLUMN_NAME: i16 = 1;
const COLUMN_TYPE: i16 = 2;
const GET_TABLE_NOT_FOUND: i16 = 2;
const GET_DATABASE_NOT_FOUND: i16 = 1;
const CREATE_DATABASE_EXISTS: i16 = 1;
const DROP_TABLE_NOT_FOUND: i16 = 1;

pub(crate) struct HiveMetastore(pub HiveSink);

/// A connection on behalf of one entry. None is kept, as servers and proxies close idle ones.
struct Entry {
    client: Client,
    database: String,
    name: String,
}

impl HiveMetastore {
    fn entry(&self, table: &str) -> Result<Entry> {
        let address = self.0.url.address();
        let client = Client::connect(address)
            .with_context(|| format!("cannot reach the metastore at {address}"))?;
        let (database, name) = self.0.tables.place(table);
        Ok(Entry { client, database: database.into(), name: name.into() })
    }
}

impl Catalog for HiveMetastore {
    fn check(&mut self) -> Result<()> {
        self.entry("default.lakefeed")?.get().map(drop)
    }

    fn register(&mut self, table: &str, metadata_location: &str, metadata: &Json) -> Result<()> {
        let (mut entry, folder) = (self.entry(table)?, folder_of(metadata)?);
        let Some(stored) = entry.get()? else {
            let table = entry.blank(folder);
            let columns = columns(metadata, &[])?;
            return entry.create(describe(&table, metadata_location, metadata, &columns));
        };
        let current = location_of(&stored);
        require_ours(&format!("{}.{}", entry.database, entry.name), current, folder)?;
        let old_columns = storage_of(&stored).children(STORAGE_COLUMNS);
        let columns = columns(metadata, &old_columns)?;
        if current == Some(metadata_location) && columns == old_columns {
            return Ok(());
        }
        // A metastore compares types by position and refuses a change, which is right for Hive's
        // own tables but not for Iceberg's. It does let the last columns go, and others come.
        let pairs = columns.iter().zip(&old_columns);
        let kept = pairs.take_while(|(new, old)| new.text(COLUMN_TYPE) == old.text(COLUMN_TYPE));
        let kept = kept.count();
        if kept < columns.len().min(old_columns.len()) {
            let storage = storage_of(&stored).with(STORAGE_COLUMNS, &old_columns[..kept]);
            entry.alter(stored.clone().with(TABLE_STORAGE, storage), current)?;
        }
        entry.alter(describe(&stored, metadata_location, metadata, &columns), current)
    }

    fn withdraw(&mut self, table: &str, folder: &str) -> Result<()> {
        let mut entry = self.entry(table)?;
        if entry.get()?.is_some_and(|stored| is_ours(location_of(&stored), folder)) {
            let keep_files = entry.identifier().with(3, Value::Bool(false));
            entry.client.call("drop_table", keep_files, Some(DROP_TABLE_NOT_FOUND))?;
        }
        Ok(())
    }
}

impl Entry {
    fn identifier(&self) -> Struct {
        Struct::of([(1, self.database.as_str().into()), (2, self.name.as_str().into())])
    }

    fn get(&mut self) -> Result<Option<Struct>> {
        let request = Struct::of([(1, self.identifier().into())]);
        let reply = self.client.call("get_table_req", request, Some(GET_TABLE_NOT_FOUND))?;
        reply.map(|reply| reply.child(1).cloned().context("the reply has no table")).transpose()
    }

    /// Its formats are abstract classes, so an engine without Iceberg fails instead of misreading.
    fn blank(&self, folder: &str) -> Struct {
        let serde = Struct::of([
            (SERDE_CLASS, "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe".into()),
            (SERDE_PARAMETERS, Value::text_map([])),
        ]);
        let storage = Struct::of([
            (STORAGE_LOCATION, folder.into()),
            (STORAGE_INPUT_FORMAT, "org.apache.hadoop.mapred.FileInputFormat".into()),
            (STORAGE_OUTPUT_FORMAT, "org.apache.hadoop.mapred.FileOutputFormat".into()),
            (STORAGE_SERDE, serde.into()),
        ]);
        Struct::of([
            (TABLE_NAME, self.name.as_str().into()),
            (TABLE_DATABASE, self.database.as_str().into()),
            (TABLE_OWNER, "lakefeed".into()),
            (TABLE_STORAGE, storage.into()),
            (TABLE_PARTITION_KEYS, Value::from(&[][..])),
            (TABLE_TYPE, "EXTERNAL_TABLE".into()),
        ])
    }

    fn create(&mut self, table: Struct) -> Result<()> {
        // A new database gets the metastore's default folder, since dropping one deletes that.
        let named = Struct::of([(1, self.database.as_str().into())]);
        if self.client.call("get_database", named.clone(), Some(GET_DATABASE_NOT_FOUND))?.is_none()
        {
            let database = Struct::of([(1, named.into())]);
            self.client.call("create_database", database, Some(CREATE_DATABASE_EXISTS))?;
        }
        self.client.call("create_table", Struct::of([(1, table.into())]), None).map(drop)
    }

    /// A metastore that knows the condition refuses if the entry no longer points to `expected`.
    fn alter(&mut self, table: Struct, expected: Option<&str>) -> Result<()> {
        let properties = Value::text_map([
            ("DO_NOT_UPDATE_STATS", "true"),
            ("expected_parameter_key", METADATA_LOCATION),
            ("expected_parameter_value", expected.unwrap_or_default()),
        ]);
        let arguments = self.identifier().with(3, table).with(4, Struct::of([(1, properties)]));
        self.client.call("alter_table_with_environment_context", arguments, None).map(drop)
    }
}

fn location_of(table: &Struct) -> Option<&str> {
    table.text_map(TABLE_PARAMETERS).get(METADATA_LOCATION).copied()
}

fn storage_of(table: &Struct) -> Struct {
    table.child(TABLE_STORAGE).cloned().unwrap_or_default()
}

/// The entry at this version. What others have set on it stays.
fn describe(
    table: &Struct,
    metadata_location: &str,
    metadata: &Json,
    columns: &[Struct],
) -> Struct {
    let snapshot = metadata["current-snapshot-id"].to_string();
    let mut parameters = table.text_map(TABLE_PARAMETERS);
    parameters.extend(location_of(table).map(|old| ("previous_metadata_location", old)));
    parameters.extend([
        ("table_type", "ICEBERG"),
        (METADATA_LOCATION, metadata_location),
        ("uuid", metadata["table-uuid"].as_str().unwrap_or_default()),
        ("current-snapshot-id", &snapshot),
        // With these, dropping the entry leaves the files.
        ("EXTERNAL", "TRUE"),
        ("external.table.purge", "false"),
    ]);
    let storage = storage_of(table).with(STORAGE_COLUMNS, columns);
    table.clone().with(TABLE_PARAMETERS, Value::text_map(parameters)).with(TABLE_STORAGE, storage)
}

/// The current columns, each with the comment that it has among the `old`.
fn columns(metadata: &Json, old: &[Struct]) -> Result<Vec<Struct>> {
    let mut schemas = metadata["schemas"].as_array().into_iter().flatten();
    let schema = schemas.find(|schema| schema["schema-id"] == metadata["current-schema-id"]);
    let columns =
        fields(schema.context("the table's metadata has no schema")?).map(|(name, kind)| {
            let column = old.iter().find(|column| column.text(COLUMN_NAME) == Some(&name)).cloned();
            column.unwrap_or_default().with(COLUMN_NAME, &*name).with(COLUMN_TYPE, &*kind)
        });
    Ok(columns.collect())
}

/// The names and Hive types of a struct's fields.
fn fields(parent: &Json) -> impl Iterator<Item = (String, String)> {
    parent["fields"].as_array().into_iter().flatten().map(|field| {
        (field["name"].as_str().unwrap_or_default().to_lowercase(), hive_type(&field["type"]))
    })
}

fn hive_type(iceberg: &Json) -> String {
    match iceberg.as_str().or(iceberg["type"].as_str()).unwrap_or_default() {
        "long" => "bigint".into(),
        "time" => "string".into(),
        "timestamptz" => "timestamp".into(),
        "list" => format!("array<{}>", hive_type(&iceberg["element"])),
        "map" => format!("map<{},{}>", hive_type(&iceberg["key"]), hive_type(&iceberg["value"])),
        "struct" => {
            // Hive's syntax for types has no quoting.
            let plain = |name: String| name.replace(|c: char| !c.is_alphanumeric(), "_");
            let mut fields = fields(iceberg).map(|(name, kind)| format!("{}:{kind}", plain(name)));
            format!("struct<{}>", fields.join(","))
        }
        same => same.replace(' ', ""),
    }
}
