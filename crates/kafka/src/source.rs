//! The source as the loop sees it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use lakefeed_formats::{DecodeOptions, Registry};
use lakefeed_project::{Format, KafkaSource as Settings, Project, SourceSettings};
use lakefeed_sources::{
    Committed, DeadLetter, Delivery, Feed, Preview, Problem, Source, SourceError, Start, on_thread,
};
use parking_lot::Mutex;
use rdkafka::consumer::CommitMode;
use tokio::sync::{mpsc, watch};

use crate::client::Connector;
use crate::cluster::{Cluster, Offsets};
use crate::decode::MessageDecoder;
use crate::session::{Event, Session, extent, stored_position};

const THREAD: &str = "kafka";
/// The least time between two commits to the consumer group.
const MIRROR_INTERVAL: Duration = Duration::from_secs(1);
/// How long `run --once` waits for the consumer group to take its last offsets.
const LAST_MIRROR_TIMEOUT: Duration = Duration::from_secs(5);

pub struct KafkaSource(Arc<Definition>);

pub(crate) struct Definition {
    pub settings: Settings,
    pub options: DecodeOptions,
    pub connector: Connector,
    pub group: String,
    /// Kept between the calls of one replay, with the schemas that it has fetched.
    replayer: Mutex<Option<MessageDecoder>>,
}

impl KafkaSource {
    /// Connects to nothing.
    pub fn new(name: &str, project: &Project) -> Result<Self> {
        let options = DecodeOptions::of(name, project)?;
        let SourceSettings::Kafka(settings) = options.settings.clone() else {
            bail!("source `{name}` is not of type kafka");
        };
        if options.format() == Format::Avro && !options.has_schemas() {
            bail!("source `{name}`: `format: avro` needs `registry` or `schema_file`");
        }
        let default_group = || format!("lakefeed.{}.{name}", project.settings.name);
        let group = settings.group.clone().unwrap_or_else(default_group);
        let connector = MessageDecoder::new(&options, &Default::default())
            .and_then(|_| Connector::new(&settings, &group, &project.root))
            .with_context(|| format!("source `{name}`"))?;
        let replayer = Mutex::default();
        Ok(Self(Arc::new(Definition { settings: *settings, options, connector, group, replayer })))
    }
}

impl Definition {
    fn cluster(&self) -> Result<Cluster> {
        Cluster::new(&self.connector, &self.settings.topic, self.settings.share)
    }

    fn check_topic(&self, start: &Start) -> Result<(), SourceError> {
        let cluster = self.cluster()?;
        let topic = cluster.topic()?;
        let extent = extent(&cluster, &topic)?;
        match stored_position(start)? {
            Some(stored) => stored.continue_with(&topic, &extent, &self.settings).map(drop),
            None => Ok(()),
        }
    }

    fn check_registry(&self) -> Result<(), SourceError> {
        let Some(url) = &self.options.decoding.registry else { return Ok(()) };
        Ok(Registry::new(url.expose())?.probe()?)
    }
}

/// A cluster that closes on a thread of its own, wherever its last user lets go.
struct SharedCluster(Option<Cluster>);

impl Drop for SharedCluster {
    fn drop(&mut self) {
        let cluster = self.0.take();
        drop(on_thread(THREAD, move || drop(cluster)));
    }
}

impl std::ops::Deref for SharedCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

#[async_trait]
impl Source for KafkaSource {
    async fn check(&self, start: &Start) -> Vec<Problem> {
        let (source, start) = (self.0.clone(), start.clone());
        let results =
            on_thread(THREAD, move || vec![source.check_topic(&start), source.check_registry()]);
        let results = results.await.unwrap_or_else(|error| vec![Err(error.into())]);
        results.into_iter().filter_map(Result::err).map(Problem::from).collect()
    }

    async fn preview(&self, start: &Start) -> Result<Preview> {
        Ok(Preview::of(start.declare(&self.0.options)))
    }

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        let cluster = Arc::new(SharedCluster(Some(self.0.cluster()?)));
        let (sender, events) = mpsc::channel(1);
        let (source, shared) = (self.0.clone(), cluster.clone());
        let session = on_thread(THREAD, move || Session::run(&source, &shared, &start, sender));

        let (in_flight, commits) = mpsc::unbounded_channel();
        let (durable, mirrored) = watch::channel(Offsets::new());
        let work = async {
            tokio::try_join!(forward(events, &feed, in_flight), follow(commits, &durable))
        };
        tokio::select! {
            done = work => done?,
            never = mirror(&cluster, mirrored) => match never {},
        };
        session.await??;

        let offsets = durable.borrow().clone();
        let last = on_thread(THREAD, move || cluster.mirror(&offsets, CommitMode::Sync));
        if !matches!(tokio::time::timeout(LAST_MIRROR_TIMEOUT, last).await, Ok(Ok(Ok(())))) {
            tracing::warn!("the last offsets were not mirrored to the group {}", self.0.group);
        }
        Ok(())
    }

    async fn replay(&self, start: &Start, letters: Vec<DeadLetter>) -> Result<Delivery> {
        let (source, state) = (self.0.clone(), start.state.clone());
        let replay = move || {
            let mut kept = source.replayer.lock();
            let decoder = match kept.take().filter(|decoder| decoder.is_at(&state)) {
                Some(decoder) => decoder,
                None => MessageDecoder::new(&source.options, &state)?,
            };
            kept.insert(decoder).replay(&letters)
        };
        on_thread(THREAD, replay).await?
    }
}

async fn forward(
    mut events: mpsc::Receiver<Event>,
    feed: &Feed,
    in_flight: mpsc::UnboundedSender<(Committed, Offsets)>,
) -> Result<()> {
    while let Some(event) = events.recv().await {
        match event {
            Event::Delivery(delivery, offsets) => {
                let committed = feed.send(delivery).await?;
                if let Some(offsets) = offsets {
                    in_flight.send((committed, offsets)).ok();
                }
            }
            Event::Progress(progress) => feed.report(|shown| *shown = progress),
            Event::Loaded(tables) => feed.loaded(tables),
        }
    }
    Ok(())
}

/// Publishes each delivery's offsets once it is durable.
async fn follow(
    mut commits: mpsc::UnboundedReceiver<(Committed, Offsets)>,
    durable: &watch::Sender<Offsets>,
) -> Result<()> {
    while let Some((committed, offsets)) = commits.recv().await {
        committed.snapshot().await?;
        durable.send_replace(offsets);
    }
    Ok(())
}

async fn mirror(
    cluster: &Cluster,
    mut durable: watch::Receiver<Offsets>,
) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(MIRROR_INTERVAL).await;
        // After a failure the same offsets go again, as an idle topic brings no new ones.
        let offsets = durable.borrow_and_update();
        let is_due = offsets.has_changed() || cluster.mirror_failure().is_some();
        if is_due && let Err(error) = cluster.mirror(&offsets, CommitMode::Async) {
            tracing::debug!("cannot mirror the offsets: {error:#}");
        }
    }
}
