//! The versions at which keys were deleted, so that an older change cannot bring one back.

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, Schema};
use lakefeed_lake::{Draft, Lake, Snapshot};

/// A hidden table of the key's columns and a version. It exists from the first delete on.
pub(crate) struct Deletions {
    name: String,
    draft: Option<Draft>,
}

impl Deletions {
    pub fn open(head: &Snapshot, table: &str) -> Self {
        let name = format!("_ingest.{table}.deleted");
        Self { draft: head.table(&name).map(|table| table.draft()), name }
    }

    pub fn clear(&mut self) {
        self.draft.iter_mut().filter(|draft| draft.rows() > 0).for_each(Draft::clear);
    }

    /// For each key its marker's id, and the versions of those that have one.
    pub fn find(
        &mut self,
        keys: &[ArrayRef],
        version: &ArrayRef,
    ) -> Result<Option<(Vec<Option<u64>>, ArrayRef)>> {
        let Some(draft) = self.draft.as_mut().filter(|draft| draft.rows() > 0) else {
            return Ok(None);
        };
        draft.set_schema(&schema(keys, version))?;
        let ids = draft.find_one(&Vec::from_iter(0..keys.len()), keys)?;
        let found: Vec<u64> = ids.iter().flatten().copied().collect();
        Ok(Some((ids, draft.take(&found, &[keys.len()])?.column(0).clone())))
    }

    pub fn forget(&mut self, ids: impl Iterator<Item = u64>) {
        if let Some(draft) = &mut self.draft {
            draft.remove(&ids.collect());
        }
    }

    pub fn remember(&mut self, lake: &Lake, keys: Vec<ArrayRef>, version: ArrayRef) -> Result<()> {
        let schema = schema(&keys, &version);
        let draft = match &mut self.draft {
            Some(draft) => draft,
            absent => absent.insert(lake.create_table(&self.name, &schema)?),
        };
        draft.set_schema(&schema)?;
        let columns = keys.into_iter().chain([version]).collect();
        draft.append(&RecordBatch::try_new(schema.into(), columns)?).map(drop)
    }

    pub fn finish(self) -> Option<Draft> {
        self.draft.filter(Draft::is_changed)
    }
}

/// Keys go by position, so that renaming one changes nothing here.
fn schema(keys: &[ArrayRef], version: &ArrayRef) -> Schema {
    let names = (0..keys.len()).map(|position| format!("key_{position}")).chain(["version".into()]);
    let columns = names.zip(keys.iter().chain([version]));
    Schema::new(Vec::from_iter(
        columns.map(|(name, c)| Field::new(name, c.data_type().clone(), true)),
    ))
}
