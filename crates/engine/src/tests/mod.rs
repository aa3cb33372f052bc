//! The loop against a scripted source, a failing store and a clock that moves when told.

mod faults;
mod schedules;
mod script;
mod snapshots;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::array_value_to_string;
use futures::TryStreamExt;
use lakefeed_lake::Location;
use lakefeed_project::Project;
use lakefeed_sources::Source;
use tempfile::TempDir;

use crate::{Engine, Query, Setup};

/// A project whose lake is in memory.
struct Fixture {
    folder: TempDir,
    location: Location,
}

impl Fixture {
    fn new(settings: &str, models: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("lakefeed.yaml"), settings).unwrap();
        for (name, sql) in models {
            let file = folder.path().join(format!("models/{}.sql", name.replace('.', "/")));
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, sql).unwrap();
        }
        Self { folder, location: Location::memory() }
    }

    /// With `shop` as its only source, if given.
    fn setup(&self, shop: Option<Arc<dyn Source>>) -> Setup {
        let project = Project::load(self.folder.path(), None).unwrap();
        let sources = BTreeMap::from_iter(shop.map(|source| ("shop".to_owned(), source)));
        Setup { location: Some(self.location.clone()), ..Setup::new(project, sources) }
    }
}

/// A query's rows as sorted lines of text.
async fn lines(engine: &Engine, sql: &str, at: Option<u64>) -> Vec<String> {
    let query =
        Query { sql: sql.into(), at: at.map(|number| number.to_string()), ..Query::default() };
    let batches: Vec<RecordBatch> =
        engine.query(query).await.unwrap().batches.try_collect().await.unwrap();
    let mut lines = Vec::new();
    for batch in &batches {
        for row in 0..batch.num_rows() {
            let values =
                batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap());
            lines.push(values.collect::<Vec<_>>().join("|"));
        }
    }
    lines.sort();
    lines
}
