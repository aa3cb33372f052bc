//! Talking to a running process.

use anyhow::{Context, Result, anyhow};
use arrow::ipc::reader::StreamReader;
use lakefeed_engine::{Command, Invalid, Report};
use lakefeed_project::Secret;
use lakefeed_server::{ARROW_STREAM, RunningProcess, SNAPSHOT_HEADER};
use reqwest::blocking::{self, ClientBuilder, Response};
use reqwest::{StatusCode, Url, header};
use serde_json::{Value, json};

use crate::output::RowStream;

pub struct Client {
    http: blocking::Client,
    url: String,
    token: Secret,
    is_local: bool,
}

impl Client {
    pub fn local(process: RunningProcess) -> Result<Self> {
        let http = ClientBuilder::new().no_proxy().tls_built_in_root_certs(false);
        Ok(Self { is_local: true, ..Self::new(http, &process.url, process.token.into())? })
    }

    pub fn remote(url: &Url, token: Secret) -> Result<Self> {
        Self::new(ClientBuilder::new(), url.as_str(), token)
    }

    fn new(http: ClientBuilder, url: &str, token: Secret) -> Result<Self> {
        Ok(Self {
            http: http.timeout(None).build()?,
            url: url.trim_end_matches('/').into(),
            token,
            is_local: false,
        })
    }

    /// Whether the local process closed its port, at a moment when it is safe to ask again.
    pub fn has_left(&self, error: &anyhow::Error, asked_for_write: bool) -> bool {
        let Some(error) = error.downcast_ref::<reqwest::Error>() else { return false };
        self.is_local && if asked_for_write { error.is_connect() } else { error.is_request() }
    }

    pub fn execute(&self, command: &Command) -> Result<Report> {
        let response = self.post("/v1/command", &serde_json::to_value(command)?)?;
        response.json().context("cannot read the reply of the running process")
    }

    pub fn query(&self, sql: &str, at: Option<&str>) -> Result<RowStream<'static>> {
        let response = self.post("/v1/sql", &json!({"query": sql, "at": at}))?;
        let snapshot = (response.headers().get(SNAPSHOT_HEADER))
            .and_then(|value| value.to_str().ok()?.parse().ok())
            .context("the server is not Lakefeed")?;
        let reader = StreamReader::try_new_buffered(response, None)?;
        let schema = reader.schema();
        let cut_short = "the result was cut short; the log of the running process says why";
        let batches = Box::new(reader.map(move |batch| batch.context(cut_short)));
        Ok(RowStream { snapshot, schema, batches })
    }

    fn post(&self, path: &str, body: &Value) -> Result<Response> {
        let request = self.http.post(format!("{}{path}", self.url)).json(body);
        let request = request.bearer_auth(self.token.expose()).header(header::ACCEPT, ARROW_STREAM);
        let response = request.send().context("no answer from the running process")?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let reply: Value = response.json().unwrap_or_default();
        let message = reply["error"].as_str().map_or_else(|| status.to_string(), str::to_owned);
        Err(if status == StatusCode::BAD_REQUEST {
            Invalid(message).into()
        } else {
            anyhow!(message)
        })
    }
}
