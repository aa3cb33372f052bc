//! Indexes that outgrow their memory, and outlive their process.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use arrow::array::ArrayRef;
use lakefeed_lake::*;
use object_store::ObjectStoreExt;

use crate::simulation::World;
use crate::*;

/// With the memory of these tests, a run holds about 4,000 entries.
const ROWS: i64 = 30_000;

fn restart(world: &World) -> Writer {
    world.clock.advance(Duration::from_secs(11));
    Writer::open(&world.process().0).unwrap()
}

fn kept_runs(world: &World) -> BTreeSet<PathBuf> {
    let folders = world.scratch.path().join("cache").read_dir().unwrap();
    let files = folders.flat_map(|folder| folder.unwrap().path().read_dir().unwrap());
    let paths = files.map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "run")).collect()
}

/// Searches for every key that there could be.
fn assert_finds(table: &Table, rows: &Rows) {
    let keys: [ArrayRef; 1] = [Arc::new(Int64Array::from_iter_values(0..2 * ROWS))];
    let found = table.find(&[0], &keys).unwrap();
    assert!(found.probes.iter().map(|probe| i64::from(*probe)).eq(rows.keys().copied()));
    assert_eq!(table.take(&found.ids, &[0, 1]).unwrap().columns(), batch(rows).columns());
    assert!(table.find_one(&[0], &keys).unwrap().into_iter().flatten().eq(found.ids));
}

fn loaded(world: &World) -> (Writer, Rows) {
    let (writer, rows) = (restart(world), named(0..ROWS, "a"));
    assert_finds(upsert(&writer, &rows).unwrap().table(TABLE).unwrap(), &rows);
    writer.flush().unwrap();
    assert!(!kept_runs(world).is_empty());
    (writer, rows)
}

#[test]
fn runs_find_every_row_through_merges_and_restarts() {
    let (world, mut rng) = (World::new(), fastrand::Rng::with_seed(1));
    let (mut writer, mut rows) = loaded(&world);
    let first = (writer.head(), rows.clone());
    for round in 0..12 {
        let changed = named((0..6000).map(|_| rng.i64(0..2 * ROWS)), &format!("{round}-"));
        upsert(&writer, &changed).unwrap();
        rows.extend(changed);
        if round % 2 == 0 {
            writer.flush().unwrap();
        }
        if round == 5 {
            assert_finds(first.0.table(TABLE).unwrap(), &first.1);
        }
        if round > 5 && round % 3 != 0 {
            writer = restart(&world);
        }
        assert_finds(writer.head().table(TABLE).unwrap(), &rows);
    }
}

#[test]
fn a_restart_reads_only_the_keys_that_no_run_has() {
    let world = World::new();
    let writer = restart(&world);
    // The later rows push the earlier ones out of memory.
    for ids in [0..1000, 1000..ROWS, ROWS..ROWS + 1] {
        upsert(&writer, &named(ids, "a")).unwrap();
        writer.flush().unwrap();
    }
    let oldest = writer.head().table(TABLE).unwrap().files().remove(0).path;
    futures::executor::block_on(world.bucket.store.delete(&oldest.into())).unwrap();

    let head = restart(&world).head();
    let key: ArrayRef = Arc::new(Int64Array::from(vec![7]));
    assert!(head.table(TABLE).unwrap().find_one(&[0], &[key]).unwrap()[0].is_some());
}

#[test]
fn a_damaged_or_missing_run_is_built_again() {
    let world = World::new();
    let (_, rows) = loaded(&world);
    let mut runs = kept_runs(&world);
    std::fs::remove_file(runs.pop_first().unwrap()).unwrap();
    for run in runs {
        let mut bytes = std::fs::read(&run).unwrap();
        bytes[100] ^= 1;
        std::fs::write(run, bytes).unwrap();
    }
    assert_finds(restart(&world).head().table(TABLE).unwrap(), &rows);
}

#[test]
fn ids_that_were_never_committed_do_not_mislead_the_next_process() {
    let world = World::new();
    let (writer, mut rows) = loaded(&world);
    let mut lost = draft(&writer);
    lost.append(&batch(&named(ROWS..ROWS + 10_000, "lost"))).unwrap();
    delete(&mut lost, [0]).unwrap();
    std::mem::forget(lost);

    let (writer, other) = (restart(&world), named(ROWS + 10_000..2 * ROWS, "b"));
    upsert(&writer, &other).unwrap();
    rows.extend(other);
    assert_finds(writer.head().table(TABLE).unwrap(), &rows);
}

#[test]
fn runs_of_a_later_history_are_dropped_when_the_lake_is_put_back() {
    let mut world = World::new();
    let (writer, mut rows) = loaded(&world);
    let earlier = Location::memory();
    for path in world.paths() {
        let path = path.as_str().into();
        let copy = async {
            let bytes = world.bucket.store.get(&path).await?.bytes().await?;
            earlier.store.put(&path, bytes.into()).await
        };
        futures::executor::block_on(copy).unwrap();
    }
    upsert(&writer, &named(ROWS..ROWS + 10_000, "forgotten")).unwrap();
    upsert(&writer, &named([0], "forgotten")).unwrap();
    writer.flush().unwrap();

    world.bucket = earlier;
    let (writer, other) = (restart(&world), named(ROWS + 10_000..2 * ROWS, "b"));
    upsert(&writer, &other).unwrap();
    rows.extend(other);
    assert_finds(writer.head().table(TABLE).unwrap(), &rows);
}

#[test]
fn a_purge_leaves_no_run_behind() {
    let world = World::new();
    let (writer, _) = loaded(&world);
    writer.purge(&[TABLE.into()].into(), &[], |_| Ok(Commit::default())).unwrap();
    assert_eq!(kept_runs(&world), BTreeSet::new());
}

#[test]
fn replacing_pairs_each_of_many_equal_rows_once() {
    let rows = |count: i64| {
        let values = Int64Array::from_iter_values((0..count).map(|row| row % 3));
        RecordBatch::try_from_iter([("n", Arc::new(values) as ArrayRef)]).unwrap()
    };
    let world = World::new();
    let mut draft = world.process().0.create_table(TABLE, &rows(0).schema()).unwrap();
    draft.append(&rows(ROWS)).unwrap();
    assert_eq!(draft.find(&[0], rows(1).columns()).unwrap().ids.len() as i64, ROWS / 3);

    let mut replacement = Replacement::new(draft.ids().clone(), &[]);
    assert_eq!(replacement.new_rows(&draft, &rows(ROWS - 300)).unwrap().num_rows(), 0);
    assert_eq!(replacement.unmatched().len(), 300);
    assert_eq!(replacement.new_rows(&draft, &rows(330)).unwrap().num_rows(), 30);
    assert!(replacement.unmatched().is_empty());
}
