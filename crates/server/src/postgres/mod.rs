//! The Postgres port: read-only SQL for psql, dashboards and drivers.
//!
//! `pgwire` frames the messages. The login is done here, because any of several tokens can be the
//! password, and the one that matches decides the session's rights.

mod catalog;
mod failure;
#[cfg(test)]
mod fuzz;
mod literals;
mod login;
mod parameters;
mod portal;
mod scram;
mod session;
mod settings;
mod state;
mod statement;
mod types;
mod values;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use self::scram::Verifiers;
use self::session::Session;
use self::state::State;
use crate::access::Tokens;
use crate::listener::accept;
use crate::queries::Queries;

const MOST_SESSIONS: usize = 500;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The process id and secret with which a client cancels its query.
type CancelKey = (i32, i32);

struct Server {
    queries: Queries,
    tls: Option<TlsAcceptor>,
    verifiers: Verifiers,
    seats: Semaphore,
    sessions: Mutex<HashMap<CancelKey, Arc<Notify>>>,
}

/// Serves until the future is dropped, which ends every session.
pub(crate) async fn serve(
    mut listener: TcpListener,
    tls: Option<TlsAcceptor>,
    tokens: Arc<Tokens>,
    queries: Queries,
) {
    let server = Arc::new(Server {
        queries,
        tls,
        verifiers: Verifiers::new(&tokens),
        seats: Semaphore::new(MOST_SESSIONS),
        sessions: Mutex::default(),
    });
    let mut connections = JoinSet::new();
    loop {
        let (stream, peer) = accept(&mut listener).await;
        while connections.try_join_next().is_some() {}
        let server = server.clone();
        connections.spawn(async move {
            if let Err(error) = server.converse(stream).await {
                tracing::debug!("the Postgres connection from {peer} ended: {error:#}");
            }
        });
    }
}

impl Server {
    async fn converse(&self, stream: TcpStream) -> Result<()> {
        let login = tokio::time::timeout(LOGIN_TIMEOUT, login::log_in(self, stream)).await??;
        let Some((mut wire, rights, settings)) = login else { return Ok(()) };
        let Ok(_seat) = self.seats.try_acquire() else {
            return wire
                .refuse("53300", format!("there are {MOST_SESSIONS} sessions already"))
                .await;
        };
        let (pid, secret) = uuid::Uuid::new_v4().as_u64_pair();
        let key = (pid as i32 & i32::MAX, secret as i32);
        let cancel = self.sessions.lock().entry(key).or_default().clone();
        let state = State::new(self.queries.clone(), rights, settings, key.0);
        let ended = Session::new(wire, state).run(key, &cancel).await;
        self.sessions.lock().remove(&key);
        ended
    }

    fn cancel(&self, key: CancelKey) {
        if let Some(session) = self.sessions.lock().get(&key) {
            session.notify_waiters();
        }
    }
}
