//! How a command finds the process that runs its project.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::access::open_private;

/// What a running process leaves in `.lakefeed/`. It holds a lock on the file while it lives,
/// so a file left by a kill misleads nobody.
#[derive(Serialize, Deserialize)]
pub struct RunningProcess {
    pub pid: u32,
    /// A loopback port of its own, which is there whatever `listen` and `tls` say.
    pub url: String,
    /// Good for that port and this process only.
    pub token: String,
}

#[derive(Debug, thiserror::Error)]
#[error("process {0} is already running this project, and a lake has one writer")]
pub struct AlreadyRunning(u32);

impl RunningProcess {
    pub fn find(root: &Path, env: Option<&str>) -> Option<Self> {
        let file = File::open(path(root, env)).ok()?;
        let is_held = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        is_held.then(|| serde_json::from_reader(file).ok())?
    }

    /// The announcement lasts as long as the returned file is open.
    pub(crate) async fn announce(&self, root: &Path, env: Option<&str>) -> Result<File> {
        let file = open_private(&path(root, env))?;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => {
                    return Err(error).context("cannot lock .lakefeed");
                }
                Err(TryLockError::WouldBlock) => {}
            }
            if let Some(Self { pid, .. }) = Self::find(root, env) {
                bail!(AlreadyRunning(pid));
            }
            // A command is looking at the file just now.
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        file.set_len(0)?;
        std::io::Write::write_all(&mut &file, &serde_json::to_vec(self)?)?;
        Ok(file)
    }
}

fn path(root: &Path, env: Option<&str>) -> PathBuf {
    let name = env.map_or("process".into(), |env| format!("process.{env}"));
    root.join(".lakefeed").join(name)
}
