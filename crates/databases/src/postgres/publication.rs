//! The publication that puts a source's tables into the log.
//!
//! Every lake with a source of this name shares it, so that an administrator can create it ahead.
//! Tables are therefore added and never removed.

use std::collections::HashMap;

use anyhow::Result;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::catalog::{GENERATED_COLUMNS_VERSION, oid_of, quote};
use super::wire::Connection;
use crate::driver::Reader;
use crate::table::{Obstacle, Table};

pub fn name(reader: &Reader) -> String {
    format!("lakefeed_{}", super::plain_name(&reader.source, 50))
}

#[derive(Deserialize)]
pub struct Publication {
    name: String,
    version: u32,
    /// Differs after it was altered or made anew. `None` if it does not exist.
    stamp: Option<String>,
    has_options: bool,
    /// The user may create it, or alter the one that exists.
    writable: bool,
    /// By table OID.
    members: HashMap<u32, Member>,
    /// The tables that the user may add.
    owned: Vec<u32>,
}

#[derive(Deserialize)]
struct Member {
    /// Differs after the table was taken out and added again.
    stamp: String,
    /// It has a row filter or a column list.
    partial: bool,
}

impl Publication {
    pub async fn load(
        connection: &mut Connection,
        reader: &Reader,
        tables: &[Table],
    ) -> Result<Self> {
        let oids: Vec<_> = tables.iter().map(|table| oid_of(table).to_string()).collect();
        // Columns that older servers lack are read through JSON.
        let query = format!(
            "SELECT wanted.name, current_setting('server_version_num')::int AS version,
                p.oid || '/' || p.xmin AS stamp,
                coalesce(p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate
                    AND p.pubviaroot AND coalesce(to_json(p) ->> 'pubgencols', 's') = 's', false)
                    AS has_options,
                coalesce(pg_has_role(p.pubowner, 'USAGE'),
                    has_database_privilege(current_database(), 'CREATE')) AS writable,
                coalesce((
                    SELECT json_object_agg(c.oid, json_build_object(
                        'stamp', coalesce(r.oid::text, ''),
                        'partial', coalesce(to_json(r) ->> 'prqual', to_json(r) ->> 'prattrs')
                            IS NOT NULL))
                    FROM pg_publication_tables t
                    JOIN pg_namespace n ON n.nspname = t.schemaname
                    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
                    LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid
                    WHERE t.pubname = p.pubname
                ), '{{}}') AS members,
                ARRAY(SELECT oid::int8 FROM pg_class
                    WHERE oid = ANY ('{{{}}}') AND pg_has_role(relowner, 'USAGE')) AS owned
            FROM (SELECT {}::name AS name) wanted LEFT JOIN pg_publication p ON p.pubname = wanted.name",
            oids.join(","),
            escape_literal(&name(reader)),
        );
        Ok(connection.select(&query).await?.remove(0))
    }

    /// The statement that creates it, or gives it the options that we rely on, if one is needed.
    fn preparation(&self) -> Option<String> {
        let name = escape_identifier(&self.name);
        let mut options = String::from(
            "publish = 'insert, update, delete, truncate', publish_via_partition_root = true",
        );
        if self.version >= GENERATED_COLUMNS_VERSION {
            options += ", publish_generated_columns = stored";
        }
        match self.stamp {
            None => Some(format!("CREATE PUBLICATION {name} WITH ({options});")),
            Some(_) if self.has_options => None,
            Some(_) => Some(format!("ALTER PUBLICATION {name} SET ({options});")),
        }
    }

    fn addition(&self, table: &Table) -> Option<String> {
        let name = escape_identifier(&self.name);
        (!self.members.contains_key(&oid_of(table)))
            .then(|| format!("ALTER PUBLICATION {name} ADD TABLE ONLY {};", quote(&table.name)))
    }

    /// What keeps the user from preparing it.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let statement = self.preparation().filter(|_| !self.writable)?;
        Some(Obstacle::new(
            format!("the user may not set up the publication {}", self.name),
            statement,
        ))
    }

    /// What keeps a table from being published whole.
    pub fn table_obstacle(&self, table: &Table) -> Option<Obstacle> {
        let oid = oid_of(table);
        if self.members.get(&oid).is_some_and(|member| member.partial) {
            let (name, quoted) = (escape_identifier(&self.name), quote(&table.name));
            return Some(Obstacle::new(
                format!(
                    "the publication {} has only some rows or columns of {}",
                    self.name, table.name
                ),
                format!(
                    "ALTER PUBLICATION {name} DROP TABLE {quoted}; ALTER PUBLICATION {name} ADD TABLE ONLY {quoted};"
                ),
            ));
        }
        let statement =
            self.addition(table).filter(|_| !(self.writable && self.owned.contains(&oid)))?;
        let reason =
            format!("the user may not add {} to the publication {}", table.name, self.name);
        Some(Obstacle::new(reason, statement))
    }
}

pub async fn publish(
    connection: &mut Connection,
    reader: &Reader,
    tables: &mut [Table],
) -> Result<()> {
    let mut publication = Publication::load(connection, reader, tables).await?;
    if let Some(obstacle) = publication.obstacle() {
        anyhow::bail!("{obstacle}");
    }
    if let Some(statement) = publication.preparation() {
        connection.query(&statement).await?;
        publication = Publication::load(connection, reader, tables).await?;
    }
    let addable = tables.iter().filter(|table| publication.table_obstacle(table).is_none());
    let additions: Vec<_> = addable.filter_map(|table| publication.addition(table)).collect();
    if !additions.is_empty() {
        for statement in additions {
            connection.query(&statement).await?;
        }
        publication = Publication::load(connection, reader, tables).await?;
    }
    for table in tables {
        table.obstacle = publication.table_obstacle(table);
        let member = publication.members.get(&oid_of(table)).map_or("none", |member| &member.stamp);
        table.identity +=
            &format!(" {} {member}", publication.stamp.as_deref().unwrap_or_default());
    }
    Ok(())
}
