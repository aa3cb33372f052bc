//! Tokens, and what each may do.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use lakefeed_project::{Project, Secret, Variables, matches_pattern};
use subtle::ConstantTimeEq;

pub const TOKEN_VARIABLE: &str = "LAKEFEED_TOKEN";
const TOKEN_FILE: &str = ".lakefeed/token";

#[derive(Debug)]
pub(crate) enum Rights {
    All,
    /// Patterns of sources and of tables.
    Limited {
        ingest: Vec<String>,
        read: Vec<String>,
    },
}

impl Rights {
    pub fn may_ingest(&self, source: &str) -> bool {
        match self {
            Self::All => true,
            Self::Limited { ingest, .. } => ingest.iter().any(|p| matches_pattern(p, source)),
        }
    }

    pub fn may_read(&self, table: &str) -> bool {
        self.readable().is_none_or(|read| read.iter().any(|p| matches_pattern(p, table)))
    }

    /// The patterns of the tables that may be read, or `None` for every table.
    pub fn readable(&self) -> Option<Vec<String>> {
        match self {
            Self::All => None,
            Self::Limited { read, .. } => Some(read.clone()),
        }
    }

    pub fn may_query(&self) -> bool {
        !matches!(self, Self::Limited { read, .. } if read.is_empty())
    }
}

/// The tokens that one port accepts.
pub(crate) struct Tokens(pub Vec<(Secret, Arc<Rights>)>);

impl Tokens {
    pub fn only(token: Secret) -> Self {
        Self(vec![(token, Arc::new(Rights::All))])
    }

    /// The main token, generated if there is none yet, and those of the settings.
    pub fn of(project: &Project) -> Result<Self> {
        let mut tokens = Self::only(match stored_token(&project.root)? {
            Some(token) => token,
            None => {
                let token = random_token();
                let mut file = open_private(&project.path(TOKEN_FILE))?;
                file.write_all(token.expose().as_bytes())?;
                tracing::info!("generated a token in {TOKEN_FILE}");
                token
            }
        });
        tokens.0.extend(project.settings.tokens.iter().map(|entry| {
            let rights = Rights::Limited { ingest: entry.ingest.clone(), read: entry.read.clone() };
            (entry.token.clone(), Arc::new(rights))
        }));
        Ok(tokens)
    }

    pub fn rights(&self, offered: &str) -> Option<Arc<Rights>> {
        let is_offered =
            |token: &Secret| token.expose().as_bytes().ct_eq(offered.as_bytes()).into();
        self.0.iter().find(|(token, _)| is_offered(token)).map(|(_, rights)| rights.clone())
    }
}

/// The main token of the project in `root`: from the environment or `.env`, else the generated one.
pub fn stored_token(root: &Path) -> Result<Option<Secret>> {
    let filled = |text: String| (!text.trim().is_empty()).then(|| Secret::from(text.trim()));
    if let Some(token) = Variables::load(root)?.get(TOKEN_VARIABLE).and_then(filled) {
        return Ok(Some(token));
    }
    match fs::read_to_string(root.join(TOKEN_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(filled(read.with_context(|| format!("cannot read {TOKEN_FILE}"))?)),
    }
}

pub(crate) fn random_token() -> Secret {
    uuid::Uuid::new_v4().simple().to_string().into()
}

/// Opens a file for writing without emptying it. A new one is for this user's eyes only.
pub(crate) fn open_private(path: &Path) -> Result<File> {
    let open = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
    };
    open().with_context(|| format!("cannot write {}", path.display()))
}
