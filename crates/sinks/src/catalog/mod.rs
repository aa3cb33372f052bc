//! Entries for the lake's Iceberg tables in outside catalogs. An entry is ours if its metadata lies
//! in the table's folder; no other is ever changed.

mod hive;
mod rest;
mod thrift;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) use hive::HiveMetastore;
pub(crate) use rest::RestCatalog;

const TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The table's folder, as its metadata spells it.
fn folder_of(metadata: &Value) -> Result<&str> {
    metadata["location"].as_str().context("the table's metadata has no location")
}

/// How the URL of each of the table's metadata documents starts.
fn metadata_prefix(folder: &str) -> String {
    format!("{folder}/metadata/")
}

fn is_ours(metadata_location: Option<&str>, folder: &str) -> bool {
    metadata_location.is_some_and(|location| location.starts_with(&metadata_prefix(folder)))
}

fn require_ours(entry: &str, metadata_location: Option<&str>, folder: &str) -> Result<()> {
    ensure!(
        is_ours(metadata_location, folder),
        "the catalog already has a table {entry}, which is not the one at {folder}\n\
         hint: remove that entry, or give the sink another `database`"
    );
    Ok(())
}
