//! The state that a subject's patches add up to.
//!
//! A patch is only appended to the state's text. The patches are *folded* into it once they are as long
//! as the state, or when it is read. So a patch costs in proportion to itself, however large the state is.

use millrace_protocol::patch;

use crate::Stats;

/// How much longer than the state its patches may get.
const SLACK_BYTES: usize = 512;

/// The work of parsing a byte of JSON into a tree, and of writing it again.
pub(crate) const PATCH_BYTE_WORK: usize = 3;

#[derive(Clone)]
pub(crate) struct MergedState {
    /// An object, followed by the patches that have yet to be applied to it.
    text: Vec<u8>,
    object_len: usize,
}

impl MergedState {
    pub(crate) fn new(object: &[u8]) -> Self {
        Self { text: object.to_vec(), object_len: object.len() }
    }

    /// No less than the length of the state.
    pub(crate) fn bytes_max(&self) -> usize {
        self.text.len()
    }

    pub(super) fn folded_bytes(&self) -> u64 {
        self.object_len as u64
    }

    /// With its slot in a table, and what the allocator adds.
    pub(super) fn memory_bytes(&self) -> u64 {
        (size_of::<Self>() + 16 + self.text.capacity()) as u64
    }

    pub(super) fn apply(&mut self, patch: &[u8], scratch: &mut Vec<u8>, stats: &Stats) {
        let (len, len_max) = (self.text.len() + patch.len(), 2 * self.object_len + SLACK_BYTES);
        if len > self.text.capacity() {
            self.text.reserve_exact((2 * len).min(len_max).max(len) - self.text.len());
        }
        self.text.extend_from_slice(patch);
        if len + patch.len() > len_max {
            self.fold(scratch, stats);
        }
    }

    /// Returns the state.
    pub(super) fn fold(&mut self, scratch: &mut Vec<u8>, stats: &Stats) -> &[u8] {
        if self.text.len() > self.object_len {
            scratch.clear();
            stats.charge(PATCH_BYTE_WORK * self.text.len());
            self.write(&[], scratch);
            self.text.clone_from(scratch);
            self.object_len = self.text.len();
            if self.text.capacity() > 3 * (self.object_len + SLACK_BYTES) {
                self.text.shrink_to_fit();
            }
        }
        &self.text
    }

    /// Appends the state as it would be after some `more` patches.
    pub(crate) fn write(&self, more: &[u8], out: &mut Vec<u8>) {
        let (object, patches) = self.text.split_at(self.object_len);
        let merged = match more {
            [] => patch::merge(object, patches, out),
            _ => patch::merge(object, &[patches, more].concat(), out),
        };
        merged.expect("the data of events has been validated");
    }
}
