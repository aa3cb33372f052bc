//! Turns the requests that are waiting into one delivery.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use lakefeed_formats::{
    DecodeOptions, Framing, RecordFile, RegistryUnavailable, is_avro_container, read_parquet,
};
use lakefeed_project::Format;
use serde_json::{Value, json};

use super::keys::{Counts, Keys, Seen};
use super::{Answers, PostError, Request};
use crate::intake::{Intake, Place, SAMPLE_BYTES};
use crate::{Checkpoint, Delivery, SourceState};

/// The key in the source's state of how many requests it has stored.
const REQUESTS: &str = "requests";
/// A body may be compressed or sparse, so its rows need a limit of their own.
const UNPACKED_BYTES: usize = 1 << 30;

pub(super) struct Worker {
    pub intake: Intake,
    keys: Keys,
    requests: u64,
}

impl Worker {
    pub fn new(options: &Arc<DecodeOptions>, state: &SourceState) -> Result<Self> {
        let requests = state.get(REQUESTS).and_then(Value::as_u64).unwrap_or(0);
        Ok(Self { intake: Intake::new(options, state)?, keys: Keys::load(state)?, requests })
    }

    /// A request that is refused is answered at once. A repeat waits for this delivery, which
    /// commits no earlier than the request that it repeats.
    pub fn decode(&mut self, requests: Vec<Request>) -> (Delivery, Answers) {
        let (mut delivery, mut answers, first) = (Delivery::default(), Vec::new(), self.requests);
        for Request { body, identity, caller } in requests {
            let counts = match identity.map_or(Seen::Never, |it| self.keys.seen(it)) {
                Seen::Before(counts) => Ok(counts),
                Seen::WithAnotherBody => Err(PostError::KeyReused),
                Seen::Never => match self.add(&mut delivery, body) {
                    Ok(counts) => {
                        self.requests += 1;
                        identity.inspect(|identity| self.keys.insert(*identity, counts));
                        Ok(counts)
                    }
                    Err(error) if error.is::<RegistryUnavailable>() => {
                        Err(PostError::Unavailable(format!("{error:#}")))
                    }
                    Err(error) => Err(PostError::Invalid(format!("{error:#}"))),
                },
            };
            match counts {
                Ok(counts) => answers.push((caller, counts)),
                Err(error) => _ = caller.reply.send(Err(error)),
            }
        }
        let mut checkpoint = Checkpoint::default();
        if self.requests > first {
            self.intake.save(&mut checkpoint);
            self.keys.save(&mut checkpoint);
            checkpoint.state.insert(REQUESTS.into(), Some(json!(self.requests)));
            let range = ((first + 1).to_string(), self.requests.to_string());
            checkpoint.ranges.insert(REQUESTS.into(), range);
        }
        delivery.checkpoint = Some(checkpoint);
        (delivery, answers)
    }

    fn add(&mut self, delivery: &mut Delivery, body: Bytes) -> Result<Counts> {
        let name = format!("request {}", self.requests + 1);
        let mut place = Place { name: &name, origin: None, lines_before: 0 };
        let format = self.intake.options.format();
        if format == Format::Parquet {
            return self.add_parquet(delivery, body, place);
        }
        if matches!(format, Format::Avro | Format::Protobuf) {
            return self.add_records(delivery, &body, place);
        }
        let sample = &body[..body.len().min(SAMPLE_BYTES)];
        let (framing, header_len) = Framing::detect(format, sample, &self.intake.options);
        let (header, input) = body.split_at(header_len);
        if let Framing::Csv(dialect) = &framing {
            dialect.check_header(&self.intake.options)?;
        }
        place.lines_before = memchr::memchr_iter(framing.line_end(), header).count() as u64;
        let split = framing.split(input, true);
        fits(self.intake.unpacked_bytes(&framing, input, &split))?;
        let rejected = self.intake.add_text(delivery, &framing, input, &split.records, place)?;
        Ok(Counts { accepted: (split.records.len() - rejected) as u64, rejected: rejected as u64 })
    }

    /// The body is an Avro container, or one message.
    fn add_records(
        &mut self,
        delivery: &mut Delivery,
        body: &[u8],
        place: Place,
    ) -> Result<Counts> {
        let (mut blocks, mut schema, mut bytes) = (Vec::new(), None, 0);
        let is_container = self.intake.options.format() == Format::Avro && is_avro_container(body);
        if is_container {
            let mut file = RecordFile::open(body, Format::Avro)?;
            while let Some(block) = file.next_block()? {
                bytes += block.size();
                fits(bytes)?;
                blocks.push(block);
            }
            schema = file.schema().map(String::from);
        }
        let in_blocks = || blocks.iter().flat_map(|block| block.records()).collect();
        let records = if is_container { in_blocks() } else { vec![body] };
        let rejected = self.intake.add_records(delivery, schema.as_deref(), &records, place)?;
        Ok(Counts { accepted: (records.len() - rejected) as u64, rejected: rejected as u64 })
    }

    fn add_parquet(
        &mut self,
        delivery: &mut Delivery,
        body: Bytes,
        place: Place,
    ) -> Result<Counts> {
        let (mut batches, mut bytes) = (Vec::new(), 0);
        for batch in read_parquet(body).context("the body is not a Parquet file")? {
            let batch = batch?;
            bytes += batch.get_array_memory_size();
            fits(bytes)?;
            batches.push(batch);
        }
        self.intake.add_batches(delivery, &batches, place)?;
        let accepted = batches.iter().map(|batch| batch.num_rows() as u64).sum();
        Ok(Counts { accepted, rejected: 0 })
    }
}

fn fits(unpacked_bytes: usize) -> Result<()> {
    ensure!(unpacked_bytes <= UNPACKED_BYTES, "the rows take over 1 GiB; send fewer at once");
    Ok(())
}
