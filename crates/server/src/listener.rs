//! Accepting connections, with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use lakefeed_project::{Project, Tls};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also ends an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);

pub(crate) fn tls_acceptor(project: &Project, tls: &Tls) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(project.path(&tls.cert))
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificate {}", tls.cert.display()))?;
    let key = PrivateKeyDer::from_pem_file(project.path(&tls.key))
        .with_context(|| format!("cannot read the private key {}", tls.key.display()))?;
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .context("`tls.cert` and `tls.key` are not a certificate and its key")?;
    Ok(Arc::new(config).into())
}

/// The next connection. Failures such as a lack of file handles are waited out.
pub(crate) async fn accept(tcp: &mut TcpListener) -> (TcpStream, SocketAddr) {
    let (stream, peer) = Listener::accept(tcp).await;
    stream.set_nodelay(true).ok();
    (stream, peer)
}

pub(crate) struct HttpListener {
    pub tcp: TcpListener,
    pub tls: Option<TlsAcceptor>,
}

impl HttpListener {
    pub fn url(&self) -> io::Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.tcp.local_addr()?))
    }

    /// Serves until `closing`, and then until the open requests have their answers.
    pub async fn serve(self, router: Router, closing: CancellationToken) {
        let Self { mut tcp, tls } = self;
        let mut connections = JoinSet::new();
        while let Some((stream, _)) = closing.run_until_cancelled(accept(&mut tcp)).await {
            while connections.try_join_next().is_some() {}
            connections.spawn(converse(stream, tls.clone(), router.clone(), closing.clone()));
        }
        drop(tcp);
        while connections.join_next().await.is_some() {}
    }
}

/// Unlike `axum::serve`, this drops a client that never finishes its headers.
async fn converse(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    closing: CancellationToken,
) -> Result<()> {
    let stream = match tls {
        Some(tls) => Either::Right(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??),
        None => Either::Left(stream),
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let mut connection =
        pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    if let Some(ended) = closing.run_until_cancelled(connection.as_mut()).await {
        return Ok(ended?);
    }
    connection.as_mut().graceful_shutdown();
    Ok(connection.await?)
}
