//! The prerequisites of reading a server, each with the statement that mends it.

use std::collections::HashMap;

use anyhow::Result;
use lakefeed_sources::Problem;

use super::catalog::unlogged_cascades;
use super::connection::{Connection, quote_name, quote_table, quote_text};
use super::event::{Binlog, Origin};
use super::position::executed;
use super::wire::ServerError;
use crate::table::Table;

const DENIED: [u16; 5] = [1044, 1045, 1142, 1143, 1227];
const ENABLE_GTIDS: &str = "SET PERSIST enforce_gtid_consistency = ON; \
    SET PERSIST gtid_mode = OFF_PERMISSIVE; SET PERSIST gtid_mode = ON_PERMISSIVE; \
    SET PERSIST gtid_mode = ON;";

fn problem(message: String, hint: String) -> Problem {
    Problem { message, hint: Some(hint), warning: false }
}

/// The server's settings, where a name that it lacks reads as empty.
pub struct Settings {
    values: HashMap<String, String>,
    mariadb: bool,
    version: (u16, u16, u16),
}

impl Settings {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let variables = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('log_bin', 'binlog_format', \
            'binlog_row_image', 'binlog_row_metadata', 'gtid_mode', 'log_slave_updates', \
            'log_replica_updates', 'innodb_native_foreign_keys')";
        let mut rows = connection.rows(variables).await?;
        rows.extend(connection.rows("SHOW GLOBAL STATUS LIKE 'Slaves_running'").await?);
        let values = rows.into_iter().map(|[name, value]| (name, value)).collect();
        Ok(Self { values, mariadb: connection.mariadb, version: connection.version })
    }

    fn get(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    /// From 9.6 MySQL runs cascades above the engine and logs them, unless told not to.
    pub fn logs_cascades(&self) -> bool {
        self.get("innodb_native_foreign_keys") == "OFF"
    }

    pub fn problems(&self) -> Vec<Problem> {
        let (product, oldest) =
            if self.mariadb { ("MariaDB", (10, 5, 2)) } else { ("MySQL", (8, 0, 11)) };
        if self.version < oldest {
            let (major, minor, _) = self.version;
            return vec![problem(
                format!("the binlog of {product} {major}.{minor} does not name its columns"),
                format!(
                    "upgrade to {}.{} or later, or use `mode: cursor` or `mode: full`",
                    oldest.0, oldest.1
                ),
            )];
        }
        let mut problems = Vec::new();
        let mut require = |name: &str, wanted: &str, hint: String| {
            if ![wanted, ""].contains(&self.get(name)) {
                problems.push(problem(
                    format!("{name} is {}, and must be {wanted}", self.get(name)),
                    hint,
                ));
            }
        };
        let at_restart = |option| {
            format!("add `{option}` under [mysqld] in the server's option file, and restart it")
        };
        require("log_bin", "ON", at_restart("log_bin = binlog"));
        for (name, wanted) in [
            ("binlog_format", "ROW"),
            ("binlog_row_image", "FULL"),
            ("binlog_row_metadata", "FULL"),
        ] {
            let hint = if self.mariadb {
                format!("SET GLOBAL {name} = '{wanted}'; -- and add it to the server's option file")
            } else {
                format!("SET PERSIST {name} = '{wanted}';")
            };
            require(name, wanted, hint);
        }
        let steps_done = usize::from(self.get("gtid_mode") == "ON_PERMISSIVE");
        require(
            "gtid_mode",
            "ON",
            ENABLE_GTIDS.replacen("SET PERSIST gtid_mode = OFF_PERMISSIVE; ", "", steps_done),
        );
        // MariaDB has this off by default, which matters only on a replica.
        if self.get("Slaves_running") != "0" {
            let name = if self.get("log_replica_updates").is_empty() {
                "log_slave_updates"
            } else {
                "log_replica_updates"
            };
            require(name, "ON", at_restart(name));
        }
        problems
    }
}

pub async fn check(
    mut connection: Connection,
    tables: &[Table],
    log: bool,
) -> Result<Vec<Problem>> {
    let [account] = connection.row("SELECT CURRENT_USER()").await?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    let lacks = |privilege: &str, on: &str| {
        let hint =
            format!("GRANT {privilege} ON {on} TO {}@{};", quote_text(user), quote_text(host));
        problem(format!("{account} lacks the privilege {privilege} on {on}"), hint)
    };
    let mut problems = Vec::new();
    for table in tables {
        let name = quote_table(&table.name);
        if is_denied(connection.execute(&format!("SELECT * FROM {name} LIMIT 0")).await)? {
            problems.push(lacks("SELECT", &name));
        }
    }
    if !log {
        return Ok(problems);
    }

    let mut schemas: Vec<_> = tables.iter().map(|table| table.name.schema.as_str()).collect();
    schemas.sort_unstable();
    schemas.dedup();
    for schema in schemas.iter().map(|schema| quote_name(schema)) {
        // Privileges are tested before the table is looked for, so this locks nothing.
        let outcome = connection
            .execute(&format!("LOCK TABLES {schema}.`lakefeed: no such table` READ"))
            .await;
        if outcome.is_err_and(|error| ServerError::code_of(&error) == Some(1044)) {
            problems.push(lacks("LOCK TABLES", &format!("{schema}.*")));
        }
    }
    let unmet = Settings::read(&mut connection).await?.problems();
    match binlog_status(&mut connection).await {
        Ok(Some([_, _, included, excluded])) => {
            let lists = |list: &str, schema| list.split(',').any(|listed| listed == schema);
            schemas.retain(|&schema| {
                if included.is_empty() {
                    lists(&excluded, schema)
                } else {
                    !lists(&included, schema)
                }
            });
            problems.extend(schemas.iter().map(|schema| {
                let hint = "remove binlog_do_db and binlog_ignore_db from the server's option file, and restart it";
                problem(format!("the server leaves the database {schema} out of its binlog"), hint.to_owned())
            }));
        }
        other => problems.extend(is_denied(other)?.then(|| lacks("REPLICATION CLIENT", "*.*"))),
    }
    let gtids =
        if unmet.is_empty() { executed(&mut connection).await? } else { Default::default() };
    let reading = async {
        Binlog::open(connection, Origin::After(&gtids), None).await?.next().await.map(drop)
    };
    if reading.await.is_err_and(|error| denies(&error)) {
        problems.push(lacks("REPLICATION SLAVE", "*.*"));
    }
    problems.extend(unmet);
    Ok(problems)
}

/// Adds a warning to each table whose rows a foreign key changes behind the binlog's back.
pub async fn warn_of_cascades(connection: &mut Connection, tables: &mut [Table]) -> Result<()> {
    if Settings::read(connection).await?.logs_cascades() {
        return Ok(());
    }
    for table in tables {
        // A table that is gone or closed to us is reported by whatever reads it next.
        for key in unlogged_cascades(connection, &table.name).await.unwrap_or_default() {
            table.warnings.push(format!(
                "the foreign key {key} of {} cascades, and this server does not log the rows that a \
                 cascade changes; `lakefeed verify --source` finds them",
                table.name
            ));
        }
    }
    Ok(())
}

/// The file being written, its size, and the databases that are included and excluded.
pub async fn binlog_status(connection: &mut Connection) -> Result<Option<[String; 4]>> {
    let renamed = !connection.mariadb && connection.version >= (8, 2, 0);
    Ok(connection
        .rows(if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
        .await?
        .pop())
}

fn denies(error: &anyhow::Error) -> bool {
    ServerError::code_of(error).is_some_and(|code| DENIED.contains(&code))
}

fn is_denied<T>(outcome: Result<T>) -> Result<bool> {
    outcome.map(|_| false).or_else(|error| if denies(&error) { Ok(true) } else { Err(error) })
}
