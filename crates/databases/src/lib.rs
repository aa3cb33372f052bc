//! Databases as sources.
//!
//! A [`Driver`] speaks to one kind of server and decodes its values into [`Rows`]. All else is
//! shared: which tables are read (`selection`), their form in the lake (`mapping`, `layout`), the
//! parallel `copy`, following the log (`capture`), and reading on a timer (`poll`).

pub mod address;
pub mod capture;
pub mod column;
pub mod copy;
mod cursor;
pub mod driver;
mod layout;
mod mapping;
mod mysql;
mod poll;
pub mod rows;
mod selection;
pub mod source;
mod stored;
pub mod table;
pub mod text;

/// A MySQL or MariaDB source. `scratch` is a folder for changes that wait for a copy.
pub fn mysql(
    name: &str,
    settings: &lakefeed_project::DatabaseSource,
    scratch: std::path::PathBuf,
) -> impl lakefeed_sources::Source + use<> {
    let driver =
        |settings: &lakefeed_project::DatabaseSource| mysql::MySql::new(settings.url.expose());
    source::Database { name: name.to_owned(), settings: settings.clone(), scratch, driver }
}
