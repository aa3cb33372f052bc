use std::collections::BTreeMap;
use std::fs::File;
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
pub struct Ports {
    announcement: File,
    /// For commands on this machine.
    control: Port,
    public: Option<Port>,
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
}

pub struct Serving {
    _announcement: File,
    closing: CancellationToken,
    tasks: JoinSet<()>,
}

impl Ports {
    /// Binds the port for local commands, and with `public` those of `listen`.
    pub async fn bind(project: &Project, public: bool) -> Result<Self> {
        let token = random_token();
        let listener = HttpListener::new(TcpListener::bind("127.0.0.1:0").await?, None);
        let process = RunningProcess {
            pid: std::process::id(),
            url: listener.url()?,
            token: token.expose().into(),
        };
        Ok(Self {
            announcement: process.announce(&project.root, project.env.as_deref()).await?,
            control: Port {
                listener,
                postgres: None,
                tokens: Arc::new(Tokens::only(token)),
                query_timeout: None,
            },
            public: if public { Some(Port::public(project).await?) } else { None },
        })
    }

    pub fn http_url(&self) -> Option<String> {
        self.public.as_ref()?.listener.url().ok()
    }

    pub fn postgres_address(&self) -> Option<std::net::SocketAddr> {
        self.public.as_ref()?.postgres.as_ref()?.local_addr().ok()
    }

    pub fn serve(self, served: Served) -> Serving {
        let served = Arc::new(served);
        let queries = Queries::new(served.engine.clone());
        let closing = CancellationToken::new();
        let mut tasks = JoinSet::new();
        for port in self.public.into_iter().chain([self.control]) {
            let Port { listener, postgres, tokens, query_timeout } = port;
            let (queries, closing) = (queries.with_timeout(query_timeout), closing.clone());
            if let Some(tcp) = postgres {
                let serving = postgres::serve(tcp, listener.tls(), tokens.clone(), queries.clone());
                let closing = closing.clone();
                tasks
                    .spawn(async move { closing.run_until_cancelled(serving).await.unwrap_or(()) });
            }
            let closed = closing.clone().cancelled_owned();
            let router = http::router(Api { served: served.clone(), tokens, queries, closing });
            let serving = axum::serve(listener, router).with_graceful_shutdown(closed);
            tasks.spawn(async move { drop(serving.await) });
        }
        Serving { _announcement: self.announcement, closing, tasks }
    }
}

impl Port {
    async fn public(project: &Project) -> Result<Self> {
        let settings = &project.settings;
        let tls = settings.tls.as_ref().map(|tls| tls_acceptor(project, tls)).transpose()?;
        Ok(Self {
            listener: HttpListener::new(bind("http", &settings.listen.http).await?, tls),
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
