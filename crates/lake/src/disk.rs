//! A folder as an object store whose puts survive a power cut.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path as DiskPath, PathBuf};

use async_trait::async_trait;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use crate::log::LOG_FOLDER;

/// Larger log objects leave the page cache once they are durable.
const CACHED_LOG_BYTES: usize = 1 << 20;
/// Where objects are written before they get their name.
pub(crate) const STAGING_FOLDER: &str = "staging";

#[derive(Debug)]
pub(crate) struct Disk {
    root: PathBuf,
    files: LocalFileSystem,
}

impl Disk {
    pub(crate) fn new(root: PathBuf) -> Result<Self> {
        Ok(Self { files: LocalFileSystem::new_with_prefix(&root)?, root })
    }
}

fn sync_folder(folder: &DiskPath) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

pub(crate) fn create_folder(folder: &DiskPath) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    fs::create_dir_all(folder)?;
    sync_folder(parent)
}

/// False if the name is taken.
fn put(
    root: &DiskPath,
    target: &DiskPath,
    payload: &PutPayload,
    mode: &PutMode,
) -> io::Result<bool> {
    let (staging, folder) = (root.join(STAGING_FOLDER), target.parent().unwrap_or(root));
    create_folder(&staging)?;
    create_folder(folder)?;
    let mut file = tempfile::Builder::new().make_in(staging, |path| File::create_new(path))?;
    payload.iter().try_for_each(|bytes| file.write_all(bytes))?;
    file.as_file().sync_all()?;
    // The writer has these rows in memory, and the next commit is quicker on pages that were used.
    #[cfg(target_os = "linux")]
    if folder.ends_with(LOG_FOLDER) && payload.content_length() > CACHED_LOG_BYTES {
        use std::os::fd::AsRawFd;
        // SAFETY: the descriptor is open, and advice changes no data.
        unsafe { libc::posix_fadvise(file.as_file().as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
    let named = match mode {
        PutMode::Overwrite => file.persist(target),
        _ => file.persist_noclobber(target),
    };
    // Also after a conflict: the name may be from our own attempt that failed at this step.
    sync_folder(folder)?;
    match named {
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(false),
        named => Ok(named.map(|_| true)?),
    }
}

#[async_trait]
impl ObjectStore for Disk {
    async fn put_opts(
        &self,
        path: &Path,
        bytes: PutPayload,
        opts: PutOptions,
    ) -> Result<PutResult> {
        let (root, target) = (self.root.clone(), self.root.join(path.as_ref()));
        match tokio::task::spawn_blocking(move || put(&root, &target, &bytes, &opts.mode)).await? {
            Ok(true) => Ok(PutResult { e_tag: None, version: None }),
            Ok(false) => {
                Err(Error::AlreadyExists { path: path.to_string(), source: "taken".into() })
            }
            Err(error) => Err(Error::Generic { store: "disk", source: error.into() }),
        }
    }

    async fn put_multipart_opts(
        &self,
        _path: &Path,
        _opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(Error::NotSupported { source: "a multipart upload would not be synced".into() })
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.files.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        // A killed writer may have named an object without syncing, and what is shown must last.
        // This fails on a missing folder or a read-only copy, where nothing is at stake.
        sync_folder(&self.root.join(prefix.map_or("", Path::as_ref))).ok();
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.files.copy_opts(from, to, options).await
    }
}

impl std::fmt::Display for Disk {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.root.display().fmt(formatter)
    }
}
