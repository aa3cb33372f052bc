use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arrow::array::AsArray;
use futures::TryStreamExt;
use lakefeed_lake::*;
use lakefeed_testing::Faulty;
use object_store::ObjectStoreExt;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use tempfile::TempDir;

use crate::power::VolatileDisk;
use crate::*;

const HISTORY: Duration = Duration::from_secs(3 * 86_400);

pub struct World {
    pub bucket: Location,
    pub clock: Arc<ManualClock>,
    pub scratch: TempDir,
    disk: Option<Arc<VolatileDisk>>,
}

impl World {
    pub fn new() -> Self {
        let clock = Arc::new(ManualClock::new("2027-01-01T00:00:00Z".parse().unwrap()));
        Self { bucket: Location::memory(), clock, scratch: TempDir::new().unwrap(), disk: None }
    }

    fn on_disk() -> Self {
        let world = Self::new();
        let folder = world.scratch.path().canonicalize().unwrap().join("lake");
        let disk = VolatileDisk::new(&folder);
        let bucket = Location::folder_with(&folder, disk.clone()).unwrap();
        Self { bucket, disk: Some(disk), ..world }
    }

    /// A new process's view, with so little memory that drafts spill and caches go to disk.
    pub fn process(&self) -> (Lake, Arc<Faulty>) {
        let store = Faulty::over(self.bucket.store.clone());
        let options = LakeOptions {
            clock: self.clock.clone(),
            memory_bytes: 256 << 10,
            cache_folder: self.scratch.path().join("cache"),
            ..LakeOptions::default()
        };
        (Lake::open(Location { store: store.clone(), ..self.bucket.clone() }, options), store)
    }

    pub fn paths(&self) -> Vec<String> {
        let listed = self.bucket.store.list(None).map_ok(|object| object.location.to_string());
        futures::executor::block_on(listed.try_collect()).unwrap()
    }

    fn get(&self, url: &str) -> bytes::Bytes {
        let path = url.trim_start_matches(&self.bucket.url).into();
        let get = async { self.bucket.store.get(&path).await?.bytes().await };
        futures::executor::block_on(get).unwrap()
    }

    fn avro(&self, url: &str) -> Vec<serde_json::Value> {
        let bytes = self.get(url);
        let records = apache_avro::Reader::new(&bytes[..]).unwrap();
        records.map(|record| record.unwrap().try_into().unwrap()).collect()
    }

    fn parquet(&self, url: &str) -> impl Iterator<Item = RecordBatch> + use<> {
        let reader = ParquetRecordBatchReaderBuilder::try_new(self.get(url)).unwrap();
        reader.build().unwrap().map(Result::unwrap)
    }

    /// The snapshot and rows that another engine finds, from the Iceberg metadata alone.
    fn published(&self) -> Option<(u64, Rows)> {
        let hint = self.paths().into_iter().find(|path| path.ends_with("version-hint.text"))?;
        let version = String::from_utf8(self.get(&hint).into()).unwrap();
        let document =
            self.get(&hint.replace("version-hint.text", &format!("v{version}.metadata.json")));
        let snapshot =
            &serde_json::from_slice::<serde_json::Value>(&document).unwrap()["snapshots"][0];
        let manifests = self.avro(snapshot["manifest-list"].as_str().unwrap());
        let entries =
            manifests.iter().flat_map(|each| self.avro(each["manifest_path"].as_str().unwrap()));
        let (data, deletes): (Vec<_>, Vec<_>) =
            entries.partition(|each| each["data_file"]["content"] == 0);
        let url = |entry: &serde_json::Value| {
            entry["data_file"]["file_path"].as_str().unwrap().to_owned()
        };

        let mut dead = BTreeMap::new();
        for entry in &deletes {
            for batch in self.parquet(&url(entry)) {
                let positions = batch.column(1).as_primitive::<Int64Type>().values();
                for (path, position) in batch.column(0).as_string::<i32>().iter().zip(positions) {
                    dead.insert((path.unwrap().to_owned(), *position), entry);
                }
            }
        }
        let mut rows = Rows::new();
        for entry in &data {
            let mut position = 0;
            for batch in self.parquet(&url(entry)) {
                let ids = batch.column(0).as_primitive::<Int64Type>().values();
                for (id, name) in ids.iter().zip(batch.column(1).as_string::<i32>()) {
                    let is_dead = dead.get(&(url(entry), position)).is_some_and(|delete| {
                        delete["sequence_number"].as_u64() >= entry["sequence_number"].as_u64()
                            && delete["data_file"]["partition"] == entry["data_file"]["partition"]
                    });
                    assert!(is_dead || rows.insert(*id, name.unwrap().into()).is_none());
                    position += 1;
                }
            }
        }
        Some((snapshot["snapshot-id"].as_u64().unwrap(), rows))
    }
}

struct Simulation {
    world: World,
    rng: fastrand::Rng,
    /// The rows from each commit on.
    history: BTreeMap<u64, Rows>,
    /// What a commit with an unknown outcome would have left.
    attempted: Option<Rows>,
    pinned: Vec<u64>,
}

impl Simulation {
    fn expected(&self, snapshot: u64) -> Rows {
        self.history
            .range(..=snapshot)
            .next_back()
            .map(|(_, rows)| rows.clone())
            .unwrap_or_default()
    }

    fn change(&mut self, writer: &Writer) -> anyhow::Result<()> {
        let (mut draft, mut rows) = (draft(writer), self.expected(u64::MAX));
        match self.rng.u8(..20) {
            0 => {
                let transform =
                    [Transform::Bucket(3), Transform::Truncate(200)][self.rng.usize(..2)];
                let partition_by = vec![Partition { column: "id".into(), transform }];
                let sort_by = vec!["name".into(); self.rng.usize(..2)];
                draft.set_layout(Layout { partition_by, sort_by })?;
            }
            1 => draft.set_layout(Layout::default())?,
            2 => {
                let numbers = writer.lake().numbers()?;
                let past = writer.lake().at(numbers[self.rng.usize(..numbers.len())])?;
                let mut replacement = Replacement::new(draft.ids().clone(), &[]);
                rows = rows_of(&past);
                replacement.add(&mut draft, &batch(&rows))?;
                replacement.finish(&mut draft);
            }
            _ => {
                for _ in 0..self.rng.usize(1..4) {
                    let count = [1, 5, 500][self.rng.usize(..3)];
                    let name = self.rng.u32(..).to_string();
                    let changed = named((0..count).map(|_| self.rng.i64(-300..300)), &name);
                    delete(&mut draft, changed.keys().copied())?;
                    rows.retain(|id, _| !changed.contains_key(id));
                    if self.rng.u8(..4) > 0 {
                        draft.append(&batch(&changed))?;
                        rows.extend(changed);
                    }
                }
            }
        }
        if self.rng.u8(..8) == 0 {
            writer.flush()?;
        }
        self.attempted = Some(rows.clone());
        let racing = self.rng.u8(..6) == 0;
        let (committed, flushed) = std::thread::scope(|scope| {
            let flush = scope.spawn(|| racing.then(|| writer.flush()).transpose());
            (commit(writer, draft), flush.join().unwrap())
        });
        self.history.insert(committed?.number(), rows);
        self.attempted = None;
        flushed.map(drop)
    }

    fn step(&mut self, writer: &Writer) -> anyhow::Result<()> {
        self.world.clock.advance(Duration::from_secs([1, 1, 400, 20_000][self.rng.usize(..4)]));
        match self.rng.u8(..12) {
            0 | 1 => drop(writer.flush()?),
            2 | 3 => drop(writer.compact(TABLE, [Effort::Due, Effort::Full][self.rng.usize(..2)])?),
            4 => _ = writer.expire(HISTORY, &self.pinned)?,
            5 if self.pinned.len() < 2 => self.pinned.push(writer.head().number()),
            _ => self.change(writer)?,
        }
        Ok(())
    }

    /// One process's life, which ends in a power cut.
    fn live(&mut self) {
        let (lake, store) = self.world.process();
        let writer = Writer::open(&lake).unwrap();
        let head = writer.head();
        assert_eq!(rows_of(&head), self.expected(u64::MAX));

        store.writes_left.store(self.rng.i64(0..150), SeqCst);
        store.last_write_lands.store(self.rng.bool(), SeqCst);
        if let Some(disk) = &self.world.disk {
            disk.syncs_left.store(self.rng.i64(0..200), SeqCst);
        }
        let lagging_reader = head;
        loop {
            store.loses_reply.store(self.rng.u8(..5) == 0, SeqCst);
            if let Err(error) = self.step(&writer) {
                assert!(format!("{error:#}").contains("injected"), "{error:#}");
                break;
            }
            assert_eq!(rows_of(&writer.head()), self.expected(u64::MAX));
        }
        assert_eq!(rows_of(&lagging_reader), self.expected(lagging_reader.number()));
        self.world.clock.advance(Duration::from_secs(11));
        drop(writer);
        if let Some(disk) = &self.world.disk {
            disk.restart(&mut self.rng);
        }

        let known = self.history.last_key_value().map_or(0, |(number, _)| *number);
        if let Some(rows) = self.attempted.take() {
            let changed = |number: &u64| {
                let record = lake.record(*number).unwrap();
                record.kind == RecordKind::Commit && !record.tables.is_empty()
            };
            let landed =
                lake.numbers().unwrap().into_iter().filter(|number| *number > known).find(changed);
            self.history.extend(landed.map(|number| (number, rows)));
        }
    }

    fn check_history(&self) {
        let (lake, _) = self.world.process();
        let numbers = lake.numbers().unwrap();
        assert!(self.pinned.iter().all(|number| numbers.contains(number)));
        for number in numbers {
            assert_eq!(rows_of(&lake.at(number).unwrap()), self.expected(number), "at {number}");
        }
        lake.verify_files(&[]).unwrap();
        if let Some((number, rows)) = self.world.published() {
            assert_eq!(rows, self.expected(number), "published at {number}");
        }
    }
}

#[test]
fn every_kept_snapshot_stays_whole() {
    let seeds = std::env::var("LAKEFEED_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let world = if seed % 2 == 0 { World::new() } else { World::on_disk() };
        let rng = fastrand::Rng::with_seed(seed);
        let mut simulation = Simulation {
            world,
            rng,
            history: BTreeMap::new(),
            attempted: None,
            pinned: Vec::new(),
        };
        for _ in 0..6 {
            simulation.live();
            simulation.check_history();
        }
    }
}

#[test]
fn a_month_of_upserts_leaves_the_lake_level() {
    let (world, mut rng) = (World::new(), fastrand::Rng::with_seed(1));
    let writer = Writer::open(&world.process().0).unwrap();
    let mut rows = named(0..1000, "first");
    upsert(&writer, &rows).unwrap();
    let mut objects = Vec::new();
    for round in 0..30 * 12 {
        world.clock.advance(Duration::from_secs(7200));
        let changed = named((0..30).map(|_| rng.i64(0..1000)), &round.to_string());
        upsert(&writer, &changed).unwrap();
        rows.extend(changed);
        writer.compact(TABLE, Effort::Due).unwrap();
        writer.flush().unwrap();
        writer.expire(HISTORY, &[]).unwrap();
        objects.push(world.paths().len());
    }
    let (second_week, last_week) = (&objects[7 * 12..14 * 12], &objects[23 * 12..]);
    let most = |counts: &[usize]| *counts.iter().max().unwrap();
    assert!(most(last_week) * 10 <= most(second_week) * 12, "{second_week:?} {last_week:?}");
    assert!(writer.lake().health(writer.head().number()).unwrap()[TABLE].data_files < 10);
    assert_eq!(world.published().unwrap().1, rows);
}
