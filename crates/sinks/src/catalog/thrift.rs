//! Thrift calls on untyped values. A struct that is read, changed and sent back keeps the fields
//! that Lakefeed does not know, which differ between the versions of a server.

use std::collections::BTreeMap;
use std::io::{BufReader, BufWriter};
use std::net::{TcpStream, ToSocketAddrs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TFieldIdentifier, TInputProtocol, TListIdentifier,
    TMapIdentifier, TMessageIdentifier, TMessageType, TOutputProtocol, TType,
};

use super::{CONNECT_TIMEOUT, TIMEOUT};

const MAX_DEPTH: usize = 32;
/// The field of a reply that holds the result. Any other holds an exception.
const RESULT: i16 = 0;
/// The field of an exception that holds its text.
const MESSAGE: i16 = 1;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Bool(bool),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Double(f64),
    Bytes(Vec<u8>),
    Struct(Struct),
    List(TType, Vec<Value>),
    Set(TType, Vec<Value>),
    Map(TType, TType, Vec<(Value, Value)>),
}

/// Fields by their ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Struct(pub BTreeMap<i16, Value>);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<Struct> for Value {
    fn from(fields: Struct) -> Self {
        Self::Struct(fields)
    }
}

impl From<&[Struct]> for Value {
    fn from(items: &[Struct]) -> Self {
        Self::List(TType::Struct, items.iter().cloned().map(Self::Struct).collect())
    }
}

impl Value {
    pub(super) fn text_map<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let pairs = pairs.into_iter().map(|(key, value)| (key.into(), value.into()));
        Self::Map(TType::String, TType::String, pairs.collect())
    }

    fn as_text(&self) -> Option<&str> {
        if let Self::Bytes(bytes) = self { str::from_utf8(bytes).ok() } else { None }
    }

    fn as_struct(&self) -> Option<&Struct> {
        if let Self::Struct(fields) = self { Some(fields) } else { None }
    }

    fn kind(&self) -> TType {
        match self {
            Self::Bool(_) => TType::Bool,
            Self::Byte(_) => TType::I08,
            Self::Short(_) => TType::I16,
            Self::Int(_) => TType::I32,
            Self::Long(_) => TType::I64,
            Self::Double(_) => TType::Double,
            Self::Bytes(_) => TType::String,
            Self::Struct(_) => TType::Struct,
            Self::List(..) => TType::List,
            Self::Set(..) => TType::Set,
            Self::Map(..) => TType::Map,
        }
    }

    /// The binary protocol marks the end of nothing but a struct, and writes a set as a list.
    fn write(&self, output: &mut impl TOutputProtocol) -> thrift::Result<()> {
        match self {
            Self::Bool(value) => output.write_bool(*value),
            Self::Byte(value) => output.write_i8(*value),
            Self::Short(value) => output.write_i16(*value),
            Self::Int(value) => output.write_i32(*value),
            Self::Long(value) => output.write_i64(*value),
            Self::Double(value) => output.write_double(*value),
            Self::Bytes(value) => output.write_bytes(value),
            Self::Struct(Struct(fields)) => {
                for (id, value) in fields {
                    output.write_field_begin(&TFieldIdentifier::new("", value.kind(), *id))?;
                    value.write(output)?;
                }
                output.write_field_stop()
            }
            Self::List(kind, items) | Self::Set(kind, items) => {
                output.write_list_begin(&TListIdentifier::new(*kind, items.len() as i32))?;
                items.iter().try_for_each(|item| item.write(output))
            }
            Self::Map(keys, values, pairs) => {
                output.write_map_begin(&TMapIdentifier::new(*keys, *values, pairs.len() as i32))?;
                pairs.iter().try_for_each(|(key, value)| {
                    key.write(output)?;
                    value.write(output)
                })
            }
        }
    }

    fn read(input: &mut impl TInputProtocol, kind: TType, depth: usize) -> thrift::Result<Self> {
        let depth = depth.checked_sub(1).ok_or("the reply is nested too deeply")?;
        Ok(match kind {
            TType::Bool => Self::Bool(input.read_bool()?),
            TType::I08 => Self::Byte(input.read_i8()?),
            TType::I16 => Self::Short(input.read_i16()?),
            TType::I32 => Self::Int(input.read_i32()?),
            TType::I64 => Self::Long(input.read_i64()?),
            TType::Double => Self::Double(input.read_double()?),
            TType::String => Self::Bytes(input.read_bytes()?),
            TType::Struct => Self::Struct(Struct::read(input, depth)?),
            TType::List | TType::Set => {
                let TListIdentifier { element_type, size } = input.read_list_begin()?;
                let items = (0..size).map(|_| Self::read(input, element_type, depth));
                let collection = if kind == TType::List { Self::List } else { Self::Set };
                collection(element_type, items.collect::<thrift::Result<_>>()?)
            }
            TType::Map => {
                let TMapIdentifier { key_type, value_type, size } = input.read_map_begin()?;
                let (keys, values) = key_type.zip(value_type).ok_or("a map has no types")?;
                let pairs = (0..size).map(|_| {
                    Ok((Self::read(input, keys, depth)?, Self::read(input, values, depth)?))
                });
                Self::Map(keys, values, pairs.collect::<thrift::Result<_>>()?)
            }
            other => return Err(format!("the reply has a value of type {other}").into()),
        })
    }
}

impl Struct {
    pub(super) fn of<const N: usize>(fields: [(i16, Value); N]) -> Self {
        Self(fields.into())
    }

    pub(super) fn text(&self, id: i16) -> Option<&str> {
        self.0.get(&id)?.as_text()
    }

    pub(super) fn child(&self, id: i16) -> Option<&Self> {
        self.0.get(&id)?.as_struct()
    }

    pub(super) fn children(&self, id: i16) -> Vec<Self> {
        let Some(Value::List(_, items)) = self.0.get(&id) else { return Vec::new() };
        items.iter().filter_map(Value::as_struct).cloned().collect()
    }

    pub(super) fn text_map(&self, id: i16) -> BTreeMap<&str, &str> {
        let Some(Value::Map(.., pairs)) = self.0.get(&id) else { return BTreeMap::new() };
        pairs.iter().filter_map(|(key, value)| key.as_text().zip(value.as_text())).collect()
    }

    pub(super) fn with(mut self, id: i16, value: impl Into<Value>) -> Self {
        self.0.insert(id, value.into());
        self
    }

    fn read(input: &mut impl TInputProtocol, depth: usize) -> thrift::Result<Self> {
        let mut fields = BTreeMap::new();
        loop {
            let TFieldIdentifier { field_type, id, .. } = input.read_field_begin()?;
            let Some(id) = id.filter(|_| field_type != TType::Stop) else {
                return Ok(Self(fields));
            };
            fields.insert(id, Value::read(input, field_type, depth)?);
        }
    }
}

/// The binary protocol on a plain socket.
pub(super) struct Client {
    input: TBinaryInputProtocol<BufReader<TcpStream>>,
    output: TBinaryOutputProtocol<BufWriter<TcpStream>>,
    sequence: i32,
}

impl Client {
    pub(super) fn connect(address: &str) -> Result<Self> {
        let mut socket = Err(anyhow!("the name has no address"));
        for address in address.to_socket_addrs()? {
            socket = socket.or_else(|_| Ok(TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?));
        }
        let socket = socket?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self {
            input: TBinaryInputProtocol::new(BufReader::new(socket.try_clone()?), true),
            output: TBinaryOutputProtocol::new(BufWriter::new(socket), true),
            sequence: 0,
        })
    }

    /// The result, which is empty unless it is a struct. None if the method threw the exception
    /// that it declares with the id `expected`.
    pub(super) fn call(
        &mut self,
        method: &str,
        arguments: Struct,
        expected: Option<i16>,
    ) -> Result<Option<Struct>> {
        let (kind, reply) = self
            .exchange(method, arguments)
            .map_err(|error| match error {
                thrift::Error::Transport(error) => anyhow!(error.message),
                thrift::Error::Protocol(error) => anyhow!(error.message),
                thrift::Error::Application(error) => anyhow!(error.message),
                thrift::Error::User(error) => anyhow!(error.to_string()),
            })
            .with_context(|| format!("{method} got no answer in Thrift"))?;
        ensure!(
            kind == TMessageType::Reply,
            "{method}: {}",
            reply.text(MESSAGE).unwrap_or("failed")
        );
        match reply.0.keys().find(|id| **id != RESULT) {
            None => Ok(Some(reply.child(RESULT).cloned().unwrap_or_default())),
            Some(id) if Some(*id) == expected => Ok(None),
            Some(id) => {
                let message = reply.child(*id).and_then(|exception| exception.text(MESSAGE));
                bail!("{method}: {}", message.unwrap_or("failed"))
            }
        }
    }

    fn exchange(
        &mut self,
        method: &str,
        arguments: Struct,
    ) -> thrift::Result<(TMessageType, Struct)> {
        self.sequence += 1;
        let call = TMessageIdentifier::new(method, TMessageType::Call, self.sequence);
        self.output.write_message_begin(&call)?;
        Value::Struct(arguments).write(&mut self.output)?;
        self.output.flush()?;
        let kind = self.input.read_message_begin()?.message_type;
        Ok((kind, Struct::read(&mut self.input, MAX_DEPTH)?))
    }
}
