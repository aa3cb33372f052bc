//! How the processes of a cluster reach each other, and whom they let in.

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::extract::Request;
use axum::http::header::USER_AGENT;
use axum::middleware::{Next, from_fn};
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{GetJobStatusParams, job_status};
use ballista_core::utils::{GrpcServerConfig, create_grpc_server};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use lakefeed_project::{ClusterTls, Project};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tonic::Status;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{
    Certificate, Channel, ClientTlsConfig, Endpoint, Identity, ServerTlsConfig,
};

/// A plan holds the tails of the tables that it reads.
pub(crate) const MESSAGE_BYTES: usize = 1 << 30;
/// In each reply of the scheduler, the threads of all its executors.
pub(crate) const THREADS_HEADER: &str = "lakefeed-threads";
const KEY_FILE: &str = "cluster-key";
/// How long a peer may be silent.
const PATIENCE: Duration = Duration::from_secs(20);
const REFUSAL: &str = "its `lake`, `timezone`, Lakefeed version or .lakefeed/cluster-key differs";

pub(crate) type Scheduler = SchedulerGrpcClient<Channel>;

#[derive(Clone)]
pub(crate) struct Link {
    /// The scheduler's `host:port`.
    pub address: String,
    tls: Option<(Certificate, Identity)>,
    /// Equal in processes that may work together. It is sent as the user agent, which is the only
    /// header that Ballista's shuffle reader can be given.
    pass: Arc<str>,
}

impl Link {
    pub fn new(project: &Project) -> Result<Self> {
        let settings = project.settings.cluster.as_ref();
        let settings = settings.context("the project's settings have no `cluster`")?;
        let tls = settings.tls.as_ref().map(|files| certificates(project, files)).transpose()?;
        // Without certificates, this keeps out the machine's other users.
        let key = if tls.is_none() { key(&project.local_dir())? } else { String::new() };
        let (lake, zone) = (project.lake_location(), project.settings.timezone.name());
        let shared = [&key, env!("CARGO_PKG_VERSION"), lake.trim_end_matches('/'), zone];
        let pass = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(shared.join("\n"))).into();
        let link = Self { address: settings.scheduler.clone(), tls, pass };
        link.endpoint().context("cannot use the `cluster` settings")?;
        Ok(link)
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Prepares a connection to any process of the cluster.
    pub fn secure(&self, endpoint: Endpoint) -> Result<Endpoint, tonic::transport::Error> {
        let endpoint = (endpoint.user_agent(&*self.pass)?.connect_timeout(PATIENCE))
            .http2_keep_alive_interval(PATIENCE / 4)
            .keep_alive_timeout(PATIENCE);
        match self.tls.clone() {
            Some((ca, own)) => {
                endpoint.tls_config(ClientTlsConfig::new().ca_certificate(ca).identity(own))
            }
            None => Ok(endpoint),
        }
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let scheme = if self.has_tls() { "https" } else { "http" };
        Ok(self.secure(Endpoint::from_shared(format!("{scheme}://{}", self.address))?)?)
    }

    pub async fn connect(&self) -> Result<Scheduler> {
        Ok(Scheduler::new(self.endpoint()?.connect().await?)
            .max_encoding_message_size(MESSAGE_BYTES)
            .max_decoding_message_size(MESSAGE_BYTES))
    }

    /// Says why the scheduler does not answer, in the same words for as long as that lasts.
    pub fn unreachable(&self, error: &anyhow::Error) -> String {
        let address = &self.address;
        match error.downcast_ref::<Status>().filter(|status| status.message() == REFUSAL) {
            Some(_) => format!("the cluster at {address} refuses this process, since {REFUSAL}"),
            None => format!("the cluster at {address} cannot be reached: {}", error.root_cause()),
        }
    }

    pub async fn listen(&self, address: &str) -> Result<(TcpIncoming, SocketAddr)> {
        let cannot = || format!("cannot listen on {address}");
        let mut resolved = tokio::net::lookup_host(address).await.with_context(cannot)?;
        let resolved = resolved.next().with_context(cannot)?;
        ensure!(
            self.has_tls() || resolved.ip().is_loopback(),
            "{address} is not a loopback address, so the cluster needs `tls` with `ca`, `cert` and `key`"
        );
        let incoming = TcpIncoming::bind(resolved).with_context(cannot)?.with_nodelay(Some(true));
        let bound = incoming.local_addr()?;
        Ok((incoming, bound))
    }

    pub async fn serve(&self, incoming: TcpIncoming, routes: axum::Router) -> Result<()> {
        let pass = self.pass.clone();
        let guard = from_fn(move |request: Request, next: Next| {
            let offered = request.headers().get(USER_AGENT);
            let offered = offered.and_then(|agent| agent.as_bytes().get(..pass.len()));
            let is_known = offered.is_some_and(|offered| offered.ct_eq(pass.as_bytes()).into());
            async move {
                match is_known {
                    true => next.run(request).await,
                    false => Status::permission_denied(REFUSAL).into_http(),
                }
            }
        });
        let config = GrpcServerConfig { timeout_seconds: 600, ..GrpcServerConfig::default() };
        let mut server = create_grpc_server(&config);
        if let Some((ca, own)) = self.tls.clone() {
            server = server.tls_config(ServerTlsConfig::new().client_ca_root(ca).identity(own))?;
        }
        Ok(server.add_routes(routes.layer(guard).into()).serve_with_incoming(incoming).await?)
    }
}

/// The state of a job, if the scheduler knows it, and the number of the cluster's threads.
pub(crate) async fn ask(
    scheduler: &mut Scheduler,
    job: &str,
) -> Result<(Option<job_status::Status>, usize)> {
    let reply = scheduler.get_job_status(GetJobStatusParams { job_id: job.into() }).await?;
    let threads = reply.metadata().get(THREADS_HEADER).context("it is no Lakefeed scheduler")?;
    let threads = threads.to_str()?.parse()?;
    Ok((reply.into_inner().status.and_then(|job| job.status), threads))
}

fn certificates(project: &Project, files: &ClusterTls) -> Result<(Certificate, Identity)> {
    let read = |file: &Path| {
        std::fs::read(project.path(file))
            .with_context(|| format!("cannot read {} of `cluster.tls`", file.display()))
    };
    let own = Identity::from_pem(read(&files.cert)?, read(&files.key)?);
    Ok((Certificate::from_pem(read(&files.ca)?), own))
}

/// The secret of the processes that run in one project folder. The first of them makes it.
fn key(folder: &Path) -> Result<String> {
    let path = folder.join(KEY_FILE);
    let read = || {
        if !path.exists() {
            std::fs::create_dir_all(folder)?;
            // Only its owner can read a temporary file.
            let mut new = tempfile::NamedTempFile::new_in(folder)?;
            write!(new, "{}", uuid::Uuid::new_v4().simple())?;
            new.persist_noclobber(&path).ok();
        }
        std::fs::read_to_string(&path)
    };
    read().with_context(|| format!("cannot read or create {}", path.display()))
}
