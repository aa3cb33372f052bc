//! Merge-on-read tables of Apache Hudi, table version 8.
//!
//! A step is one commit. A key's partition and hash decide its file group, so there is no index:
//! the names of a table's files and its newest commit are all the state that there is.

mod clean;
mod columns;
mod compact;
mod files;
mod ingest;
mod log;
mod parquet;
mod shape;
mod table;
mod timeline;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lakefeed_lake::Location;
use lakefeed_project::{HudiSink, Variables};

use self::shape::Shape;
use self::table::HudiTable;
use self::timeline::Position;
use crate::{Sink, SinkError, Step};

pub(crate) struct Hudi {
    settings: HudiSink,
    project_folder: PathBuf,
    variables: Vec<(String, String)>,
    location: Option<Location>,
    tables: HashMap<String, HudiTable>,
}

impl Hudi {
    pub(crate) fn open(settings: &HudiSink, project_folder: &Path) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            project_folder: project_folder.into(),
            variables: Variables::load(project_folder)?.all().collect(),
            location: None,
            tables: HashMap::new(),
        })
    }

    /// Opened on first use, since that creates a folder.
    fn location(&mut self) -> Result<Location> {
        if let Some(location) = &self.location {
            return Ok(location.clone());
        }
        let location =
            Location::parse(&self.settings.path, &self.project_folder, self.variables.clone())
                .context("cannot open the sink's path")?;
        Ok(self.location.insert(location).clone())
    }
}

impl Sink for Hudi {
    fn check(&mut self, copies: &[Step]) -> Result<()> {
        let path = &self.settings.path;
        if !path.contains("://") && !self.project_folder.join(path).exists() {
            return Ok(());
        }
        let location = self.location()?;
        location.list(".hoodie")?;
        for step in copies {
            HudiTable::open(location.clone(), step.name())?;
        }
        Ok(())
    }

    fn write(&mut self, step: &Step) -> Result<(), SinkError> {
        // Taken out, so that what a failed write leaves in memory is never used.
        let mut table = match self.tables.remove(step.name()) {
            Some(table) if table.is_as_stored()? => table,
            _ => {
                let mut table = HudiTable::open(self.location()?, step.name())?;
                table.roll_back()?;
                table
            }
        };
        let shape = Shape::new(step, table.position.as_ref().map(|held| &held.shape))?;
        let position = Position {
            lake: step.lake_id,
            table: step.after.table().uuid(),
            snapshot: step.snapshot,
            version: step.after.table().version(),
            shape: shape.summary.clone(),
        };
        if step.is_copy || table.position.as_ref() != Some(&position) {
            if !step.is_copy {
                require_continuity(table.position.as_ref(), step, &position)?;
            }
            if table.position.is_none() {
                // The properties come first, since they mark the folder as Lakefeed's.
                table.describe(&shape)?;
            }
            ingest::ingest(&mut table, step, &shape, position, self.settings.file_size.0)?;
        }
        table.describe(&shape)?;
        compact::compact(&mut table, &shape, &self.settings)?;
        table.clean(self.settings.history.0)?;
        self.tables.insert(step.name().into(), table);
        Ok(())
    }
}

/// Changes only make sense on top of the rows that they were made to.
fn require_continuity(
    held: Option<&Position>,
    step: &Step,
    next: &Position,
) -> Result<(), SinkError> {
    let before = step.before.as_ref().map(|before| before.table().version());
    let reason = match held {
        None => "the Hudi table is missing",
        Some(held)
            if (held.lake, held.table, Some(held.version)) != (next.lake, next.table, before) =>
        {
            "the Hudi table is not as Lakefeed left it"
        }
        Some(held) if !next.shape.extends(&held.shape) => {
            "its partitions changed, or a column was dropped, renamed or given another type"
        }
        Some(_) => return Ok(()),
    };
    Err(SinkError::NeedsCopy(reason.into()))
}
