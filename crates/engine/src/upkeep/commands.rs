//! Upkeep by hand.

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use lakefeed_lake::{Effort, Location};
use lakefeed_project::Variables;
use serde::{Deserialize, Serialize};

use crate::columns::Columns;
use crate::query::table_in;
use crate::report::counted;
use crate::{Engine, Report};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Subcommand)]
#[serde(tag = "upkeep", rename_all = "kebab-case")]
pub enum UpkeepCommand {
    /// Merge small files and drop dead rows now
    Compact {
        /// By default, all
        tables: Vec<String>,
    },
    /// Apply `retain`, thin the history and delete unused files now
    Expire,
    /// Copy the lake with its history to an empty folder or bucket
    Backup { destination: String },
    /// Remove rows from a table, from its dependants and from all history, for good
    Erase {
        table: String,
        /// An SQL condition on the table's columns
        #[arg(long = "where", value_name = "CONDITION")]
        condition: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

impl Engine {
    pub(crate) fn upkeep(&self, command: UpkeepCommand) -> Result<Report> {
        match command {
            UpkeepCommand::Compact { tables } => self.compact(&tables),
            UpkeepCommand::Expire => self.expire(),
            UpkeepCommand::Backup { destination } => self.backup(&destination),
            UpkeepCommand::Erase { table, condition, yes } => self.erase(&table, &condition, yes),
        }
    }

    fn compact(&self, names: &[String]) -> Result<Report> {
        let control = self.control()?;
        let writer = control.writer()?;
        let head = writer.flush()?;
        let tables = match names {
            [] => head.tables().cloned().collect(),
            _ => names.iter().map(|name| table_in(&head, name)).collect::<Result<Vec<_>>>()?,
        };
        let mut done = Vec::new();
        for table in tables {
            let compacted = super::compact(&self.context, &writer, table.name(), Effort::Full)?;
            done.extend(compacted.filter(|_| !table.is_hidden()));
        }
        writer.flush()?;
        control.until(|pipeline| pipeline.follow_head().map(Some))?;
        let rows = Columns::of(&done)
            .text("table", |each| &each.table)
            .count("files_before", |each| each.files_before as u64)
            .count("files_after", |each| each.files_after as u64)
            .count("bytes_before", |each| each.bytes_before)
            .count("bytes_after", |each| each.bytes_after);
        Ok(rows.finish()?.into())
    }

    fn expire(&self) -> Result<Report> {
        let control = self.control()?;
        let _turn = control.take_turn();
        let waits = super::retain::remove_old_rows(&self.context, control, &self.snapshot());
        control.change(|_| Ok(()))?;
        let expired = super::expire(&self.context, &*control.writer()?)?;
        let summary = format!(
            "Removed {}, and {} of {}.",
            counted(expired.snapshots as u64, "snapshot"),
            counted(expired.files as u64, "file"),
            ByteSize(expired.bytes).display().si(),
        );
        Ok(Report { messages: waits.into_iter().chain([summary]).collect(), ..Report::default() })
    }

    fn backup(&self, destination: &str) -> Result<Report> {
        let variables = Variables::load(&self.project().root)?;
        let place = Location::parse(destination, Path::new(""), variables.all())?;
        let url = place.url.clone();
        let number = self.lake().backup(place)?;
        Ok(Report::message(format!(
            "{url} holds the lake up to snapshot {number}. To restore it, name it as `lake:` and run `lakefeed adopt`."
        )))
    }
}
