use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use lakefeed_lake::*;

use crate::simulation::World;
use crate::*;

fn on_disk(folder: &Path) -> Lake {
    Lake::open(Location::folder(folder).unwrap(), LakeOptions::default())
}

fn failure<T>(outcome: anyhow::Result<T>) -> String {
    format!("{:#}", outcome.err().expect("it should fail"))
}

/// A lake with a flushed file, and snapshots 3 and 4 in its tail.
fn filled(folder: &Path) -> Writer {
    let writer = Writer::open(&on_disk(folder)).unwrap();
    upsert(&writer, &named(0..10, "a")).unwrap();
    writer.flush().unwrap();
    upsert(&writer, &named(5..15, "b")).unwrap();
    upsert(&writer, &named(14..16, "c")).unwrap();
    writer
}

fn flip_byte(path: &Path, at: usize) {
    let mut bytes = std::fs::read(path).unwrap();
    bytes[at] ^= 1;
    std::fs::remove_file(path).unwrap();
    std::fs::write(path, bytes).unwrap();
}

fn log_object(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("log/{number:020}"))
}

#[test]
fn a_second_writer_is_refused_until_the_first_ends() {
    let folder = tempfile::tempdir().unwrap();
    let first = filled(folder.path());
    assert!(failure(Writer::open(&on_disk(folder.path()))).contains("another process is writing"));
    let rows = rows_of(&first.head());
    drop(first);
    assert_eq!(rows_of(&Writer::open(&on_disk(folder.path())).unwrap().head()), rows);
}

#[test]
fn any_flipped_byte_or_gap_in_the_log_is_a_stop() {
    let folder = tempfile::tempdir().unwrap();
    drop(filled(folder.path()));
    let object = log_object(folder.path(), 3);
    for at in (0..std::fs::read(&object).unwrap().len()).rev().step_by(7) {
        flip_byte(&object, at);
        assert!(failure(on_disk(folder.path()).latest()).contains("00003"), "byte {at}");
        flip_byte(&object, at);
    }
    std::fs::remove_file(&object).unwrap();
    assert!(failure(Writer::open(&on_disk(folder.path()))).contains("it is missing"));
}

#[test]
fn a_flipped_byte_in_a_data_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let writer = filled(folder.path());
    assert_eq!(writer.lake().verify_files(&[]).unwrap(), 6);
    let file = writer.head().table(TABLE).unwrap().files().remove(0);
    flip_byte(&folder.path().join(&file.path), 20);
    assert!(failure(writer.lake().verify_files(&[TABLE.into()])).contains(&file.path));
}

#[test]
fn a_backup_reads_at_once_and_writes_once_adopted() {
    let (folder, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let writer = filled(folder.path());
    assert_eq!(writer.lake().backup(Location::folder(copy.path()).unwrap()).unwrap(), 4);
    assert_eq!(rows_of(&on_disk(copy.path()).at(1).unwrap()), named(0..10, "a"));
    assert!(failure(Writer::open(&on_disk(copy.path()))).contains("lakefeed adopt"));

    let adopted = Writer::adopt(&on_disk(copy.path())).unwrap().head();
    assert_eq!(rows_of(&adopted), rows_of(&writer.head()));
    assert_ne!(adopted.lake_id(), writer.head().lake_id());
    assert_eq!(Writer::open(&on_disk(copy.path())).unwrap().head().lake_id(), adopted.lake_id());
}

#[test]
fn foreign_metadata_stops_publishing_but_not_commits() {
    let folder = tempfile::tempdir().unwrap();
    let writer = filled(folder.path());
    let foreign = folder.path().join("tables/ods/items/metadata/v2.metadata.json");
    std::fs::write(&foreign, "{}").unwrap();
    assert!(failure(writer.flush()).contains("another engine wrote"));
    upsert(&writer, &named(20..21, "d")).unwrap();
    assert!(failure(writer.flush()).contains("another engine wrote"));
    writer.expire(Duration::ZERO, &[]).unwrap();
    assert_eq!(std::fs::read(&foreign).unwrap(), b"{}");

    std::fs::remove_file(&foreign).unwrap();
    writer.flush().unwrap();
    let hint = std::fs::read_to_string(foreign.with_file_name("version-hint.text")).unwrap();
    assert!(foreign.with_file_name(format!("v{hint}.metadata.json")).exists() && hint != "1");
}

#[test]
fn a_writer_that_wakes_after_expiry_changes_nothing() {
    let world = World::new();
    let (lake, store) = world.process();
    let frozen = Writer::open(&lake).unwrap();
    upsert(&frozen, &named(0..5, "a")).unwrap();
    assert!(failure(Writer::open(&world.process().0)).contains("another process is writing"));

    store.writes_left.store(0, SeqCst);
    world.clock.advance(Duration::from_secs(60));
    let successor = Writer::open(&world.process().0).unwrap();
    upsert(&successor, &named(0..5, "b")).unwrap();
    successor.flush().unwrap();
    successor.expire(Duration::ZERO, &[]).unwrap();
    let kept = lake.numbers().unwrap();

    store.writes_left.store(i64::MAX, SeqCst);
    assert!(failure(frozen.expire(Duration::ZERO, &[])).contains("taken over"));
    assert!(failure(upsert(&frozen, &named(9..10, "late"))).contains("another writer"));
    assert_eq!(lake.numbers().unwrap(), kept);
    assert_eq!(rows_of(&lake.latest().unwrap()), named(0..5, "b"));
}

#[test]
fn a_store_that_ignores_put_if_absent_is_refused() {
    let (lake, store) = World::new().process();
    store.ignores_conditions.store(true, SeqCst);
    assert!(failure(Writer::open(&lake)).contains("ignores put-if-absent"));
}

#[test]
fn clean_up_spares_the_files_of_an_open_draft() {
    let folder = tempfile::tempdir().unwrap();
    let writer = filled(folder.path());
    let (mut kept, mut abandoned) = (draft(&writer), draft(&writer));
    for draft in [&mut kept, &mut abandoned] {
        draft.append(&batch(&named(100..110, "staged"))).unwrap();
        draft.spill().unwrap();
    }
    drop(abandoned);
    assert_eq!(writer.expire(Duration::from_secs(3600), &[]).unwrap().files, 1);
    commit(&writer, kept).unwrap();
    assert_eq!(rows_of(&on_disk(folder.path()).latest().unwrap()).len(), 26);
}

#[test]
fn a_purge_leaves_no_trace_of_a_row_and_keeps_the_rest_of_history() {
    let folder = tempfile::tempdir().unwrap();
    let writer = filled(folder.path());
    // Long and without repeats, so that it would stand in a file as it is.
    let secret = "zq7Xk2pLw9vB4mRt6yHc";
    upsert(&writer, &[(7, secret.into())].into()).unwrap();
    let pinned = upsert(&writer, &named([3], "d")).unwrap().number();
    writer.flush().unwrap();
    let holders = || {
        let listed = futures::executor::block_on_stream(writer.lake().location().store.list(None));
        let read = listed
            .map(|object| std::fs::read(folder.path().join(object.unwrap().location.as_ref())));
        read.filter(|bytes| String::from_utf8_lossy(bytes.as_ref().unwrap()).contains(secret))
            .count()
    };
    assert!(holders() > 1);
    let without_it = |snapshot: &Snapshot| {
        let mut drafts: Vec<Draft> = snapshot.table(TABLE).map(Table::draft).into_iter().collect();
        drafts.iter_mut().try_for_each(|draft| delete(draft, [7]))?;
        Ok(Commit { drafts, ..Commit::default() })
    };
    let mut expected = [2, pinned].map(|number| rows_of(&writer.lake().at(number).unwrap()));
    expected.iter_mut().for_each(|rows| assert!(rows.remove(&7).is_some()));

    let commit = without_it(&writer.head()).unwrap();
    writer.commit(commit).unwrap();
    writer.purge(&[TABLE.into()].into(), &[pinned], without_it).unwrap();

    assert_eq!(holders(), 0);
    let lake = on_disk(folder.path());
    assert_eq!([2, pinned].map(|number| rows_of(&lake.at(number).unwrap())), expected);
    assert_eq!(rows_of(&lake.latest().unwrap()), expected[1]);
    lake.verify_files(&[]).unwrap();
}
