//! A set whose items are taken in turn, so that one which keeps coming back starves no other.

use std::collections::BTreeSet;
use std::ops::Bound;

pub(super) struct Rotation<K> {
    items: BTreeSet<K>,
    last: Option<K>,
}

impl<K> Default for Rotation<K> {
    fn default() -> Self {
        Self { items: BTreeSet::new(), last: None }
    }
}

impl<K: Copy + Ord> Rotation<K> {
    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(super) fn insert(&mut self, item: K) {
        self.items.insert(item);
    }

    pub(super) fn remove(&mut self, item: K) {
        self.items.remove(&item);
    }

    /// The item whose turn it is. It stays in the set.
    pub(super) fn advance(&mut self) -> Option<K> {
        self.last = self.items.range(after(self.last)).next().or(self.items.first()).copied();
        self.last
    }
}

/// The keys that follow `last`, or all if there is none.
pub(super) fn after<K>(last: Option<K>) -> (Bound<K>, Bound<K>) {
    (last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
}
