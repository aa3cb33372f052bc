//! A project's settings, models and tests as validated types.
//!
//! Nothing here knows how those are run.

mod alert;
mod check;
mod cluster;
mod column_type;
mod database;
mod document;
mod error;
mod kafka;
mod lake;
mod load;
mod model;
mod names;
mod project;
mod retain;
mod scalars;
mod schema;
mod secret;
mod settings;
mod sink;
mod sink_catalog;
mod sink_hudi;
mod source;
mod table;
mod test_file;
mod validate;
mod variables;

pub use alert::{Alert, AlertFormat};
pub use check::{Check, OnFail, Rule};
pub use cluster::{Cluster, ClusterTls};
pub use column_type::ColumnType;
pub use database::*;
pub use error::{Place, ProjectError};
pub use kafka::*;
pub use lake::LakeSource;
pub use load::SETTINGS_FILE;
pub use model::{BrokenModel, Header, Interval, Model};
pub use names::{matches_pattern, normalize_name};
pub use project::Project;
pub use retain::{Dependants, Retain};
pub use scalars::{Hours, Period, Schedule, Share, Size};
pub use schema::settings_schema;
pub use secret::Secret;
pub use settings::{Listen, Settings, Tls, Token, Upkeep};
pub use sink::*;
pub use sink_catalog::*;
pub use sink_hudi::*;
pub use source::{
    Decoding, EpochUnit, FilesSource, Format, HttpSource, Registry, SourceSettings, StreamTables,
};
pub use table::{Keep, OnSchemaChange, PartitionField, TableOptions, Transform};
pub use test_file::{Row, TestCase};
pub use variables::Variables;
