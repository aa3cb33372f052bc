//! From a new connection to one that has shown a token.

use std::sync::Arc;

use anyhow::Result;
use pgwire::messages::response::{GssEncResponse, SslResponse};
use pgwire::messages::startup::{
    Authentication, NegotiateProtocolVersion, PasswordMessageFamily, Startup,
};
use pgwire::messages::{
    PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend,
    SslNegotiationMetaMessage as Negotiation,
};
use tokio::net::TcpStream;

use super::Server;
use super::catalog::DATABASE;
use super::failure::{INVALID_VALUE, PROTOCOL_VIOLATION};
use super::scram::MECHANISM;
use super::settings::Settings;
use super::wire::Wire;
use crate::access::Rights;

/// `None` for a connection that only came to cancel a query.
pub(super) async fn log_in(
    server: &Server,
    stream: TcpStream,
) -> Result<Option<(Wire, Arc<Rights>, Settings)>> {
    let mut wire = Wire::new(stream);
    let startup = loop {
        match wire.receive().await? {
            Frontend::SslNegotiation(Negotiation::PostgresSsl(_)) => {
                let answer =
                    server.tls.as_ref().map_or(SslResponse::Refuse, |_| SslResponse::Accept);
                wire.send(Backend::SslResponse(answer))?;
                wire.flush().await?;
                if let Some(tls) = &server.tls {
                    wire = wire.secure(tls).await?;
                }
            }
            Frontend::SslNegotiation(Negotiation::PostgresGss(_)) => {
                wire.send(Backend::GssEncResponse(GssEncResponse::Refuse))?;
                wire.flush().await?;
            }
            Frontend::SslNegotiation(_) => wire.context.awaiting_frontend_ssl = false,
            Frontend::CancelRequest(request) => {
                server.cancel((request.pid, request.secret_key.as_i32().unwrap_or_default()));
                return Ok(None);
            }
            Frontend::Startup(startup) => break startup,
            _ => return wire.refuse(PROTOCOL_VIOLATION, "expected a startup message").await,
        }
    };
    wire.context.awaiting_frontend_startup = false;
    if server.tls.is_some() && !wire.is_secure() {
        return wire.refuse("28000", "this server needs TLS; connect with sslmode=require").await;
    }
    agree_on_version(&mut wire, &startup)?;
    let rights = authenticate(server, &mut wire).await?;
    let named = |key| startup.parameters.get(key).filter(|name| *name != DATABASE);
    if let Some(name) = named("user").or(named("database")) {
        let message = format!("the user and the database are both `{DATABASE}`, not `{name}`");
        return wire.refuse("28000", message).await;
    }
    if !rights.may_query() {
        return wire.refuse("42501", "this token may not read tables").await;
    }
    let mut settings = Settings::new(server.queries.engine().project().settings.timezone);
    if let Err(error) = settings.start_with(&startup.parameters) {
        return wire.refuse(INVALID_VALUE, error.to_string()).await;
    }
    wire.send(Backend::Authentication(Authentication::Ok))?;
    Ok(Some((wire, rights, settings)))
}

fn agree_on_version(wire: &mut Wire, startup: &Startup) -> Result<()> {
    const VERSION_3_0: i32 = 3 << 16;
    let options = startup.parameters.keys().filter(|key| key.starts_with("_pq_."));
    let options: Vec<_> = options.cloned().collect();
    if startup.protocol_number_minor == 0 && options.is_empty() {
        return Ok(());
    }
    wire.send(Backend::NegotiateProtocolVersion(NegotiateProtocolVersion::new(
        VERSION_3_0,
        options,
    )))
}

async fn authenticate(server: &Server, wire: &mut Wire) -> Result<Arc<Rights>> {
    wire.context.authentication_in_progress = true;
    let first = ask(wire, Authentication::SASL(vec![MECHANISM.into()])).await?;
    let first = first.into_sasl_initial_response()?.data.unwrap_or_default();
    let Some(challenge) = server.verifiers.challenge(&first) else {
        return wire.refuse(PROTOCOL_VIOLATION, format!("expected {MECHANISM}")).await;
    };
    let last =
        ask(wire, Authentication::SASLContinue(challenge.server_first.clone().into())).await?;
    let Some((rights, proof)) =
        server.verifiers.verify(&challenge, &last.into_sasl_response()?.data)
    else {
        return wire.refuse("28P01", "password authentication failed: the token is wrong").await;
    };
    wire.context.authentication_in_progress = false;
    wire.send(Backend::Authentication(Authentication::SASLFinal(proof.into())))?;
    Ok(rights)
}

async fn ask(wire: &mut Wire, request: Authentication) -> Result<PasswordMessageFamily> {
    wire.send(Backend::Authentication(request))?;
    wire.flush().await?;
    match wire.receive().await? {
        Frontend::PasswordMessageFamily(answer) => Ok(answer),
        _ => wire.refuse(PROTOCOL_VIOLATION, "expected a password message").await,
    }
}
