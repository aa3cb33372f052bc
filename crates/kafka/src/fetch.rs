//! Fetched messages in bulk. The safe `poll` reads the clock several times and takes a contended
//! lock for each message, which costs more than decoding it.

use std::ffi::{CString, c_void};
use std::slice;
use std::time::Duration;

use anyhow::{Result, ensure};
use rdkafka::bindings as c;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;

use crate::client::Consumer;
use crate::cluster::{Offsets, offset_list, refresh_partitions};
use crate::describe::Owned;

/// A consumer whose partitions all feed one queue, which gets nothing but messages and errors.
pub(crate) struct Fetcher {
    /// Before `consumer`, since it must be dropped first.
    queue: Owned<c::rd_kafka_queue_t>,
    pub consumer: Consumer,
    topic: String,
}

// SAFETY: librdkafka's queues may be used from any thread.
unsafe impl Send for Fetcher {}
unsafe impl Sync for Fetcher {}

/// A message, or an error at a place in a partition.
pub(crate) struct Fetched<'a>(&'a c::rd_kafka_message_t);

impl Fetched<'_> {
    pub fn error(&self) -> Option<RDKafkaErrorCode> {
        (self.0.err != c::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR)
            .then(|| self.0.err.into())
    }

    pub fn partition(&self) -> i32 {
        self.0.partition
    }

    pub fn offset(&self) -> i64 {
        self.0.offset
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.bytes(self.0.key, self.0.key_len)
    }

    /// For an error, its description.
    pub fn value(&self) -> Option<&[u8]> {
        self.bytes(self.0.payload, self.0.len)
    }

    pub fn timestamp_millis(&self) -> Option<i64> {
        // SAFETY: the message is alive, and the kind of timestamp need not be asked for.
        let millis = unsafe { c::rd_kafka_message_timestamp(self.0, std::ptr::null_mut()) };
        (millis >= 0).then_some(millis)
    }

    fn bytes(&self, start: *const c_void, len: usize) -> Option<&[u8]> {
        // SAFETY: both come from the message, which owns the bytes for as long as it lives.
        (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start.cast(), len) })
    }
}

impl Fetcher {
    pub fn new(consumer: Consumer, topic: &str) -> Self {
        // SAFETY: the client is alive, and outlives the queue.
        let queue = unsafe { c::rd_kafka_queue_new(consumer.client().native_ptr()) };
        Self { queue: Owned(queue, c::rd_kafka_queue_destroy), consumer, topic: topic.into() }
    }

    /// Starts to fetch more partitions.
    pub fn assign(&self, offsets: &Offsets) -> Result<()> {
        refresh_partitions(&self.consumer, &self.topic)?;
        let (client, name) = (self.consumer.client().native_ptr(), CString::new(&*self.topic)?);
        for partition in offsets.keys() {
            // SAFETY: the client and both queues are alive, and forwarding outlasts the handle.
            unsafe {
                let own = c::rd_kafka_queue_get_partition(client, name.as_ptr(), *partition);
                let own = Owned(own, c::rd_kafka_queue_destroy);
                ensure!(!own.0.is_null(), "{} has no partition {partition}", self.topic);
                c::rd_kafka_queue_forward(own.0, self.queue.0);
            }
        }
        Ok(self.consumer.incremental_assign(&offset_list(&self.topic, offsets)?)?)
    }

    /// Waits for something to be fetched, and shows all that there is. Says whether there was any.
    pub fn drain<F: FnMut(Fetched)>(&self, timeout: Duration, mut visit: F) -> bool {
        unsafe extern "C" fn call<F: FnMut(Fetched)>(
            message: *mut c::rd_kafka_message_t,
            visit: *mut c_void,
        ) {
            // SAFETY: `visit` is the closure below, and the message lives until this returns.
            unsafe { (*visit.cast::<F>())(Fetched(&*message)) }
        }
        let (millis, visit) = (timeout.as_millis() as i32, (&raw mut visit).cast());
        // SAFETY: the queue is alive, and `call` runs only on this thread and during this call.
        unsafe {
            c::rd_kafka_consume_callback_queue(self.queue.0, millis, Some(call::<F>), visit) > 0
        }
    }
}
