//! A join to a `lookup` table, in which a row keeps the match that it first found.
//!
//! The joined rows are stored, also those without a match. The facts' side ends in a ticket that
//! tells apart equal facts, and the other side in a flag that is NULL where there is no match.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{AsArray, Int64Array, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Int64Type};
use lakefeed_lake::{Draft, Table};
use parking_lot::Mutex;

use super::CHUNK_ROWS;
use super::join::{Join, Pass};
use super::node::{Life, Node, Operator, Want};
use super::source::Tick;
use super::store::{MISSING_ROW, append, find, matches_of, one_each};
use crate::types::{assemble, conform};

pub(super) struct LookupJoin {
    /// An outer join that keeps the facts.
    pub node: Node,
    pub facts: usize,
}

impl LookupJoin {
    pub(super) fn refresh(&self, tick: &Tick, full: bool, table: &mut Draft) -> Result<()> {
        let Operator::Join(join) = &self.node.operator else { unreachable!("built from a join") };
        let facts = &join.sides[self.facts].node;
        let before = table.table().clone();
        let table = Mutex::new(table);
        let store = |rows: RecordBatch, _| append(&mut table.lock(), &rows);
        let expected_rows = if full { facts.stored_rows(tick) } else { facts.changed_rows(tick) };
        let pass = Pass { expected_rows, ..join.pass(tick, self.facts, &store) };
        let apply = |rows: RecordBatch, life| match life {
            Life::REMOVED => self.remove(join, &before, &rows, &mut table.lock()),
            _ => join.drive(pass, &with_tickets(&rows)?, life),
        };
        if full {
            return facts.read(tick, None, Want::After, &apply);
        }
        facts.changes(tick, &apply)?;

        // Facts that have no match yet look again when their key changes in the other table.
        let (own, other) = (&join.sides[self.facts], &join.sides[1 - self.facts]);
        let fact_columns = columns(join, self.facts);
        let keys = own.keys.iter().map(|key| fact_columns.start + key);
        let sought: Vec<_> = keys.chain([columns(join, 1 - self.facts).end - 1]).collect();
        for mut keys in other.node.changed_keys(tick, &other.keys)? {
            keys.push(new_null_array(&DataType::Boolean, keys[0].len()));
            let waiting = find(&before, &sought, &keys)?.intersection(table.lock().ids());
            table.lock().remove(&waiting);
            for ids in Vec::from_iter(waiting.iter()).chunks(CHUNK_ROWS) {
                let rows = before.take(ids, &Vec::from_iter(fact_columns.clone()))?;
                join.drive(pass, &conform(&facts.schema, &rows)?, Life::ADDED)?;
            }
        }
        Ok(())
    }

    /// Removes, for each of these facts, all stored rows of one ticket.
    fn remove(
        &self,
        join: &Join,
        before: &Table,
        facts: &RecordBatch,
        table: &mut Draft,
    ) -> Result<()> {
        let mut identity = Vec::from_iter(columns(join, self.facts));
        let ticket = identity.split_off(identity.len() - 1);
        let facts = facts.project(&Vec::from_iter(0..identity.len()))?;
        let (wanted, matches) = matches_of(before, &identity, &facts)?;
        let tickets = before.take(&matches.ids, &ticket)?;
        let tickets = tickets.column(0).as_primitive::<Int64Type>().values();
        let mut chosen = HashSet::new();
        one_each(wanted, &matches, |at, id| table.ids().contains(id) && chosen.insert(tickets[at]))
            .context(MISSING_ROW)?;
        let rows = matches.ids.iter().zip(tickets).filter(|(_, ticket)| chosen.contains(*ticket));
        table.remove(&rows.map(|(id, _)| *id).collect());
        Ok(())
    }
}

/// Where a side's columns are in the joined row.
fn columns(join: &Join, side: usize) -> Range<usize> {
    let left = join.sides[0].node.schema.fields().len();
    if side == 0 { 0..left } else { left..join.outputs.len() }
}

fn with_tickets(facts: &RecordBatch) -> Result<RecordBatch> {
    let tickets = (0..facts.num_rows()).map(|_| fastrand::i64(..));
    let mut columns = facts.columns().to_vec();
    columns[facts.num_columns() - 1] = Arc::new(Int64Array::from_iter_values(tickets));
    Ok(assemble(facts.schema_ref(), &columns, facts.num_rows())?)
}
