//! Turns the SIGBUS of a write to a mapping into an error.
//!
//! Space is allocated before it is written to, but copy-on-write storage needs new space whenever a
//! page that was written back is touched again. If it has none, the kernel can only raise SIGBUS.
//! The handler then puts a private copy in place of that page, so that the write can finish, and
//! the writer learns that its bytes never reached the file.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::{mem, ptr};

use super::mapping::system_page_bytes;

/// The addresses that a thread is writing to, and whether that has faulted.
struct CurrentWrite {
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
}

thread_local! {
    // It is constant and has no destructor, so a signal handler may use it.
    static CURRENT_WRITE: CurrentWrite = const {
        CurrentWrite {
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
            has_faulted: AtomicBool::new(false),
        }
    };
}

/// The previous SIGBUS action, and the page size, which a signal handler cannot safely query.
static INSTALLED: OnceLock<(libc::sigaction, usize)> = OnceLock::new();

/// Installs the handler, once for the process.
pub(super) fn install() {
    INSTALLED.get_or_init(|| {
        // SAFETY: All zeros are a valid `sigaction`, with an empty mask. Both pointers are to live
        // values, and `handle` has the signature that `SA_SIGINFO` asks for.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            let result = libc::sigaction(libc::SIGBUS, &raw const action, &raw mut previous);
            assert_eq!(result, 0, "SIGBUS can be caught");
            (previous, system_page_bytes())
        }
    });
}

/// Lets `fill` write to `target`, which is part of a mapping. Also returns whether some of what it
/// wrote is in memory only.
#[inline]
pub(super) fn catch<T>(target: &mut [u8], fill: impl FnOnce(&mut [u8]) -> T) -> (T, bool) {
    struct EndOfWrite;
    impl Drop for EndOfWrite {
        #[inline]
        fn drop(&mut self) {
            compiler_fence(SeqCst);
            CURRENT_WRITE.with(|write| write.len.store(0, Relaxed));
        }
    }

    CURRENT_WRITE.with(|write| {
        write.start.store(target.as_ptr().addr(), Relaxed);
        write.len.store(target.len(), Relaxed);
        write.has_faulted.store(false, Relaxed);
    });
    let guard = EndOfWrite;
    compiler_fence(SeqCst);
    let result = fill(target);
    drop(guard);
    (result, CURRENT_WRITE.with(|write| write.has_faulted.load(Relaxed)))
}

extern "C" fn handle(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let Some((previous, page_bytes)) = INSTALLED.get() else { return };
    // SAFETY: With `SA_SIGINFO` the kernel passes a valid `siginfo_t`. Its address is only compared
    // unless the code says that it is one.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr()) };
    let is_handled = CURRENT_WRITE.with(|write| {
        let at = address.addr().wrapping_sub(write.start.load(Relaxed));
        let is_ours = code == libc::BUS_ADRERR && at < write.len.load(Relaxed);
        write.has_faulted.store(is_ours, Relaxed);
        let page = address.map_addr(|address| address - address % page_bytes);
        // SAFETY: The page is part of the mapping that `catch` was given, and its only writer is
        // this thread.
        is_ours && unsafe { make_private(page, *page_bytes) }
    });
    if !is_handled {
        // SAFETY: `previous` is what `sigaction` returned. The access now faults again, and ends
        // the process as it would have without this handler.
        unsafe { libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()) };
    }
}

/// Replaces a page with anonymous memory that holds the same bytes. Returns whether it could.
///
/// # Safety
///
/// The page must be mapped, and no other thread may write to it.
unsafe fn make_private(page: *mut c_void, bytes: usize) -> bool {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: Both calls are plain system calls, so a handler may make them. The copy is new and as
    // long as the page. `mremap` swaps it in at once, so other threads read the same bytes
    // throughout. A page that cannot even be read faults in here, which ends the process.
    unsafe {
        let copy =
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0);
        if copy == libc::MAP_FAILED {
            return false;
        }
        ptr::copy_nonoverlapping(page.cast::<u8>(), copy.cast::<u8>(), bytes);
        libc::mremap(copy, bytes, bytes, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, page) == page
    }
}
