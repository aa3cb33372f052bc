//! `${NAME}` in the settings.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use serde_json::Value;

use crate::ProjectError;
use crate::document::Mistake;

const FILE: &str = ".env";

/// The environment, and below it the project's `.env`.
pub struct Variables {
    from_file: HashMap<String, String>,
}

impl Variables {
    pub fn load(root: &Path) -> Result<Self, ProjectError> {
        let read = dotenvy::from_path_iter(root.join(FILE)).and_then(Iterator::collect);
        match read {
            Ok(from_file) => Ok(Self { from_file }),
            Err(error) if error.not_found() => Ok(Self { from_file: HashMap::new() }),
            // The library's message quotes the line, which is likely to hold a secret.
            Err(dotenvy::Error::LineParse(text, _)) => {
                let whole = std::fs::read_to_string(root.join(FILE)).unwrap_or_default();
                let first = text.lines().next().unwrap_or_default();
                let line = whole.lines().position(|line| line.contains(first)).map(|n| n + 1);
                let message = "expected NAME=value; put a value with spaces in single quotes";
                Err(ProjectError::new(FILE, line, message))
            }
            Err(error) => Err(ProjectError::new(FILE, None, error)),
        }
    }

    pub fn get(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().or_else(|| self.from_file.get(name).cloned())
    }

    /// Every variable. Of two with one name, the later holds.
    pub fn all(self) -> impl Iterator<Item = (String, String)> {
        let texts = |(name, value): (OsString, OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        self.from_file.into_iter().chain(std::env::vars_os().filter_map(texts))
    }

    /// Fills in every text below `value`, and notes each as `(filled in, as written)`.
    pub(crate) fn expand(
        &self,
        value: &mut Value,
        path: &[&str],
        filled: &mut Vec<(String, String)>,
    ) -> Result<(), Mistake> {
        let mut below = |step: &str, value| self.expand(value, &[path, &[step]].concat(), filled);
        match value {
            Value::Object(entries) => entries.iter_mut().try_for_each(|(key, v)| below(key, v)),
            Value::Array(items) => {
                items.iter_mut().enumerate().try_for_each(|(n, v)| below(&n.to_string(), v))
            }
            Value::String(text) if text.contains("${") => {
                let full = self.fill(text).map_err(|message| Mistake::new(path, message))?;
                filled.push((full.clone(), std::mem::replace(text, full)));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn fill(&self, mut text: &str) -> Result<String, String> {
        let mut full = String::new();
        while let Some((before, after)) = text.split_once("${") {
            full.push_str(before);
            if before.ends_with('$') {
                full.push('{');
                text = after;
                continue;
            }
            let (inside, rest) = after.split_once('}').ok_or("`${` has no closing `}`")?;
            let value = match inside.split_once(":-") {
                Some((name, default)) => {
                    self.get(name).filter(|value| !value.is_empty()).or(Some(default.to_owned()))
                }
                None => self.get(inside),
            };
            full += &value.ok_or(format!("{inside} is not set in the environment or in {FILE}"))?;
            text = rest;
        }
        Ok(full + text)
    }
}
