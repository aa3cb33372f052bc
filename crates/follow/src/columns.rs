//! The columns of a copy, and how they follow those of its table.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use lakefeed_formats::common_type;
use lakefeed_lake::Table;
use lakefeed_sources::Action;

/// A copy has its own, as every source table has.
const STAMP: &str = "_ingested_at";

pub(crate) struct Columns {
    /// In the other lake's table.
    pub positions: Vec<usize>,
    pub field_ids: Vec<i32>,
    pub schema: SchemaRef,
}

impl Columns {
    pub fn of(table: &Table) -> Self {
        let (schema, ids) = (table.schema(), table.field_ids());
        let mut positions = table.all_columns();
        positions.retain(|position| schema.field(*position).name() != STAMP);
        let fields = positions.iter().map(|position| schema.field(*position));
        let fields = fields.map(|field| Field::new(field.name(), field.data_type().clone(), true));
        Self {
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            field_ids: positions.iter().map(|position| ids[*position]).collect(),
            positions,
        }
    }

    /// The steps that give a copy these columns, in this order, and keep its rows; `None` if there
    /// are none. Its columns meet these by `field_ids` if it has them, and else by name.
    pub fn steps_from(&self, copy: &Schema, field_ids: Option<&[i32]>) -> Option<Vec<Action>> {
        let (mut drops, mut renames, mut kept) = (Vec::new(), Vec::new(), 0);
        for (index, old) in copy.fields().iter().enumerate() {
            let position = match field_ids {
                Some(ids) => self.field_ids.iter().position(|id| ids.get(index) == Some(id)),
                None => self.schema.index_of(old.name()).ok(),
            };
            let Some(position) = position else {
                drops.push(Action::DropColumn { name: old.name().clone() });
                continue;
            };
            let new = self.schema.field(position);
            let widest = common_type(old.data_type(), new.data_type());
            if position != kept || widest.as_ref() != Some(new.data_type()) {
                return None;
            }
            kept += 1;
            if old.name() != new.name() {
                if copy.index_of(new.name()).is_ok() {
                    return None;
                }
                let (from, to) = (old.name().clone(), new.name().clone());
                renames.push(Action::RenameColumn { from, to });
            }
        }
        let define = Action::Define { schema: self.schema.clone(), key: Vec::new() };
        (kept > 0).then(|| drops.into_iter().chain(renames).chain([define]).collect())
    }
}
