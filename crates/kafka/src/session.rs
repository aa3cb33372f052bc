//! One run of the source, on its own thread.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use chrono::Utc;
use lakefeed_project::{KafkaStart, MaxLag};
use lakefeed_sources::{Action, Change, Delivery, Progress, Scope, SourceError, Start};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc::Sender;

use crate::cluster::{Cluster, Offsets, Topic};
use crate::decode::MessageDecoder;
use crate::position::{Extent, Position};
use crate::reader::{Batch, Reader};
use crate::share::Handed;
use crate::source::Definition;

const POSITION_STATE: &str = "position";
/// How often the ends of the partitions are read, and an idle topic is looked at.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const MOST_BATCH_BYTES: usize = 16 << 20;

pub(crate) enum Event {
    /// With the offsets that hold once it commits.
    Delivery(Delivery, Option<Offsets>),
    Progress(Progress),
    Loaded(Vec<String>),
}

pub(crate) struct Session<'a> {
    source: &'a Definition,
    cluster: &'a Cluster,
    start: &'a Start,
    events: Sender<Event>,
    decoder: MessageDecoder,
    position: Position,
    tables: BTreeSet<String>,
    latest_timestamp_millis: Option<i64>,
}

/// What one pass over the topic is for.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Up to the offsets given, for the tables being resynced and without a checkpoint.
    Resync,
    Once,
    Follow,
}

pub(crate) fn stored_position(start: &Start) -> Result<Option<Position>> {
    let stored = start.state.get(POSITION_STATE).map(Position::deserialize).transpose();
    stored.context("the stored Kafka position cannot be read")
}

pub(crate) fn extent(cluster: &Cluster, topic: &Topic) -> Result<Extent> {
    Ok(Extent { beginnings: cluster.beginnings(topic)?, ends: cluster.ends(topic)? })
}

/// Where this run goes on from.
fn first_position(
    source: &Definition,
    cluster: &Cluster,
    start: &Start,
    topic: &Topic,
    extent: &Extent,
) -> Result<Position, SourceError> {
    let (stored, handovers) = (stored_position(start)?, &source.settings.handovers);
    let fresh = |offsets| Position::new(topic, offsets).take_over(topic, handovers);
    let resyncs_all = start.schemas.keys().all(|table| start.resync.contains(table));
    let position = match (stored, source.settings.start) {
        (stored, _) if !start.resync.is_empty() && resyncs_all => {
            let stored = stored.filter(|stored| stored.is_in(topic));
            let kept = stored.and_then(|stored| stored.take_share(topic, handovers).ok());
            let kept = kept.unwrap_or_else(|| Position::new(topic, Offsets::new()));
            return Ok(Position {
                offsets: extent.ends.clone(),
                ..kept.take_over(topic, handovers)
            });
        }
        (Some(stored), _) => stored,
        (None, KafkaStart::Earliest) => fresh(extent.beginnings.clone()),
        (None, KafkaStart::Latest) => fresh(extent.ends.clone()),
        (None, KafkaStart::At(time)) => {
            // Past an open transaction, a message that is yet to commit would be missed.
            let found = cluster.offsets_at(topic, time)?;
            let first =
                |(each, end): (&i32, &i64)| (*each, *found.get(each).unwrap_or(end).min(end));
            fresh(extent.ends.iter().map(first).collect())
        }
    };
    position.continue_with(topic, extent, &source.settings)
}

impl<'a> Session<'a> {
    pub fn run(
        source: &'a Definition,
        cluster: &'a Cluster,
        start: &'a Start,
        events: Sender<Event>,
    ) -> Result<(), SourceError> {
        let decoder = MessageDecoder::new(&source.options, &start.state)?;
        let topic = cluster.topic()?;
        let extent = extent(cluster, &topic)?;
        let position = first_position(source, cluster, start, &topic, &extent)?;
        let named = source.options.tables.iter().filter(|table| !table.contains('*'));
        let tables = named.chain(start.schemas.keys()).cloned().collect();
        let mut session = Self {
            source,
            cluster,
            start,
            events,
            decoder,
            position,
            tables,
            latest_timestamp_millis: None,
        };

        let opening = match start.resync.is_empty() {
            true => start.declare(&source.options),
            false => session.resync(&topic)?,
        };
        let checkpoint = Some(session.decoder.checkpoint());
        session.deliver(Delivery { changes: opening, checkpoint, ..Delivery::default() })?;
        Ok(session.read(extent.ends, if start.once { Pass::Once } else { Pass::Follow })?)
    }

    /// Reads the tables again as far as the position, and gives the changes that end that.
    fn resync(&mut self, topic: &Topic) -> Result<Vec<Change>> {
        let for_each = |action: fn() -> Action| {
            let change = |table: &String| Change { table: table.clone(), action: action() };
            self.start.resync.iter().map(change).collect::<Vec<_>>()
        };
        let (changes, ending) =
            (for_each(|| Action::BeginReplace(Scope::Table)), for_each(|| Action::EndReplace));
        self.send(Event::Delivery(Delivery { changes, ..Delivery::default() }, None))?;
        // Partitions that were given away are no longer in the share.
        let whole = Topic { share: Default::default(), ..topic.clone() };
        let (oldest, limits) = (self.cluster.beginnings(&whole)?, self.position.offsets.clone());
        let Handed { taken, given } = self.position.handed.clone();
        for (firsts, ends) in given.into_iter().chain([(taken, limits.clone())]) {
            let first = |each: &i32| (*each, *firsts.get(each).max(oldest.get(each)).unwrap_or(&0));
            self.position.offsets = ends.keys().map(first).collect();
            self.read(ends, Pass::Resync)?;
        }
        self.position.offsets = limits;
        Ok(ending)
    }

    fn read(&mut self, ends: Offsets, pass: Pass) -> Result<()> {
        let offsets = &self.position.offsets;
        let behind =
            ends.iter().filter(|(each, end)| offsets.get(each).is_some_and(|next| next < end));
        let mut behind: BTreeSet<i32> = behind.map(|(each, _)| *each).collect();
        let mut assigned = offsets.clone();
        assigned.retain(|each, _| pass == Pass::Follow || behind.contains(each));
        let limits = (pass != Pass::Follow).then(|| ends.clone());
        let batch_bytes = self.start.delivery_bytes.clamp(1, MOST_BATCH_BYTES);
        let reader =
            Reader::start(&self.source.connector, &self.position.topic, limits, batch_bytes)?;
        reader.assign(&assigned)?;

        let (mut is_loading, mut watched) = (true, None::<Instant>);
        while !self.events.is_closed() {
            if is_loading && behind.is_empty() {
                is_loading = false;
                if pass != Pass::Resync {
                    self.send(Event::Loaded(self.tables.iter().cloned().collect()))?;
                }
                if pass != Pass::Follow {
                    return self.report(&ends);
                }
            }
            let batch = reader.next(WATCH_INTERVAL)?;
            // Asked after the batch was read, so that none of it can be from a recreated topic.
            let topic = self.cluster.topic()?;
            anyhow::ensure!(self.position.is_in(&topic), "the topic {} was recreated", topic.name);
            if let Some(batch) = batch {
                self.take(&batch, pass)?;
                let offsets = &self.position.offsets;
                behind.retain(|each| offsets[each] < ends[each]);
                reader.give_back(batch);
            }
            let unknown = topic.own().filter(|each| !self.position.offsets.contains_key(each));
            let added: Offsets = unknown.map(|each| (each, 0)).collect();
            if pass == Pass::Follow && !added.is_empty() {
                self.cluster.refresh_partitions()?;
                reader.assign(&added)?;
                self.position.offsets.extend(added);
            }
            if watched.is_none_or(|watched| watched.elapsed() >= WATCH_INTERVAL) {
                watched = Some(Instant::now());
                // A partition without a leader must not stop the others.
                match self.cluster.ends(&topic) {
                    Ok(ends) => self.report(&ends)?,
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }
        Err(anyhow!("the source was stopped"))
    }

    fn take(&mut self, batch: &Batch, pass: Pass) -> Result<()> {
        let topic = &self.position.topic;
        let mut ranges = Vec::new();
        for (partition, next) in &batch.offsets {
            if let Some(stored) = self.position.offsets.get_mut(partition).filter(|at| **at < *next)
            {
                ranges.push((
                    format!("{topic}[{partition}]"),
                    (stored.to_string(), next.to_string()),
                ));
                *stored = *next;
            }
        }
        if ranges.is_empty() {
            return Ok(());
        }
        self.latest_timestamp_millis = batch.timestamp_millis.or(self.latest_timestamp_millis);
        let mut delivery = self.decoder.decode(&batch.messages(), |message| {
            let (partition, offset) = batch.place(message);
            format!("{topic}[{partition}]@{offset}")
        })?;
        if pass == Pass::Resync && !self.tables.is_subset(&self.start.resync) {
            let is_wanted = |table: &String| self.start.resync.contains(table);
            delivery.changes.retain(|change| is_wanted(&change.table));
            delivery.dead_letters.retain(|letter| letter.table.as_ref().is_some_and(is_wanted));
        }
        self.tables.extend(delivery.changes.iter().map(|change| change.table.clone()));
        if pass == Pass::Resync {
            return self.send(Event::Delivery(Delivery { checkpoint: None, ..delivery }, None));
        }
        delivery.checkpoint.get_or_insert_default().ranges.extend(ranges);
        self.deliver(delivery)
    }

    fn deliver(&self, mut delivery: Delivery) -> Result<()> {
        let state = &mut delivery.checkpoint.get_or_insert_default().state;
        state.insert(POSITION_STATE.into(), Some(json!(self.position)));
        self.send(Event::Delivery(delivery, Some(self.position.offsets.clone())))
    }

    fn report(&self, ends: &Offsets) -> Result<()> {
        let lag = |(each, next): (&i32, &i64)| ends.get(each).map_or(0, |end| (end - next).max(0));
        let records = self.position.offsets.iter().map(lag).sum::<i64>() as u64;
        let now = Utc::now();
        let age =
            |millis: i64| now.timestamp_millis().saturating_sub(millis).max(0) as f64 / 1000.0;
        let seconds = if records == 0 { Some(0.0) } else { self.latest_timestamp_millis.map(age) };
        let too_far = match self.source.settings.max_lag {
            Some(MaxLag::Records(most)) if records > most => {
                Some(format!("the lag of {records} records is over max_lag ({most})"))
            }
            Some(MaxLag::Time(most)) => (seconds.filter(|lag| *lag > most.0.as_secs_f64()))
                .map(|lag| format!("the lag of {lag:.0} seconds is over max_lag ({most})")),
            _ => None,
        };
        let unmirrored = self.cluster.mirror_failure().map(|error| {
            format!("offsets are not mirrored to the group {}: {error}", self.source.group)
        });
        self.send(Event::Progress(Progress {
            lag_records: Some(records),
            lag_seconds: seconds,
            last_contact: Some(now),
            warnings: too_far.into_iter().chain(unmirrored).collect(),
            ..Progress::default()
        }))
    }

    fn send(&self, event: Event) -> Result<()> {
        self.events.blocking_send(event).map_err(|_| anyhow!("the source was stopped"))
    }
}
