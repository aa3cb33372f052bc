//! Threads for blocking work. Unlike a runtime's, they do not keep a stopping process alive.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use tokio::sync::oneshot;

/// The query planner recurses deeply.
const STACK_BYTES: usize = 16 << 20;

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES);
    builder.spawn(work).context("cannot start a thread")
}

/// Awaits blocking work.
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (reply, result) = oneshot::channel();
    spawn("command", move || drop(reply.send(catching(work))))?;
    result.await??
}

/// Turns a panic into an error, so that a bug stops only the work that met it.
pub(crate) fn catching<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        anyhow!("a bug in Lakefeed: {}", text.unwrap_or("a thread panicked"))
    })
}
