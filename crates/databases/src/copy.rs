//! Reads whole tables from a snapshot, in parallel and in bounded memory.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use lakefeed_sources::{Action, Change, Checkpoint, Delivery, Feed};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use crate::driver::{Since, Snapshot};
use crate::mapping::Mapping;
use crate::rows::{Batch, Rows};
use crate::selection::Selected;
use crate::stored::Stored;
use crate::table::{Shape, Table, TableName};

/// Larger batches gain nothing, and each reader holds two.
const MAX_BATCH_BYTES: usize = 8 << 20;

/// How many connections a copy may open.
pub(crate) fn readers() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(4)
}

/// Takes the rows of one query.
pub struct Copier {
    rows: Rows,
    table: usize,
    batch_bytes: usize,
    batches: mpsc::Sender<(usize, Batch)>,
}

impl Copier {
    #[inline]
    pub fn rows(&mut self) -> &mut Rows {
        &mut self.rows
    }

    /// Ends a row, and waits if the lake is behind.
    #[inline]
    pub async fn end_row(&mut self) -> Result<()> {
        self.rows.end_insert();
        if self.rows.size_bytes() >= self.batch_bytes { self.send().await } else { Ok(()) }
    }

    async fn send(&mut self) -> Result<()> {
        if self.rows.count() > 0 {
            let sent = self.batches.send((self.table, self.rows.finish()?)).await;
            sent.ok().context("the copy was stopped")?;
        }
        Ok(())
    }
}

/// Batches of some tables as their readers produce them.
pub(crate) struct Reading {
    readers: JoinSet<Result<()>>,
    batches: mpsc::Receiver<(usize, Batch)>,
}

impl Reading {
    pub async fn start(
        snapshot: &Arc<dyn Snapshot>,
        tables: Vec<(Table, Option<Since>)>,
        delivery_bytes: usize,
    ) -> Result<Self> {
        let mut queries = Vec::new();
        for (index, (table, since)) in tables.into_iter().enumerate() {
            let parts = snapshot.split(&table, since.as_ref()).await?;
            let table = Arc::new(table);
            queries.extend(parts.into_iter().map(|query| (index, table.clone(), query)));
        }
        let (sender, batches) = mpsc::channel(1);
        let turns = Arc::new(Semaphore::new(readers()));
        let mut readers = JoinSet::new();
        for (index, table, query) in queries {
            let (snapshot, turns, batches) = (snapshot.clone(), turns.clone(), sender.clone());
            readers.spawn(async move {
                let _turn = turns.acquire().await?;
                let batch_bytes = delivery_bytes.min(MAX_BATCH_BYTES);
                let rows = Rows::new(table.shape.clone());
                let mut copier = Copier { rows, table: index, batch_bytes, batches };
                let read = async {
                    snapshot.read(&table, &query, &mut copier).await?;
                    copier.send().await
                };
                read.await.with_context(|| format!("cannot copy {}", table.name))
            });
        }
        Ok(Self { readers, batches })
    }

    /// A batch with the index of its table.
    pub async fn next(&mut self) -> Result<Option<(usize, Batch)>> {
        loop {
            tokio::select! {
                Some(outcome) = self.readers.join_next() => outcome??,
                Some(batch) = self.batches.recv() => return Ok(Some(batch)),
                else => return Ok(None),
            }
        }
    }
}

pub(crate) fn table_names<'a>(selected: impl IntoIterator<Item = &'a Selected>) -> Vec<TableName> {
    selected.into_iter().flat_map(|target| &target.tables).map(|table| table.name.clone()).collect()
}

/// Gives the tables the shapes that they have in the snapshot. They keep their earlier identity,
/// so a change in between is found by the next survey.
pub(crate) fn align(selected: &mut Selected, snapshot: &dyn Snapshot) -> Result<()> {
    for table in &mut selected.tables {
        let Some(seen) = snapshot.tables().iter().find(|seen| seen.name == table.name) else {
            bail!("{} went away as its copy began", table.name);
        };
        table.shape = Arc::new(selected.options.without_excluded(Shape::clone(&seen.shape)));
    }
    Ok(())
}

/// Sends changes that become visible with the lane's next checkpoint.
pub(crate) async fn stage(
    lane: &Feed,
    table: &str,
    actions: impl IntoIterator<Item = Action>,
) -> Result<()> {
    let changes = actions.into_iter().map(|action| Change { table: table.into(), action });
    lane.send(Delivery { changes: changes.collect(), ..Delivery::default() }).await?;
    Ok(())
}

/// Makes all that the lane staged visible, and waits until it is durable.
pub(crate) async fn commit(lane: &Feed, checkpoint: Checkpoint) -> Result<()> {
    let delivery = Delivery { checkpoint: Some(checkpoint), ..Delivery::default() };
    lane.send(delivery).await?.snapshot().await?;
    Ok(())
}

/// Stages the whole content of a lake table. `observe` sees each batch with its table's index.
pub(crate) async fn replace(
    snapshot: &Arc<dyn Snapshot>,
    (selected, stored): (&Selected, &mut Stored),
    (lane, delivery_bytes): (&Feed, usize),
    mut observe: impl FnMut(usize, &Batch),
) -> Result<()> {
    stage(lane, &selected.name, stored.begin_copy(selected)?).await?;
    let (mut reading, mappings) = read_whole(snapshot, selected, delivery_bytes).await?;
    while let Some((index, batch)) = reading.next().await? {
        observe(index, &batch);
        stage(lane, &selected.name, [stored.rows(&mappings[index], batch)?]).await?;
    }
    stage(lane, &selected.name, [Action::EndReplace]).await
}

pub(crate) async fn read_whole(
    snapshot: &Arc<dyn Snapshot>,
    selected: &Selected,
    delivery_bytes: usize,
) -> Result<(Reading, Vec<Mapping>)> {
    let tables = selected.tables.iter().map(|table| (table.clone(), None)).collect();
    let mappings = selected.tables.iter().map(|table| Mapping::new(table, &selected.options));
    let mappings = mappings.collect();
    Ok((Reading::start(snapshot, tables, delivery_bytes).await?, mappings))
}
