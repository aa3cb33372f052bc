//! A store that fails on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::*;

/// One process's view of a store.
#[derive(Debug)]
pub struct Faulty {
    store: Arc<dyn ObjectStore>,
    /// Once it is used up the power is off, and every write fails.
    pub writes_left: Arc<AtomicI64>,
    /// The write at which the power goes still lands.
    pub last_write_lands: AtomicBool,
    /// The next write lands, and reports a failure.
    pub loses_reply: AtomicBool,
    pub ignores_conditions: AtomicBool,
}

impl Faulty {
    pub fn over(store: Arc<dyn ObjectStore>) -> Arc<Self> {
        Arc::new(Self {
            store,
            writes_left: Arc::new(AtomicI64::new(i64::MAX)),
            last_write_lands: false.into(),
            loses_reply: false.into(),
            ignores_conditions: false.into(),
        })
    }
}

fn fault() -> Error {
    Error::Generic { store: "faulty", source: "injected".into() }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(
        &self,
        path: &Path,
        bytes: PutPayload,
        mut opts: PutOptions,
    ) -> Result<PutResult> {
        if self.ignores_conditions.load(SeqCst) {
            opts.mode = PutMode::Overwrite;
        }
        let left = self.writes_left.fetch_sub(1, SeqCst);
        if left < 0 || left == 0 && !self.last_write_lands.load(SeqCst) {
            return Err(fault());
        }
        let outcome = self.store.put_opts(path, bytes, opts).await;
        if left == 0 || self.loses_reply.swap(false, SeqCst) { Err(fault()) } else { outcome }
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(path, opts).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.store.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let left = self.writes_left.clone();
        let allowed = move |path| {
            std::future::ready(if left.fetch_sub(1, SeqCst) > 0 { Ok(path) } else { Err(fault()) })
        };
        self.store.delete_stream(paths.and_then(allowed).boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await
    }
}

impl std::fmt::Display for Faulty {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("faulty")
    }
}
