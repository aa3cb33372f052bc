//! A real folder that can lose what was not synced, as in a power cut.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use lakefeed_lake::Durability;
use parking_lot::Mutex;

/// The bytes of a file as of its last sync.
type Content = Arc<Vec<u8>>;

#[derive(Clone, Debug)]
enum Entry {
    Folder,
    File(Content),
}

type Names = BTreeMap<OsString, Entry>;

#[derive(Debug, Default)]
struct Synced {
    /// By inode and time of last change, since inodes are used again.
    files: HashMap<(u64, i64, i64), Content>,
    folders: HashMap<PathBuf, Names>,
}

#[derive(Debug)]
pub struct VolatileDisk {
    root: PathBuf,
    synced: Mutex<Synced>,
    /// Once it is used up the power is off.
    pub syncs_left: AtomicI64,
}

fn identity(metadata: &fs::Metadata) -> (u64, i64, i64) {
    (metadata.ino(), metadata.mtime(), metadata.mtime_nsec())
}

impl Synced {
    /// What a folder holds now. A file that was never synced is empty.
    fn present(&self, folder: &Path) -> Names {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            let content = self.files.get(&identity(&metadata)).cloned().unwrap_or_default();
            let kind = if metadata.is_dir() { Entry::Folder } else { Entry::File(content) };
            Some((entry.file_name(), kind))
        });
        names.collect()
    }

    /// Each name is as it was synced or, by chance, as it is now.
    fn survivors(&self, folder: &Path, rng: &mut fastrand::Rng, out: &mut Vec<(PathBuf, Entry)>) {
        let (then, now) =
            (self.folders.get(folder).cloned().unwrap_or_default(), self.present(folder));
        for name in then.keys().chain(now.keys()).collect::<BTreeSet<_>>() {
            let Some(entry) = [&then, &now][rng.usize(..2)].get(name) else { continue };
            out.push((folder.join(name), entry.clone()));
            if matches!(entry, Entry::Folder) {
                self.survivors(&folder.join(name), rng, out);
            }
        }
    }

    fn note(&mut self, path: &Path) -> io::Result<()> {
        let metadata = path.metadata()?;
        if metadata.is_dir() {
            self.folders.insert(path.into(), self.present(path));
        } else {
            self.files.insert(identity(&metadata), Arc::new(fs::read(path)?));
        }
        Ok(())
    }
}

impl Durability for VolatileDisk {
    fn sync(&self, _opened: &File, path: &Path) -> io::Result<()> {
        if self.syncs_left.fetch_sub(1, SeqCst) <= 0 {
            return Err(io::Error::other("injected power cut"));
        }
        self.synced.lock().note(path)
    }
}

impl VolatileDisk {
    pub fn new(root: &Path) -> Arc<Self> {
        Arc::new(Self { root: root.into(), synced: Mutex::default(), syncs_left: i64::MAX.into() })
    }

    /// Leaves the folder as the machine would find it when the power is back.
    pub fn restart(&self, rng: &mut fastrand::Rng) {
        let (mut synced, mut survivors) = (self.synced.lock(), Vec::new());
        std::mem::take(&mut *synced).survivors(&self.root, rng, &mut survivors);
        fs::remove_dir_all(&self.root).unwrap();
        survivors.insert(0, (self.root.clone(), Entry::Folder));
        for (path, entry) in &survivors {
            match entry {
                Entry::Folder => fs::create_dir(path).unwrap(),
                Entry::File(content) => fs::write(path, &**content).unwrap(),
            }
        }
        survivors.iter().rev().for_each(|(path, _)| synced.note(path).unwrap());
        self.syncs_left.store(i64::MAX, SeqCst);
    }
}
