//! The process's heap.

/// Gives free pages back. glibc has an arena for each thread, and what is free in one is of no use to another.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called wherever `free` may.
    unsafe {
        libc::malloc_trim(0)
    };
}
