//! Copies of published tables in outside systems.
//!
//! The engine gives a [`Sink`] one [`Step`] after another, each from the version of a table that
//! the target has to a newer one. A [`Catalog`] takes no rows, and is told where each flush put a
//! table's Iceberg metadata.

mod catalog;
mod clickhouse;
mod contract;
#[cfg(feature = "hudi")]
mod hudi;
mod json;
mod kafka;
mod step;

use anyhow::Result;
use lakefeed_project::{Project, SinkSettings};

pub use contract::{Catalog, Outlet, Sink, SinkError};
pub use step::{Change, ROW_ID_COLUMN, Step, TableVersion};

/// Connects to the sink that the settings have under this name.
pub fn open(name: &str, project: &Project) -> Result<Outlet> {
    let project_name = &project.settings.name;
    Ok(match &project.settings.sinks[name] {
        SinkSettings::Clickhouse(settings) => {
            Outlet::Rows(Box::new(clickhouse::Clickhouse::open(project_name, settings)?))
        }
        SinkSettings::Kafka(settings) => {
            Outlet::Rows(Box::new(kafka::Kafka::open(project_name, name, settings, &project.root)?))
        }
        #[cfg(feature = "hudi")]
        SinkSettings::Hudi(settings) => {
            Outlet::Rows(Box::new(hudi::Hudi::open(settings, &project.root)?))
        }
        #[cfg(not(feature = "hudi"))]
        SinkSettings::Hudi(_) => anyhow::bail!(
            "this build of Lakefeed has no Hudi sink\n\
             hint: build it with `cargo build --release --package lakefeed --features hudi`"
        ),
        SinkSettings::Hive(settings) => {
            Outlet::Catalog(Box::new(catalog::HiveMetastore((**settings).clone())))
        }
        SinkSettings::IcebergRest(settings) => {
            Outlet::Catalog(Box::new(catalog::RestCatalog::new((**settings).clone())?))
        }
    })
}
