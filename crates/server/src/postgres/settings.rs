//! A session's settings. Each one either takes effect, has no bearing on any answer, or is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use chrono_tz::{TZ_VARIANTS, Tz};

use super::failure::{INVALID_VALUE, NOT_SUPPORTED, failure};

pub(super) const TIME_ZONE: &str = "TimeZone";
pub(super) const SEARCH_PATH: &str = "search_path";
const STATEMENT_TIMEOUT: &str = "statement_timeout";

enum Rule {
    Applied,
    /// It changes nothing in a read-only session, so any value is as good as honoured.
    Harmless,
    /// Only these values, in lower case and without punctuation, describe what the server does.
    Only(&'static [&'static str]),
}

use Rule::{Applied, Harmless, Only};

const ISOLATIONS: &[&str] = &["readuncommitted", "readcommitted", "repeatableread", "serializable"];

/// Each name, its default and its rule. The client is told of the first [`REPORTED`].
const KNOWN: [(&str, &str, Rule); 25] = [
    ("server_version", "15.0", Only(&[])),
    ("server_encoding", "UTF8", Only(&[])),
    ("client_encoding", "UTF8", Only(&["utf8", "unicode", "sqlascii"])),
    ("DateStyle", "ISO, MDY", Only(&["iso", "isomdy", "isodmy", "isoymd"])),
    ("IntervalStyle", "postgres", Only(&["postgres"])),
    (TIME_ZONE, "UTC", Applied),
    ("integer_datetimes", "on", Only(&[])),
    ("standard_conforming_strings", "on", Only(&["on", "true"])),
    ("application_name", "", Harmless),
    (SEARCH_PATH, "public", Applied),
    (STATEMENT_TIMEOUT, "0", Applied),
    ("server_version_num", "150000", Only(&[])),
    ("max_identifier_length", "63", Only(&[])),
    ("max_index_keys", "32", Only(&[])),
    ("bytea_output", "hex", Only(&["hex"])),
    ("extra_float_digits", "1", Only(&["1", "2", "3"])),
    ("role", "none", Only(&["none", "lakefeed"])),
    // One snapshot without writes meets every level.
    ("transaction_isolation", "repeatable read", Only(ISOLATIONS)),
    ("default_transaction_isolation", "repeatable read", Only(ISOLATIONS)),
    ("transaction_read_only", "on", Only(&["on", "true"])),
    ("default_transaction_read_only", "on", Only(&["on", "true"])),
    ("client_min_messages", "notice", Harmless),
    ("lock_timeout", "0", Harmless),
    ("idle_in_transaction_session_timeout", "0", Only(&["0"])),
    ("jit", "off", Harmless),
];
const REPORTED: usize = 9;

#[derive(Clone)]
pub(super) struct Settings {
    changed: BTreeMap<&'static str, String>,
    pub zone: Tz,
    pub search_path: Vec<String>,
    pub timeout: Option<Duration>,
}

fn find(name: &str) -> Result<&'static (&'static str, &'static str, Rule)> {
    let found = KNOWN.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name));
    found.ok_or_else(|| failure("42704", format!("there is no setting `{name}`")))
}

impl Settings {
    pub fn new(zone: Tz) -> Self {
        let changed = [(TIME_ZONE, zone.name().into())].into();
        Self { changed, zone, search_path: vec!["public".into()], timeout: None }
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let value = |name, default| self.changed.get(name).map_or(default, String::as_str);
        KNOWN.iter().map(move |(name, default, _)| (*name, value(name, default)))
    }

    pub fn reported(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.all().take(REPORTED)
    }

    pub fn get(&self, name: &str) -> Result<&str> {
        let (name, default, _) = find(name)?;
        Ok(self.changed.get(name).map_or(default, String::as_str))
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let (name, default, rule) = find(name)?;
        let invalid = |hint| failure(INVALID_VALUE, format!("{name} cannot be `{value}`: {hint}"));
        let mut value = value;
        match (*name, rule) {
            (_, Only(accepted)) => {
                let is_kept = |c: char| c.is_alphanumeric();
                let plain: String = value.to_lowercase().matches(is_kept).collect();
                let is_negative = value.starts_with('-');
                if value != *default && (is_negative || !accepted.contains(&plain.as_str())) {
                    let message = format!("{name} cannot be `{value}`: it is always `{default}`");
                    return Err(failure(NOT_SUPPORTED, message));
                }
                return Ok(());
            }
            (TIME_ZONE, _) => {
                self.zone = zone(value).ok_or_else(|| invalid("name a zone like Europe/Berlin"))?;
                value = self.zone.name();
            }
            (STATEMENT_TIMEOUT, _) => {
                let timeout = timeout(value).ok_or_else(|| invalid("write it like 500ms or 5s"))?;
                self.timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
            }
            (SEARCH_PATH, _) => self.search_path = schemas(value),
            _ => {}
        }
        self.changed.insert(name, value.into());
        Ok(())
    }

    /// Takes the settings that a client names as it connects, also those in `options`.
    pub fn start_with(&mut self, parameters: &BTreeMap<String, String>) -> Result<()> {
        // A backslash keeps a space within a value.
        let options = parameters.get("options").map_or(String::new(), |o| o.replace("\\ ", "\0"));
        for option in options.split_whitespace().filter(|word| *word != "-c") {
            let option = option.trim_start_matches("-c").trim_start_matches("--");
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            self.set(&name.replace('-', "_"), &value.replace('\0', " "))?;
        }
        let is_setting = |name: &str| {
            !["user", "database", "options"].contains(&name) && !name.starts_with("_pq_.")
        };
        let mut settings = parameters.iter().filter(|(name, _)| is_setting(name));
        settings.try_for_each(|(name, value)| self.set(name, value))
    }
}

fn zone(name: &str) -> Option<Tz> {
    // JDBC sends a fixed offset as `GMT-08:00`, whose sign is that of `Etc/GMT-8`.
    let offset = name.strip_prefix("GMT").or(name.strip_prefix("UTC"));
    let hours = offset.and_then(|offset| offset.trim_end_matches(":00").parse::<i8>().ok());
    let name = hours.map_or(name.into(), |hours| format!("Etc/GMT{hours:+}"));
    TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(&name)).copied()
}

fn timeout(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let seconds = match unit.trim() {
        "us" => 1e-6,
        "" | "ms" => 1e-3,
        "s" => 1.0,
        "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number.trim().parse::<f64>().ok()? * seconds).ok()
}

fn schemas(list: &str) -> Vec<String> {
    let schema = |written: &str| match written.strip_prefix('"').and_then(|s| s.strip_suffix('"')) {
        Some("$user") => super::catalog::DATABASE.into(),
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => written.to_lowercase(),
    };
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(schema).collect()
}
