use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use lakefeed_lake::{Clock, Location, ManualClock, SystemClock};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::Fixture;
use super::script::{MODELS, SETTINGS, Script};
use super::snapshots::assert_whole;
use crate::{Engine, Outcome, Report, Run, Setup};

/// Fails every write from one on, as if the machine had lost its storage.
#[derive(Debug)]
struct Failing {
    store: Arc<dyn ObjectStore>,
    writes: AtomicUsize,
    from: usize,
    /// The first write that fails is stored all the same, and only its reply is lost.
    lands: bool,
}

#[async_trait]
impl ObjectStore for Failing {
    async fn put_opts(
        &self,
        path: &Path,
        bytes: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let write = self.writes.fetch_add(1, Ordering::SeqCst);
        if write < self.from {
            return self.store.put_opts(path, bytes, options).await;
        }
        if write == self.from && self.lands {
            self.store.put_opts(path, bytes, options).await?;
        }
        Err(Error::Generic { store: "failing", source: "the storage is gone".into() })
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(Error::NotSupported { source: "it would not be counted".into() })
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.store.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(Error::NotSupported { source: "it would not be counted".into() })
    }
}

impl fmt::Display for Failing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a failing store")
    }
}

async fn run_once(setup: Setup) -> Report {
    match Engine::start(setup, Run { once: true, ..Run::default() }).await {
        Ok(engine) => engine.wait().await,
        Err(error) => error.into(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_of_any_write_loses_nothing_and_doubles_nothing() {
    const LENGTH: usize = 4;
    let mut random = fastrand::Rng::with_seed(7);
    let mut failed_runs = 0;
    for from in 0.. {
        let (fixture, script) =
            (Fixture::new(SETTINGS, &MODELS[..2]), Script::new(random.u64(..), LENGTH));
        let store = fixture.location.store.clone();
        let failing =
            Arc::new(Failing { store, writes: AtomicUsize::new(0), from, lands: random.bool() });
        let location = Some(Location { store: failing.clone(), ..fixture.location.clone() });
        let report = run_once(Setup { location, ..fixture.setup(Some(script.clone())) }).await;
        let has_failed = failing.writes.load(Ordering::SeqCst) > from;
        assert!(has_failed || report.outcome == Outcome::Done, "write {from}: {report:?}");
        failed_runs += usize::from(report.outcome == Outcome::Failed);

        let acknowledged = script.acknowledged.load(Ordering::SeqCst);
        if acknowledged > 0 {
            let engine = Engine::open(fixture.setup(None)).await.unwrap();
            assert!(Script::position(&engine.snapshot()) >= acknowledged, "write {from}");
            assert_whole(&engine, &script, engine.snapshot().number()).await;
        }

        // By then the failed writer's lease has run out.
        let clock = Arc::new(ManualClock::new(SystemClock.now() + Duration::from_secs(60)));
        let report = run_once(Setup { clock, ..fixture.setup(Some(script.clone())) }).await;
        assert_eq!(report.outcome, Outcome::Done, "after write {from}: {report:?}");
        let engine = Engine::open(fixture.setup(None)).await.unwrap();
        let head = engine.snapshot();
        assert_eq!((Script::position(&head), head.tail_bytes()), (LENGTH, 0));
        assert!(head.table(MODELS[1].0).is_some());
        assert_eq!(assert_whole(&engine, &script, head.number()).await, 0);
        engine.lake().verify_files(&[]).unwrap();
        if !has_failed {
            assert!(failed_runs > 3 * LENGTH, "the flush's writes are among those that were tried");
            break;
        }
    }
}
