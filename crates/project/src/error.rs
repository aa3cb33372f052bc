use std::fmt;
use std::path::PathBuf;

/// A place in one of the project's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// Relative to the project's folder.
    pub file: PathBuf,
    /// Counted from 1.
    pub line: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

/// A mistake in the project, which a person must mend.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct ProjectError {
    pub place: Place,
    pub message: String,
}

impl ProjectError {
    pub fn new(file: impl Into<PathBuf>, line: Option<usize>, message: impl fmt::Display) -> Self {
        Self { place: Place { file: file.into(), line }, message: message.to_string() }
    }
}
