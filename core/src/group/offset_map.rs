//! A map by offset, for keys that mostly come in runs.
//!
//! Neighbours share a page. A lookup therefore searches a small tree, a walk in order reads memory in
//! order, and the map never has to move all its values to grow.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Index;

use millrace_wal::Offset;

const PAGE_OFFSETS: u64 = u64::BITS as u64;

pub(super) struct OffsetMap<T> {
    pages: BTreeMap<u64, Page<T>>,
    len: usize,
    /// How many values the pages have room for.
    capacity: usize,
}

struct Page<T> {
    /// Has a bit for each of the page's offsets that is in the map.
    present: u64,
    values: VecDeque<T>,
}

/// An offset's page, and its bit in that.
fn split(offset: Offset) -> (u64, u64) {
    (offset.0 / PAGE_OFFSETS, 1 << (offset.0 % PAGE_OFFSETS))
}

impl<T> Page<T> {
    /// How many values come before this bit's.
    fn rank(&self, bit: u64) -> usize {
        (self.present & (bit - 1)).count_ones() as usize
    }

    fn index_of(&self, bit: u64) -> Option<usize> {
        (self.present & bit != 0).then(|| self.rank(bit))
    }
}

impl<T> Default for OffsetMap<T> {
    fn default() -> Self {
        Self { pages: BTreeMap::new(), len: 0, capacity: 0 }
    }
}

impl<T> Index<Offset> for OffsetMap<T> {
    type Output = T;

    fn index(&self, offset: Offset) -> &T {
        self.get(offset).expect("the offset is in the map")
    }
}

impl<T> OffsetMap<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.capacity * size_of::<T>() + self.pages.len() * 2 * size_of::<Page<T>>()
    }

    pub(super) fn get(&self, offset: Offset) -> Option<&T> {
        let (page, bit) = split(offset);
        let page = self.pages.get(&page)?;
        page.values.get(page.index_of(bit)?)
    }

    pub(super) fn get_mut(&mut self, offset: Offset) -> Option<&mut T> {
        let (page, bit) = split(offset);
        let page = self.pages.get_mut(&page)?;
        page.values.get_mut(page.index_of(bit)?)
    }

    /// Adds an offset that is not in the map.
    pub(super) fn insert(&mut self, offset: Offset, value: T) {
        let (page, bit) = split(offset);
        let new = || Page { present: 0, values: VecDeque::new() };
        let page = self.pages.entry(page).or_insert_with(new);
        assert_eq!(page.present & bit, 0, "an offset is added once");
        self.capacity -= page.values.capacity();
        page.values.reserve_exact(usize::from(page.values.is_empty()));
        page.values.insert(page.rank(bit), value);
        self.capacity += page.values.capacity();
        page.present |= bit;
        self.len += 1;
    }

    pub(super) fn remove(&mut self, offset: Offset) -> Option<T> {
        let (number, bit) = split(offset);
        let page = self.pages.get_mut(&number)?;
        let value = page.values.remove(page.index_of(bit)?);
        page.present &= !bit;
        self.len -= 1;
        if page.present == 0 {
            self.capacity -= page.values.capacity();
            self.pages.remove(&number);
        } else if page.values.len() < page.values.capacity() / 8 {
            self.capacity -= page.values.capacity();
            page.values.shrink_to_fit();
            self.capacity += page.values.capacity();
        }
        value
    }

    pub(super) fn last(&self) -> Option<Offset> {
        let (number, page) = self.pages.last_key_value()?;
        Some(Offset(number * PAGE_OFFSETS + u64::from(page.present.ilog2())))
    }

    /// The offsets from `first` on, in order.
    pub(super) fn iter_from(&self, first: Offset) -> impl Iterator<Item = (Offset, &T)> {
        let (first_page, first_bit) = split(first);
        self.pages.range(first_page..).flat_map(move |(number, page)| {
            let bit = if *number == first_page { first_bit } else { 1 };
            let mut left = page.present & !(bit - 1);
            page.values.range(page.rank(bit)..).map(move |value| {
                let offset = Offset(number * PAGE_OFFSETS + u64::from(left.trailing_zeros()));
                left &= left - 1;
                (offset, value)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut map, mut plain) = (OffsetMap::default(), BTreeMap::new());
            for value in 0..1000 {
                let offset = Offset(rng.u64(..200));
                assert_eq!(map.get(offset), plain.get(&offset), "seed {seed}");
                assert_eq!(map.remove(offset), plain.remove(&offset), "seed {seed}");
                if rng.u64(..20) < seed {
                    map.insert(offset, value);
                    plain.insert(offset, value);
                }
                let expected = plain.range(offset..).map(|(offset, value)| (*offset, value));
                assert!(map.iter_from(offset).eq(expected), "seed {seed}");
                assert_eq!(map.len(), plain.len(), "seed {seed}");
            }
        }
    }
}
