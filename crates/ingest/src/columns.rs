//! How a table's columns change, and the record of it.

use anyhow::{Context, Result, ensure};
use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use lakefeed_formats::common_type;
use lakefeed_lake::{Table, conform, storable_type};
use lakefeed_project::{ColumnType, TableOptions};

use crate::INGESTED_AT;

pub(crate) fn instant() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into()))
}

/// The columns that come from the source.
pub(crate) fn own_fields(schema: &Schema) -> Vec<Field> {
    let fields = schema.fields().iter().filter(|field| field.name() != INGESTED_AT);
    fields.map(|field| Field::clone(field)).collect()
}

pub(crate) fn with_stamp(mut fields: Vec<Field>) -> Schema {
    fields.push(Field::new(INGESTED_AT, instant(), true));
    Schema::new(fields)
}

/// Adds the declared columns that no record has had yet.
pub(crate) fn with_declared(schema: &Schema, options: &TableOptions) -> Schema {
    let unseen =
        options.declared_fields().into_iter().filter(|f| schema.index_of(f.name()).is_err());
    Schema::new(Vec::from_iter(own_fields(schema).into_iter().chain(unseen)))
}

pub(crate) fn type_name(data_type: &DataType) -> String {
    ColumnType(data_type.clone()).to_string()
}

/// The stored columns, widened and added to so that they hold the arriving ones. A declared type
/// is never widened.
pub(crate) fn admitting(
    mut fields: Vec<Field>,
    arriving: &Fields,
    options: &TableOptions,
) -> Result<Vec<Field>> {
    for field in arriving.iter().filter(|field| field.name() != INGESTED_AT) {
        let name = field.name();
        let declared = options.columns.get(name).map(|declared| &declared.0);
        if declared.is_none() && field.data_type().is_null() {
            continue;
        }
        let wanted = storable_type(declared.unwrap_or(field.data_type()))
            .with_context(|| format!("cannot store the column {name}"))?;
        let Some(stored) = fields.iter_mut().find(|stored| stored.name() == name) else {
            fields.push(Field::new(name, wanted, true));
            continue;
        };
        stored.set_data_type(common_type(stored.data_type(), &wanted).with_context(|| {
            let (stored, wanted) = (type_name(stored.data_type()), type_name(&wanted));
            format!(
                "the column {name} is {stored} and now arrives as {wanted}\n\
                 hint: declare a type that holds both under `columns`"
            )
        })?);
    }
    Ok(fields)
}

/// Fails if a value would not survive the cast.
pub(crate) fn ensure_fits(name: &str, values: &ArrayRef, to: &DataType) -> Result<()> {
    let from = values.data_type();
    if common_type(to, from).as_ref() == Some(to) {
        return Ok(());
    }
    let problem = || {
        format!(
            "the column {name} is declared {}, which cannot hold all of its {} values\n\
             hint: declare a wider type",
            type_name(to),
            type_name(from)
        )
    };
    let cast = conform(values, to).with_context(problem)?;
    let survives = match (from, to) {
        // Text has many spellings of one number, so compare the numbers.
        (DataType::Utf8, DataType::Decimal128(..)) => {
            let exact = DataType::Decimal256(76, 38);
            *conform(values, &exact)? == *conform(&cast, &exact)?
        }
        (DataType::Utf8, _) => true,
        _ => *conform(&cast, from).with_context(problem)? == **values,
    };
    ensure!(survives, problem());
    Ok(())
}

/// One column's part in a new version of the schema.
#[derive(Clone, Debug)]
pub(crate) struct ColumnChange {
    pub change: &'static str,
    pub column: String,
    /// A type, or for a rename the old name.
    pub before: Option<String>,
    pub after: Option<String>,
}

impl ColumnChange {
    pub fn describe(&self) -> String {
        let Self { change, column, before, after } = self;
        match (before, after) {
            (Some(before), Some(after)) => format!("{column} {change} from {before} to {after}"),
            _ => format!("{column} {change}"),
        }
    }
}

/// Columns meet by name, or failing that by field id, which a rename keeps.
pub(crate) fn column_changes(before: Option<&Table>, after: &Table) -> Vec<ColumnChange> {
    let columns = |table: &Table| {
        let fields = table.schema().fields().iter().cloned().zip(table.field_ids());
        fields.filter(|(field, _)| field.name() != INGESTED_AT).collect::<Vec<_>>()
    };
    let mut old = before.map(columns).unwrap_or_default();
    let mut changes = Vec::new();
    let mut note = |change, column: &str, before, after| {
        changes.push(ColumnChange { change, column: column.into(), before, after });
    };
    for (field, id) in columns(after) {
        let (name, to) = (field.name(), field.data_type());
        let found = (old.iter().position(|(_, old_id)| *old_id == id))
            .or_else(|| old.iter().position(|(old, _)| old.name() == name));
        let Some((was, _)) = found.map(|position| old.remove(position)) else {
            note("added", name, None, Some(type_name(to)));
            continue;
        };
        if was.name() != name {
            note("renamed", name, Some(was.name().clone()), Some(name.clone()));
        }
        if was.data_type() != to {
            let widens = common_type(to, was.data_type()).as_ref() == Some(to);
            let change = if widens { "widened" } else { "retyped" };
            note(change, name, Some(type_name(was.data_type())), Some(type_name(to)));
        }
    }
    for (field, _) in old {
        note("dropped", field.name(), Some(type_name(field.data_type())), None);
    }
    changes
}
