//! Databases as sources.
//!
//! A `Driver` speaks to one kind of server and decodes its values into `Rows`. All else is
//! shared: which tables are read (`selection`), their form in the lake (`mapping`, `layout`), the
//! parallel `copy`, following the log (`capture`), and reading on a timer (`poll`).

mod address;
mod capture;
mod column;
mod copy;
mod cursor;
mod driver;
mod layout;
mod mapping;
mod mysql;
mod poll;
mod postgres;
mod rows;
mod selection;
mod source;
mod stored;
mod table;
mod text;

use std::path::PathBuf;

use lakefeed_project::DatabaseSource;
use lakefeed_sources::Source;

use crate::source::Database;

/// A MySQL or MariaDB source. `scratch` is a folder for changes that wait for a copy.
pub fn mysql(name: &str, settings: &DatabaseSource, scratch: PathBuf) -> impl Source + use<> {
    let driver = |settings: &DatabaseSource| mysql::MySql::new(settings.url.expose());
    Database { name: name.to_owned(), settings: settings.clone(), scratch, driver }
}

/// A PostgreSQL source. `scratch` is a folder for changes that wait for a copy.
pub fn postgres(name: &str, settings: &DatabaseSource, scratch: PathBuf) -> impl Source + use<> {
    let driver = postgres::Postgres::new;
    Database { name: name.to_owned(), settings: settings.clone(), scratch, driver }
}
