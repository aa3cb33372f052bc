//! Decodes version 1 of the `pgoutput` protocol, which sends each transaction once it commits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::Postgres;
use super::catalog::{Types, oid_of};
use super::slot::WalPosition;
use super::types::{EPOCH_MICROS, read_text};
use super::wire::Fields;
use crate::capture::{Capture, TableId};
use crate::driver::Driver;
use crate::rows::Rows;
use crate::table::{Alteration, Column, Shape, Table};

type Log = Capture<WalPosition>;

/// A table's columns as of the events that follow.
pub struct Relation {
    columns: Vec<Attribute>,
    /// Old rows come whole, so the columns' flags do not tell the key.
    full_identity: bool,
    /// Which table this is, as of a generation of the capture.
    table: Option<(u64, Option<TableId>)>,
    plan: Option<Plan>,
}

struct Attribute {
    in_key: bool,
    name: String,
    type_oid: u32,
    modifier: i32,
}

/// Where each column of an event goes.
pub struct Plan {
    shape: Arc<Shape>,
    /// `None` for an excluded column.
    targets: Vec<Option<usize>>,
    in_key: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cell<'a> {
    Null,
    /// A large value that the update left as it was.
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> Cell<'a> {
    #[inline]
    fn read(fields: &mut Fields<'a>) -> Result<Self> {
        Ok(match fields.u8()? {
            b't' => fields.value()?.map_or(Self::Null, Self::Text),
            b'n' => Self::Null,
            b'u' => Self::Unchanged,
            kind => bail!("the log has a value of the unknown kind {:?}", kind as char),
        })
    }
}

pub struct Decoder<'a> {
    server: &'a Postgres,
    timeline: u32,
    in_transaction: bool,
    relations: BTreeMap<u32, Relation>,
    types: Types,
}

impl<'a> Decoder<'a> {
    pub fn new(server: &'a Postgres, timeline: u32) -> Self {
        let (relations, types) = Default::default();
        Self { server, timeline, in_transaction: false, relations, types }
    }

    /// The server has sent every transaction that committed before `lsn`.
    pub fn keepalive(&self, lsn: u64, log: &mut Log) {
        if !self.in_transaction && lsn > log.position().lsn {
            log.advance(|position| (position.timeline, position.lsn) = (self.timeline, lsn));
        }
    }

    #[inline]
    pub async fn decode(&mut self, mut fields: Fields<'_>, log: &mut Log) -> Result<()> {
        match fields.u8()? {
            b'B' => {
                self.keepalive(fields.u64()?, log);
                log.committed_at(fields.i64()? + EPOCH_MICROS);
                self.in_transaction = true;
            }
            b'C' => {
                // Flags, and where the commit record starts.
                fields.take(9)?;
                self.in_transaction = false;
                self.keepalive(fields.u64()?, log);
            }
            b'R' => {
                self.relations.insert(fields.u32()?, Relation::read(fields)?);
            }
            kind @ (b'I' | b'U' | b'D') => {
                let oid = fields.u32()?;
                let relation = self.relations.get_mut(&oid).context("a row of an unknown table")?;
                let Some(id) = relation.table(oid, log).filter(|id| log.wants(*id)) else {
                    return Ok(());
                };
                if !relation
                    .plan
                    .as_ref()
                    .is_some_and(|plan| Arc::ptr_eq(&plan.shape, log.shape(id)))
                {
                    Box::pin(relation.align(id, log, self.server, &mut self.types)).await?;
                }
                let rows = if kind == b'D' { log.deletes(id) } else { log.rows(id) };
                if let (Some(rows), Some(plan)) = (rows, &relation.plan) {
                    let applied = plan.apply(kind, fields, rows);
                    applied.with_context(|| format!("in a change to {}", log.table(id).name))?;
                }
            }
            b'T' => {
                let (count, _options) = (fields.u32()?, fields.u8()?);
                for _ in 0..count {
                    if let Some(id) = find(fields.u32()?, log) {
                        log.truncate(id)?;
                    }
                }
            }
            // A transaction's origin, and a type's name.
            b'O' | b'Y' => {}
            kind => bail!("the log has a message of the unknown kind {:?}", kind as char),
        }
        Ok(())
    }
}

/// By OID, since a table may bear another name for a while.
fn find(oid: u32, log: &Log) -> Option<TableId> {
    log.tables().map(|(id, _)| id).find(|id| oid_of(log.table(*id)) == oid && log.is_selected(*id))
}

impl Relation {
    pub fn read(mut fields: Fields) -> Result<Self> {
        let (_schema, _name, identity) = (fields.text()?, fields.text()?, fields.u8()?);
        let columns = (0..fields.u16()?).map(|_| {
            Ok(Attribute {
                in_key: fields.u8()? & 1 == 1,
                name: fields.text()?,
                type_oid: fields.u32()?,
                modifier: fields.i32()?,
            })
        });
        let columns: Vec<_> = columns.collect::<Result<_>>()?;
        let names: BTreeSet<_> = columns.iter().map(|column| &column.name).collect();
        ensure!(names.len() == columns.len(), "the log has a table with two columns of one name");
        Ok(Self { columns, full_identity: identity == b'f', table: None, plan: None })
    }

    #[inline]
    fn table(&mut self, oid: u32, log: &Log) -> Option<TableId> {
        match self.table {
            Some((generation, id)) if generation == log.generation() => id,
            _ => self.table.insert((log.generation(), find(oid, log))).1,
        }
    }

    /// The message has no column ids, and under a full identity no key: that is taken from `like`.
    pub fn shape(&self, types: &Types, like: &Shape) -> Shape {
        let columns =
            self.columns.iter().map(|c| types.column(&c.name, c.type_oid, c.modifier, None));
        let key = self.columns.iter().filter(|column| match self.full_identity {
            true => like.key.contains(&column.name),
            false => column.in_key,
        });
        Shape { columns: columns.collect(), key: key.map(|column| column.name.clone()).collect() }
    }

    fn has_shape(&self, shape: &Shape, types: &Types, id: TableId, log: &Log) -> bool {
        let own = log.without_excluded(id, self.shape(types, shape));
        let without_id = |column: &Column| Column { id: None, ..column.clone() };
        own.key == shape.key && shape.columns.iter().map(without_id).eq(own.columns)
    }

    /// Gives the table this message's columns. The catalog explains the change if it still has
    /// the same columns. If it has moved on, nothing can, and the table is copied again.
    async fn align(
        &mut self,
        id: TableId,
        log: &mut Log,
        server: &Postgres,
        types: &mut Types,
    ) -> Result<()> {
        if !self.has_shape(log.shape(id), types, id, log) {
            *types = Types::load(&mut *server.lease().await?).await?;
        }
        let old = log.shape(id).clone();
        if !self.has_shape(&old, types, id, log) {
            let known = log.table(id).clone();
            let described = server.describe(std::slice::from_ref(&known.name)).await?.pop();
            let current = |table: &Table| {
                let shape = log.without_excluded(id, Shape::clone(&table.shape));
                oid_of(table) == oid_of(&known) && self.has_shape(&shape, types, id, log)
            };
            match described.filter(current) {
                Some(table) => {
                    if known.storage.is_some() && known.storage != table.storage {
                        log.copy_again(id, "it was rewritten")?;
                    }
                    let alteration = server.explain(&old, &table).await?;
                    log.reshape(id, Shape::clone(&table.shape), alteration)?;
                }
                None => log.reshape(id, self.shape(types, &old), Alteration::default())?,
            }
        }
        self.plan = Some(Plan::new(self, log.shape(id).clone()));
        Ok(())
    }
}

impl Plan {
    pub fn new(Relation { columns, .. }: &Relation, shape: Arc<Shape>) -> Self {
        Self {
            targets: columns.iter().map(|column| shape.index_of(&column.name)).collect(),
            in_key: columns.iter().map(|column| shape.key.contains(&column.name)).collect(),
            shape,
        }
    }

    #[inline]
    pub fn apply(&self, kind: u8, mut fields: Fields, rows: &mut Rows) -> Result<()> {
        let has_old = self.begin_tuple(&mut fields)? != b'N';
        if kind == b'D' {
            self.write(fields, None, rows)?;
            rows.end_delete();
            return Ok(());
        }
        let old = has_old.then_some(fields);
        if let Some(old) = old {
            for _ in &self.targets {
                Cell::read(&mut fields)?;
            }
            self.begin_tuple(&mut fields)?;
            if !self.has_same_key(old, fields)? {
                self.write(old, None, rows)?;
                rows.end_delete();
            }
        }
        self.write(fields, old, rows)?;
        rows.end_insert();
        Ok(())
    }

    /// Returns the tuple's tag.
    #[inline]
    fn begin_tuple(&self, fields: &mut Fields) -> Result<u8> {
        let (tag, count) = (fields.u8()?, fields.u16()?);
        ensure!(usize::from(count) == self.targets.len(), "a row has {count} columns");
        Ok(tag)
    }

    fn has_same_key(&self, mut old: Fields, mut new: Fields) -> Result<bool> {
        for &in_key in &self.in_key {
            let (old, new) = (Cell::read(&mut old)?, Cell::read(&mut new)?);
            if in_key && old != new && new != Cell::Unchanged {
                return Ok(false);
            }
        }
        Ok(!self.shape.key.is_empty())
    }

    #[inline]
    fn write(&self, mut tuple: Fields, mut old: Option<Fields>, rows: &mut Rows) -> Result<()> {
        for target in &self.targets {
            let cell = Cell::read(&mut tuple)?;
            let before = old.as_mut().map(Cell::read).transpose()?;
            let Some(index) = *target else { continue };
            match (cell, before) {
                (Cell::Text(value), _) | (Cell::Unchanged, Some(Cell::Text(value))) => {
                    read_text(value, &mut rows.columns()[index])
                        .with_context(|| format!("in column {}", self.shape.columns[index].name))?;
                }
                (Cell::Unchanged, _) => rows.unchanged(index),
                (Cell::Null, _) => rows.columns()[index].null(),
            }
        }
        Ok(())
    }
}
