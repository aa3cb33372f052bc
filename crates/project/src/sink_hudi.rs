use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Period, Size};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct HudiSink {
    /// A folder or `s3://bucket/prefix`. A table goes to `<path>/<schema>/<name>`.
    pub path: String,
    /// Full names or `*` patterns.
    pub tables: Vec<String>,
    /// The least time from one commit to the next.
    #[serde(default = "minutes::<1>")]
    pub every: Period,
    /// A file group is compacted when its oldest log file is this many commits old.
    #[serde(default = "ten")]
    pub compact_after: NonZeroUsize,
    /// How long old commits stay readable. It must outlast the longest query.
    #[serde(default = "minutes::<30>")]
    pub history: Period,
    /// The size at which a file group is split.
    #[serde(default = "file_size")]
    pub file_size: Size,
}

impl HudiSink {
    /// The table's folder, without a password that the path may hold by mistake.
    pub(crate) fn target(&self, table: &str) -> String {
        let mut path = self.path.trim_end_matches('/').to_owned();
        if let Some((scheme, rest)) = path.split_once("://")
            && let Some((user, place)) = rest.rsplit_once('@')
            && user.contains(':')
        {
            path = format!("{scheme}://{place}");
        }
        format!("{path}/{}", table.replacen('.', "/", 1))
    }
}

fn minutes<const COUNT: u64>() -> Period {
    Period::seconds(60 * COUNT)
}

fn ten() -> NonZeroUsize {
    NonZeroUsize::new(10).expect("it is not zero")
}

fn file_size() -> Size {
    Size(120_000_000)
}
