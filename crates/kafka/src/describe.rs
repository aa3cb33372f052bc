//! A topic's id, which only librdkafka's C interface gives.

use std::ffi::{CStr, CString};
use std::slice;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rdkafka::bindings as c;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;

use crate::client::Consumer;

pub(crate) struct Description {
    /// All zeros on brokers before Kafka 2.8.
    pub id: String,
    pub partitions: i32,
}

/// Frees a C object when dropped.
pub(crate) struct Owned<T>(pub *mut T, pub unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from the library with this as its destructor.
            unsafe { self.1(self.0) }
        }
    }
}

/// The inner error is the broker's answer about this topic.
pub(crate) fn describe(
    consumer: &Consumer,
    topic: &str,
    timeout: Duration,
) -> Result<Result<Description, RDKafkaErrorCode>> {
    let name = CString::new(topic)?;
    let client = consumer.client().native_ptr();
    // SAFETY: the client outlives the call. The request copies the names, and a reply that comes
    // after its queue is gone is dropped. All that is read belongs to `event`, which is alive.
    unsafe {
        let names = c::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let names = Owned(names, c::rd_kafka_TopicCollection_destroy);
        let queue = Owned(c::rd_kafka_queue_new(client), c::rd_kafka_queue_destroy);
        c::rd_kafka_DescribeTopics(client, names.0, std::ptr::null(), queue.0);
        let event = c::rd_kafka_queue_poll(queue.0, timeout.as_millis() as i32);
        let event = Owned(event, c::rd_kafka_event_destroy);
        ensure!(!event.0.is_null(), "no answer in {} seconds", timeout.as_secs());
        if RDKafkaErrorCode::from(c::rd_kafka_event_error(event.0)) != RDKafkaErrorCode::NoError {
            bail!("{}", CStr::from_ptr(c::rd_kafka_event_error_string(event.0)).to_string_lossy());
        }

        let mut count = 0;
        let result = c::rd_kafka_event_DescribeTopics_result(event.0);
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        ensure!(count == 1, "the broker described {count} topics when asked for one");
        let described = slice::from_raw_parts(topics, count)[0];
        let error = c::rd_kafka_TopicDescription_error(described);
        if !error.is_null() {
            return Ok(Err(c::rd_kafka_error_code(error).into()));
        }
        c::rd_kafka_TopicDescription_partitions(described, &mut count);
        let id = c::rd_kafka_Uuid_base64str(c::rd_kafka_TopicDescription_topic_id(described));
        ensure!(!id.is_null(), "the topic's id cannot be read");
        // Kafka's own tools print it in the URL-safe alphabet.
        let id = CStr::from_ptr(id).to_string_lossy().replace('+', "-").replace('/', "_");
        Ok(Ok(Description { id, partitions: count as i32 }))
    }
}
