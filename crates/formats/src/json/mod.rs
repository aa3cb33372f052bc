//! JSON, read straight into Arrow buffers as the shape directs.

mod read;
pub(crate) mod scan;

pub(crate) use read::{Keys, read_record};
