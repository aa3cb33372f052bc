//! What an executor does with a parcel.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use bytes::Bytes;
use datafusion::execution::TaskContext;
use futures::StreamExt;
use lakefeed_lake::{Batches, Draft, IdSet, Lake, LakeOptions, Location, Replacement};
use lakefeed_sql::conform;
use tokio::runtime::Handle;

use crate::codec::Plan;
use crate::errand::{Task, batch_of};

pub(crate) struct Worker {
    pub lake: Lake,
    /// For what does not fit in memory.
    pub folder: PathBuf,
    /// For one task.
    pub memory_bytes: usize,
}

/// Runs one partition of a plan, for a blocking thread of the task's runtime.
pub(crate) fn pull(plan: Plan, partition: usize, context: &Arc<TaskContext>) -> Result<Batches> {
    let (mut stream, runtime) = (plan.execute(partition, context.clone())?, Handle::current());
    let batches = std::iter::from_fn(move || runtime.block_on(stream.next()));
    let batches = batches.filter(|batch| !matches!(batch, Ok(batch) if batch.num_rows() == 0));
    Ok(Box::new(batches.map(|batch| Ok(batch?))))
}

impl Worker {
    pub fn perform(
        &self,
        task: Task,
        parcel: Bytes,
        mut rows: impl Iterator<Item = Result<Batches>>,
    ) -> Result<Batches> {
        let receipt = match task {
            Task::Read => return self.lake.read_parcel(parcel),
            Task::Rewrite => self.lake.rewrite_parcel(parcel)?,
            Task::Store => {
                let mut share = self.lake.open_share(parcel)?;
                let (new, draft) = (rows.next().context("it has no rows")??, &mut share.draft);
                let removed = match rows.next() {
                    Some(stored) => self.replace(stored?, new, draft)?,
                    None => append_all(new, draft).map(|()| IdSet::default())?,
                };
                share.finish(&removed)?
            }
        };
        Ok(Box::new(std::iter::once(Ok(batch_of(receipt)?))))
    }

    /// Appends the new rows that no stored row equals, and gives the ids of those left over.
    fn replace(&self, stored: Batches, new: Batches, draft: &mut Draft) -> Result<IdSet> {
        // The stored rows go to a lake of their own, which finds equal rows in bounded memory.
        let folder = tempfile::tempdir_in(&self.folder)?;
        let (memory_bytes, cache_folder) = (self.memory_bytes, folder.path().into());
        let options = LakeOptions { memory_bytes, cache_folder, ..LakeOptions::default() };
        let scratch = Lake::open(Location::folder(folder.path())?, options);
        let (columns, id) = (draft.all_columns(), draft.schema().fields().len());
        let types = draft.schema().fields().iter().map(|field| field.data_type().clone());
        let fields = types.chain([DataType::Int64]).enumerate();
        let fields: Vec<_> =
            fields.map(|(n, kind)| Field::new(format!("c{n}"), kind, true)).collect();
        let mut earlier = scratch.create_table("scratch.rows", &Schema::new(fields))?;
        append_all(stored, &mut earlier)?;

        let mut replacement = Replacement::new(earlier.ids().clone(), &[&format!("c{id}")]);
        for batch in new {
            let batch = conform(draft.schema(), &batch?)?;
            let no_ids = new_null_array(&DataType::Int64, batch.num_rows());
            let widened = [batch.columns(), &[no_ids]].concat();
            let widened = RecordBatch::try_new(earlier.schema().clone(), widened)?;
            let fresh = replacement.new_rows(&earlier, &widened)?.project(&columns)?;
            draft.append(&conform(draft.schema(), &fresh)?)?;
        }
        let mut removed = IdSet::default();
        for batch in earlier.only(replacement.unmatched()).scan(&[id]) {
            let ids = batch?.column(0).as_primitive::<Int64Type>().clone();
            removed = removed.union(&ids.values().iter().map(|id| *id as u64).collect());
        }
        Ok(removed)
    }
}

fn append_all(mut rows: Batches, draft: &mut Draft) -> Result<()> {
    rows.try_for_each(|batch| draft.append(&conform(draft.schema(), &batch?)?).map(drop))
}
