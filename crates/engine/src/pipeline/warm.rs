//! Touches the memory that the next tick will need while this one waits for the disk.
//!
//! The tail and the indexes grow with each tick, and the first touch of a page costs more than
//! filling it, above all in a virtual machine. This moves that cost to a core that is idle.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};

/// Just under the stretch that the allocator gives to blocks of one size at a time.
const BLOCK_BYTES: usize = 30 << 20;
const PAGE_BYTES: usize = 4096;
/// Smaller ticks live on memory that earlier ones freed.
const LARGE_TICK_BYTES: usize = 1 << 20;

static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// After a tick that added `added_bytes`, leaves up to `most_bytes` of touched memory free.
pub(super) fn warm_memory(added_bytes: usize, most_bytes: usize) {
    if added_bytes < LARGE_TICK_BYTES || IS_RUNNING.swap(true, Ordering::Relaxed) {
        return;
    }
    rayon::spawn(move || {
        let touched = |_| {
            let mut block = Vec::<u8>::with_capacity(BLOCK_BYTES);
            block
                .spare_capacity_mut()
                .iter_mut()
                .step_by(PAGE_BYTES)
                .for_each(|byte| _ = byte.write(0));
            block
        };
        drop(black_box((0..most_bytes / BLOCK_BYTES).map(touched).collect::<Vec<_>>()));
        IS_RUNNING.store(false, Ordering::Relaxed);
    });
}
