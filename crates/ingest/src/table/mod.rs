//! One table's uncommitted changes.

mod rows;

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use lakefeed_lake::{
    Draft, IdSet, Lake, Layout, Partition, Replacement, Snapshot, Transform as LakeTransform,
};
use lakefeed_project::{Keep, OnSchemaChange, PartitionField, TableOptions, Transform};
use lakefeed_sources::{Action, DeadLetter, Scope};

use crate::columns::{
    ColumnChange, admitting, column_changes, ensure_fits, own_fields, with_stamp,
};
use crate::deletions::Deletions;
use crate::drift::Readers;
use crate::letters::Letter;
use crate::memo::{HOLDS, TABLES, TableMemo, load, store};
use crate::origins::Origins;
use crate::piece::Piece;
use crate::system::SchemaChange;
use crate::{Counts, INGESTED_AT, Prepared, Stamp};

/// What holds for all of a source's tables during one tick.
pub(crate) struct Tick<'a> {
    pub lake: &'a Lake,
    pub head: &'a Snapshot,
    pub source: &'a Arc<str>,
    /// A database has a schema of its own, and no bytes to decode again.
    pub is_database: bool,
    /// So many records without the key's column, which none has ever had, stop the source.
    pub keyless_limit: usize,
    pub clock: Stamp,
    pub has_letters: bool,
}

pub(crate) struct TableWork {
    name: String,
    options: TableOptions,
    readers: Arc<Readers>,
    pub memo: TableMemo,
    draft: Draft,
    origins: Origins,
    deletions: Deletions,
    replacement: Option<Replacement>,
    has_distinct_keys: bool,
    pending: Vec<Piece>,
    pending_rows: usize,
    /// The changes of columns that the settings asked for, which need no one's consent.
    declared_changes: Vec<ColumnChange>,
    counts: Counts,
    pub letters: Vec<Letter>,
    /// The stored dead letters that no longer count: all with `None`, or those of an origin.
    pub voided: Vec<Option<String>>,
    replaced: bool,
}

/// The lake's form of `partition_by` and `sort_by`.
pub fn layout(partition_by: &[PartitionField], sort_by: &[String]) -> Layout {
    let partition = |field: &PartitionField| Partition {
        column: field.column.clone(),
        transform: match field.transform {
            Transform::Identity => LakeTransform::Identity,
            Transform::Hour => LakeTransform::Hour,
            Transform::Day => LakeTransform::Day,
            Transform::Month => LakeTransform::Month,
            Transform::Year => LakeTransform::Year,
            Transform::Bucket(buckets) => LakeTransform::Bucket(buckets),
            Transform::Truncate(width) => LakeTransform::Truncate(width),
        },
    };
    Layout { partition_by: partition_by.iter().map(partition).collect(), sort_by: sort_by.into() }
}

impl TableWork {
    /// Starts from the committed table, and brings it in line with the settings.
    pub fn open(
        tick: &mut Tick,
        name: &str,
        options: TableOptions,
        readers: Arc<Readers>,
    ) -> Result<Self> {
        let stored = tick.head.table(name);
        let (draft, memo) = match stored {
            Some(table) => (table.draft(), load(tick.head, TABLES, name)?),
            None => (tick.lake.create_table(name, &with_stamp(Vec::new()))?, TableMemo::default()),
        };
        let mut work = Self {
            name: name.into(),
            options,
            readers,
            memo: TableMemo { source: tick.source.to_string(), ..memo },
            draft,
            origins: Origins::new(name),
            deletions: Deletions::open(tick.head, name),
            replacement: None,
            has_distinct_keys: false,
            pending: Vec::new(),
            pending_rows: 0,
            declared_changes: Vec::new(),
            counts: Counts::default(),
            letters: Vec::new(),
            voided: Vec::new(),
            replaced: false,
        };
        match stored {
            Some(_) => work.follow_declared_types(tick)?,
            // A dropped table of this name may have left these behind.
            None => work.scope(tick, &Scope::Table).map(drop)?,
        }
        work.draft.set_layout(layout(&work.options.partition_by, &work.options.sort_by))?;
        work.follow_key(tick)?;
        let holds_changes = work.options.on_schema_change == OnSchemaChange::Hold;
        work.memo.guard.keep_only(work.options.guards_drift(), holds_changes);
        work.memo.guard.readers_changed(&work.readers);
        if !tick.has_letters && work.memo.keep == Keep::Last {
            work.deletions.clear();
        }
        Ok(work)
    }

    fn follow_declared_types(&mut self, tick: &Tick) -> Result<()> {
        let mut fields = own_fields(self.draft.schema());
        let mut is_changed = false;
        for field in &mut fields {
            let Some(declared) = self.options.columns.get(field.name()) else { continue };
            if declared.0 != *field.data_type() {
                for batch in self.draft.scan(&[self.draft.schema().index_of(field.name())?]) {
                    ensure_fits(field.name(), batch?.column(0), &declared.0)?;
                }
                field.set_data_type(declared.0.clone());
                is_changed = true;
            }
        }
        if is_changed {
            self.set_fields(fields)?;
            self.declared_changes = column_changes(tick.head.table(&self.name), &self.draft);
        }
        Ok(())
    }

    /// Under a new key the stored rows pass through it again, in their order of arrival.
    fn follow_key(&mut self, tick: &mut Tick) -> Result<()> {
        let key =
            if self.options.key.is_empty() { &self.memo.source_key } else { &self.options.key };
        let is_new = *key != self.memo.key;
        if is_new || self.memo.keep != self.options.keep {
            self.deletions.clear();
            (self.memo.key, self.memo.keep) = (key.clone(), self.options.keep.clone());
        }
        if !is_new || self.memo.key.is_empty() || self.draft.rows() == 0 {
            return Ok(());
        }
        self.ensure_key_exists(self.draft.schema())?;
        self.rewrite(tick, None, true)
    }

    fn ensure_key_exists(&self, schema: &Schema) -> Result<()> {
        let Some(absent) = self.memo.key.iter().find(|name| schema.index_of(name).is_err()) else {
            return Ok(());
        };
        let fields = own_fields(schema);
        let nearest =
            fields.iter().map(Field::name).min_by_key(|name| strsim::levenshtein(name, absent));
        let nearest = nearest.map(|name| format!("; the nearest is `{name}`")).unwrap_or_default();
        anyhow::bail!(
            "`key` names `{absent}`, which no record has{nearest}\n\
             hint: mend `key`, or declare `{absent}` under `columns` to make records without it \
             dead letters"
        )
    }

    fn set_fields(&mut self, fields: Vec<Field>) -> Result<()> {
        self.draft.set_schema(&with_stamp(fields))
    }

    fn admit(&mut self, arriving: &Fields) -> Result<()> {
        let stored = self.draft.schema().fields();
        if stored.len() == arriving.len() + 1 && stored[..arriving.len()] == arriving[..] {
            return Ok(());
        }
        let fields = admitting(own_fields(self.draft.schema()), arriving, &self.options)?;
        self.set_fields(fields)
    }

    /// Everything but [`Action::Rows`], which comes through [`Self::push`].
    pub fn act(&mut self, tick: &mut Tick, action: Action) -> Result<()> {
        self.settle(tick)?;
        let mut fields = own_fields(self.draft.schema());
        match action {
            Action::Rows { .. } => anyhow::bail!("rows must be stamped before they are applied"),
            Action::Define { schema, key } => self.define(tick, &schema, key),
            Action::Recreate { schema, key } => {
                self.scope(tick, &Scope::Table)?;
                self.draft.clear();
                self.set_fields(admitting(Vec::new(), schema.fields(), &self.options)?)?;
                self.define(tick, &schema, key)
            }
            Action::Truncate(_) if self.options.ignore_deletes => Ok(()),
            Action::Truncate(scope) => {
                let ids = self.scope(tick, &scope)?;
                self.draft.remove(&ids);
                Ok(())
            }
            Action::BeginReplace(scope) => {
                ensure!(self.replacement.is_none(), "one replacement began inside another");
                self.replacement =
                    Some(Replacement::new(self.scope(tick, &scope)?, &[INGESTED_AT]));
                Ok(())
            }
            Action::DistinctKeys => {
                self.has_distinct_keys = self.replacement.is_some();
                Ok(())
            }
            Action::EndReplace => {
                self.has_distinct_keys = false;
                if let Some(replacement) = self.replacement.take() {
                    replacement.finish(&mut self.draft);
                }
                self.replaced = true;
                Ok(())
            }
            Action::RenameColumn { from, to } => {
                let keys = self.memo.key.iter_mut().chain(&mut self.memo.source_key);
                keys.filter(|column| **column == from).for_each(|column| column.clone_from(&to));
                self.draft.rename_column(&from, &to)
            }
            Action::DropColumn { name } => {
                fields.retain(|field| *field.name() != name);
                self.set_fields(fields)
            }
            Action::RetypeColumn { name, to } => self.retype(fields, &name, to),
            Action::AddColumnWithValue { name, value } => self.add_column(tick, &name, value),
        }
    }

    fn define(&mut self, tick: &mut Tick, schema: &Schema, key: Vec<String>) -> Result<()> {
        self.admit(schema.fields())?;
        self.memo.source_key = key;
        self.follow_key(tick)
    }

    fn retype(&mut self, mut fields: Vec<Field>, name: &str, to: DataType) -> Result<()> {
        if !self.options.columns.contains_key(name)
            && let Some(field) = fields.iter_mut().find(|field| field.name() == name)
        {
            field.set_data_type(to);
        }
        self.set_fields(fields)
    }

    fn add_column(&mut self, tick: &mut Tick, name: &str, value: ArrayRef) -> Result<()> {
        self.admit(&vec![Field::new(name, value.data_type().clone(), true)].into())?;
        match value.logical_null_count() {
            0 => self.rewrite(tick, Some((name, value)), false),
            _ => Ok(()),
        }
    }

    /// The scope's rows. What is remembered about them is forgotten, as they are about to go.
    fn scope(&mut self, tick: &Tick, scope: &Scope) -> Result<IdSet> {
        let (ids, origin) = match scope {
            Scope::Table => {
                self.origins.take_all(tick.head)?;
                self.deletions.clear();
                (self.draft.ids().clone(), None)
            }
            Scope::Origin(origin) => (self.origins.take(tick.head, origin)?, Some(origin.clone())),
            Scope::Where { column, value } => {
                let Ok(column) = self.draft.schema().index_of(column) else {
                    return Ok(IdSet::default());
                };
                return rows::with_value(&self.draft, column, &StringArray::new_scalar(value));
            }
        };
        self.letters.retain(|letter| origin.is_some() && letter.record.origin != origin);
        self.voided.push(origin);
        Ok(ids.intersection(self.draft.ids()))
    }

    /// Notes a record that goes to the dead letters.
    pub fn reject(&mut self, tick: &mut Tick, record: DeadLetter, stamp: Stamp, replayed: bool) {
        if !replayed {
            self.counts.rejected += 1;
            if self.options.guards_drift() {
                self.memo.guard.saw_bad(&self.name, &record, stamp);
            }
        }
        tick.has_letters = true;
        self.letters.push(Letter { source: tick.source.clone(), stamp, record });
    }

    /// Adds its changes to the tick's. It must have been settled.
    pub fn finish(mut self, tick: &Tick, into: &mut Prepared) -> Result<()> {
        ensure!(self.replacement.is_none(), "a checkpoint came in the middle of a replacement");
        let (name, before) = (&self.name, tick.head.table(&self.name));
        into.notes.letters.append(&mut self.letters);
        let changes = self.draft.changes();
        (self.counts.added, self.counts.removed) = (changes.added.len(), changes.removed.len());
        if self.counts != Counts::default() {
            into.counts.insert(name.clone(), self.counts);
        }
        if self.replaced {
            into.replaced.insert(name.clone());
        }
        // Models could not be planned on a table whose columns are still unknown.
        if before.is_none() && self.draft.schema().fields().len() == 1 {
            return Ok(());
        }

        let is_unique = self.options.dedupe_window.is_none();
        into.keys.insert(name.clone(), if is_unique { self.memo.key.clone() } else { Vec::new() });
        let columns = column_changes(before, &self.draft);
        let declared: Vec<_> = self.declared_changes.iter().map(ColumnChange::describe).collect();
        let mut unasked: Vec<_> = columns.iter().map(ColumnChange::describe).collect();
        unasked.retain(|change| !declared.contains(change));
        let asks_consent = self.options.on_schema_change == OnSchemaChange::Hold;
        if asks_consent && before.is_some_and(|table| table.rows() > 0) && !unasked.is_empty() {
            self.memo.guard.saw_schema_change(name, &unasked.join(", "));
        }
        self.memo.schema_version += i64::from(!columns.is_empty());
        let (version, stamp) = (self.memo.schema_version, tick.clock);
        let noted = |column| SchemaChange { table: name.clone(), version, stamp, column };
        into.notes.schema_changes.extend(columns.into_iter().map(noted));

        into.state.extend(store(tick.head, TABLES, name, &self.memo)?);
        let hold = self.memo.guard.hold();
        if let Some(change) = store(tick.head, HOLDS, name, &hold)? {
            into.state.push(change);
            into.holds.insert(name.clone(), hold);
        }
        into.state.extend(self.origins.finish(tick.head, self.draft.ids())?);
        into.drafts.extend(self.deletions.finish());
        into.drafts.extend(Some(self.draft).filter(Draft::is_changed));
        Ok(())
    }
}
