//! A table's metadata document.

use serde_json::{Value, json};

use super::Published;
use crate::layout::Transform;
use crate::shape::{Column, Kind, Shape};
use crate::table::Table;

const FIRST_PARTITION_FIELD_ID: usize = 1000;

/// The same for the same flush, so that a restart can tell its own file from a foreign one.
pub(super) fn document(table: &Table, published: &Published) -> Value {
    let (location, shape) = (table.lake().location(), &table.shape);
    let (files, deletes) = (&table.files.list, &published.deletes);
    let bytes =
        files.iter().map(|file| file.meta.bytes).chain(deletes.iter().map(|file| file.bytes));
    let snapshot = json!({
        "snapshot-id": published.snapshot,
        "sequence-number": published.snapshot,
        "timestamp-ms": published.timestamp_ms,
        "manifest-list": location.url_of(&published.manifests[0]),
        "schema-id": shape.revision,
        "summary": {
            "operation": "overwrite",
            "total-data-files": files.len().to_string(),
            "total-delete-files": deletes.len().to_string(),
            "total-records": files.iter().map(|file| file.meta.rows).sum::<u64>().to_string(),
            "total-files-size": bytes.sum::<u64>().to_string(),
            "total-position-deletes": deletes.iter().map(|file| file.rows).sum::<u64>().to_string(),
            "total-equality-deletes": "0",
        },
    });
    json!({
        "format-version": 2,
        "table-uuid": table.uuid(),
        "location": location.url_of(&table.folder()),
        "last-sequence-number": published.snapshot,
        "last-updated-ms": published.timestamp_ms,
        "last-column-id": shape.last_field_id,
        "current-schema-id": shape.revision,
        "schemas": [schema(shape)],
        "default-spec-id": shape.partition_spec_id,
        "partition-specs": [{"spec-id": shape.partition_spec_id, "fields": partition_fields(shape)}],
        "last-partition-id": FIRST_PARTITION_FIELD_ID + shape.partitions.len() - 1,
        "default-sort-order-id": 0,
        "sort-orders": [{"order-id": 0, "fields": []}],
        // Without `gc.enabled`, other engines would purge or expire the lake's files on request.
        "properties": {"write.parquet.compression-codec": "zstd", "gc.enabled": "false"},
        "current-snapshot-id": published.snapshot,
        "refs": {"main": {"snapshot-id": published.snapshot, "type": "branch"}},
        "snapshots": [snapshot],
        "snapshot-log": [{"snapshot-id": published.snapshot, "timestamp-ms": published.timestamp_ms}],
        "metadata-log": [],
    })
}

/// Other engines note the version that they built on, and Lakefeed notes none.
pub(super) fn is_ours(document: &[u8]) -> bool {
    serde_json::from_slice::<Value>(document)
        .is_ok_and(|parsed| parsed["metadata-log"] == json!([]))
}

pub(super) fn schema(shape: &Shape) -> Value {
    json!({"type": "struct", "schema-id": shape.revision, "fields": fields(&shape.columns)})
}

fn fields(columns: &[Column]) -> Vec<Value> {
    let field = |Column { id, name, kind }: &Column| json!({"id": id, "name": name, "required": false, "type": type_of(kind)});
    columns.iter().map(field).collect()
}

fn type_of(kind: &Kind) -> Value {
    match kind {
        Kind::Decimal(digits, scale) => json!(format!("decimal({digits}, {scale})")),
        Kind::Struct(columns) => json!({"type": "struct", "fields": fields(columns)}),
        Kind::List(element) => json!({
            "type": "list",
            "element-id": element.id,
            "element": type_of(&element.kind),
            "element-required": false,
        }),
        Kind::Map(key, value) => json!({
            "type": "map",
            "key-id": key.id,
            "key": type_of(&key.kind),
            "value-id": value.id,
            "value": type_of(&value.kind),
            "value-required": false,
        }),
        plain => json!(plain),
    }
}

pub(super) fn partition_fields(shape: &Shape) -> Vec<Value> {
    let fields = shape.partitions.iter().zip(FIRST_PARTITION_FIELD_ID..).map(|(field, id)| {
        let source = shape.columns.iter().find(|column| column.id == field.source_id);
        let mut name = source.map_or_else(String::new, |column| column.name.clone());
        let transform = field.transform.to_string();
        if field.transform != Transform::Identity {
            name = format!("{name}_{}", transform.replace('[', "_").replace(']', ""));
            // Only an identity partition may share a column's name.
            while shape.columns.iter().any(|column| column.name == name) {
                name.push('_');
            }
        }
        json!({"name": name, "transform": transform, "source-id": field.source_id, "field-id": id})
    });
    fields.collect()
}
