//! A logged-in connection: the simple and the extended query protocol.

use std::collections::HashMap;

use anyhow::Result;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, CloseComplete, Parse, ParseComplete, TARGET_TYPE_BYTE_STATEMENT,
};
use pgwire::messages::response::ReadyForQuery;
use pgwire::messages::startup::{BackendKeyData, ParameterStatus, SecretKey};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use postgres_types::Type;
use tokio::sync::Notify;

use super::CancelKey;
use super::failure::{CANCELLED, INVALID_VALUE, PROTOCOL_VIOLATION, error_response, failure};
use super::parameters::{self, Parameter};
use super::portal::{Formats, Portal};
use super::state::State;
use super::statement::Statement;
use super::wire::Wire;
use crate::split_statements;

const MOST_PREPARED: usize = 1000;
/// A half-read portal holds one of the turns that all queries share.
const MOST_PORTALS: usize = 16;

struct Prepared {
    statement: Statement,
    /// Zero where the client left the type open.
    parameter_oids: Vec<u32>,
}

pub(super) struct Session {
    wire: Wire,
    state: State,
    prepared: HashMap<String, Prepared>,
    portals: HashMap<String, Portal>,
    /// The value of each setting that the client last heard.
    reported: HashMap<&'static str, String>,
}

impl Session {
    pub fn new(wire: Wire, state: State) -> Self {
        let (prepared, portals, reported) = Default::default();
        Self { wire, state, prepared, portals, reported }
    }

    pub async fn run(mut self, (pid, secret): CancelKey, cancel: &Notify) -> Result<()> {
        self.wire
            .send(Backend::BackendKeyData(BackendKeyData::new(pid, SecretKey::I32(secret))))?;
        self.ready().await?;
        // After an error, the extended protocol skips everything up to the next Sync.
        let mut skipping = false;
        loop {
            let message = self.wire.receive().await?;
            let ends_cycle = matches!(message, Frontend::Sync(_) | Frontend::Query(_));
            if matches!(message, Frontend::Terminate(_)) {
                return Ok(());
            }
            if !skipping {
                let handled = tokio::select! {
                    handled = self.handle(message) => handled,
                    () = cancel.notified() => Err(failure(CANCELLED, "the query was cancelled")),
                };
                if let Err(error) = handled {
                    skipping = true;
                    self.state.fail();
                    self.portals.clear();
                    self.wire.send(error_response("ERROR", &error))?;
                    self.wire.flush().await?;
                }
            }
            if ends_cycle {
                skipping = false;
                self.ready().await?;
            }
        }
    }

    async fn ready(&mut self) -> Result<()> {
        if !self.state.in_transaction() {
            self.portals.clear();
        }
        for (name, value) in self.state.settings().reported() {
            if self.reported.get(name).is_none_or(|heard| heard != value) {
                self.reported.insert(name, value.into());
                let status = ParameterStatus::new(name.into(), value.into());
                self.wire.send(Backend::ParameterStatus(status))?;
            }
        }
        self.wire.send(Backend::ReadyForQuery(ReadyForQuery::new(self.state.status())))?;
        self.wire.flush().await
    }

    async fn handle(&mut self, message: Frontend) -> Result<()> {
        match message {
            Frontend::Query(query) => self.simple_query(&query.query).await,
            Frontend::Parse(parse) => self.parse(parse).await,
            Frontend::Bind(bind) => self.bind(bind),
            Frontend::Describe(describe) => {
                let name = describe.name.unwrap_or_default();
                if describe.target_type == TARGET_TYPE_BYTE_STATEMENT {
                    return self.describe_statement(&name).await;
                }
                let portal = self.portals.get_mut(&name).ok_or_else(|| no_portal(&name))?;
                let description = portal.describe(&mut self.state).await?;
                self.wire.send(description.unwrap_or(Backend::NoData(NoData::new())))
            }
            Frontend::Execute(execute) => {
                let name = execute.name.unwrap_or_default();
                let mut portal = self.portals.remove(&name).ok_or_else(|| no_portal(&name))?;
                let most_rows = usize::try_from(execute.max_rows).ok().filter(|rows| *rows > 0);
                self.execute(&mut portal, most_rows).await?;
                self.portals.insert(name, portal);
                Ok(())
            }
            Frontend::Close(close) => {
                let name = close.name.unwrap_or_default();
                match close.target_type {
                    TARGET_TYPE_BYTE_STATEMENT => drop(self.prepared.remove(&name)),
                    _ => drop(self.portals.remove(&name)),
                }
                self.wire.send(Backend::CloseComplete(CloseComplete::new()))
            }
            Frontend::Flush(_) => self.wire.flush().await,
            Frontend::Sync(_) => Ok(()),
            _ => Err(failure(PROTOCOL_VIOLATION, "unexpected message")),
        }
    }

    async fn simple_query(&mut self, text: &str) -> Result<()> {
        for sql in statements(text) {
            let mut portal = Portal::new(Statement::parse(sql)?, Vec::new(), Formats::default());
            if let Some(description) = portal.describe(&mut self.state).await? {
                self.wire.send(description)?;
            }
            self.execute(&mut portal, None).await?;
        }
        Ok(())
    }

    async fn execute(&mut self, portal: &mut Portal, most_rows: Option<usize>) -> Result<()> {
        match &portal.statement {
            Statement::Deallocate(Some(name)) => drop(self.prepared.remove(name)),
            Statement::Deallocate(None) | Statement::Discard => self.prepared.clear(),
            _ => {}
        }
        portal.execute(&mut self.state, &mut self.wire, most_rows).await
    }

    async fn parse(&mut self, parse: Parse) -> Result<()> {
        let [sql] = statements(&parse.query)[..] else {
            return Err(failure("42601", "a prepared statement must be a single statement"));
        };
        let mut parameter_oids = parse.type_oids;
        parameter_oids.resize(parameters::count(sql).max(parameter_oids.len()), 0);
        self.state.infer_types(sql, &mut parameter_oids).await?;
        let prepared = Prepared { statement: Statement::parse(sql)?, parameter_oids };
        insert(&mut self.prepared, parse.name, prepared, MOST_PREPARED, "prepared statements")?;
        self.wire.send(Backend::ParseComplete(ParseComplete::new()))
    }

    fn bind(&mut self, bind: Bind) -> Result<()> {
        let Prepared { statement, parameter_oids } =
            self.find_prepared(&bind.statement_name.unwrap_or_default())?;
        if bind.parameters.len() != parameter_oids.len() {
            let message = format!("the statement takes {} parameters", parameter_oids.len());
            return Err(failure(PROTOCOL_VIOLATION, message));
        }
        let formats = Formats(bind.parameter_format_codes);
        let values = parameter_oids.iter().zip(&bind.parameters).enumerate();
        let values = values.map(|(index, (oid, bytes))| {
            Parameter::decode(*oid, formats.is_binary(index), bytes.as_deref())
                .map_err(|error| failure(INVALID_VALUE, format!("${}: {error:#}", index + 1)))
        });
        let results = Formats(bind.result_column_format_codes);
        let portal = Portal::new(statement.clone(), values.collect::<Result<_>>()?, results);
        insert(&mut self.portals, bind.portal_name, portal, MOST_PORTALS, "open portals")?;
        self.wire.send(Backend::BindComplete(BindComplete::new()))
    }

    async fn describe_statement(&mut self, name: &str) -> Result<()> {
        let Prepared { statement, parameter_oids } = self.find_prepared(name)?;
        let nulls = parameter_oids.iter().map(|oid| Parameter::decode(*oid, false, None));
        let mut portal =
            Portal::new(statement.clone(), nulls.collect::<Result<_>>()?, Formats::default());
        let oids = parameter_oids.iter().map(|oid| if *oid == 0 { Type::TEXT.oid() } else { *oid });
        let oids = ParameterDescription::new(oids.collect());
        let description = portal.describe(&mut self.state).await?;
        self.wire.send(Backend::ParameterDescription(oids))?;
        self.wire.send(description.unwrap_or(Backend::NoData(NoData::new())))
    }

    fn find_prepared(&self, name: &str) -> Result<&Prepared> {
        let missing = || failure("26000", format!("there is no prepared statement `{name}`"));
        self.prepared.get(name).ok_or_else(missing)
    }
}

/// Text without any statement counts as one empty statement.
fn statements(text: &str) -> Vec<&str> {
    let (mut all, last) = split_statements(text);
    all.extend(last.or(all.is_empty().then_some("")));
    all
}

fn no_portal(name: &str) -> anyhow::Error {
    failure("34000", format!("there is no portal `{name}`"))
}

fn insert<T>(
    entries: &mut HashMap<String, T>,
    name: Option<String>,
    entry: T,
    most: usize,
    what: &str,
) -> Result<()> {
    let name = name.unwrap_or_default();
    if entries.len() >= most && !entries.contains_key(&name) {
        return Err(failure("54000", format!("a session is limited to {most} {what}")));
    }
    entries.insert(name, entry);
    Ok(())
}
