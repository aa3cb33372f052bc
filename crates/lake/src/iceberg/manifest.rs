//! Manifests and manifest lists.

use anyhow::Result;
use bytes::Bytes;
use chrono::{DateTime, Utc};
use rayon::prelude::*;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Published;
use super::avro::Avro;
use super::deletes::FILE_PATH_FIELD;
use super::metadata::{partition_fields, schema};
use crate::scalar::Scalar;
use crate::shape::{Kind, Shape};
use crate::table::Table;

/// A manifest's content, and that of its files.
const DATA: i64 = 0;
const DELETES: i64 = 1;

struct ManifestEntry<'a> {
    url: String,
    snapshot: u64,
    rows: u64,
    bytes: u64,
    partition: &'a [Option<Scalar>],
    /// By field id.
    nulls: Vec<(i32, u64)>,
    bounds: Vec<(i32, [Vec<u8>; 2])>,
}

/// Writes the manifests of a flushed table, and notes them in `published`.
pub(crate) fn write_manifests(
    table: &Table,
    published: &mut Published,
    time: DateTime<Utc>,
) -> Result<()> {
    published.timestamp_ms = time.timestamp_millis();
    if table.is_hidden() {
        return Ok(());
    }
    let location = table.lake().location();
    let stem = format!("{}/metadata/{}", table.folder(), Uuid::new_v4().simple());
    let (mut list, mut objects) = (Avro::default(), Vec::new());
    for (content, entries) in [(DATA, data(table, published)), (DELETES, deletes(table, published))]
    {
        let Some(oldest) = entries.iter().map(|entry| entry.snapshot).min() else { continue };
        let path = format!("{stem}-m{content}.avro");
        let bytes = manifest(&table.shape, published.snapshot, content, &entries);
        let (added, existing): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| entry.snapshot == published.snapshot);
        let rows = |entries: &[&ManifestEntry]| entries.iter().map(|entry| entry.rows).sum();
        list.bytes(location.url_of(&path)).count(bytes.len() as u64);
        list.long(table.shape.partition_spec_id.into()).long(content);
        list.count(published.snapshot).count(oldest).count(published.snapshot);
        list.count(added.len() as u64).count(existing.len() as u64).count(0);
        list.count(rows(&added)).count(rows(&existing)).count(0);
        list.some();
        summarize_partitions(&mut list, &table.shape, &entries);
        objects.push((path, bytes));
    }
    let number = published.snapshot.to_string();
    let metadata = [
        ("snapshot-id", number.clone()),
        ("sequence-number", number),
        ("format-version", "2".into()),
    ];
    let list = list.into_file(objects.len(), &list_schema(), &metadata);
    objects.insert(0, (format!("{stem}-list.avro"), list));
    published.manifests = objects.iter().map(|(path, _)| path.clone()).collect();
    objects.into_par_iter().try_for_each(|(path, bytes)| location.put(&path, bytes))
}

fn data<'a>(table: &'a Table, published: &Published) -> Vec<ManifestEntry<'a>> {
    let entries = table.files.list.iter().map(|file| {
        let meta = &file.meta;
        let columns =
            table.shape.columns.iter().filter_map(|c| Some((c, meta.columns.get(&c.id)?)));
        let bounds = columns.clone().filter_map(|(column, stored)| {
            let (min, max) = stored.bounds.as_ref()?;
            Some((column.id, [min.to_bytes(&column.kind), max.to_bytes(&column.kind)]))
        });
        ManifestEntry {
            url: table.lake().location().url_of(&meta.path),
            snapshot: published.files[&meta.path].snapshot,
            rows: meta.rows,
            bytes: meta.bytes,
            partition: &meta.partition,
            nulls: columns.map(|(column, stored)| (column.id, stored.nulls)).collect(),
            bounds: bounds.collect(),
        }
    });
    entries.collect()
}

fn deletes<'a>(table: &Table, published: &'a Published) -> Vec<ManifestEntry<'a>> {
    let url = |path: &String| table.lake().location().url_of(path);
    let entries = published.deletes.iter().map(|file| {
        // Whole paths, since PyIceberg matches data files on them.
        let bounds = [0, file.targets.len() - 1].map(|end| url(&file.targets[end]).into_bytes());
        ManifestEntry {
            url: url(&file.path),
            snapshot: file.snapshot,
            rows: file.rows,
            bytes: file.bytes,
            partition: &file.partition,
            nulls: vec![(FILE_PATH_FIELD, 0)],
            bounds: vec![(FILE_PATH_FIELD, bounds)],
        }
    });
    entries.collect()
}

fn manifest(shape: &Shape, snapshot: u64, content: i64, entries: &[ManifestEntry]) -> Bytes {
    let mut avro = Avro::default();
    for entry in entries {
        avro.long((entry.snapshot == snapshot).into());
        // The snapshot id, the data sequence number and the file sequence number.
        for _ in 0..3 {
            avro.some().count(entry.snapshot);
        }
        avro.long(content).bytes(&entry.url).bytes("PARQUET");
        for (value, field) in entry.partition.iter().zip(&shape.partitions) {
            match (value, &field.kind) {
                (None, _) => avro.null(),
                (Some(Scalar::Text(text)), _) => avro.some().bytes(text),
                (Some(Scalar::Number(n)), Kind::Boolean) => avro.some().fixed(&[*n as u8]),
                (Some(Scalar::Number(n)), Kind::Decimal(digits, _)) => {
                    avro.some().fixed(&n.to_be_bytes()[16 - decimal_bytes(*digits)..])
                }
                (Some(Scalar::Number(n)), _) => avro.some().long(*n as i64),
            };
        }
        avro.count(entry.rows).count(entry.bytes);
        avro.some().array(&entry.nulls, |avro, (id, _)| {
            avro.long((*id).into()).count(entry.rows);
        });
        avro.some().array(&entry.nulls, |avro, (id, nulls)| {
            avro.long((*id).into()).count(*nulls);
        });
        for end in 0..2 {
            avro.some().array(&entry.bounds, |avro, (id, bounds)| {
                avro.long((*id).into()).bytes(&bounds[end]);
            });
        }
        // Column sizes, NaN counts, key metadata, split offsets, equality ids and sort order.
        for _ in 0..6 {
            avro.null();
        }
    }
    let metadata = [
        ("schema", schema(shape).to_string()),
        ("schema-id", shape.revision.to_string()),
        ("partition-spec", Value::from(partition_fields(shape)).to_string()),
        ("partition-spec-id", shape.partition_spec_id.to_string()),
        ("format-version", "2".into()),
        ("content", if content == DATA { "data" } else { "deletes" }.into()),
    ];
    avro.into_file(entries.len(), &entry_schema(shape), &metadata)
}

fn summarize_partitions(list: &mut Avro, shape: &Shape, entries: &[ManifestEntry]) {
    list.array(&shape.partitions.iter().enumerate().collect::<Vec<_>>(), |list, (index, field)| {
        let values = entries.iter().map(|entry| entry.partition[*index].as_ref());
        list.fixed(&[values.clone().any(|value| value.is_none()).into()]).some().fixed(&[0]);
        for bound in [values.clone().flatten().min(), values.flatten().max()] {
            match bound {
                Some(bound) => list.some().bytes(bound.to_bytes(&field.kind)),
                None => list.null(),
            };
        }
    });
}

/// The fewest bytes that hold every number of so many digits.
fn decimal_bytes(digits: u8) -> usize {
    (10_u128.pow(digits.into()).ilog2() as usize + 2).div_ceil(8)
}

fn required(id: i64, name: &str, kind: impl Into<Value>) -> Value {
    json!({"name": name, "type": kind.into(), "field-id": id})
}

fn optional(id: i64, name: &str, kind: impl Into<Value>) -> Value {
    json!({"name": name, "type": ["null", kind.into()], "default": null, "field-id": id})
}

fn record(name: &str, fields: Vec<Value>) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

fn list_of(element_id: i64, kind: impl Into<Value>) -> Value {
    json!({"type": "array", "items": kind.into(), "element-id": element_id})
}

/// A map from field ids, whose value has the id after the key's.
fn by_field(key_id: i64, kind: &str) -> Value {
    let fields = vec![required(key_id, "key", "int"), required(key_id + 1, "value", kind)];
    let items = record(&format!("k{key_id}_v{}", key_id + 1), fields);
    json!({"type": "array", "logicalType": "map", "items": items})
}

fn entry_schema(shape: &Shape) -> Value {
    let partition =
        partition_fields(shape).into_iter().zip(&shape.partitions).map(|(spec, field)| {
            let id = spec["field-id"].as_i64().unwrap_or_default();
            let kind = match &field.kind {
                Kind::Date => json!({"type": "int", "logicalType": "date"}),
                kind @ (Kind::Timestamp | Kind::Timestamptz) => json!({
                    "type": "long",
                    "logicalType": "timestamp-micros",
                    "adjust-to-utc": *kind == Kind::Timestamptz,
                }),
                Kind::Decimal(digits, scale) => json!({
                    "type": "fixed",
                    "name": format!("decimal_{id}"),
                    "size": decimal_bytes(*digits),
                    "logicalType": "decimal",
                    "precision": digits,
                    "scale": scale,
                }),
                plain => json!(plain),
            };
            // Avro allows only plain names, and readers go by the id.
            let name = spec["name"].as_str().unwrap_or_default();
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && !name.starts_with(|c: char| c.is_ascii_digit());
            optional(id, &if is_plain { name.into() } else { format!("field_{id}") }, kind)
        });
    let file = vec![
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record("r102", partition.collect())),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        optional(109, "value_counts", by_field(119, "long")),
        optional(110, "null_value_counts", by_field(121, "long")),
        optional(125, "lower_bounds", by_field(126, "bytes")),
        optional(128, "upper_bounds", by_field(129, "bytes")),
        optional(108, "column_sizes", by_field(117, "long")),
        optional(137, "nan_value_counts", by_field(138, "long")),
        optional(131, "key_metadata", "bytes"),
        optional(132, "split_offsets", list_of(133, "long")),
        optional(135, "equality_ids", list_of(136, "int")),
        optional(140, "sort_order_id", "int"),
    ];
    let fields = vec![
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", record("r2", file)),
    ];
    record("manifest_entry", fields)
}

fn list_schema() -> Value {
    let summary = vec![
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ];
    let fields = vec![
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", list_of(508, record("r508", summary))),
    ];
    record("manifest_file", fields)
}
