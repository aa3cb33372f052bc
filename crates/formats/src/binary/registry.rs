//! A client of the Confluent schema registry API.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use reqwest::Url;
use reqwest::blocking::Client;
use serde::Deserialize;

const TIMEOUT: Duration = Duration::from_secs(15);
const MOST_REFERENCES: usize = 1000;
/// The registry's own codes for an unknown subject, version and schema id. A bare 404 may be a
/// wrong URL or a proxy.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

pub struct Registry {
    url: Url,
    /// Made on first use, as it starts a thread and loads certificates.
    client: OnceLock<Client>,
}

/// Marks an error that says nothing about the messages, which should be tried again.
#[derive(Debug)]
pub struct RegistryUnavailable;

impl std::fmt::Display for RegistryUnavailable {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("cannot fetch a schema")
    }
}

/// A schema with everything it refers to, each at the version that it was registered with.
pub(crate) struct Registered {
    /// `AVRO`, `PROTOBUF` or `JSON`.
    pub kind: String,
    pub text: String,
    /// By name, each after those that it needs.
    pub references: IndexMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct Refusal {
    error_code: u32,
}

impl Registry {
    pub fn new(url: &str) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("`registry` is not an http:// or https:// URL")?;
        Ok(Self { url, client: OnceLock::new() })
    }

    /// The schema with this id, or `None` if the registry lacks it or one that it refers to.
    pub(crate) fn schema(&self, id: u32) -> Result<Option<Registered>> {
        let Some(entry) = self.entry(&["schemas", "ids", &id.to_string()])? else {
            return Ok(None);
        };
        let mut references = IndexMap::new();
        if !self.follow(entry.references, &mut references, &mut Vec::new())? {
            return Ok(None);
        }
        let kind = entry.schema_type.unwrap_or_else(|| "AVRO".into());
        Ok(Some(Registered { kind, text: entry.schema, references }))
    }

    /// Whether the registry answers and accepts our credentials.
    pub fn probe(&self) -> Result<()> {
        self.get(&["subjects"]).map(drop)
    }

    /// Says whether the registry has them all.
    fn follow(
        &self,
        references: Option<Vec<Reference>>,
        found: &mut IndexMap<String, String>,
        seen: &mut Vec<String>,
    ) -> Result<bool> {
        for Reference { name, subject, version } in references.into_iter().flatten() {
            if seen.contains(&name) {
                continue;
            }
            if seen.len() == MOST_REFERENCES {
                bail!("a schema has more than {MOST_REFERENCES} references");
            }
            seen.push(name.clone());
            let entry = self.entry(&["subjects", &subject, "versions", &version.to_string()])?;
            let Some(entry) = entry else { return Ok(false) };
            if !self.follow(entry.references, found, seen)? {
                return Ok(false);
            }
            found.insert(name, entry.schema);
        }
        Ok(true)
    }

    fn entry(&self, path: &[&str]) -> Result<Option<Entry>> {
        let entry = self.get(path)?.map(|body| serde_json::from_slice(&body)).transpose();
        entry.with_context(|| format!("{} did not answer with a schema", self.describe()))
    }

    /// On a thread of its own, since a blocking client must not be used on an async one.
    fn get(&self, path: &[&str]) -> Result<Option<bytes::Bytes>> {
        let reply = std::thread::scope(|scope| scope.spawn(|| self.request(path)).join());
        reply.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn request(&self, path: &[&str]) -> Result<Option<bytes::Bytes>> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        // After a soft delete an id still answers, but the versions that it refers to are hidden.
        if path.contains(&"versions") {
            url.query_pairs_mut().append_pair("deleted", "true");
        }
        let client = match self.client.get() {
            Some(client) => client,
            None => {
                let client = Client::builder().timeout(TIMEOUT).build()?;
                self.client.get_or_init(|| client)
            }
        };
        let (status, body) = (client.get(url).send())
            .and_then(|reply| Ok((reply.status(), reply.bytes()?)))
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("{} does not answer", self.describe()))?;
        if status.is_success() {
            return Ok(Some(body));
        }
        match serde_json::from_slice(&body) {
            Ok(Refusal { error_code }) if NOT_FOUND.contains(&error_code) => Ok(None),
            _ => bail!("{} answered /{} with {status}", self.describe(), path.join("/")),
        }
    }

    /// Names it without its credentials.
    fn describe(&self) -> String {
        format!("the schema registry at {}", self.url.origin().ascii_serialization())
    }
}
