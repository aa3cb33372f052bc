//! The columns and key of a table in the lake, and the steps from one such layout to another.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use lakefeed_formats::{common_type, widen_array};
use lakefeed_sources::Action;
use serde::{Deserialize, Serialize};

use crate::mapping::Mapping;
use crate::selection::Options;
use crate::table::{Alteration, Column, Obstacle, Shape, Table};

/// Under the lake's names and types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub columns: Vec<Column>,
    pub key: Vec<String>,
}

impl Layout {
    /// Shards that are part way through a migration give the union of their columns.
    pub fn of<'a>(
        tables: impl IntoIterator<Item = &'a Table>,
        options: &Arc<Options>,
    ) -> Result<Self, Obstacle> {
        let mut merged: Option<Self> = None;
        for table in tables {
            let layout = Mapping::new(table, options).layout()?;
            match &mut merged {
                None => merged = Some(layout),
                Some(merged) => merged.merge(layout).map_err(|what| {
                    let reason = format!("{} differs from the other shards in {what}", table.name);
                    Obstacle::new(reason, "alter the shards to agree")
                })?,
            }
        }
        Ok(merged.unwrap_or(Self { columns: Vec::new(), key: Vec::new() }))
    }

    fn merge(&mut self, other: Self) -> Result<(), String> {
        if self.key != other.key {
            return Err("its key".into());
        }
        for column in other.columns {
            match self.columns.iter_mut().find(|known| known.name == column.name) {
                None => self.columns.push(column),
                Some(known) => {
                    known.data_type = common_type(&known.data_type, &column.data_type)
                        .ok_or_else(|| format!("the type of {}", column.name))?;
                }
            }
        }
        Ok(())
    }

    pub fn schema(&self) -> SchemaRef {
        let fields = self
            .columns
            .iter()
            .map(|column| Field::new(&column.name, column.data_type.clone(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// Gives one shard's rows the columns of all.
    pub fn conform(&self, rows: &RecordBatch) -> anyhow::Result<RecordBatch> {
        let columns = self.columns.iter().map(|column| match rows.column_by_name(&column.name) {
            Some(values) => widen_array(values, &column.data_type),
            None => Ok(new_null_array(&column.data_type, rows.num_rows())),
        });
        Ok(RecordBatch::try_new(self.schema(), columns.collect::<Result<_, _>>()?)?)
    }

    pub fn define(&self) -> Action {
        Action::Define { schema: self.schema(), key: self.key.clone() }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The steps that give stored rows the `new` layout, if they can be kept.
    pub fn steps_to(&self, new: &Self) -> Option<Vec<Action>> {
        let renamed = self.columns.iter().filter(|old| new.column(&old.name).is_none());
        let renamed = renamed.filter_map(|old| {
            let same = new.columns.iter().find(|column| old.id.is_some() && column.id == old.id)?;
            self.column(&same.name).is_none().then(|| (old.name.clone(), same.name.clone()))
        });
        let mut steps = self.steps_with_renames(new, &renamed.collect::<Vec<_>>())?;
        steps.push(new.define());
        Some(steps)
    }

    /// Drops and renames only.
    fn steps_with_renames(&self, new: &Self, renamed: &[(String, String)]) -> Option<Vec<Action>> {
        let new_name = |old: &'_ str| -> String {
            renamed.iter().find(|(from, _)| from == old).map_or(old, |(_, to)| to).to_owned()
        };
        if !self.key.iter().map(|name| new_name(name)).eq(new.key.iter().cloned()) {
            return None;
        }
        let mut steps = Vec::new();
        for old in &self.columns {
            match new.column(&new_name(&old.name)) {
                None => steps.push(Action::DropColumn { name: old.name.clone() }),
                Some(column) if widens(old, column) => {}
                Some(_) => return None,
            }
        }
        let renames = renamed.iter().cloned().map(|(from, to)| Action::RenameColumn { from, to });
        steps.extend(renames);
        Some(steps)
    }

    /// The steps that keep stored rows equal to the database's when one of its tables goes from
    /// `before` to `after`, if there are such steps. `new` is the layout that results.
    pub fn steps_for_alteration(
        &self,
        new: &Self,
        (before, after): (&Mapping, &Mapping),
        alteration: &Alteration,
    ) -> Option<Vec<Action>> {
        let sharded = after.options().is_sharded();
        let mut renamed = Vec::new();
        let mut added = vec![true; after.shape().columns.len()];
        for (index, old) in before.shape().columns.iter().enumerate() {
            let from = before.name(index);
            let Some(index) = successor(old, after.shape(), alteration) else {
                // Other shards still have values in it, or another column took its name.
                (!sharded && new.column(from).is_none()).then_some(())?;
                continue;
            };
            let column = &after.shape().columns[index];
            let same_values = match old.data_type == column.data_type {
                true => old.encoding == column.encoding,
                false => widens(old, column),
            };
            same_values.then_some(())?;
            added[index] = false;
            if from != after.name(index) {
                (!sharded && self.column(after.name(index)).is_none()).then_some(())?;
                renamed.push((from.to_owned(), after.name(index).to_owned()));
            }
        }
        let mut steps = self.steps_with_renames(new, &renamed)?;
        for index in (0..added.len()).filter(|&index| added[index]) {
            let column = &after.shape().columns[index];
            let (_, value) = alteration.filled.iter().find(|(name, _)| *name == column.name)?;
            if value.logical_null_count() == 0 {
                (!sharded).then_some(())?;
                let value = after.convert(index, cast(value, &column.data_type).ok()?).ok()?;
                steps.push(Action::AddColumnWithValue { name: after.name(index).into(), value });
            }
        }
        steps.push(new.define());
        Some(steps)
    }
}

fn widens(old: &Column, new: &Column) -> bool {
    common_type(&old.data_type, &new.data_type).as_ref() == Some(&new.data_type)
}

/// Where a column is in the new shape.
fn successor(old: &Column, new: &Shape, alteration: &Alteration) -> Option<usize> {
    if old.id.is_some() {
        return new.columns.iter().position(|column| column.id == old.id);
    }
    let renamed = alteration.renamed.iter().find(|(from, _)| *from == old.name);
    new.index_of(renamed.map_or(&old.name, |(_, to)| to))
}
