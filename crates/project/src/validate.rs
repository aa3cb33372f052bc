//! Rules that span several keys.

use std::collections::HashMap;

use crate::document::Mistake;
use crate::{Header, Keep, Settings, SourceSettings, TableOptions, normalize_name};

/// Names end up in paths and SQL, so only those that normalizing leaves alone will do.
pub(crate) fn check_schema_name(schema: &str) -> Result<(), String> {
    if ["system", "information_schema", "pg_catalog"].contains(&schema) {
        return Err(format!("the schema `{schema}` is reserved"));
    }
    check_name(schema)
}

pub(crate) fn check_name(name: &str) -> Result<(), String> {
    match normalize_name(name) {
        normal if normal == name => Ok(()),
        normal => Err(format!("`{name}` is not a plain lower-case name; call it `{normal}`")),
    }
}

pub(crate) fn check_settings(settings: &Settings) -> Result<(), Mistake> {
    for (key, period) in [("flush", settings.flush), ("query_timeout", settings.query_timeout)] {
        if period.0.is_zero() {
            return Err(Mistake::new(&[key], "must be longer than zero"));
        }
    }
    for (index, token) in settings.tokens.iter().enumerate() {
        if token.token.expose().trim().is_empty() {
            return Err(Mistake::new(&["tokens", &index.to_string()], "the token is empty"));
        }
    }
    settings.cluster.as_ref().map_or(Ok(()), crate::Cluster::check)?;
    let mut owners = HashMap::new();
    for (name, source) in &settings.sources {
        let at = |key, message| Mistake::new(&["sources", name, key], message);
        check_schema_name(source.schema()).map_err(|message| at("schema", message))?;
        if let SourceSettings::Files(_) | SourceSettings::Http(_) = source {
            let options = source.table_options(&source.table_name(name));
            if options.key.is_empty() && options.keep != Keep::Last {
                return Err(at("keep", "needs a `key` to tell which records are the same".into()));
            }
        }
        if let SourceSettings::Lakefeed(lake) = source {
            let neighbours = settings.sources.values().filter(|it| it.schema() == lake.schema);
            lake.check(neighbours.count() > 1).map_err(|(key, message)| at(key, message))?;
        }
        for table in source.tables(name) {
            check_table(&source.table_options(&table))
                .map_err(|message| at("dedupe_window", message))?;
            if !table.contains('*')
                && let Some(other) = owners.insert(table.clone(), name)
                && other != name
            {
                let message = format!("the source `{other}` fills {table} too; set `schema`");
                return Err(Mistake::new(&["sources", name], message));
            }
        }
    }
    check_sinks(settings)
}

fn check_sinks(settings: &Settings) -> Result<(), Mistake> {
    for (name, sink) in &settings.sinks {
        check_name(name).map_err(|message| Mistake::new(&["sinks", name], message))?;
        let at_tables = |message| Mistake::new(&["sinks", name, "tables"], message);
        if sink.tables().is_empty() {
            return Err(at_tables("name at least one table".into()));
        }
        for table in sink.tables().into_iter().filter(|table| *table != "*") {
            let Some((schema, _)) = table.split_once('.') else {
                return Err(at_tables(format!("`{table}` lacks its schema, as in dws.{table}")));
            };
            if !schema.contains('*') {
                check_schema_name(schema).map_err(at_tables)?;
            }
        }
    }
    Ok(())
}

fn check_table(options: &TableOptions) -> Result<(), String> {
    if options.dedupe_window.is_some() && options.keep != Keep::First {
        return Err("`dedupe_window` only goes with `keep: first`".into());
    }
    Ok(())
}

pub(crate) fn check_header(header: &Header) -> Result<(), Mistake> {
    let for_intervals = [
        ("start", header.start.is_some()),
        ("wait_for", !header.wait_for.is_empty()),
        ("lookback", header.lookback > 0),
        ("as_of", !header.as_of.is_empty()),
        ("timeout", header.timeout.is_some()),
        ("retries", header.retries.is_some() && header.schedule.is_none()),
    ];
    let for_stored = [
        ("interval", header.interval.is_some()),
        ("schedule", header.schedule.is_some()),
        ("lookup", !header.lookup.is_empty()),
        ("checks", !header.checks.is_empty()),
        ("key", !header.key.is_empty()),
        ("partition_by", !header.partition_by.is_empty()),
        ("sort_by", !header.sort_by.is_empty()),
    ];
    let refuse = |keys: &[(&str, bool)], why: &str| match keys.iter().find(|(_, set)| *set) {
        Some((key, _)) => Err(Mistake::new(&[key], why)),
        None => Ok(()),
    };
    if header.interval.is_none() {
        refuse(&for_intervals, "only goes with `interval`")?;
    }
    if header.view {
        refuse(&for_stored, "does not go with `view: true`, since a view is not stored")?;
    }
    Ok(())
}
