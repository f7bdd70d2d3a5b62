//! An ordered set of offsets, as bits.
//!
//! The offsets that a group has in flight lie close together, so the tree is up to 64 times smaller
//! than one of offsets, and most changes only flip a bit.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use millrace_wal::Offset;

#[derive(Default)]
pub(crate) struct OffsetSet {
    /// The bits of each 64 offsets, by the first of them. No word is 0.
    words: BTreeMap<u64, u64>,
    len: usize,
}

/// The key of an offset's word, and its bit in that.
pub(super) fn place(offset: Offset) -> (u64, u64) {
    (offset.0 & !63, 1 << (offset.0 & 63))
}

pub(super) fn lowest(start: u64, word: u64) -> Offset {
    Offset(start + u64::from(word.trailing_zeros()))
}

impl OffsetSet {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns whether the offset is new.
    pub(super) fn insert(&mut self, offset: Offset) -> bool {
        let (start, bit) = place(offset);
        let word = self.words.entry(start).or_default();
        let is_new = *word & bit == 0;
        *word |= bit;
        self.len += usize::from(is_new);
        is_new
    }

    /// Returns whether the offset was there.
    pub(super) fn remove(&mut self, offset: Offset) -> bool {
        let (start, bit) = place(offset);
        match self.words.entry(start) {
            Entry::Occupied(word) if *word.get() == bit => _ = word.remove(),
            Entry::Occupied(word) if word.get() & bit != 0 => *word.into_mut() ^= bit,
            _ => return false,
        }
        self.len -= 1;
        true
    }

    pub(super) fn first(&self) -> Option<Offset> {
        self.words.first_key_value().map(|(start, word)| lowest(*start, *word))
    }

    pub(super) fn last(&self) -> Option<Offset> {
        self.words.last_key_value().map(|(start, word)| Offset(start + u64::from(word.ilog2())))
    }

    /// The lowest offset that is not below `from`.
    pub(super) fn first_from(&self, from: Offset) -> Option<Offset> {
        let (first, bit) = place(from);
        self.words.range(first..).find_map(|(&start, &word)| {
            let word = if start == first { word & !(bit - 1) } else { word };
            (word != 0).then(|| lowest(start, word))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut set, mut plain) = (OffsetSet::default(), BTreeSet::new());
            for _ in 0..1000 {
                let [offset, from] = [(); 2].map(|()| Offset(rng.u64(..300)));
                match rng.u64(..50) < seed {
                    true => assert_eq!(set.insert(offset), plain.insert(offset), "seed {seed}"),
                    false => assert_eq!(set.remove(offset), plain.remove(&offset), "seed {seed}"),
                }
                let ends =
                    [plain.first(), plain.last(), plain.range(from..).next()].map(|it| it.copied());
                assert_eq!([set.first(), set.last(), set.first_from(from)], ends, "seed {seed}");
                assert_eq!(set.len(), plain.len(), "seed {seed}");
            }
        }
    }
}
