use std::path::{Path, PathBuf};

use crate::{BrokenModel, Model, Settings};

/// A project's folder, as it was when read.
#[derive(Clone, Debug)]
pub struct Project {
    /// Absolute.
    pub root: PathBuf,
    /// The name given to `--env`.
    pub env: Option<String>,
    pub settings: Settings,
    /// In order of name.
    pub models: Vec<Model>,
    pub broken_models: Vec<BrokenModel>,
}

impl Project {
    /// Resolves a path from the settings.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    /// The lake's URL, or its absolute folder.
    pub fn lake_location(&self) -> String {
        let lake = &self.settings.lake;
        if lake.contains("://") { lake.clone() } else { self.path(lake).display().to_string() }
    }

    /// Holds what belongs to this machine rather than to the lake.
    pub fn local_dir(&self) -> PathBuf {
        self.root.join(".lakefeed")
    }

    /// Safe to delete while nothing runs.
    pub fn cache_dir(&self) -> PathBuf {
        self.local_dir().join("cache")
    }
}
