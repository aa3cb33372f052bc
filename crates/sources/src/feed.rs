use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use crate::Delivery;

/// What a delivery counts for at least, so that empty ones are bounded too.
const DELIVERY_OVERHEAD_BYTES: usize = 4096;

/// A source's end of its queue to the loop.
pub struct Feed {
    lane: u64,
    lanes: Arc<AtomicU64>,
    messages: mpsc::UnboundedSender<Message>,
    room: Arc<Semaphore>,
    capacity_bytes: usize,
    progress: Arc<watch::Sender<Progress>>,
}

/// The loop's end of one source's queue.
pub struct Inbox {
    pub messages: mpsc::UnboundedReceiver<Message>,
    pub progress: watch::Receiver<Progress>,
}

pub enum Message {
    Delivery {
        lane: u64,
        delivery: Delivery,
        /// Takes the snapshot number once the delivery is durable, or why it was refused.
        reply: oneshot::Sender<Result<u64, String>>,
        /// The delivery's share of the queue; dropping it lets the source read on.
        room: OwnedSemaphorePermit,
    },
    /// These tables have had their first load, so models may start on them.
    Loaded(Vec<String>),
    /// The lane's feed is gone, and what it left without a checkpoint is void.
    Closed { lane: u64 },
}

/// How a source is doing, for `status`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Such as `copying orders`.
    pub activity: Option<String>,
    pub lag_seconds: Option<f64>,
    pub lag_records: Option<u64>,
    pub lag_bytes: Option<u64>,
    /// Log that the server keeps for us.
    pub retained_bytes: Option<u64>,
    pub last_contact: Option<DateTime<Utc>>,
    /// Tables that stopped while the others go on, each with its reason.
    pub stopped_tables: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

/// A delivery on its way to the lake.
pub struct Committed(oneshot::Receiver<Result<u64, String>>);

impl Committed {
    /// Waits until the delivery is durable, and gives its snapshot.
    pub async fn snapshot(self) -> Result<u64> {
        self.0.await.context("the pipeline stopped")?.map_err(|reason| anyhow!(reason))
    }
}

impl Feed {
    /// A queue that holds `capacity_bytes` of deliveries, or a single larger one.
    pub fn channel(capacity_bytes: usize) -> (Self, Inbox) {
        let capacity_bytes = capacity_bytes.min(u32::MAX as usize);
        let (messages, receiver) = mpsc::unbounded_channel();
        let (progress, watcher) = watch::channel(Progress::default());
        let feed = Self {
            lane: 0,
            lanes: Arc::new(AtomicU64::new(1)),
            messages,
            room: Arc::new(Semaphore::new(capacity_bytes)),
            capacity_bytes,
            progress: Arc::new(progress),
        };
        (feed, Inbox { messages: receiver, progress: watcher })
    }

    /// A feed with transactions of its own, so that one table can be copied while others flow.
    /// A table with staged changes takes none from another lane.
    pub fn lane(&self) -> Self {
        Self {
            lane: self.lanes.fetch_add(1, Ordering::Relaxed),
            lanes: self.lanes.clone(),
            messages: self.messages.clone(),
            room: self.room.clone(),
            capacity_bytes: self.capacity_bytes,
            progress: self.progress.clone(),
        }
    }

    /// Queues a delivery, waiting while the queue is full.
    pub async fn send(&self, delivery: Delivery) -> Result<Committed> {
        let share = delivery.bytes().max(DELIVERY_OVERHEAD_BYTES).min(self.capacity_bytes);
        let room = self.room.clone().acquire_many_owned(share as u32).await?;
        let (reply, committed) = oneshot::channel();
        self.messages
            .send(Message::Delivery { lane: self.lane, delivery, reply, room })
            .map_err(|_| anyhow!("the pipeline stopped"))?;
        Ok(Committed(committed))
    }

    pub fn is_full(&self) -> bool {
        self.room.available_permits() == 0
    }

    /// Says that everything these tables held at the start has been sent. Call it in every run.
    pub fn loaded(&self, tables: Vec<String>) {
        self.messages.send(Message::Loaded(tables)).ok();
    }

    pub fn report(&self, update: impl FnOnce(&mut Progress)) {
        self.progress.send_modify(update);
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.messages.send(Message::Closed { lane: self.lane }).ok();
    }
}
