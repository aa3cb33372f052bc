//! Keeping a second writer out while the first is alive.
//!
//! Put-if-absent is what keeps a lake safe. A claim only stops a newcomer from displacing a writer
//! that is doing well.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::disk::STAGING_FOLDER;
use crate::lake::{Lake, LakeError};

const LEASE_PATH: &str = "writer.json";
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LEASE_LENGTH: Duration = Duration::from_secs(10);

pub(crate) enum Claim {
    /// On a disk, a lock that ends with the process.
    Lock { _file: File },
    /// In a bucket, an object that is renewed.
    Lease { displaces: bool, renewal: Option<(Sender<()>, JoinHandle<()>)> },
}

#[derive(Serialize, Deserialize)]
struct Lease {
    holder: Uuid,
    until: DateTime<Utc>,
}

impl Claim {
    pub(crate) fn take(lake: &Lake) -> Result<Self> {
        match &lake.location().folder {
            Some(folder) => lock(folder),
            None => lease(lake.clone()),
        }
    }

    /// Whether no other writer can start, however long this one stalls.
    pub(crate) fn is_exclusive(&self) -> bool {
        matches!(self, Self::Lock { .. })
    }

    /// Whether an earlier writer might only be stalled.
    pub(crate) fn displaces_a_writer(&self) -> bool {
        matches!(self, Self::Lease { displaces: true, .. })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Self::Lease { renewal, .. } = self
            && let Some((stop, thread)) = renewal.take()
        {
            drop(stop);
            thread.join().ok();
        }
    }
}

fn lock(folder: &Path) -> Result<Claim> {
    let path = folder.join("writer.lock");
    let context = || format!("cannot lock {}", path.display());
    let file = File::create(&path).with_context(context)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(LakeError::Busy(folder.display().to_string())),
        locked => locked.with_context(context)?,
    }
    // Holds only what a killed writer had not finished.
    std::fs::remove_dir_all(folder.join(STAGING_FOLDER)).ok();
    Ok(Claim::Lock { _file: file })
}

fn read_lease(lake: &Lake) -> Result<Option<Lease>> {
    let bytes = lake.location().try_get(LEASE_PATH)?;
    Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

fn lease(lake: Lake) -> Result<Claim> {
    let (location, holder) = (lake.location().clone(), Uuid::new_v4());
    let earlier = read_lease(&lake)?;
    let busy = || LakeError::Busy(location.url.clone());
    ensure!(earlier.as_ref().is_none_or(|lease| lease.until <= lake.clock().now()), busy());
    let renewed = move |lake: &Lake| {
        serde_json::to_vec(&Lease { holder, until: lake.clock().now() + LEASE_LENGTH })
    };
    match earlier {
        Some(_) => location.put(LEASE_PATH, renewed(&lake)?.into())?,
        None => ensure!(location.create(LEASE_PATH, &renewed(&lake)?.into())?, busy()),
    }

    let (stop, stopped) = channel();
    let thread = std::thread::Builder::new().name("lake-lease".into()).spawn(move || {
        let step = |is_last: bool| {
            if read_lease(&lake)?.is_none_or(|lease| lease.holder != holder) {
                return Ok(());
            }
            match is_last {
                true => lake.location().delete(vec![LEASE_PATH.into()]),
                false => lake.location().put(LEASE_PATH, renewed(&lake)?.into()),
            }
        };
        while stopped.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
            step(false).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        step(true).ok();
    })?;
    let claim = Claim::Lease { displaces: earlier.is_some(), renewal: Some((stop, thread)) };

    let probe = format!("{STAGING_FOLDER}/{holder}");
    let honoured =
        location.create(&probe, &"first".into())? && !location.create(&probe, &"second".into())?;
    location.delete(vec![probe.into()])?;
    ensure!(
        honoured,
        "the store at {} ignores put-if-absent, so two writers could overwrite each other\n\
         hint: use a store that honours If-None-Match",
        location.url
    );
    Ok(claim)
}
