//! The `kafka` source.
//!
//! It assigns itself every partition of one topic and joins no consumer group: its offsets live
//! in the snapshot alone. One thread polls messages into batches, another decodes them and watches
//! the topic, and the source's future hands the deliveries to the loop.

mod client;
mod cluster;
mod decode;
mod describe;
mod fetch;
mod position;
mod reader;
mod session;
mod share;
mod source;

pub use client::{Observer, client_config, without_value};
pub use source::KafkaSource;
