//! YAML text to typed values, with errors that name the file and line.

use std::fmt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess};
use serde_json::Value;

use crate::ProjectError;
use crate::schema::{conform, schema_of};

/// What is wrong with the value that some keys and list positions lead to.
#[derive(Debug)]
pub(crate) struct Mistake {
    pub path: Vec<String>,
    pub message: String,
}

impl Mistake {
    pub fn new(path: &[impl AsRef<str>], message: impl Into<String>) -> Self {
        let path = path.iter().map(|step| step.as_ref().to_owned()).collect();
        Self { path, message: message.into() }
    }
}

/// One YAML text, or several laid over each other.
pub(crate) struct Document {
    pub value: Value,
    /// The topmost first.
    layers: Vec<(PathBuf, String)>,
}

impl Document {
    pub fn parse(file: &Path, text: &str) -> Result<Self, ProjectError> {
        let invalid = |error: serde_norway::Error| {
            ProjectError::new(file, error.location().map(|at| at.line()), error)
        };
        let mut yaml: serde_norway::Value = serde_norway::from_str(text).map_err(invalid)?;
        yaml.apply_merge().map_err(invalid)?;
        let value = match serde_json::to_value(yaml) {
            Ok(Value::Null) => Value::Object(Default::default()),
            Ok(value) => value,
            Err(error) => return Err(ProjectError::new(file, None, error)),
        };
        Ok(Self { value, layers: vec![(file.to_owned(), text.to_owned())] })
    }

    /// Maps merge key by key, `null` removes a key, and any other value replaces the lower one.
    pub fn overlay(&mut self, upper: Self) {
        merge(&mut self.value, upper.value);
        self.layers.splice(0..0, upper.layers);
    }

    pub fn read<T: DeserializeOwned + JsonSchema>(&self) -> Result<T, ProjectError> {
        let mut value = self.value.clone();
        conform(&schema_of::<T>(), &mut value, &[]).map_err(|mistake| self.error(mistake))?;
        serde_json::from_value(value)
            .map_err(|error| ProjectError::new(&self.layers[0].0, None, error))
    }

    /// Places a mistake at its line, or at that of the nearest enclosing key that is written out.
    pub fn error(&self, Mistake { path, message }: Mistake) -> ProjectError {
        let mut places = (1..=path.len()).rev().flat_map(|depth| {
            let path = &path[..depth];
            self.layers.iter().filter_map(move |(file, text)| Some((file, line_of(text, path)?)))
        });
        match places.next() {
            Some((file, line)) => {
                ProjectError::new(file, Some(line), format!("{}: {message}", path.join(".")))
            }
            None => ProjectError::new(&self.layers[0].0, None, message),
        }
    }
}

fn merge(lower: &mut Value, upper: Value) {
    match (lower, upper) {
        (Value::Object(lower), Value::Object(upper)) => {
            for (key, value) in upper {
                match lower.get_mut(&key) {
                    Some(_) if value.is_null() => drop(lower.shift_remove(&key)),
                    Some(existing) => merge(existing, value),
                    None => drop(lower.insert(key, value)),
                }
            }
        }
        (lower, upper) => *lower = upper,
    }
}

/// The parser tells positions only in errors, so this walks to the path and fails there.
fn line_of(text: &str, path: &[String]) -> Option<usize> {
    let error = Seek(path).deserialize(serde_norway::Deserializer::from_str(text)).err()?;
    error.to_string().contains(FOUND).then(|| error.location())?.map(|at| at.line())
}

const FOUND: &str = "the sought position";

struct Seek<'a>(&'a [String]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.0.is_empty() { FOUND } else { "a map or list" })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let (step, rest) = self.0.split_first().ok_or_else(|| de::Error::custom(FOUND))?;
        while let Some(matched) = map.next_key_seed(SeekKey { step, is_last: rest.is_empty() })? {
            if matched {
                map.next_value_seed(Seek(rest))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (step, rest) = self.0.split_first().ok_or_else(|| de::Error::custom(FOUND))?;
        for _ in 0..step.parse::<usize>().map_err(de::Error::custom)? {
            list.next_element::<IgnoredAny>()?;
        }
        list.next_element_seed(Seek(rest)).map(drop)
    }
}

struct SeekKey<'a> {
    step: &'a str,
    is_last: bool,
}

impl<'de> DeserializeSeed<'de> for SeekKey<'_> {
    type Value = bool;

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<bool, D::Error> {
        input.deserialize_str(self)
    }
}

impl de::Visitor<'_> for SeekKey<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<bool, E> {
        if key == self.step && self.is_last { Err(E::custom(FOUND)) } else { Ok(key == self.step) }
    }
}
