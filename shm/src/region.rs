//! The shared file, and its mapping.
//!
//! ```text
//! | 4 KiB of words | the bytes to the broker | the bytes to the client |
//! ```
//!
//! The other process may write any of it at any time. So no reference to the bytes is ever made, and the
//! words are only used as atomics. The file's size is sealed, so no access can fault.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::{self, AtomicU64, Ordering};
use std::{io, ptr};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::ring::{Memory, Word};

const WORDS_BYTES: usize = 4096;
/// Each word has a pair of cache lines to itself, since a processor may fetch those together.
const WORD_STRIDE: usize = 128;
const RING_WORDS_BYTES: usize = 1024;

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

pub(crate) struct Region {
    raw: MmapRaw,
    ring_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToBroker,
    ToClient,
}

/// One of the two rings of a region.
pub(crate) struct RingMemory<'a>(&'a Region, Direction);

impl Region {
    /// Makes a region, and returns the file to hand to the client. Its pages come as they are touched.
    pub(crate) fn create(ring_bytes: usize) -> io::Result<(Self, OwnedFd)> {
        assert!(ring_bytes.is_power_of_two());
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("millrace-rings", flags)?);
        let len = WORDS_BYTES + 2 * ring_bytes;
        file.set_len(len as u64)?;
        fcntl_add_seals(&file, SEALS)?;
        let region = Self { raw: MmapOptions::new().len(len).map_raw(&file)?, ring_bytes };
        region.set_open(true);
        Ok((region, file.into()))
    }

    /// Maps the file that a broker has handed over. All its pages come now, and none with an event.
    pub(crate) fn open(file: OwnedFd) -> io::Result<Self> {
        let file = File::from(file);
        let (is_sealed, len) = (fcntl_get_seals(&file)?.contains(SEALS), file.metadata()?.len());
        let ring_bytes = (len as usize).saturating_sub(WORDS_BYTES) / 2;
        if !is_sealed || !ring_bytes.is_power_of_two() {
            return Err(io::Error::other("the file that was handed over holds no rings"));
        }
        let raw = MmapOptions::new().len(WORDS_BYTES + 2 * ring_bytes).populate().map_raw(&file)?;
        Ok(Self { raw, ring_bytes })
    }

    #[inline]
    pub(crate) fn ring(&self, direction: Direction) -> RingMemory<'_> {
        RingMemory(self, direction)
    }

    fn set_open(&self, is_open: bool) {
        for direction in [Direction::ToBroker, Direction::ToClient] {
            self.ring(direction).store(Word::IsOpen, is_open.into(), Ordering::SeqCst);
        }
    }

    /// Gives the pages back, even if the other process keeps the file.
    pub(crate) fn free(&self) {
        self.set_open(false);
        // SAFETY: The memory stays mapped, and becomes zeros, which the other process could have written.
        let _ = unsafe { self.raw.unchecked_advise(UncheckedAdvice::Remove) };
    }
}

impl RingMemory<'_> {
    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        let at = self.1 as usize * RING_WORDS_BYTES + word as usize * WORD_STRIDE;
        // SAFETY: The word is aligned and within the first page of the mapping, which outlives the borrow.
        unsafe { AtomicU64::from_ptr(self.0.raw.as_mut_ptr().add(at).cast()) }
    }

    /// Points to `len` of the ring's bytes.
    #[inline]
    fn bytes(&self, at: usize, len: usize) -> *mut u8 {
        let Self(Region { raw, ring_bytes }, direction) = *self;
        assert!(at <= *ring_bytes && len <= ring_bytes - at);
        raw.as_mut_ptr().wrapping_add(WORDS_BYTES + direction as usize * ring_bytes + at)
    }
}

impl Memory for RingMemory<'_> {
    #[inline]
    fn capacity(&self) -> usize {
        self.0.ring_bytes
    }

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.word(word).swap(value, order)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        atomic::fence(order);
    }

    #[inline]
    fn copy_in(&self, at: usize, bytes: &[u8]) {
        // SAFETY: The range is within the mapping, and no slice such as `bytes` ever points into that.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.bytes(at, bytes.len()), bytes.len())
        }
    }

    #[inline]
    fn copy_out(&self, at: usize, bytes: &mut [u8]) {
        // SAFETY: As above. A process that writes meanwhile changes only which bytes are copied. The ring
        // has a fence after each copy, so the compiler cannot read the mapping again in place of the copy.
        unsafe {
            ptr::copy_nonoverlapping(self.bytes(at, bytes.len()), bytes.as_mut_ptr(), bytes.len())
        }
    }
}
