//! A ring of bytes with one writer and one reader, neither of which trusts the other.
//!
//! Each side keeps its own count of bytes privately, and only ever stores it. The count that it loads
//! from the other side is checked against that, and bytes are copied out before anybody looks at them.
//! So whatever one side writes into the memory, the other gets some bytes or [`Broken`].
//!
//! A side that is about to sleep sets its flag and looks once more. The other side moves its count and
//! then looks at the flag. There is a full fence in the middle of each, so one of them sees the other.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

/// The numbers that the two sides share.
#[derive(Clone, Copy)]
pub(crate) enum Word {
    /// How many bytes have ever been written.
    Written,
    /// How many have been read.
    Read,
    /// The reader wants to be woken when there are bytes.
    ReaderSleeps,
    /// The writer wants to be woken when there is room.
    WriterSleeps,
    /// One until the memory is given back, after which all of it reads as zeros.
    IsOpen,
}

/// The memory of one ring. The tests put a model of the processor in its place.
pub(crate) trait Memory {
    /// A power of two.
    fn capacity(&self) -> usize;
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64;
    fn fence(&self, order: Ordering);
    fn copy_in(&self, at: usize, bytes: &[u8]);
    fn copy_out(&self, at: usize, bytes: &mut [u8]);
}

/// The other side's count is impossible, or the memory has been given back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Broken;

/// The result of a read or a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Moved {
    pub(crate) bytes: usize,
    /// Whether the other side sleeps, and must be woken.
    pub(crate) must_wake: bool,
}

#[derive(Default)]
pub(crate) struct Writer {
    written: u64,
    /// The room that there was at the last look. Looking again moves a cache line between the cores.
    known_room: usize,
}

#[derive(Default)]
pub(crate) struct Reader {
    read: u64,
}

impl Writer {
    /// Writes as much of `bytes` as there is room for.
    #[inline]
    pub(crate) fn write(&mut self, memory: &impl Memory, bytes: &[u8]) -> Result<Moved, Broken> {
        if self.known_room < bytes.len() {
            self.known_room = self.room(memory)?;
        }
        let len = bytes.len().min(self.known_room);
        if len == 0 {
            return Ok(Moved::default());
        }
        let (at, before_end) = locate(memory, self.written, len);
        memory.copy_in(at, &bytes[..before_end]);
        if before_end < len {
            memory.copy_in(0, &bytes[before_end..len]);
        }
        (self.written, self.known_room) = (self.written + len as u64, self.known_room - len);
        memory.store(Word::Written, self.written, Release);
        Ok(Moved { bytes: len, must_wake: take_flag(memory, Word::ReaderSleeps) })
    }

    /// Asks to be woken when there is room. Returns false if the next write need not wait for that.
    pub(crate) fn prepare_to_sleep(&self, memory: &impl Memory) -> bool {
        set_flag(memory, Word::WriterSleeps);
        !self.is_ready(memory)
    }

    /// Whether the next write would take bytes, or find an error.
    pub(crate) fn is_ready(&self, memory: &impl Memory) -> bool {
        self.room(memory) != Ok(0)
    }

    fn room(&self, memory: &impl Memory) -> Result<usize, Broken> {
        Ok(memory.capacity() - unread(memory, self.written, memory.load(Word::Read, Acquire))?)
    }
}

impl Reader {
    /// Whether the next read would find bytes, or an error.
    #[inline]
    pub(crate) fn is_ready(&self, memory: &impl Memory) -> bool {
        memory.load(Word::Written, Relaxed) != self.read
    }

    /// Reads as much as there is and fits.
    #[inline]
    pub(crate) fn read(
        &mut self,
        memory: &impl Memory,
        buffer: &mut [u8],
    ) -> Result<Moved, Broken> {
        let len = unread(memory, memory.load(Word::Written, Acquire), self.read)?.min(buffer.len());
        if len == 0 {
            return Ok(Moved::default());
        }
        let (at, before_end) = locate(memory, self.read, len);
        memory.copy_out(at, &mut buffer[..before_end]);
        if before_end < len {
            memory.copy_out(0, &mut buffer[before_end..len]);
        }
        self.read += len as u64;
        memory.store(Word::Read, self.read, Release);
        let must_wake = take_flag(memory, Word::WriterSleeps);
        // That had a fence. If the memory was given back during the copy, some of it may be zeros.
        if memory.load(Word::IsOpen, Relaxed) != 1 {
            return Err(Broken);
        }
        Ok(Moved { bytes: len, must_wake })
    }

    /// Asks to be woken when there are bytes. Returns false if the next read need not wait for that.
    pub(crate) fn prepare_to_sleep(&self, memory: &impl Memory) -> bool {
        set_flag(memory, Word::ReaderSleeps);
        !self.is_ready(memory)
    }
}

#[inline]
fn unread(memory: &impl Memory, written: u64, read: u64) -> Result<usize, Broken> {
    let unread = written.wrapping_sub(read);
    if unread <= memory.capacity() as u64 { Ok(unread as usize) } else { Err(Broken) }
}

/// Where the byte with this count lies, and how many of `len` lie from there to the end of the ring.
#[inline]
fn locate(memory: &impl Memory, count: u64, len: usize) -> (usize, usize) {
    let at = count as usize & (memory.capacity() - 1);
    (at, len.min(memory.capacity() - at))
}

fn set_flag(memory: &impl Memory, flag: Word) {
    memory.swap(flag, 1, Relaxed);
    memory.fence(SeqCst);
}

#[inline]
fn take_flag(memory: &impl Memory, flag: Word) -> bool {
    memory.fence(SeqCst);
    memory.load(flag, Relaxed) != 0 && memory.swap(flag, 0, Relaxed) != 0
}

#[cfg(test)]
mod tests;
