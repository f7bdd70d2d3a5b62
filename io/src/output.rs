//! What a turn has written, until it is sent.
//!
//! All connections write into one buffer, and each keeps a chain of the parts that are its own. A
//! thousand readers of the same bytes thus hold a thousand ranges, and an idle one holds nothing.

use std::ops::Range;

/// A buffer that has grown beyond this is shrunk after its turn.
pub(crate) const KEPT_BYTES_MAX: usize = 4 << 20;

/// Bytes that were encoded once for any number of connections. Valid until the turn's flush.
#[derive(Clone, Debug)]
pub struct SharedId(pub(crate) Range<usize>);

/// The linked list of one connection's parts of the buffer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Chain {
    first: u32,
    last: u32,
    pub(crate) bytes: usize,
}

struct Part {
    range: Range<usize>,
    next: Option<u32>,
    /// An index into [`Output::patches`].
    patch: Option<u32>,
}

/// One connection's own bytes, and where they go in its copy of a shared part.
struct Patch {
    own: Range<usize>,
    gaps: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Output {
    bytes: Vec<u8>,
    parts: Vec<Part>,
    patches: Vec<Patch>,
    gaps: Vec<u32>,
}

impl Output {
    pub(crate) fn encode(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> SharedId {
        let start = self.bytes.len();
        fill(&mut self.bytes);
        SharedId(start..self.bytes.len())
    }

    /// Returns the patch for [`Self::link`].
    pub(crate) fn add_patch(&mut self, gaps: &[u32], own: &[u8]) -> u32 {
        let SharedId(own) = self.encode(|out| out.extend_from_slice(own));
        // The readers of a batch have the same gaps, which are then kept once.
        if !self.gaps.ends_with(gaps) {
            self.gaps.extend_from_slice(gaps);
        }
        self.patches.push(Patch { own, gaps: self.gaps.len() - gaps.len()..self.gaps.len() });
        self.patches.len() as u32 - 1
    }

    pub(crate) fn link(
        &mut self,
        chain: &mut Chain,
        SharedId(range): SharedId,
        patch: Option<u32>,
    ) {
        let (index, was_empty) = (self.parts.len() as u32, chain.bytes == 0);
        chain.bytes += range.len();
        if was_empty {
            chain.first = index;
        } else {
            let last = &mut self.parts[chain.last as usize];
            if last.range.end == range.start && patch.is_none() {
                last.range.end = range.end;
                return;
            }
            last.next = Some(index);
        }
        chain.last = index;
        self.parts.push(Part { range, next: None, patch });
    }

    /// Returns one range that holds all bytes of a chain, which must not be empty. Several parts, or a
    /// patched one, are copied to the end of the buffer: that costs little beside the sends that it saves.
    pub(crate) fn join(&mut self, chain: Chain) -> Range<usize> {
        let first = &self.parts[chain.first as usize];
        if first.next.is_none() && first.patch.is_none() {
            return first.range.clone();
        }
        let (start, mut next) = (self.bytes.len(), Some(chain.first));
        while let Some(part) = next.map(|index| &self.parts[index as usize]) {
            let copy_start = self.bytes.len();
            self.bytes.extend_from_within(part.range.clone());
            if let Some(Patch { own, gaps }) = part.patch.map(|index| &self.patches[index as usize])
            {
                for &gap in &self.gaps[gaps.clone()] {
                    self.bytes.copy_within(own.clone(), copy_start + gap as usize);
                }
            }
            next = part.next;
        }
        start..self.bytes.len()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Drops what was joined since the buffer had this length.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.bytes.truncate(len);
    }

    pub(crate) fn clear(&mut self) {
        self.parts.clear();
        self.patches.clear();
        self.gaps.clear();
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES_MAX);
    }
}
