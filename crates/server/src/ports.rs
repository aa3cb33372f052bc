use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use lakefeed_engine::Engine;
use lakefeed_project::{Listen, Project};
use lakefeed_sources::HttpSource;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::RunningProcess;
use crate::access::{Tokens, random_token};
use crate::http::{self, Api};
use crate::listener::{HttpListener, tls_acceptor};
use crate::postgres;
use crate::queries::Queries;

/// How long open requests get to finish at a stop.
const GRACE: Duration = Duration::from_secs(5);

/// Ports that are bound and not yet served. Clients that connect meanwhile wait.
#[derive(Default)]
pub struct Ports {
    announcement: Option<File>,
    ports: Vec<Port>,
    pub http_url: Option<String>,
    pub postgres_address: Option<SocketAddr>,
}

struct Port {
    listener: HttpListener,
    postgres: Option<TcpListener>,
    tokens: Arc<Tokens>,
    query_timeout: Option<Duration>,
}

/// What the ports give access to.
pub struct Served {
    pub engine: Engine,
    /// By name.
    pub http_sources: BTreeMap<String, Arc<HttpSource>>,
    pub buttons: Vec<Button>,
}

/// A button on the console's first page, which posts these records to a source.
#[derive(Clone, serde::Serialize)]
pub struct Button {
    pub label: &'static str,
    pub source: &'static str,
    pub records: serde_json::Value,
}

pub struct Serving {
    _announcement: Option<File>,
    closing: CancellationToken,
    tasks: JoinSet<()>,
}

impl Ports {
    /// Binds the port by which commands on this machine reach the project's writer.
    pub async fn announce(&mut self, project: &Project) -> Result<()> {
        let token = random_token();
        let listener = HttpListener { tcp: TcpListener::bind("127.0.0.1:0").await?, tls: None };
        let (pid, url) = (std::process::id(), listener.url()?);
        let process = RunningProcess { pid, url, token: token.expose().into() };
        self.announcement = Some(process.announce(&project.root, project.env.as_deref()).await?);
        let tokens = Arc::new(Tokens::only(token));
        self.ports.push(Port { listener, postgres: None, tokens, query_timeout: None });
        Ok(())
    }

    /// Binds the ports of `listen`.
    pub async fn listen(&mut self, project: &Project) -> Result<()> {
        let port = Port::public(project).await?;
        self.http_url = Some(port.listener.url()?);
        self.postgres_address = port.postgres.as_ref().map(TcpListener::local_addr).transpose()?;
        self.ports.push(port);
        Ok(())
    }

    pub fn serve(self, served: Served) -> Serving {
        let served = Arc::new(served);
        let queries = Queries::new(served.engine.clone());
        let closing = CancellationToken::new();
        let mut tasks = JoinSet::new();
        for port in self.ports {
            let Port { listener, postgres, tokens, query_timeout } = port;
            let (queries, closing) = (queries.with_timeout(query_timeout), closing.clone());
            if let Some(tcp) = postgres {
                let serving =
                    postgres::serve(tcp, listener.tls.clone(), tokens.clone(), queries.clone());
                let closing = closing.clone();
                tasks
                    .spawn(async move { closing.run_until_cancelled(serving).await.unwrap_or(()) });
            }
            let api = Api { served: served.clone(), tokens, queries, closing: closing.clone() };
            tasks.spawn(listener.serve(http::router(api), closing));
        }
        Serving { _announcement: self.announcement, closing, tasks }
    }
}

impl Port {
    async fn public(project: &Project) -> Result<Self> {
        let settings = &project.settings;
        let tls = settings.tls.as_ref().map(|tls| tls_acceptor(project, tls)).transpose()?;
        Ok(Self {
            listener: HttpListener { tcp: bind("http", &settings.listen.http).await?, tls },
            postgres: match &settings.listen.postgres {
                Some(address) => Some(bind("postgres", address).await?),
                // Nobody asked for this port, so a second project on the machine still starts.
                None => (bind("postgres", Listen::DEFAULT_POSTGRES).await)
                    .inspect_err(|error| tracing::warn!("no Postgres port: {error:#}"))
                    .ok(),
            },
            tokens: Arc::new(Tokens::of(project)?),
            query_timeout: Some(settings.query_timeout.0),
        })
    }
}

async fn bind(key: &str, address: &str) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address} (`listen.{key}` in lakefeed.yaml)"))
}

impl Serving {
    /// Takes no more requests, and lets the open ones finish.
    pub async fn close(&mut self) {
        self.closing.cancel();
        let finished = async { while self.tasks.join_next().await.is_some() {} };
        tokio::time::timeout(GRACE, finished).await.ok();
    }
}
