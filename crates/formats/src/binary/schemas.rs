//! Which schema each message was written with.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use lakefeed_project::Format;

use super::Layout;
use super::registry::{Registered, Registry, RegistryUnavailable};
use super::text_key::TextKey;
use super::wire::{DEEPEST_NESTING, Read, array, zigzag};
use crate::avro::AvroLayout;
use crate::protobuf::{ProtobufLayout, local_message, message_at, registered_file};
use crate::{DecodeOptions, Message};

/// A zero byte and the schema's id.
const HEADER_BYTES: usize = 5;

pub(super) enum Route<'a> {
    Read { layout: usize, body: &'a [u8] },
    Reject(String),
    Skip,
}

/// A header, and whether it is on a key.
type Frame = (Box<[u8]>, bool);

pub(super) struct Schemas {
    format: Format,
    registry: Option<Registry>,
    /// Each with whether it reads keys.
    layouts: Vec<(Box<dyn Layout>, bool)>,
    local: Option<usize>,
    /// `None` if the table has no key.
    text_key: Option<usize>,
    registered: HashMap<Frame, usize>,
    written: HashMap<String, usize>,
}

impl Schemas {
    pub fn new(options: &DecodeOptions, key: &[String]) -> Result<Self> {
        let decoding = &options.decoding;
        let registry = decoding.registry.as_ref().map(|url| Registry::new(url.expose()));
        let mut schemas = Self {
            format: options.format(),
            registry: registry.transpose()?,
            layouts: Vec::new(),
            local: None,
            text_key: None,
            registered: HashMap::new(),
            written: HashMap::new(),
        };
        if let Some(file) = &decoding.schema_file {
            let layout = local_layout(schemas.format, &options.root.join(file), &decoding.message);
            let layout = layout.with_context(|| format!("cannot use {}", file.display()))?;
            schemas.local = Some(schemas.add(layout, false));
        }
        if !key.is_empty() {
            schemas.text_key = Some(schemas.add(Box::new(TextKey::new(key)), true));
        }
        Ok(schemas)
    }

    fn add(&mut self, layout: Box<dyn Layout>, is_key: bool) -> usize {
        self.layouts.push((layout, is_key));
        self.layouts.len() - 1
    }

    pub fn layout(&self, id: usize) -> &dyn Layout {
        self.layouts[id].0.as_ref()
    }

    pub fn is_key(&self, id: usize) -> bool {
        self.layouts[id].1
    }

    pub fn written(&mut self, schema: &str) -> Result<usize> {
        if let Some(id) = self.written.get(schema) {
            return Ok(*id);
        }
        let id = self.add(Box::new(AvroLayout::new(schema, [].into_iter())?), false);
        self.written.insert(schema.into(), id);
        Ok(id)
    }

    /// An error means that the registry could not be asked.
    pub fn route<'a>(&mut self, messages: &[Message<'a>]) -> Result<Vec<Route<'a>>> {
        // Not kept beyond the call, since a schema that is missing now may be restored.
        let mut unusable = HashMap::new();
        let mut last: Option<(&[u8], usize)> = None;
        let mut routes = Vec::with_capacity(messages.len());
        for message in messages {
            if let (Some(value), Some((header, layout))) = (message.value, last)
                && (header.is_empty() || value.starts_with(header))
            {
                routes.push(Route::Read { layout, body: &value[header.len()..] });
                continue;
            }
            let route = match (message.value, self.text_key) {
                (Some(value), _) => self.route_one(value, false, self.local, &mut unusable)?,
                (None, None) => Route::Skip,
                (None, Some(_)) if message.key.is_none() => Route::Skip,
                (None, text) => {
                    self.route_one(message.key.unwrap_or_default(), true, text, &mut unusable)?
                }
            };
            if let (Some(value), Route::Read { layout, body }) = (message.value, &route)
                && (body.len() < value.len() || self.registry.is_none())
            {
                last = Some((&value[..value.len() - body.len()], *layout));
            }
            routes.push(route);
        }
        Ok(routes)
    }

    fn route_one<'a>(
        &mut self,
        bytes: &'a [u8],
        is_key: bool,
        unframed: Option<usize>,
        unusable: &mut HashMap<Frame, String>,
    ) -> Result<Route<'a>> {
        let is_framed = bytes.len() >= HEADER_BYTES && bytes[0] == 0;
        let Some(registry) = self.registry.as_ref().filter(|_| is_framed) else {
            return Ok(match unframed {
                Some(layout) => Route::Read { layout, body: bytes },
                None if self.registry.is_some() => {
                    Route::Reject("it does not start with a zero byte and a schema id".into())
                }
                None => Route::Reject("it has no schema; set `registry` or `schema_file`".into()),
            });
        };
        let mut body = &bytes[1..];
        let (id, path) = match read_header(&mut body, self.format) {
            Ok(header) => header,
            Err(fault) => return Ok(Route::Reject(fault.to_string())),
        };
        let frame = (bytes[..bytes.len() - body.len()].into(), is_key);
        if let Some(layout) = self.registered.get(&frame) {
            return Ok(Route::Read { layout: *layout, body });
        }
        if let Some(reason) = unusable.get(&frame) {
            return Ok(Route::Reject(reason.clone()));
        }
        let schema = registry
            .schema(id)
            .context(RegistryUnavailable)?
            .context("the registry does not have it, or a schema that it refers to");
        Ok(match schema.and_then(|schema| registered_layout(self.format, schema, &path)) {
            Ok(layout) => {
                let layout = self.add(layout, is_key);
                self.registered.insert(frame, layout);
                Route::Read { layout, body }
            }
            Err(error) => {
                let reason = format!("cannot use the schema with id {id}: {error:#}");
                unusable.insert(frame, reason.clone());
                Route::Reject(reason)
            }
        })
    }
}

/// The schema's id, and for Protobuf the path to the message within it.
fn read_header(input: &mut &[u8], format: Format) -> Read<(u32, Vec<usize>)> {
    let id = u32::from_be_bytes(array(input)?);
    let length = if format == Format::Protobuf { zigzag(input)? as usize } else { 0 };
    let path = (0..length.min(DEEPEST_NESTING)).map(|_| Ok(zigzag(input)? as usize));
    // An empty path is short for the first message.
    Ok((id, if length == 0 { vec![0] } else { path.collect::<Read<_>>()? }))
}

fn registered_layout(
    format: Format,
    schema: Registered,
    path: &[usize],
) -> Result<Box<dyn Layout>> {
    let Registered { kind, text, references } = schema;
    Ok(match format {
        Format::Protobuf if kind == "PROTOBUF" => {
            Box::new(ProtobufLayout::new(&message_at(&registered_file(text, references)?, path)?)?)
        }
        Format::Avro if kind == "AVRO" => {
            Box::new(AvroLayout::new(&text, references.values().map(String::as_str))?)
        }
        _ => bail!("it is {kind}, and `format` says otherwise"),
    })
}

fn local_layout(format: Format, path: &Path, message: &Option<String>) -> Result<Box<dyn Layout>> {
    Ok(match format {
        Format::Protobuf => {
            Box::new(ProtobufLayout::new(&local_message(path, message.as_deref())?)?)
        }
        _ => Box::new(AvroLayout::new(&std::fs::read_to_string(path)?, [].into_iter())?),
    })
}
