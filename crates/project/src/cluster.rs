//! The `cluster` setting.

use std::net::IpAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::document::Mistake;

const DEFAULT_MIN_ROWS: u64 = 10_000_000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Written")]
pub struct Cluster {
    /// `host:port`
    pub scheduler: String,
    pub min_rows: u64,
    pub tls: Option<ClusterTls>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum Written {
    Address(String),
    Full {
        /// The scheduler's `host:port`.
        scheduler: String,
        /// Work that reads fewer rows stays in this process. By default 10 million.
        min_rows: Option<u64>,
        /// Needed for any address but loopback.
        tls: Option<ClusterTls>,
    },
}

/// PEM files for mutual TLS.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct ClusterTls {
    /// The authority that signed the certificate of each process.
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl From<Written> for Cluster {
    fn from(written: Written) -> Self {
        let (scheduler, min_rows, tls) = match written {
            Written::Address(scheduler) => (scheduler, None, None),
            Written::Full { scheduler, min_rows, tls } => (scheduler, min_rows, tls),
        };
        Self { scheduler, min_rows: min_rows.unwrap_or(DEFAULT_MIN_ROWS), tls }
    }
}

impl Cluster {
    pub(crate) fn check(&self) -> Result<(), Mistake> {
        let refuse = |message| Err(Mistake::new(&["cluster"], message));
        let address = &self.scheduler;
        let has_port = |(host, port): &(&str, &str)| {
            !host.is_empty()
                && !host.contains('/')
                && port.parse::<u16>().is_ok_and(|port| port > 0)
        };
        let Some((host, _)) = address.rsplit_once(':').filter(has_port) else {
            return refuse(format!("`{address}` is not a host and port, such as 127.0.0.1:7472"));
        };
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
        if self.tls.is_none() && host != "localhost" && !ip.is_ok_and(|ip| ip.is_loopback()) {
            return refuse(format!(
                "{host} is not a loopback address, so the cluster needs `tls` with `ca`, `cert` and `key`"
            ));
        }
        Ok(())
    }
}
