//! From `.proto` text to descriptors, without `protoc`.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;
use prost_reflect::prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{FileDescriptor, MessageDescriptor};
use protox::Compiler;
use protox::file::{
    ChainFileResolver, File, FileResolver, GoogleFileResolver, IncludeFileResolver,
};

/// The name given to a registered schema, which has none of its own.
const REGISTERED: &str = "registered-schema.proto";

/// Imports that serializers leave out of a schema's references, as registries have them built in.
const BUILT_IN: [(&str, &str); 6] = [
    (
        "confluent/meta.proto",
        r#"package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    (
        "google/type/date.proto",
        "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
    ),
    (
        "google/type/timeofday.proto",
        "package google.type;
        message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
    (
        "google/type/money.proto",
        "package google.type;
        message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/latlng.proto",
        "package google.type; message LatLng { double latitude = 1; double longitude = 2; }",
    ),
];

/// Files by name, as text or as a descriptor in base64. Registries hold either.
struct Texts(IndexMap<String, String>);

impl FileResolver for Texts {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let text = self.0.get(name).ok_or_else(|| protox::Error::file_not_found(name))?;
        let Ok(bytes) = BASE64_STANDARD.decode(text) else { return File::from_source(name, text) };
        let mut descriptor = FileDescriptorProto::decode(&bytes[..]).map_err(protox::Error::new)?;
        descriptor.name = Some(name.into());
        Ok(descriptor.into())
    }
}

pub(crate) fn registered_file(
    text: String,
    mut references: IndexMap<String, String>,
) -> Result<FileDescriptor> {
    references.insert(REGISTERED.into(), text);
    compile(REGISTERED, Texts(references))
}

/// Its imports are looked for in its own folder.
pub(crate) fn local_message(path: &Path, message: Option<&str>) -> Result<MessageDescriptor> {
    let name = path.file_name().and_then(|name| name.to_str()).context("it is not a file")?;
    let folder = path.parent().unwrap_or(Path::new("."));
    let file = compile(name, IncludeFileResolver::new(folder.into()))?;
    let Some(message) = message else { return message_at(&file, &[0]) };
    let pool = file.parent_pool();
    let found = pool.get_message_by_name(&format!("{}.{message}", file.package_name()));
    found.or_else(|| pool.get_message_by_name(message)).with_context(|| {
        let names: Vec<_> = file.messages().map(|known| known.name().to_owned()).collect();
        format!("it has no message `{message}`, only {}", names.join(", "))
    })
}

/// Follows a path of positions, each among the messages declared inside the one before.
pub(crate) fn message_at(file: &FileDescriptor, path: &[usize]) -> Result<MessageDescriptor> {
    let outer = path.first().and_then(|index| file.messages().nth(*index));
    let inner = |outer| {
        path[1..]
            .iter()
            .try_fold(outer, |outer: MessageDescriptor, index| outer.child_messages().nth(*index))
    };
    outer.and_then(inner).with_context(|| format!("the schema has no message at {path:?}"))
}

fn compile(name: &str, files: impl FileResolver + 'static) -> Result<FileDescriptor> {
    let built_in =
        BUILT_IN.map(|(name, body)| (name.into(), format!("syntax = \"proto3\"; {body}")));
    let mut resolvers = ChainFileResolver::new();
    resolvers.add(GoogleFileResolver::new());
    resolvers.add(files);
    resolvers.add(Texts(built_in.into()));
    let mut compiler = Compiler::with_file_resolver(resolvers);
    // Only the debug form has the line and column.
    compiler.open_file(name).map_err(|error| anyhow!("{error:?}"))?;
    compiler.descriptor_pool().get_file_by_name(name).context("the schema is empty")
}
