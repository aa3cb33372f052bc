//! Which files a source's `path` names.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::Metadata;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use glob::MatchOptions;
use lakefeed_project::{Format, Project};

use super::ledger::Stamp;

/// What uploads and editors call a file until it is complete.
const UNFINISHED: [&str; 6] = [".tmp", ".part", ".partial", ".crdownload", "._COPYING_", "~"];
const COMPRESSED: [&str; 4] = [".gz", ".gzip", ".zst", ".zstd"];

#[derive(Clone)]
pub(super) struct Pattern {
    written: String,
    root: PathBuf,
    /// A pattern such as `**/*.parquet` must not read the lake back in.
    lake: PathBuf,
    format: Option<Format>,
}

#[derive(Clone)]
pub(super) struct Found {
    pub path: PathBuf,
    /// Relative to the project where it can be, so that a project can move.
    pub name: String,
    pub format: Format,
    pub stamp: Stamp,
    /// Since it was last written.
    pub age: Duration,
}

impl Found {
    pub fn new(path: PathBuf, name: String, format: Format, metadata: &Metadata) -> Self {
        let age = metadata.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        Self { path, name, format, stamp: Stamp::of(metadata), age }
    }
}

impl Pattern {
    pub fn new(path: &str, project: &Project, format: Option<Format>) -> Result<Self> {
        anyhow::ensure!(!path.contains("://"), "`path` must be on this machine, not a URL");
        glob::Pattern::new(path).with_context(|| format!("`{path}` is not a valid pattern"))?;
        let lake = project.path(project.lake_location());
        Ok(Self { written: path.into(), root: project.root.clone(), lake, format })
    }

    pub fn matches_nothing(&self) -> String {
        format!("no file matches `{}` yet", self.written)
    }

    pub fn list(&self) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        let literal = self.root.join(&self.written);
        if literal.exists() {
            self.add(literal, true, &mut found)?;
        } else {
            let root = PathBuf::from(glob::Pattern::escape(&self.root.to_string_lossy()));
            let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
            let literal_parts = Path::new(&self.written).components();
            let is_literal = |part: &Component| !part.as_os_str().to_string_lossy().contains('*');
            let base = self.root.join(literal_parts.take_while(is_literal).collect::<PathBuf>());
            for path in glob::glob_with(&root.join(&self.written).to_string_lossy(), options)? {
                let path = path?;
                let matched = path.strip_prefix(&base).unwrap_or(Path::new(""));
                let is_hidden = |part: &std::ffi::OsStr| {
                    let part = part.to_string_lossy();
                    is_passed_over(&part) && !self.written.split('/').any(|own| own == part)
                };
                if !matched.iter().any(is_hidden) && !path.starts_with(&self.lake) {
                    self.add(path, true, &mut found)?;
                }
            }
        }
        Ok(found)
    }

    /// A file that was not named, but lies in a folder that was, needs a known extension.
    fn add(&self, path: PathBuf, is_named: bool, found: &mut Vec<Found>) -> Result<()> {
        let cannot_read = || format!("cannot read {}", path.display());
        let metadata = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other.with_context(cannot_read)?,
        };
        if metadata.is_dir() && path != self.lake && (is_named || !path.is_symlink()) {
            for entry in path.read_dir().with_context(cannot_read)? {
                let entry = entry.with_context(cannot_read)?;
                if !is_passed_over(&entry.file_name().to_string_lossy()) {
                    self.add(entry.path(), false, found)?;
                }
            }
        } else if metadata.is_file() {
            let relative = path.strip_prefix(&self.root).unwrap_or(&path);
            let name = relative.to_string_lossy().into_owned();
            let format = self
                .format
                .or(format_of(&name))
                .or_else(|| is_named.then(|| format_of(family(&name)).unwrap_or(Format::Json)));
            found.extend(format.map(|format| Found::new(path, name, format, &metadata)));
        }
        Ok(())
    }
}

/// Hidden and unfinished files, Office's locks, and markers such as Spark's `_SUCCESS`.
fn is_passed_over(name: &str) -> bool {
    name.starts_with('.')
        || name.starts_with("~$")
        || (name.starts_with('_') && !name.contains('=') && format_of(name).is_none())
        || UNFINISHED.iter().any(|ending| name.ends_with(ending))
}

fn format_of(name: &str) -> Option<Format> {
    Some(match uncompressed(&name.to_lowercase()).rsplit_once('.')?.1 {
        "json" | "jsonl" | "ndjson" => Format::Json,
        "csv" | "tsv" | "psv" => Format::Csv,
        "parquet" | "parq" | "pq" => Format::Parquet,
        "avro" => Format::Avro,
        _ => return None,
    })
}

fn uncompressed(name: &str) -> &str {
    COMPRESSED.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

/// The name that a file had before it was rotated or compressed: `app.log` for `app.log.2.gz`.
pub(super) fn family(name: &str) -> &str {
    let plain = uncompressed(name);
    let base = plain.trim_end_matches(|it: char| it.is_ascii_digit() || ".-_".contains(it));
    let is_rotated = plain[base.len()..].starts_with(['.', '-'])
        && Path::new(base)
            .extension()
            .is_some_and(|it| it.as_encoded_bytes().iter().all(u8::is_ascii_alphabetic));
    if is_rotated { base } else { plain }
}

/// By name, with numbers by value, so that `part-10` follows `part-9`. A log comes after the files
/// that were rotated out of it, and those in the order that they were written.
pub(super) fn sort(files: &mut Vec<Found>) {
    let names: HashSet<String> = files.iter().map(|file| file.name.clone()).collect();
    files.sort_by_cached_key(|file| {
        let base = Some(family(&file.name)).filter(|base| names.contains(*base));
        let base = base.unwrap_or(&file.name);
        (
            natural_order(base),
            base.to_owned(),
            base == file.name,
            Reverse(file.age),
            file.name.clone(),
        )
    });
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.name.clone()));
}

/// The name with each run of digits led by its length.
fn natural_order(name: &str) -> Vec<u8> {
    let mut key = Vec::with_capacity(name.len() + 8);
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let zeros = run.iter().take_while(|byte| **byte == b'0').count();
        if run[0].is_ascii_digit() {
            key.extend([b'0', (run.len() - zeros) as u8]);
        }
        key.extend(&run[zeros..]);
    }
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_after_the_extension_is_a_rotation() {
        for name in ["d/app.log.1", "d/app.log.12.gz", "d/app.log-20240131", "d/app.log.2024-01-31"]
        {
            assert_eq!(family(name), "d/app.log");
        }
        for name in ["part-1", "d.e/part-1", "app-1.log", "app.log.bak", "a.mp3", "v1.2.3"] {
            assert_eq!(family(name), name);
        }
    }

    #[test]
    fn numbers_in_names_sort_by_value() {
        let mut names = ["p-10.csv", "p-9.csv", "p-009a.csv", "o-11.csv", "p-0.csv"];
        names.sort_by_key(|name| natural_order(name));
        assert_eq!(names, ["o-11.csv", "p-0.csv", "p-9.csv", "p-009a.csv", "p-10.csv"]);
    }
}
