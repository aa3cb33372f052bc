//! What turns a copy into a newer version of its table.

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Schema;
use lakefeed_formats::Records;
use lakefeed_lake::{IdSet, Table};
use lakefeed_sources::{Action, Scope};

use crate::columns::Columns;
use crate::position::Copied;

/// Reads rows only as it is iterated.
pub(crate) type Actions = Box<dyn Iterator<Item = Result<Action>>>;

/// What is known of a copy that exists.
pub(crate) struct Known<'a> {
    pub schema: &'a Schema,
    pub copied: Option<&'a Copied>,
    /// The version that it equals, if that can still be read.
    pub table: Option<&'a Table>,
}

pub(crate) fn difference(known: Option<Known>, new: &Table) -> Actions {
    let columns = Columns::of(new);
    let steps = known.as_ref().and_then(|known| {
        let copied = known.copied.filter(|copied| copied.uuid == new.uuid().to_string());
        columns.steps_from(known.schema, copied.map(|copied| &copied.field_ids[..]))
    });
    let old = known.and_then(|known| known.table).filter(|old| old.uuid() == new.uuid());
    let changes = old.map(|old| (old, new.changes_since(old)));
    match (steps, changes) {
        // A delete names its row by value, so it goes first, while the copy has the old columns.
        (Some(steps), Some((old, changes))) if changes.removed.len() <= new.rows() => Box::new(
            (rows(old, &changes.removed, true).chain(steps.into_iter().map(Ok))).chain(rows(
                new,
                &changes.added,
                false,
            )),
        ),
        (steps, _) => {
            let recreate = || vec![Action::Recreate { schema: columns.schema, key: Vec::new() }];
            let opening = steps.unwrap_or_else(recreate).into_iter();
            let opening = opening.chain([Action::BeginReplace(Scope::Table)]).map(Ok);
            Box::new(opening.chain(rows(new, new.ids(), false)).chain([Ok(Action::EndReplace)]))
        }
    }
}

fn rows(table: &Table, ids: &IdSet, are_deleted: bool) -> Actions {
    let Columns { positions, schema, .. } = Columns::of(table);
    Box::new(table.read(ids, &positions).map(move |batch| {
        let rows = RecordBatch::try_new(schema.clone(), batch?.columns().into())?;
        let deleted = are_deleted.then(|| BooleanBuffer::new_set(rows.num_rows()));
        Ok(Action::Rows { records: Records { deleted, ..rows.into() }, origin: None })
    }))
}
