//! A statement with its parameters, and how far its rows have been sent.

use anyhow::Result;
use futures::TryStreamExt;
use lakefeed_engine::Answer;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::data::{FieldDescription, RowDescription};
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};

use super::parameters::Parameter;
use super::state::State;
use super::statement::Statement;
use super::types::{modifier, served_as};
use super::values::{Column, write_row};
use super::wire::Wire;

const FLUSH_BYTES: usize = 256 << 10;

/// Text or binary: no code, one for all fields, or one for each.
#[derive(Default)]
pub(super) struct Formats(pub Vec<i16>);

impl Formats {
    pub fn is_binary(&self, index: usize) -> bool {
        self.0.get(index).or(self.0.first()) == Some(&1)
    }
}

pub(super) struct Portal {
    pub statement: Statement,
    parameters: Vec<Parameter>,
    formats: Formats,
    answer: Option<Answer>,
    /// The batch being sent, and its rows that are left.
    current: (Vec<Column>, std::ops::Range<usize>),
}

impl Portal {
    pub fn new(statement: Statement, parameters: Vec<Parameter>, formats: Formats) -> Self {
        Self { statement, parameters, formats, answer: None, current: (Vec::new(), 0..0) }
    }

    async fn start(&mut self, state: &mut State) -> Result<()> {
        if self.answer.is_none() {
            self.answer = state.answer(&self.statement, &self.parameters).await?;
        }
        Ok(())
    }

    /// `None` for a statement that gives no rows.
    pub async fn describe(&mut self, state: &mut State) -> Result<Option<Backend>> {
        self.start(state).await?;
        let Some(answer) = &self.answer else { return Ok(None) };
        let fields = answer.schema.fields().iter().enumerate().map(|(index, field)| {
            let (name, data_type) = (field.name().replace('\0', ""), field.data_type());
            let format = self.formats.is_binary(index).into();
            FieldDescription::new(
                name,
                0,
                0,
                served_as(data_type).0.oid(),
                -1,
                modifier(data_type),
                format,
            )
        });
        Ok(Some(Backend::RowDescription(RowDescription::new(fields.collect()))))
    }

    pub async fn execute(
        &mut self,
        state: &mut State,
        wire: &mut Wire,
        most_rows: Option<usize>,
    ) -> Result<()> {
        self.start(state).await?;
        let complete = |tag: String| Backend::CommandComplete(CommandComplete::new(tag));
        let Some(answer) = &mut self.answer else {
            return wire.send(match state.apply(&self.statement)? {
                Some(tag) => complete(tag.into()),
                None => Backend::EmptyQueryResponse(EmptyQueryResponse::new()),
            });
        };
        let mut sent = 0;
        while Some(sent) != most_rows {
            if let Some(row) = self.current.1.next() {
                write_row(&self.current.0, row, &mut wire.outgoing)?;
                sent += 1;
                if wire.outgoing.len() >= FLUSH_BYTES {
                    wire.flush().await?;
                }
            } else if let Some(batch) = answer.batches.try_next().await? {
                let is_binary = |index| self.formats.is_binary(index);
                let columns = Column::of(&batch, state.settings().zone, is_binary)?;
                self.current = (columns, 0..batch.num_rows());
            } else {
                answer.batches = Box::pin(futures::stream::empty());
                return wire.send(complete(format!("SELECT {sent}")));
            }
        }
        wire.send(Backend::PortalSuspended(PortalSuspended::new()))
    }
}
