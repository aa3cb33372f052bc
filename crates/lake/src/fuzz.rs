//! Mutated log objects.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use lakefeed_testing::fuzz;

use crate::log::{BodyWriter, Content, Entry, Header, log_path};
use crate::{Commit, IdSet, Lake, StateChange, Writer};

/// A lake whose log has a flush, commits with rows and deletes, and another flush.
fn lake() -> Result<Lake> {
    let writer = Writer::open(&Lake::in_memory())?;
    let rows = RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from(vec![1, 2, 3])) as _),
        ("name", Arc::new(StringArray::from(vec!["a", "b", "c"])) as _),
    ])?;
    let mut draft = writer.lake().create_table("ods.t", &rows.schema())?;
    for _ in 0..2 {
        let ids = draft.append(&rows)?;
        draft.remove(&(ids.start..ids.start + 1).into());
        let state = StateChange { namespace: "n".into(), key: "k".into(), value: Some(1.into()) };
        let commit = Commit { drafts: vec![draft], state: vec![state], ..Commit::default() };
        draft = writer.commit(commit)?.table("ods.t").unwrap().draft();
    }
    writer.flush()?;
    Ok(writer.lake().clone())
}

fn objects(lake: &Lake) -> Vec<[Vec<u8>; 1]> {
    let read = |number| lake.location().try_get(&log_path(number)).unwrap().unwrap().to_vec();
    lake.numbers().unwrap().into_iter().map(|number| [read(number)]).collect()
}

#[test]
fn fuzz_log_objects() {
    let objects = objects(&lake().unwrap());
    fuzz(&objects, |object| {
        Entry::decode(Bytes::copy_from_slice(&object[0]))?.body()?;
        assert!(objects.contains(object), "the damage went unnoticed");
        Ok(())
    });
}

/// As if a faulty writer had sealed them. The rows are left out, since Arrow reads those.
#[test]
fn fuzz_log_headers() {
    let lake = lake().unwrap();
    let header = |[object]: [Vec<u8>; 1]| {
        let mut header = Entry::decode(object.into()).unwrap().header;
        let tables = match &mut header.content {
            Content::Commit { tables, .. } => tables,
            Content::Flush(checkpoint) => &mut checkpoint.tables,
        };
        for table in tables {
            (table.added, table.removed, table.rows) = (0..16, 0..0, None);
        }
        [serde_json::to_vec(&header).unwrap()]
    };
    let (headers, head) =
        (Vec::from_iter(objects(&lake).into_iter().map(header)), lake.latest().unwrap());
    fuzz(&headers, |[header]| {
        let mut body = BodyWriter::default();
        body.ids(&(1..3).into());
        let entry = Entry::decode(body.seal(&serde_json::from_slice::<Header>(header)?)?)?;
        entry.header.objects();
        let Content::Commit { tables, .. } = &entry.header.content else {
            return lake.flushed(&entry).map(drop);
        };
        tables.iter().try_for_each(|table| head.clone().replay(&lake, table, &entry.body()?))
    });
}

#[test]
fn fuzz_log_row_ids() {
    let encoded = |ids: &IdSet| {
        let mut bytes = Vec::new();
        ids.encode(&mut bytes);
        bytes
    };
    let sets =
        [[1, 70_000, 1 << 40].into_iter().collect(), (65_530..131_080).into(), (0..5000).into()];
    fuzz(&sets.each_ref().map(|ids| [encoded(ids)]), |[bytes]| {
        let ids = IdSet::decode(bytes)?;
        let again = IdSet::decode(&encoded(&ids)).unwrap();
        assert!(again.minus(&ids).is_empty() && ids.minus(&again).is_empty());
        assert!(ids.iter().step_by(64).take(100).is_sorted());
        Ok(())
    });
}

#[test]
fn row_ids_beyond_64_bits_are_refused() {
    assert!(IdSet::decode(b"\0\0\0\0\0\0\0\x80\x01\0\0\0\0\0").is_err());
}

#[test]
fn a_header_that_is_longer_than_its_object_is_refused() {
    let [mut without_body] = objects(&lake().unwrap()).remove(0);
    let length_at = without_body.len() - 16;
    without_body[length_at + 2] += 1;
    assert!(Entry::decode(without_body.into()).is_err());
}
