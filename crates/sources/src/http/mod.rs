//! The `http` source. The server hands it requests, and gets the answer once they are durable.

mod keys;
mod worker;

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use lakefeed_formats::DecodeOptions;
use lakefeed_project::{Project, SourceSettings};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::task::spawn_blocking;

use self::keys::{Counts, Identity};
use self::worker::Worker;
use crate::intake::Intake;
use crate::{Committed, DeadLetter, Delivery, Feed, Preview, Problem, Source, SourceError, Start};

/// The bodies that may wait for their commit, unless one alone is larger.
const WAITING_BYTES: usize = 128 << 20;
/// What a request counts for at least, so that tiny ones are bounded too.
const REQUEST_OVERHEAD_BYTES: usize = 8 << 10;
/// How long a request waits for a source that is starting.
const START_PATIENCE: Duration = Duration::from_secs(5);

pub struct Post {
    pub body: Bytes,
    pub gzip: bool,
    pub idempotency_key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Receipt {
    pub accepted: u64,
    /// Records that became dead letters.
    pub rejected: u64,
    /// A snapshot that holds the records.
    pub snapshot: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum PostError {
    #[error("the body is larger than {limit_bytes} bytes; send less at once, or raise `max_body`")]
    TooLarge { limit_bytes: usize },
    #[error("too much is waiting to be stored; send it again shortly")]
    Full,
    #[error("{0}")]
    Invalid(String),
    #[error("this Idempotency-Key was used before with another body")]
    KeyReused,
    /// The records may or may not be stored. Sending them again under the same key is safe.
    #[error("{0}")]
    Unavailable(String),
}

struct Request {
    body: Bytes,
    identity: Option<Identity>,
    caller: Caller,
}

struct Caller {
    reply: oneshot::Sender<Result<Receipt, PostError>>,
    _room: OwnedSemaphorePermit,
}

type Answers = Vec<(Caller, Counts)>;

pub struct HttpSource {
    options: Arc<DecodeOptions>,
    max_body_bytes: usize,
    room: Arc<Semaphore>,
    /// Closed or absent while the source does not run.
    queue: watch::Sender<Option<mpsc::UnboundedSender<Request>>>,
}

impl HttpSource {
    pub fn new(name: &str, project: &Project) -> Result<Self> {
        let options = DecodeOptions::of(name, project)?;
        let SourceSettings::Http(settings) = &options.settings else {
            bail!("source `{name}` is not of type http");
        };
        if options.decoding.encoding.is_some() {
            bail!("source `{name}`: `encoding` is for files; requests must be UTF-8");
        }
        Ok(Self {
            max_body_bytes: settings.max_body.0 as usize,
            options: Arc::new(options),
            room: Arc::new(Semaphore::new(WAITING_BYTES)),
            queue: watch::Sender::new(None),
        })
    }

    pub fn max_body_bytes(&self) -> usize {
        self.max_body_bytes
    }

    /// Stores a request's records, and answers once they are durable.
    pub async fn ingest(&self, post: Post) -> Result<Receipt, PostError> {
        let limit_bytes = self.max_body_bytes;
        let mut room = self.make_room(post.body.len())?;
        let mut body = post.body;
        if post.gzip {
            let plain = spawn_blocking(move || gunzip(&body, limit_bytes)).await;
            body = plain.map_err(|error| PostError::Unavailable(error.to_string()))??;
            drop(room);
            room = self.make_room(body.len())?;
        }
        if body.is_empty() {
            return Err(PostError::Invalid("the body is empty".into()));
        }
        let identity = post.idempotency_key.map(|key| Identity::of(&key, &body));
        let (reply, answer) = oneshot::channel();
        let stopped = || PostError::Unavailable("the source is not running; try again".into());
        let queue = self.open_queue().await.ok_or_else(stopped)?;
        let request = Request { body, identity, caller: Caller { reply, _room: room } };
        queue.send(request).map_err(|_| stopped())?;
        answer.await.map_err(|_| stopped())?
    }

    fn make_room(&self, bytes: usize) -> Result<OwnedSemaphorePermit, PostError> {
        if bytes > self.max_body_bytes {
            return Err(PostError::TooLarge { limit_bytes: self.max_body_bytes });
        }
        let share = bytes.clamp(REQUEST_OVERHEAD_BYTES, WAITING_BYTES);
        self.room.clone().try_acquire_many_owned(share as u32).map_err(|_| PostError::Full)
    }

    async fn open_queue(&self) -> Option<mpsc::UnboundedSender<Request>> {
        let mut queue = self.queue.subscribe();
        let open = queue.wait_for(|queue| queue.as_ref().is_some_and(|it| !it.is_closed()));
        tokio::time::timeout(START_PATIENCE, open).await.ok()?.ok()?.clone()
    }

    /// Decodes whatever is waiting as one delivery, while earlier ones are being committed.
    async fn deliver(
        &self,
        mut worker: Worker,
        feed: &Feed,
        delivery_bytes: usize,
        sent: mpsc::UnboundedSender<(Committed, Answers)>,
    ) -> Result<()> {
        let (queue, mut requests) = mpsc::unbounded_channel();
        self.queue.send_replace(Some(queue));
        while let Some(first) = requests.recv().await {
            let (mut bytes, mut batch) = (first.body.len(), vec![first]);
            while bytes < delivery_bytes
                && let Ok(request) = requests.try_recv()
            {
                bytes += request.body.len();
                batch.push(request);
            }
            let (delivery, answers);
            ((delivery, answers), worker) = spawn_blocking(move || (worker.decode(batch), worker))
                .await
                .context("the decoder failed")?;
            if !answers.is_empty() {
                feed.report(|progress| progress.last_contact = Some(chrono::Utc::now()));
                sent.send((feed.send(delivery).await?, answers)).ok();
            }
        }
        Ok(())
    }
}

/// After a refusal the keys in memory are ahead of the lake, so the source must start again.
async fn answer(mut sent: mpsc::UnboundedReceiver<(Committed, Answers)>) -> Result<()> {
    while let Some((committed, answers)) = sent.recv().await {
        let stored = committed.snapshot().await.map_err(|error| format!("{error:#}"));
        for (caller, Counts { accepted, rejected }) in answers {
            let receipt = stored.clone().map(|snapshot| Receipt { accepted, rejected, snapshot });
            caller.reply.send(receipt.map_err(PostError::Unavailable)).ok();
        }
        stored.map_err(|reason| anyhow!(reason))?;
    }
    Ok(())
}

fn gunzip(body: &[u8], limit_bytes: usize) -> Result<Bytes, PostError> {
    let mut plain = Vec::with_capacity(limit_bytes.min(8 * body.len()));
    MultiGzDecoder::new(body)
        .take(limit_bytes as u64 + 1)
        .read_to_end(&mut plain)
        .map_err(|error| PostError::Invalid(format!("the body is not valid gzip: {error}")))?;
    Ok(plain.into())
}

#[async_trait]
impl Source for HttpSource {
    async fn check(&self, start: &Start) -> Vec<Problem> {
        let problem = |error| Problem { message: format!("{error:#}"), hint: None, warning: false };
        Intake::new(&self.options, &start.state).err().map(problem).into_iter().collect()
    }

    async fn preview(&self, start: &Start) -> Result<Preview> {
        Ok(Preview::of(start.declare(&self.options)))
    }

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        let worker = Worker::new(&self.options, &start.state)?;
        if !start.resync.is_empty() {
            let warning = "an http source has nothing to read again, so `resync` does nothing";
            feed.report(|progress| progress.warnings = vec![warning.into()]);
        }
        let changes = start.declare(&worker.intake.options);
        if !changes.is_empty() {
            let checkpoint = Some(Default::default());
            feed.send(Delivery { changes, checkpoint, ..Delivery::default() }).await?;
        }
        let named = self.options.tables.iter().filter(|table| !table.contains('*'));
        feed.loaded(named.chain(start.schemas.keys()).cloned().collect());
        if !start.once {
            let (sender, sent) = mpsc::unbounded_channel();
            tokio::try_join!(
                self.deliver(worker, &feed, start.delivery_bytes, sender),
                answer(sent)
            )?;
        }
        Ok(())
    }

    async fn replay(&self, start: &Start, letters: Vec<DeadLetter>) -> Result<Delivery> {
        Intake::new(&self.options, &start.state)?.replay(&letters, |_| None)
    }
}
