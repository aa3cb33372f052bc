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

use anyhow::{Result, anyhow, ensure};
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

    /// Its objects beside the data files, each with its checksum if it has one.
    pub(crate) fn objects(&self, table: &str) -> Vec<(String, Option<u64>)> {
        let document = self.manifests.first().map(|_| document_path(table, self.version));
        let metadata = self.manifests.iter().cloned().chain(document).map(|path| (path, None));
        metadata
            .chain(self.deletes.iter().map(|file| (file.path.clone(), Some(file.checksum))))
            .collect()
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
    let location = table.lake().location();
    let hint = format!("{}/metadata/version-hint.text", table.folder());
    let hinted = location.try_get(&hint)?;
    let hinted = hinted.and_then(|text| std::str::from_utf8(&text).ok()?.parse::<u64>().ok());
    if hinted == Some(published.version) {
        return Ok(());
    }
    let refuse = |version: u64| {
        anyhow!(
            "another engine wrote {}\nhint: Lakefeed must be the table's only writer; remove that file",
            location.url_of(&document_path(table.name(), version))
        )
    };
    // A version that we failed to publish may be the one that another engine took.
    if let Some(skipped) = hinted.map(|hinted| hinted + 1).filter(|next| *next < published.version)
        && let Some(document) = location.try_get(&document_path(table.name(), skipped))?
        && !metadata::is_ours(&document)
    {
        return Err(refuse(skipped));
    }
    let document = serde_json::to_vec(&metadata::document(table, published))?.into();
    let path = document_path(table.name(), published.version);
    ensure!(location.create(&path, &document)?, refuse(published.version));
    location.put(&hint, published.version.to_string().into())
}

fn document_path(table: &str, version: u64) -> String {
    format!("{}/metadata/v{version}.metadata.json", table_folder(table))
}

impl crate::Table {
    /// The URL and content of the newest metadata that other engines find, if there is any.
    pub fn published_metadata(&self) -> Result<Option<(String, serde_json::Value)>> {
        let (location, folder) = (self.lake().location(), self.folder());
        let Some(hint) = location.try_get(&format!("{folder}/metadata/version-hint.text"))? else {
            return Ok(None);
        };
        let path = format!("{folder}/metadata/v{}.metadata.json", str::from_utf8(&hint)?);
        Ok(Some((location.url_of(&path), serde_json::from_slice(&location.get(&path)?)?)))
    }
}

/// Hides a dropped table from other engines.
pub(crate) fn withdraw(lake: &Lake, table: &str) -> Result<()> {
    let objects = lake.location().list(&format!("{}/metadata", table_folder(table)))?;
    let paths = objects.into_iter().map(|object| object.location);
    lake.location().delete(paths.filter(|path| path.extension() != Some("avro")).collect())
}
