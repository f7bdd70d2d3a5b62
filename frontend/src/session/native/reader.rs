//! A native connection as a reader: the names that it has been told, and its credit.

use millrace_protocol::native::Frame;

use crate::api::NamedBlock;
use crate::session::{Context, Core};
use crate::transport::Transport;

#[derive(Default)]
pub(super) struct Reader {
    /// How many more bytes of events the client takes. It is spent a batch at a time, and so may go
    /// below zero.
    credit: i64,
    /// The generation of the shard's table that the client's names are from.
    generation: u64,
    /// One bit for each slot that the client has been told.
    known: Vec<u64>,
}

impl Reader {
    pub(super) fn add_credit(
        &mut self,
        bytes: u64,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) {
        self.credit = self.credit.saturating_add_unsigned(bytes);
        if self.credit <= 0 {
            cx.shard.out_of_credit.insert(cx.conn.id);
        } else if cx.shard.out_of_credit.remove(&cx.conn.id) {
            core.on_writable(cx.conn.id);
        }
    }

    #[inline]
    pub(super) fn spend_credit(&mut self, bytes: usize, cx: &mut Context<'_, impl Transport>) {
        self.credit -= bytes as i64;
        if self.credit <= 0 {
            cx.shard.out_of_credit.insert(cx.conn.id);
        }
    }

    /// Appends the definitions that the client lacks for a block.
    #[inline]
    pub(super) fn define_names(&mut self, named: NamedBlock<'_>, out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.generation, named.generation) != named.generation
            && !self.known.is_empty()
        {
            self.known.clear();
            Frame::Forget.write(out);
        }
        for &slot in named.block.slots() {
            let (word, bit) = (usize::from(slot / 64), 1 << (slot % 64));
            if self.known.get(word).is_none_or(|known| known & bit == 0) {
                self.known.resize(self.known.len().max(word + 1), 0);
                self.known[word] |= bit;
                named.names.definition(slot).write(out);
            }
        }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.known.capacity() * size_of::<u64>()
    }
}
