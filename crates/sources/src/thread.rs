use anyhow::{Context, Result};
use tokio::sync::oneshot;

/// Starts blocking work at once. Not on the runtime's pool, whose shutdown would wait for a call to
/// a server that is gone.
pub fn on_thread<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (reply, result) = oneshot::channel();
    let thread = std::thread::Builder::new().name(name.into());
    let spawned = thread.spawn(move || drop(reply.send(work())));
    async move {
        spawned?;
        result.await.with_context(|| format!("the source's thread `{name}` has failed"))
    }
}
