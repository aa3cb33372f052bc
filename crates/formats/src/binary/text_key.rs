//! A tombstone's key that has no schema: plain text, or a JSON object of the key's columns.

use arrow::datatypes::DataType;
use lakefeed_project::normalize_name;
use serde_json::{Map, Value};

use super::column::Column;
use super::wire::{Fault, Read};
use super::{Layout, SourceField};

pub(super) struct TextKey(Vec<SourceField>);

impl TextKey {
    pub fn new(key: &[String]) -> Self {
        let field = |name: &String| SourceField {
            name: name.clone(),
            aliases: Vec::new(),
            data_type: DataType::Utf8,
        };
        Self(key.iter().map(field).collect())
    }
}

impl Layout for TextKey {
    fn fields(&self) -> &[SourceField] {
        &self.0
    }

    fn read(&self, input: &[u8], columns: &mut [Column]) -> Read<()> {
        let Ok(members) = serde_json::from_slice::<Map<String, Value>>(input) else {
            return match columns {
                [only] if !input.iter().any(u8::is_ascii_control) => only.push_text(input),
                _ => Err(Fault::new("the tombstone's key is neither text nor a JSON object")),
            };
        };
        for (field, column) in self.0.iter().zip(columns) {
            match members.iter().find(|(name, _)| normalize_name(name) == field.name) {
                Some((_, Value::String(text))) => column.push_text(text.as_bytes())?,
                Some((_, Value::Null)) | None => column.push_null(),
                Some((_, other)) => column.push_text(other.to_string().as_bytes())?,
            }
        }
        Ok(())
    }
}
