//! A small lake that changes at random, and models that follow it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{
    ArrayRef, Decimal128Array, Float64Array, Int32Array, Int64Array, ListArray, RecordBatch,
    StringArray, TimestampMicrosecondArray,
};
use arrow::datatypes::Int64Type;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use fastrand::Rng;
use itertools::Itertools;
use lakefeed_lake::{Commit, Draft, Lake, Table, Writer};
use lakefeed_sql::{Catalog, Model, ModelOptions, Options, Refreshed, Session};
use tempfile::TempDir;

/// All have the columns of [`World::random_rows`]. `id` is the key of the first two, and the last
/// has duplicate rows.
pub const TABLES: [&str; 3] = ["t.a", "t.b", "t.c"];

pub struct World {
    pub session: Session,
    pub rng: Rng,
    pub now: DateTime<Utc>,
    /// How many values the columns `k` and `v` take.
    pub spread: i64,
    lake: Lake,
    /// Empty only while the lake is reopened.
    writer: Option<Writer>,
    next_id: i64,
    _spill: TempDir,
}

/// A model with its tables.
pub struct Live {
    pub sql: String,
    pub model: Model,
    lookup: Vec<String>,
    /// Its own table, then its state.
    tables: Vec<String>,
    inputs: Option<Catalog>,
}

/// Rows as sorted text, so that they compare as multisets.
pub fn lines(batches: impl Iterator<Item = Result<RecordBatch>>) -> Result<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let mut lines = Vec::new();
    for batch in batches {
        let batch = batch?;
        let columns =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns: Vec<_> = columns.try_collect()?;
        lines.extend(
            (0..batch.num_rows()).map(|row| columns.iter().map(|c| c.value(row)).join("|")),
        );
    }
    lines.sort();
    Ok(lines)
}

impl World {
    pub fn new(seed: u64) -> Result<Self> {
        Self::with(seed, Tz::Asia__Shanghai, 256 << 20)
    }

    pub fn with(seed: u64, timezone: Tz, memory_bytes: usize) -> Result<Self> {
        let (spill, lake) = (TempDir::new()?, Lake::in_memory());
        let mut world = Self {
            session: Session::new(Options {
                timezone,
                memory_bytes,
                spill_folder: spill.path().into(),
            })?,
            rng: Rng::with_seed(seed),
            now: "2026-03-01T20:00:00Z".parse()?,
            spread: 6,
            writer: Some(Writer::open(&lake)?),
            lake,
            next_id: 0,
            _spill: spill,
        };
        let schema = world.random_rows(Vec::new())?.schema();
        let drafts =
            TABLES.iter().map(|name| world.lake.create_table(name, &schema)).try_collect()?;
        world.commit(drafts)?;
        Ok(world)
    }

    fn column<T, A: FromIterator<Option<T>>>(
        &mut self,
        rows: usize,
        value: impl Fn(&mut Rng) -> T,
    ) -> A {
        (0..rows).map(|_| (self.rng.u8(..6) > 0).then(|| value(&mut self.rng))).collect()
    }

    fn random_rows(&mut self, ids: Vec<i64>) -> Result<RecordBatch> {
        const FLOATS: [f64; 8] = [0.0, -0.0, 0.1, 0.2, -0.3, 1e16, 2.5, 1e-9];
        let (rows, spread) = (ids.len(), self.spread);
        let midnight = 1_772_323_200_000_000;
        let k: Int32Array = self.column(rows, |rng| rng.i32(0..spread as i32));
        let g: StringArray = self.column(rows, |rng| ["a", "b", "B", ""][rng.usize(..4)]);
        let v: Int64Array = self.column(rows, |rng| rng.i64(-2..spread));
        let f: Float64Array = self.column(rows, |rng| FLOATS[rng.usize(..FLOATS.len())]);
        let d: Decimal128Array = self.column(rows, |rng| rng.i128(-3..8) * 133);
        let ts: TimestampMicrosecondArray =
            self.column(rows, |rng| midnight + rng.i64(0..8) * 25_000_000_000);
        let tags: Vec<_> =
            self.column(rows, |rng| (0..rng.usize(..3)).map(|_| Some(rng.i64(0..3))).collect_vec());
        let columns: [(_, ArrayRef); 8] = [
            ("id", Arc::new(Int64Array::from(ids))),
            ("k", Arc::new(k)),
            ("g", Arc::new(g)),
            ("v", Arc::new(v)),
            ("f", Arc::new(f)),
            ("d", Arc::new(d.with_precision_and_scale(8, 2)?)),
            ("ts", Arc::new(ts.with_timezone("+00:00"))),
            ("tags", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(tags))),
        ];
        Ok(RecordBatch::try_from_iter(columns)?)
    }

    fn writer(&self) -> &Writer {
        self.writer.as_ref().expect("an open lake")
    }

    pub fn table(&self, name: &str) -> Table {
        self.writer().head().table(name).cloned().unwrap_or_else(|| panic!("no table {name}"))
    }

    fn commit(&self, drafts: Vec<Draft>) -> Result<()> {
        self.writer().commit(Commit { drafts, ..Commit::default() }).map(drop)
    }

    pub fn flush(&self) -> Result<()> {
        self.writer().flush().map(drop)
    }

    /// Reads every table from storage again.
    pub fn reopen(&mut self) -> Result<()> {
        self.lake = Lake::open(self.lake.location().clone(), Default::default());
        self.writer = None;
        self.writer = Some(Writer::open(&self.lake)?);
        Ok(())
    }

    pub fn catalog(&self) -> Catalog {
        let mut catalog = Catalog::default();
        for name in TABLES {
            let key = if name == "t.c" { Vec::new() } else { vec!["id".to_owned()] };
            catalog.add_table(name, self.table(name), &key);
        }
        catalog.add_view("v.positive", "select id, k, v from t.a where v > 0");
        catalog
    }

    /// Adds rows, and removes or updates each existing row with the chance `churn`.
    pub fn change(&mut self, name: &str, added: usize, churn: f64) -> Result<()> {
        let mut draft = self.table(name).draft();
        let hit: Vec<_> = draft.ids().iter().filter(|_| self.rng.f64() < churn).collect();
        let updated = draft.take(&hit[..self.rng.usize(..=hit.len())], &draft.all_columns())?;
        draft.remove(&hit.into_iter().collect());
        let fresh = self.random_rows(vec![0; updated.num_rows()])?;
        let columns = (0..fresh.num_columns()).map(|at| match at > 0 && self.rng.u8(..3) == 0 {
            true => fresh.column(at).clone(),
            false => updated.column(at).clone(),
        });
        let names = fresh.schema();
        draft.append(&RecordBatch::try_from_iter(
            names.fields().iter().map(|f| f.name()).zip(columns),
        )?)?;

        let first = self.next_id;
        self.next_id += added as i64;
        // Small ids, where they are free, let `k` and `v` refer to them.
        let mut ids: Vec<_> = (first..self.next_id).map(|id| id + 100).collect();
        let taken = lines(draft.scan(&[0]))?;
        let free = (0..6).filter(|id| !taken.contains(&id.to_string()));
        ids.iter_mut().zip(free).for_each(|(id, small)| *id = small);
        let rows = self.random_rows(ids)?;
        draft.append(&rows)?;
        if name == "t.c" {
            draft.append(&rows.slice(0, added / 2))?;
        }
        self.commit(vec![draft])
    }

    /// Changes some of the tables, and now and then empties one.
    pub fn change_some(&mut self) -> Result<()> {
        for name in TABLES {
            let crowded = self.table(name).rows() > 16;
            let (added, churn) = match self.rng.u8(..16) {
                0..5 => continue,
                5 => (0, 1.0),
                6..9 if !crowded => (self.rng.usize(1..8), 0.0),
                _ => (self.rng.usize(..6), if crowded { 0.5 } else { 0.2 }),
            };
            self.change(name, added, churn)?;
        }
        Ok(())
    }

    /// Makes a table hold exactly these rows of `id, k, g, v`, keeping those that it has.
    pub fn set(&self, name: &str, values: &str) -> Result<()> {
        self.set_from(name, &format!("select * from (values {values}) as listed(id, k, g, v)"))
    }

    pub fn set_from(&self, name: &str, sql: &str) -> Result<()> {
        let mut draft = self.table(name).draft();
        let mut replacement = lakefeed_lake::Replacement::new(draft.ids().clone(), &[]);
        for batch in self.session.query_blocking(&self.catalog(), sql, Vec::new())?.blocking() {
            replacement.add(&mut draft, &batch?)?;
        }
        replacement.finish(&mut draft);
        self.commit(vec![draft])
    }

    pub fn query(&self, sql: &str) -> Result<Vec<String>> {
        lines(self.session.query_blocking(&self.catalog(), sql, Vec::new())?.blocking())
    }

    pub fn compile(&self, sql: &str, lookup: &[String]) -> Result<Model> {
        let options = ModelOptions { lookup: lookup.to_vec(), now: self.now };
        Ok(self.session.compile(&self.catalog(), sql, &options)?)
    }

    pub fn add_model(&mut self, sql: &str, lookup: &[&str]) -> Result<Live> {
        let lookup = lookup.iter().map(ToString::to_string).collect_vec();
        let model = self.compile(sql, &lookup).with_context(|| sql.to_owned())?;
        let mut drafts = Vec::new();
        for schema in [model.schema()].into_iter().chain(model.state_schemas()) {
            self.next_id += 1;
            drafts.push(self.lake.create_table(&format!("_m.t{}", self.next_id), schema)?);
        }
        let tables = drafts.iter().map(|draft| draft.name().to_owned()).collect();
        self.commit(drafts)?;
        Ok(Live { sql: sql.to_owned(), model, lookup, tables, inputs: None })
    }
}

impl Live {
    pub fn refresh(&mut self, world: &World) -> Result<Refreshed> {
        let mut drafts = self.tables.iter().map(|name| world.table(name).draft()).collect_vec();
        let (table, state) = drafts.split_at_mut(1);
        let after = world.catalog();
        let refreshed =
            self.model.refresh(self.inputs.as_ref(), &after, world.now, &mut table[0], state)?;
        if drafts.iter().any(Draft::is_changed) {
            world.commit(drafts)?;
        }
        self.inputs = Some(after);
        Ok(refreshed)
    }

    /// Forgets all that is not in the lake. The model must be up to date.
    pub fn restart(&mut self, world: &World) -> Result<()> {
        let model = world.compile(&self.sql, &self.lookup)?;
        ensure!(model.plan_hash() == self.model.plan_hash(), "the plan changed: {}", self.sql);
        (self.model, self.inputs) = (model, Some(world.catalog()));
        Ok(())
    }

    pub fn table(&self, world: &World) -> Table {
        world.table(&self.tables[0])
    }

    pub fn rows(&self, world: &World) -> Result<Vec<String>> {
        let table = self.table(world);
        lines(table.scan(&table.all_columns()))
    }

    pub fn fresh_rows(&self, world: &World) -> Result<Vec<String>> {
        lines(self.model.run(&world.catalog(), world.now, None)?.blocking())
    }

    /// Refreshes, and checks the result against `expected`.
    pub fn check_against(&mut self, world: &World, expected: &[String]) -> Result<()> {
        let by_changes = self.model.is_incremental() && self.inputs.is_some();
        let old = self.table(world);
        let mut old_rows = self.rows(world)?.into_iter().counts();
        let refreshed = self.refresh(world)?;
        ensure!(!(by_changes && refreshed.full), "it fell back to a full run");
        let (table, stored) = (self.table(world), self.rows(world)?);
        ensure!(stored == expected, "stored {stored:?}\nbut a fresh run gives {expected:?}");

        let mut is_new = |row| old_rows.get_mut(row).filter(|n| **n > 0).map(|n| *n -= 1).is_none();
        let new_rows = stored.iter().filter(|row| is_new(*row)).count() as u64;
        let written = table.changes_since(&old).added.len();
        ensure!(written == new_rows, "it wrote {written} rows where {new_rows} are new");
        if let Some(key) = self.model.key() {
            let key: Vec<_> = key.iter().map(|name| table.schema().index_of(name)).try_collect()?;
            ensure!(lines(table.scan(&key))?.iter().all_unique(), "its key repeats");
        }
        Ok(())
    }

    pub fn check(&mut self, world: &World) -> Result<()> {
        let checked = self.fresh_rows(world).and_then(|fresh| self.check_against(world, &fresh));
        checked.with_context(|| format!("{}\n{}", self.sql, self.model.explain()))
    }
}
