//! Memory that one thread appends to while others read what it has published.
//!
//! Two boundaries divide a mapping. Below `published` the bytes never change and anyone may read them.
//! From there to `backed` they belong to the one [`Appender`]. Beyond `backed` there is no file, and
//! a touch would raise SIGBUS.
//!
//! All of this assumes that no other process changes the files, which the directory lock ensures
//! among brokers.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{io, slice};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};

use super::sigbus;

pub(super) fn system_page_bytes() -> usize {
    // SAFETY: The call takes no pointer and changes nothing.
    let bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    bytes.try_into().expect("Linux knows its page size")
}

#[derive(Clone)]
pub(crate) struct Mapping(Arc<Shared>);

struct Shared {
    raw: MmapRaw,
    published: AtomicUsize,
    backed: AtomicUsize,
    is_file: bool,
    has_appender: AtomicBool,
    /// Some bytes are in memory only, because the file system refused their page.
    has_faulted: AtomicBool,
}

impl Mapping {
    /// Takes a shared mapping of a file that is `len` bytes long.
    pub(super) fn of_file(raw: MmapRaw, len: usize) -> Self {
        assert!(len <= raw.len());
        Self::new(raw, len, true)
    }

    /// Reserves addresses for memory that no file backs.
    pub(super) fn anonymous(capacity: usize) -> io::Result<Self> {
        let memory = MmapOptions::new().len(capacity).no_reserve_swap().map_anon()?;
        Ok(Self::new(memory.into(), 0, false))
    }

    fn new(raw: MmapRaw, len: usize, is_file: bool) -> Self {
        let (published, backed) = (len.into(), len.into());
        let (has_appender, has_faulted) = Default::default();
        Self(Arc::new(Shared { raw, published, backed, is_file, has_appender, has_faulted }))
    }

    pub(super) fn raw(&self) -> &MmapRaw {
        &self.0.raw
    }

    /// Takes the page faults of a newly allocated range here, as errors, so that the shard does not
    /// take them later, as SIGBUS.
    pub(super) fn populate(&self, range: Range<usize>) -> io::Result<()> {
        match self.0.raw.advise_range(Advice::PopulateWrite, range.start, range.len()) {
            // Linux before 5.14 does not know this advice. The range is reserved all the same.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            // A write would have raised SIGBUS: the file system reserved less than it needs.
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                return Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
            result => result?,
        }
        self.set_backed(range.end);
        Ok(())
    }

    /// Records that the file now reaches `len`.
    pub(super) fn set_backed(&self, len: usize) {
        assert!(len <= self.capacity());
        self.0.backed.fetch_max(len, Ordering::Release);
    }

    pub(crate) fn backed(&self) -> usize {
        self.0.backed.load(Ordering::Acquire)
    }

    pub(crate) fn capacity(&self) -> usize {
        self.0.raw.len()
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        let len = self.0.published.load(Ordering::Acquire);
        // SAFETY: The range is mapped and backed, and nothing writes below `published`. The acquire
        // pairs with the release in `Appender::publish`, so what was written there is visible.
        unsafe { slice::from_raw_parts(self.0.raw.as_ptr(), len) }
    }

    /// Fails if some of what was written is not in the file, so that no sync can put it on disk.
    pub(crate) fn check(&self) -> io::Result<()> {
        if self.0.has_faulted.load(Ordering::Acquire) {
            return Err(io::Error::other(
                "the file system refused a write to allocated room, as copy-on-write storage does when it is full",
            ));
        }
        Ok(())
    }

    /// Drops the bytes from `len` on, before the file is truncated there.
    pub(crate) fn shorten(&mut self, len: usize) {
        let shared = Arc::get_mut(&mut self.0).expect("a mapping is shortened before it is shared");
        for boundary in [&mut shared.published, &mut shared.backed] {
            *boundary.get_mut() = len.min(*boundary.get_mut());
        }
    }

    /// Once a segment is full it is only read. Read-ahead then helps again, and the room that was kept
    /// ahead of its end is not needed.
    pub(crate) fn on_sealed(&self) {
        assert!(!self.0.has_appender.load(Ordering::Acquire), "the appender is dropped first");
        // Both are advice only: the published bytes are the same either way.
        let _ = self.0.raw.advise(Advice::Normal);
        let unused = self.bytes().len().next_multiple_of(system_page_bytes());
        if let Some(len @ 1..) = self.capacity().checked_sub(unused) {
            // SAFETY: The range lies beyond `published`, and no appender is left to refer to it.
            let _ = unsafe {
                self.0.raw.unchecked_advise_range(UncheckedAdvice::DontNeed, unused, len)
            };
        }
    }

    /// Takes a file's pages out of the page tables. The next touch of each maps it again.
    pub(super) fn unmap_file_pages(&self) -> io::Result<()> {
        assert!(self.0.is_file && !self.0.has_appender.load(Ordering::Acquire));
        self.check()?;
        // SAFETY: Every page is a shared one of the file, so it comes back with the same bytes. Only a
        // fault of the appender would have swapped in a private page, and there has been none.
        unsafe { self.0.raw.unchecked_advise(UncheckedAdvice::DontNeed) }
    }
}

/// The sole right to write to a mapping.
pub(crate) struct Appender(Mapping);

impl Appender {
    /// Takes a mapping fresh from `Disk::create`.
    pub(crate) fn new(mut mapping: Mapping) -> Self {
        assert!(Arc::get_mut(&mut mapping.0).is_some(), "a mapping has one appender");
        assert_eq!(mapping.backed(), 0, "only a created mapping is writable");
        mapping.0.has_appender.store(true, Ordering::Relaxed);
        Self(mapping)
    }

    pub(crate) fn mapping(&self) -> &Mapping {
        &self.0
    }

    pub(crate) fn len(&self) -> usize {
        self.0.0.published.load(Ordering::Relaxed)
    }

    /// How much can be appended before the file has to grow.
    pub(crate) fn free_bytes(&self) -> usize {
        self.0.backed() - self.len()
    }

    /// Hands `fill` the free space to write into. [`Mapping::check`] then says whether the file took it.
    pub(crate) fn write<T>(&mut self, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let (result, has_faulted) = sigbus::catch(self.unpublished(), fill);
        if has_faulted {
            self.0.0.has_faulted.store(true, Ordering::Release);
        }
        result
    }

    fn unpublished(&mut self) -> &mut [u8] {
        // SAFETY: The range is mapped for writing and backed. Readers stay below `published`, which
        // only this appender moves, and it cannot while the slice borrows it.
        unsafe {
            slice::from_raw_parts_mut(self.0.0.raw.as_mut_ptr().add(self.len()), self.free_bytes())
        }
    }

    /// Makes the next `bytes` visible to readers. They never change again.
    pub(crate) fn publish(&mut self, bytes: usize) {
        assert!(bytes <= self.free_bytes());
        self.0.0.published.store(self.len() + bytes, Ordering::Release);
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        self.0.0.has_appender.store(false, Ordering::Release);
    }
}
