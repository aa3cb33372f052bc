//! Spreading one step's work over the cores.

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use crate::Session;

/// For fewer rows than this a thread costs more than it saves.
const PARALLEL_ROWS: usize = 16 << 10;

pub(super) fn threads_for(session: &Session, rows: usize) -> usize {
    (2 * rows / PARALLEL_ROWS).clamp(1, session.cores())
}

/// Returns the results in the order of the items, and stops at the first error.
///
/// It uses plain threads, because sinks hold locks while the lake works on the rayon pool.
pub(super) fn map<T: Send, U: Send>(
    threads: usize,
    items: Vec<T>,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let helpers = threads.min(items.len()).saturating_sub(1);
    let queue = Mutex::new(items.into_iter().enumerate());
    let worker = || -> Result<Vec<(usize, U)>> {
        let results =
            std::iter::from_fn(|| queue.lock().next()).map(|(at, item)| Ok((at, work(item)?)));
        results.collect::<Result<_>>().inspect_err(|_| queue.lock().by_ref().for_each(drop))
    };
    std::thread::scope(|scope| {
        let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(worker)).collect();
        let mut results = worker()?;
        for helper in helpers {
            results.extend(helper.join().map_err(|_| anyhow!("a model's thread panicked"))??);
        }
        results.sort_by_key(|(at, _)| *at);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    })
}
