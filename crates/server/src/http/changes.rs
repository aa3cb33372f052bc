//! A table's changes as server-sent events.
//!
//! A reader that falls behind gets one difference over several snapshots, so nothing queues up.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Sse};
use futures::StreamExt;
use lakefeed_engine::Engine;
use lakefeed_lake::{Batches, Table};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};

use super::{Caller, Refusal, Shared, blocking, sql::describe_columns};
use crate::encode::json_objects;

const MOST_STREAMS: usize = 500;
static SEATS: Semaphore = Semaphore::const_new(MOST_STREAMS);

#[derive(Deserialize)]
pub(super) struct Resume {
    after: Option<u64>,
}

pub(super) async fn changes(
    State(api): Shared,
    Caller(rights): Caller,
    Path(name): Path<String>,
    Query(Resume { after }): Query<Resume>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Refusal> {
    if !rights.may_read(&name) {
        return Err(Refusal::forbidden(format!("read `{name}`")));
    }
    let engine = api.served.engine.clone();
    if engine.snapshot().table(&name).is_none_or(Table::is_hidden) {
        return Err(Refusal::new(
            StatusCode::NOT_FOUND,
            format!("there is no stored table `{name}`"),
        ));
    }
    let seat = SEATS.try_acquire().map_err(|_| {
        Refusal::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("{MOST_STREAMS} streams are open already"),
        )
    })?;
    let last_event = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());

    let (events, mut received) = mpsc::channel(1);
    tokio::spawn(async move {
        let _seat = seat;
        let follower = Follower { engine, name, events };
        tokio::select! {
            () = follower.events.closed() => {}
            Err(error) = follower.follow(last_event.or(after)) => {
                follower.send("error", json!({"error": format!("{error:#}")})).await.ok();
            }
        }
    });
    let events = futures::stream::poll_fn(move |context| received.poll_recv(context))
        .take_until(api.closing.clone().cancelled_owned());
    Ok(Sse::new(events.map(anyhow::Ok)).keep_alive(KeepAlive::default()))
}

struct Follower {
    engine: Engine,
    name: String,
    events: mpsc::Sender<Event>,
}

impl Follower {
    async fn follow(&self, after: Option<u64>) -> Result<std::convert::Infallible> {
        let mut snapshots = self.engine.snapshots();
        let mut sent = None;
        if let Some(number) = after {
            // A snapshot that has expired leads to a reset.
            let lake = self.engine.lake().clone();
            let earlier = blocking(move || lake.at(number)).await.ok();
            sent = earlier.and_then(|snapshot| snapshot.table(&self.name).cloned());
        }
        loop {
            let snapshot = self.engine.snapshot();
            let dropped = || anyhow::anyhow!("the table `{}` was dropped", self.name);
            let (number, table) =
                (snapshot.number(), snapshot.table(&self.name).ok_or_else(dropped)?.clone());
            drop(snapshot);
            if sent.as_ref().is_none_or(|sent| sent.version() != table.version()) {
                self.send_difference(sent.as_ref(), &table).await?;
                let end = Event::default().event("snapshot").id(number.to_string());
                self.events.send(end.data(json!({"snapshot": number}).to_string())).await?;
            }
            sent = Some(table);
            snapshots.changed().await?;
        }
    }

    async fn send_difference(&self, old: Option<&Table>, new: &Table) -> Result<()> {
        let columns = new.all_columns();
        let shape = |table: &Table| (table.uuid(), table.field_ids(), Arc::clone(table.schema()));
        let Some(old) = old.filter(|old| shape(old) == shape(new)) else {
            self.send("reset", json!({"columns": describe_columns(new.schema())})).await?;
            return self.send_rows("added", new.scan(&columns)).await;
        };
        let changes = new.changes_since(old);
        self.send_rows("removed", old.read(&changes.removed, &columns)).await?;
        self.send_rows("added", new.read(&changes.added, &columns)).await
    }

    async fn send_rows(&self, kind: &str, mut batches: Batches) -> Result<()> {
        while let Some((text, rest)) = blocking(move || next_as_json(batches)).await? {
            self.send(kind, text).await?;
            batches = rest;
        }
        Ok(())
    }

    async fn send(&self, kind: &str, data: impl ToString) -> Result<()> {
        Ok(self.events.send(Event::default().event(kind).data(data.to_string())).await?)
    }
}

fn next_as_json(mut batches: Batches) -> Result<Option<(String, Batches)>> {
    let has_rows = |batch: &Result<arrow::array::RecordBatch>| {
        !batch.as_ref().is_ok_and(|b| b.num_rows() == 0)
    };
    let Some(batch) = batches.find(has_rows).transpose()? else { return Ok(None) };
    let mut text = json_objects(&batch)?;
    // JSON escapes line breaks in values, so these are only layout.
    text.retain(|byte| *byte != b'\n');
    Ok(Some((String::from_utf8(text)?, batches)))
}
