//! Merging a group's log files into a new base file. It reads the Hudi table and not the lake, so
//! it costs what the group holds, and rows keep the commit time that incremental queries go by.

use std::collections::HashMap;

use anyhow::{Context, Result};
use arrow::array::{AsArray, BooleanArray, StringArray};
use arrow::compute::{filter, filter_record_batch};
use lakefeed_lake::conform_batch;
use lakefeed_project::HudiSink;

use super::files::{File, FileId, Group, Router};
use super::log::{self, Block};
use super::parquet::{self, Encoder};
use super::shape::{KEY_COLUMN, Shape};
use super::table::HudiTable;
use super::timeline::{Action, Written};

pub(super) fn compact(table: &mut HudiTable, shape: &Shape, settings: &HudiSink) -> Result<()> {
    let writes = table.commits().rev().filter(|commit| commit.action != Action::Compaction);
    let due_by = writes.map(|commit| commit.instant).nth(settings.compact_after.get() - 1);
    let is_due = |group: &&Group| {
        // A step that did not fit in memory left several files in one group.
        let is_spilled =
            |log: &File| log.instant == group.base.instant || log.log_version > Some(1);
        group.logs.iter().any(|log| Some(log.instant) <= due_by || is_spilled(log))
    };
    let due: Vec<Group> = table.groups().filter(is_due).cloned().collect();
    let Some(position) = table.position.clone().filter(|_| !due.is_empty()) else { return Ok(()) };

    let mut commit = table.begin(Action::Compaction, "COMPACT")?;
    let (instant, mut emptied) = (commit.request.instant, Vec::new());
    for group in &due {
        let File { partition, id, .. } = &group.base;
        // Not their sum, since the log files may only overwrite the base file's rows.
        let largest = group.logs.iter().map(|log| log.bytes).sum::<u64>().max(group.base.bytes);
        let mut router = Router::new(table.partitions.get(partition));
        let numbers = router.split(id.number, largest.div_ceil(settings.file_size.0));
        for number in &numbers {
            let is_new = *number != id.number;
            let id = if is_new { FileId { number: *number, born: instant } } else { *id };
            let mut file = File { id, instant, ..group.base.clone() };
            let mut encoder = Encoder::new(shape, file.name())?;
            let belongs = |key: &str| numbers.len() == 1 || router.group_of(key) == *number;
            merge(table, group, shape, belongs, &mut encoder)?;
            let rows = encoder.rows;
            if rows == 0 && !is_new {
                emptied.push((partition.clone(), id));
            }
            if rows > 0 || !is_new {
                let content = encoder.finish()?;
                file.bytes = content.len() as u64;
                table.put_file(&file, content)?;
                let previous = (!is_new).then_some(group.base.instant);
                commit.written.push(Written { file, previous, rows, deletes: 0 });
            }
        }
    }
    table.complete(commit, shape, position.clone())?;
    if emptied.is_empty() {
        return Ok(());
    }
    let mut commit = table.begin(Action::Replace, "DELETE_PARTITION")?;
    commit.replaced = emptied;
    table.complete(commit, shape, position)
}

/// Writes the newest version of each of the group's rows whose key `belongs`.
fn merge(
    table: &HudiTable,
    group: &Group,
    shape: &Shape,
    belongs: impl Fn(&str) -> bool,
    encoder: &mut Encoder,
) -> Result<()> {
    // Blocks are numbered from the base file, which is 0.
    let mut changed: Vec<(usize, StringArray)> = Vec::new();
    for_each_block(table, group.logs.iter(), 1, |number, block| {
        let mut note = |keys: &StringArray| -> Result<()> {
            let own = BooleanArray::from_unary(keys, &belongs);
            changed.push((number, filter(keys, &own)?.as_string().clone()));
            Ok(())
        };
        match block {
            Block::Deletes(keys) => note(&keys),
            Block::Parquet(content) => parquet::read(content, Some(KEY_COLUMN))?
                .try_for_each(|keys| note(keys?.column(0).as_string())),
        }
    })?;
    let mut last_block: HashMap<&str, usize> = HashMap::new();
    for (number, keys) in &changed {
        last_block.extend(keys.iter().flatten().map(|key| (key, *number)));
    }
    for_each_block(table, group.files(), 0, |number, block| {
        let Block::Parquet(content) = block else { return Ok(()) };
        for rows in parquet::read(content, None)? {
            let rows = rows?;
            let keys = rows.column(KEY_COLUMN).as_string::<i32>();
            let is_kept = BooleanArray::from_unary(keys, |key| {
                belongs(key) && last_block.get(key).copied().unwrap_or(0) == number
            });
            encoder.write(conform_batch(&filter_record_batch(&rows, &is_kept)?, &shape.stored)?)?;
        }
        Ok(())
    })
}

/// Reads one file at a time. A base file counts as one block.
fn for_each_block<'a>(
    table: &HudiTable,
    files: impl Iterator<Item = &'a File>,
    mut number: usize,
    mut visit: impl FnMut(usize, Block) -> Result<()>,
) -> Result<()> {
    for file in files {
        let path = table.path(&file.path());
        let content = table.location.get(&path)?;
        let blocks = match file.log_version {
            Some(_) => log::blocks(content),
            None => Ok(vec![Block::Parquet(content)]),
        };
        let visit_all = |blocks: Vec<Block>| {
            blocks.into_iter().try_for_each(|block| {
                number += 1;
                visit(number - 1, block)
            })
        };
        blocks
            .and_then(visit_all)
            .with_context(|| format!("cannot compact {}", table.location.url_of(&path)))?;
    }
    Ok(())
}
