//! JSON, read straight into Arrow buffers as the shape directs.

mod keys;
mod read;
pub(crate) mod scan;
pub(crate) mod write;

pub(crate) use keys::Keys;
pub(crate) use read::read_record;
