//! Flushed tables in Iceberg's format, version 2.
//!
//! The log is the truth, and this is derived from it: each flush writes a table's manifests anew
//! and publishes metadata with that one Iceberg snapshot, whose id and sequence number are the
//! number of the Lakefeed snapshot.

mod avro;
mod deletes;
mod manifest;
mod metadata;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub(crate) use deletes::account_deletes;
pub(crate) use manifest::write_manifests;

use crate::data_file::DataFile;
use crate::flush::FlushedTable;
use crate::lake::Lake;
use crate::scalar::Scalar;
use crate::table::table_folder;

/// What other engines see of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Published {
    /// The `N` of `vN.metadata.json`.
    pub version: u64,
    pub snapshot: u64,
    pub timestamp_ms: i64,
    /// The manifest list, and then the manifests. None for a hidden table.
    pub manifests: Vec<String>,
    /// By path.
    pub files: BTreeMap<String, PublishedFile>,
    pub deletes: Vec<DeleteFile>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PublishedFile {
    /// The snapshot whose flush first had it.
    pub snapshot: u64,
    pub dead_rows: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeleteFile {
    pub path: String,
    pub bytes: u64,
    pub checksum: u64,
    pub rows: u64,
    pub snapshot: u64,
    pub partition: Vec<Option<Scalar>>,
    /// The data files that it names, in order.
    pub targets: Vec<String>,
}

impl Published {
    pub(crate) fn add_whole_files(&mut self, files: &[Arc<DataFile>]) {
        let whole = PublishedFile { snapshot: self.snapshot, dead_rows: 0 };
        self.files.extend(files.iter().map(|file| (file.meta.path.clone(), whole)));
    }

    pub(crate) fn has_file(&self, file: &DataFile) -> bool {
        self.files.contains_key(&file.meta.path)
    }
}

/// Makes the flushed table the newest version that other engines find. Safe to repeat.
pub(crate) fn publish(FlushedTable { table, published }: &FlushedTable) -> Result<()> {
    if table.is_hidden() {
        return Ok(());
    }
    let (location, version) = (table.lake().location(), published.version.to_string());
    let hint = format!("{}/metadata/version-hint.text", table.folder());
    if location.try_get(&hint)?.is_some_and(|hinted| hinted == version) {
        return Ok(());
    }
    let path = format!("{}/metadata/v{version}.metadata.json", table.folder());
    ensure!(
        location
            .create(&path, &serde_json::to_vec(&metadata::document(table, published))?.into())?,
        "another engine wrote {}\nhint: Lakefeed must be the table's only writer; remove that file",
        location.url_of(&path)
    );
    location.put(&hint, version.into())
}

/// Hides a dropped table from other engines.
pub(crate) fn withdraw(lake: &Lake, table: &str) -> Result<()> {
    let objects = lake.location().list(&format!("{}/metadata", table_folder(table)))?;
    let paths = objects.into_iter().map(|object| object.location);
    lake.location().delete(paths.filter(|path| path.extension() != Some("avro")).collect())
}
