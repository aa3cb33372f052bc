//! Tables as the server's catalog describes them.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use super::types;
use super::wire::Connection;
use crate::column::ColumnBuilder;
use crate::table::{Alteration, Column, Obstacle, Shape, Table, TableName};

/// From this version on, the log can carry stored generated columns.
pub const GENERATED_COLUMNS_VERSION: u32 = 180_000;

pub fn quote(name: &TableName) -> String {
    format!("{}.{}", escape_identifier(&name.schema), escape_identifier(&name.name))
}

/// An identity begins with the table's OID.
pub fn oid_of(table: &Table) -> u32 {
    table.identity.split(' ').next().and_then(|oid| oid.parse().ok()).unwrap_or_default()
}

#[derive(Deserialize)]
pub struct Relation {
    #[serde(flatten)]
    pub name: TableName,
    oid: u32,
    pub partitioned: bool,
    replica_identity: char,
    version: u32,
    readable: bool,
    filtered: bool,
    user: String,
    columns: Vec<Attribute>,
    indexes: Vec<Index>,
    /// The table itself, or its partitions.
    pub leaves: Vec<Leaf>,
}

#[derive(Deserialize)]
struct Attribute {
    name: String,
    id: i32,
    type_oid: u32,
    modifier: i32,
    /// `s` for stored, `v` for virtual, or empty.
    generated: String,
}

#[derive(Deserialize)]
struct Index {
    primary: bool,
    identifies: bool,
    immediate: bool,
    columns: Vec<i32>,
}

#[derive(Deserialize)]
pub struct Leaf {
    name: String,
    pub oid: u32,
    /// Changes when a partition is detached and attached again.
    link: String,
    pub file: u32,
    replica_identity: char,
    logged: bool,
}

/// The types that users defined in terms of others.
#[derive(Default)]
pub struct Types(HashMap<u32, UserType>);

#[derive(Deserialize)]
struct UserType {
    oid: u32,
    /// For a domain.
    base: Option<(u32, i32)>,
    /// For an enum or an array of one. Renaming a label changes rows without a trace in the log.
    labels: Option<String>,
}

impl Types {
    pub async fn load(connection: &mut Connection) -> Result<Self> {
        let query = "SELECT oid::int8, json_build_array(typbasetype::int8, typtypmod) AS base,
                NULL AS labels
            FROM pg_type WHERE typtype = 'd'
            UNION ALL
            SELECT unnest(ARRAY[t.oid, t.typarray])::int8, NULL,
                json_agg(e.enumlabel ORDER BY e.oid)::text
            FROM pg_enum e JOIN pg_type t ON t.oid = e.enumtypid GROUP BY t.oid, t.typarray";
        let types = connection.select::<UserType>(query).await?;
        Ok(Self(types.into_iter().map(|user_type| (user_type.oid, user_type)).collect()))
    }

    fn resolve(&self, mut oid: u32, mut modifier: i32) -> (u32, i32) {
        while let Some(base) = self.0.get(&oid).and_then(|domain| domain.base) {
            (oid, modifier) = (base.0, modifier.max(base.1));
        }
        (oid, modifier)
    }

    pub fn column(&self, name: &str, oid: u32, modifier: i32, id: Option<i32>) -> Column {
        let (oid, modifier) = self.resolve(oid, modifier);
        types::column(name.into(), oid, modifier, id)
    }

    fn labels(&self, oid: u32) -> Option<&str> {
        self.0.get(&self.resolve(oid, -1).0)?.labels.as_deref()
    }
}

pub async fn list(connection: &mut Connection) -> Result<Vec<TableName>> {
    let query = "SELECT n.nspname AS schema, c.relname AS name
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
            AND n.nspname NOT IN ('pg_catalog', 'information_schema')";
    connection.select(query).await
}

pub async fn relations(connection: &mut Connection, names: &[TableName]) -> Result<Vec<Relation>> {
    let names = escape_literal(&serde_json::to_string(names)?);
    connection.select(&include_str!("catalog.sql").replace("$names", &names)).await
}

pub async fn describe(
    connection: &mut Connection,
    names: &[TableName],
    by_log: bool,
) -> Result<Vec<Table>> {
    let relations = relations(connection, names).await?;
    let types = Types::load(connection).await?;
    Ok(relations.iter().map(|relation| relation.table(&types, by_log)).collect())
}

impl Relation {
    pub fn table(&self, types: &Types, by_log: bool) -> Table {
        let (read, left_out): (Vec<_>, Vec<_>) =
            self.columns.iter().partition(|column| !by_log || self.is_logged(column));
        let columns =
            read.iter().map(|c| types.column(&c.name, c.type_oid, c.modifier, Some(c.id)));
        let key_index = self.key_index(by_log);
        let in_key =
            |column: &&Attribute| key_index.is_some_and(|key| key.columns.contains(&column.id));
        let key = self.columns.iter().filter(in_key).map(|column| column.name.clone()).collect();

        let leaves = self.leaves.iter().map(|leaf| (leaf.oid, &leaf.link)).collect::<Vec<_>>();
        let files = self.leaves.iter().map(|leaf| leaf.file).collect::<Vec<_>>();
        let labels =
            read.iter().filter_map(|column| types.labels(column.type_oid)).collect::<Vec<_>>();
        let digest =
            |parts: serde_json::Value| format!("{:x}", xxh3_64(parts.to_string().as_bytes()));
        let warnings = left_out.iter().map(|column| {
            format!(
                "{}.{} is left out: this server does not log generated columns of its kind",
                self.name, column.name
            )
        });
        let unlogged_identity = left_out.iter().find(|column| {
            in_key(column)
                || self.replica_identity == 'f' && self.version >= GENERATED_COLUMNS_VERSION
        });
        Table {
            name: self.name.clone(),
            shape: Arc::new(Shape { columns: columns.collect(), key }),
            identity: format!("{} {}", self.oid, digest(serde_json::json!([leaves, labels]))),
            storage: Some(digest(files.into())),
            obstacle: self.obstacle(unlogged_identity.copied()),
            warnings: warnings.collect(),
        }
    }

    fn is_logged(&self, column: &Attribute) -> bool {
        column.generated.is_empty()
            || column.generated == "s" && self.version >= GENERATED_COLUMNS_VERSION
    }

    fn key_index(&self, by_log: bool) -> Option<&Index> {
        self.indexes.iter().find(|index| match self.replica_identity {
            'i' if by_log => index.identifies,
            // Within a transaction, two rows can share a key whose check is deferred.
            _ => index.primary && (index.immediate || !by_log),
        })
    }

    /// Publishing a table without a usable identity would make the application's updates fail.
    fn obstacle(&self, unlogged_identity: Option<&Attribute>) -> Option<Obstacle> {
        let (name, table, user) = (&self.name, quote(&self.name), escape_identifier(&self.user));
        let identified = match self.replica_identity {
            'f' => true,
            'n' => false,
            _ => self.key_index(true).is_some(),
        };
        let set_full = |leaf: &Leaf| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", leaf.name);
        let differs = |leaf: &&Leaf| ![self.replica_identity, 'f'].contains(&leaf.replica_identity);
        let (reason, remedy) = if !self.readable {
            let schema = escape_identifier(&name.schema);
            let grants = format!(
                "GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {table} TO {user};"
            );
            (format!("the user may not read {name}"), grants)
        } else if self.filtered {
            (format!("row security hides rows of {name}"), format!("ALTER ROLE {user} BYPASSRLS;"))
        } else if let Some(leaf) = self.leaves.iter().find(|leaf| !leaf.logged) {
            (
                format!("changes to {} are not logged", leaf.name),
                format!("ALTER TABLE {} SET LOGGED;", leaf.name),
            )
        } else if !identified {
            let reason =
                format!("{name} has no primary key or replica identity to tell its rows apart");
            (reason, format!("ALTER TABLE {table} REPLICA IDENTITY FULL;"))
        } else if self.leaves.iter().any(|leaf| differs(&leaf)) {
            let statements: Vec<_> = self.leaves.iter().filter(differs).map(set_full).collect();
            (format!("partitions of {name} have another replica identity"), statements.join(" "))
        } else {
            let column = &unlogged_identity?.name;
            let reason =
                format!("the identity of {name} holds {column}, which the log cannot carry");
            (
                reason,
                "give the table a key without generated columns as its replica identity".into(),
            )
        };
        Some(Obstacle { reason, remedy })
    }
}

#[derive(Deserialize)]
struct Addition {
    id: i32,
    /// What the server gives to rows that are older than the column.
    value: Option<String>,
    /// Older rows were, or may have been, given values of their own.
    computed: bool,
}

/// The values that older rows have in the columns that `table` gained since it had the shape `old`.
pub async fn explain(
    connection: &mut Connection,
    old: &Shape,
    table: &Table,
) -> Result<Alteration> {
    let last = old.columns.iter().filter_map(|column| column.id).max().unwrap_or_default();
    let query = format!(
        "SELECT a.attnum AS id,
            CASE WHEN a.atthasmissing THEN array_to_string(a.attmissingval, '') END AS value,
            a.atthasdef OR a.attidentity <> '' OR a.attnotnull OR t.typdefault IS NOT NULL
                OR EXISTS (SELECT FROM pg_partition_tree(a.attrelid) tree
                    JOIN pg_attribute p ON p.attrelid = tree.relid AND p.attname = a.attname
                    WHERE p.atthasmissing) AS computed
        FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
        WHERE a.attrelid = {} AND a.attnum > {last} ORDER BY a.attnum",
        oid_of(table)
    );
    let mut alteration = Alteration::default();
    // After a gap in the numbers, a column of the same name may have come and gone.
    let additions = connection.select::<Addition>(&query).await?.into_iter().zip(last + 1..);
    for (addition, _) in additions.take_while(|(addition, id)| addition.id == *id) {
        let added = table.shape.columns.iter().find(|column| column.id == Some(addition.id));
        let Some(column) = added else { continue };
        let mut value = ColumnBuilder::new(&column.data_type);
        match addition.value {
            Some(text) => types::read_text(text.as_bytes(), &mut value)?,
            None if addition.computed => continue,
            None => value.null(),
        }
        if value.take_unfit() == 0 {
            alteration.filled.push((column.name.clone(), value.finish()?));
        }
    }
    Ok(alteration)
}
