//! The timers of a group's events. Events that are fetched together time out together, so neighbours
//! with the same time share an entry.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use millrace_wal::Offset;

use super::offset_set::{lowest, place};
use crate::Millis;

/// It does what a [`Timers<Offset>`](crate::timers::Timers) would, in the same order.
#[derive(Default)]
pub(super) struct OffsetTimers(BTreeMap<(Millis, u64), u64>);

impl OffsetTimers {
    /// Sets a timer. Returns false if it was set already.
    pub(super) fn insert(&mut self, at: Millis, offset: Offset) -> bool {
        let (start, bit) = place(offset);
        let bits = self.0.entry((at, start)).or_default();
        std::mem::replace(bits, *bits | bit) & bit == 0
    }

    /// Cancels a timer. Returns false if it was not set.
    pub(super) fn remove(&mut self, at: Millis, offset: Offset) -> bool {
        let (start, bit) = place(offset);
        let Entry::Occupied(mut bits) = self.0.entry((at, start)) else { return false };
        let before = bits.insert(bits.get() & !bit);
        if before == bit {
            bits.remove();
        }
        before & bit != 0
    }

    /// When the earliest timer is due.
    pub(super) fn deadline(&self) -> Option<Millis> {
        self.0.first_key_value().map(|((at, _), _)| *at)
    }

    /// The event of the earliest timer, if that is due. The timer stays set.
    pub(super) fn peek_due(&self, now: Millis) -> Option<Offset> {
        let ((_, start), bits) = self.0.first_key_value().filter(|((at, _), _)| *at <= now)?;
        Some(lowest(*start, *bits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timers::Timers;

    #[test]
    fn it_agrees_with_plain_timers() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut timers, mut plain) = (OffsetTimers::default(), Timers::default());
            for _ in 0..2000 {
                let (at, offset) = (Millis(rng.u64(..4)), Offset(rng.u64(60..70 + 4 * seed)));
                match rng.u8(..3) {
                    0 => assert_eq!(timers.insert(at, offset), plain.insert(at, offset)),
                    _ => assert_eq!(timers.remove(at, offset), plain.remove(at, offset)),
                }
                assert_eq!(timers.deadline(), plain.deadline(), "seed {seed}");
                assert_eq!(timers.peek_due(at), plain.peek_due(at).copied(), "seed {seed}");
            }
        }
    }
}
