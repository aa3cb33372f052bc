//! The process's allocator.

use std::ffi::{c_int, c_long};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay`, for which the crate has no name.
const PURGE_DELAY: c_int = 15;
const PURGE_DELAY_MS: c_long = 10_000;

unsafe extern "C" {
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// By default freed memory goes back to the system within a second, and the next tick or query
/// pays for the kernel to clear it again.
pub fn keep_freed_memory() {
    mi_option_set(PURGE_DELAY, PURGE_DELAY_MS);
}

#[cfg(test)]
mod tests {
    use super::*;

    unsafe extern "C" {
        safe fn mi_option_get(option: c_int) -> c_long;
    }

    /// Another version of mimalloc may number its options differently.
    #[test]
    fn the_option_has_the_default_of_the_purge_delay() {
        assert_eq!(mi_option_get(PURGE_DELAY), 1000);
    }
}
