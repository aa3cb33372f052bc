//! The lake against a plain model of it, on storage that fails.

mod indexes;
mod power;
mod simulation;
mod storage;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use lakefeed_lake::{Commit, Draft, Snapshot, Table, Writer};

const TABLE: &str = "ods.items";

type Rows = BTreeMap<i64, String>;

fn batch(rows: &Rows) -> RecordBatch {
    RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(rows.keys().copied())) as _),
        ("name", Arc::new(StringArray::from_iter_values(rows.values())) as _),
    ])
    .unwrap()
}

fn named(ids: impl IntoIterator<Item = i64>, name: &str) -> Rows {
    ids.into_iter().map(|id| (id, format!("{name}{id}"))).collect()
}

fn read(table: &Table) -> Rows {
    let mut rows = Rows::new();
    for batch in table.scan(&[0, 1]) {
        let batch = batch.unwrap();
        let ids = batch.column(0).as_primitive::<Int64Type>().values();
        for (id, name) in ids.iter().zip(batch.column(1).as_string::<i32>()) {
            assert!(rows.insert(*id, name.unwrap().into()).is_none(), "key {id} is doubled");
        }
    }
    assert_eq!(rows.len() as u64, table.rows());
    rows
}

fn rows_of(snapshot: &Snapshot) -> Rows {
    snapshot.table(TABLE).map(read).unwrap_or_default()
}

fn draft(writer: &Writer) -> Draft {
    let create = || writer.lake().create_table(TABLE, &batch(&Rows::new()).schema()).unwrap();
    writer.head().table(TABLE).map_or_else(create, Table::draft)
}

fn delete(draft: &mut Draft, ids: impl IntoIterator<Item = i64>) -> anyhow::Result<()> {
    let found = draft.find_one(&[0], &[Arc::new(Int64Array::from_iter_values(ids))])?;
    draft.remove(&found.into_iter().flatten().collect());
    Ok(())
}

fn commit(writer: &Writer, draft: Draft) -> anyhow::Result<Arc<Snapshot>> {
    writer.commit(Commit { drafts: vec![draft], ..Commit::default() })
}

fn upsert(writer: &Writer, rows: &Rows) -> anyhow::Result<Arc<Snapshot>> {
    let mut draft = draft(writer);
    delete(&mut draft, rows.keys().copied())?;
    draft.append(&batch(rows))?;
    commit(writer, draft)
}
