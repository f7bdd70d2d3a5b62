//! Tunes the C library's allocator for threads that must never pause.

#![allow(unsafe_code)]

/// Has glibc merge each small block when it is freed. By default it collects them, and then merges
/// all in one later allocation, which after a million blocks takes tens of milliseconds.
pub fn merge_freed_memory_at_once() {
    // SAFETY: The call takes no pointer, and the allocator locks itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MXFAST, 0);
    }
}
