//! Applies a transaction's table maps, rows and statements to the captured tables.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::alter::{self, Clause};
use super::charset::{Charsets, Unlearned};
use super::event::{Event, RowsEvent, Verb};
use super::images::{Alignment, ImageDecoder};
use super::position::BinlogPosition;
use super::reader::Reader;
use super::statement::{Effect, Target};
use super::table_map::{self, LoggedColumn};
use crate::capture::{Capture, TableId};
use crate::table::{Alteration, TableName};

/// A server gives a table a new number whenever it reopens it, so old ones pile up.
const MAX_REMEMBERED_MAPS: usize = 4096;

/// A table map, kept because each transaction repeats it.
struct Mapped {
    event: Vec<u8>,
    name: TableName,
    /// Read only once the table is wanted.
    decoding: Option<(Vec<LoggedColumn>, Alignment)>,
}

pub struct Changes {
    pub charsets: Charsets,
    mariadb: bool,
    names_ignore_case: bool,
    maps: HashMap<u64, Mapped>,
    images: ImageDecoder,
    /// The tables that the open transaction has changed.
    touched: Vec<TableId>,
}

impl Changes {
    pub fn new(charsets: Charsets, mariadb: bool, names_ignore_case: bool) -> Self {
        let (maps, images, touched) = Default::default();
        Self { charsets, mariadb, names_ignore_case, maps, images, touched }
    }

    pub fn end_transaction(&mut self) {
        self.touched.clear();
        if self.maps.len() > MAX_REMEMBERED_MAPS {
            self.maps.clear();
        }
    }

    pub fn map_table(&mut self, body: &[u8]) -> Result<()> {
        let number = Reader(body).uint(6)?;
        if self.maps.get(&number).is_none_or(|mapped| mapped.event != body) {
            let name = table_map::read_name(body)?.0;
            self.maps.insert(number, Mapped { event: body.to_vec(), name, decoding: None });
        }
        Ok(())
    }

    pub fn add_rows(
        &mut self,
        event: &Event,
        verb: Verb,
        capture: &mut Capture<BinlogPosition>,
    ) -> Result<()> {
        let number = Reader(event.body).uint(6)?;
        let mapped =
            self.maps.get_mut(&number).context("the binlog has rows without a table map")?;
        let Some(id) = capture.find(&mapped.name).filter(|&id| capture.wants(id)) else {
            return Ok(());
        };
        mapped.decoding.take_if(|(_, alignment)| !Arc::ptr_eq(&alignment.shape, capture.shape(id)));
        if mapped.decoding.is_none() {
            let rest = table_map::read_name(&mapped.event)?.1;
            let mut columns = match table_map::read_columns(rest, &self.charsets, self.mariadb) {
                Ok(columns) => columns,
                Err(error) if error.is::<Unlearned>() => return Err(error),
                Err(error) => return capture.copy_again(id, &format!("{error:#}")),
            };
            let shape = table_map::shape_of(&mut columns, capture.shape(id));
            capture.reshape(id, shape, Alteration::default())?;
            if !capture.wants(id) {
                return Ok(());
            }
            let alignment = Alignment::new(capture.shape(id).clone(), &columns);
            mapped.decoding =
                Some((columns, alignment.with_context(|| format!("in {}", mapped.name))?));
        }
        let rows = if verb == Verb::Delete { capture.deletes(id) } else { capture.rows(id) };
        let (Some(rows), Some((columns, alignment))) = (rows, &mapped.decoding) else {
            return Ok(());
        };
        if !self.touched.contains(&id) {
            self.touched.push(id);
        }
        let whole = self.images.decode(&RowsEvent::parse(event, verb)?, columns, alignment, rows);
        if !whole.with_context(|| format!("cannot decode a row of {}", mapped.name))? {
            capture.copy_again(id, "a row was logged in part, without binlog_row_image = FULL")?;
        }
        Ok(())
    }

    /// Mends the tables that have taken rows of a transaction which is then undone.
    pub fn roll_back(&self, capture: &mut Capture<BinlogPosition>) -> Result<()> {
        self.touched
            .iter()
            .try_for_each(|&id| capture.copy_again(id, "a transaction was logged with a rollback"))
    }

    /// `strict` says whether the statement would have failed sooner than change a value.
    pub fn affect(
        &self,
        target: &Target,
        effect: &Effect,
        strict: bool,
        capture: &mut Capture<BinlogPosition>,
    ) -> Result<()> {
        let matches = |written: &Option<String>, actual: &str| {
            written.as_ref().is_none_or(|written| {
                written == actual
                    || (self.names_ignore_case && written.to_lowercase() == actual.to_lowercase())
            })
        };
        let tables = capture.tables().filter(|(_, table)| {
            matches(&target.schema, &table.schema) && matches(&target.name, &table.name)
        });
        let ids: Vec<_> = tables.map(|(id, _)| id).filter(|&id| capture.wants(id)).collect();
        ids.into_iter().try_for_each(|id| match effect {
            Effect::Truncate => capture.truncate(id),
            Effect::Alter(clauses) => alter(id, clauses, strict, capture),
            Effect::Unlogged(reason) => capture.copy_again(id, reason),
        })
    }
}

fn alter(
    id: TableId,
    clauses: &[Clause],
    strict: bool,
    capture: &mut Capture<BinlogPosition>,
) -> Result<()> {
    let Some(steps) = alter::steps(capture.shape(id), clauses, strict) else {
        return capture.copy_again(id, "an ALTER TABLE may have changed its values");
    };
    for (shape, how) in steps {
        if capture.wants(id) {
            capture.reshape(id, shape, how)?;
        }
    }
    Ok(())
}
