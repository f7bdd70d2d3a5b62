//! A queue that serves its owners in turn, however many items each of them has in it.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::HashMap;

/// The items of one owner keep their order.
pub(crate) struct FairQueue<K, T> {
    /// The owners that have items, in the order in which they are served.
    owners: VecDeque<K>,
    items: HashMap<K, VecDeque<T>>,
    /// An empty list, kept so that a queue which is mostly empty allocates nothing.
    spare: VecDeque<T>,
}

impl<K, T> Default for FairQueue<K, T> {
    fn default() -> Self {
        Self { owners: VecDeque::new(), items: HashMap::default(), spare: VecDeque::new() }
    }
}

impl<K: Copy + Eq + Hash, T> FairQueue<K, T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    pub(crate) fn push(&mut self, owner: K, item: T) {
        let items = self.items.entry(owner).or_insert_with(|| {
            self.owners.push_back(owner);
            std::mem::take(&mut self.spare)
        });
        items.push_back(item);
    }

    /// Takes the first item of the owner whose turn it is.
    pub(crate) fn pop(&mut self) -> Option<T> {
        const SPARE_ITEMS_MAX: usize = 64;
        let owner = self.owners.pop_front()?;
        let items = self.items.get_mut(&owner).expect("an owner that waits has items");
        let item = items.pop_front();
        if items.is_empty() {
            self.spare = self.items.remove(&owner).expect("it was just found");
            self.spare.shrink_to(SPARE_ITEMS_MAX);
        } else {
            self.owners.push_back(owner);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_with_one_item_does_not_wait_for_an_owner_with_many() {
        let mut queue = FairQueue::default();
        (1..=3).for_each(|item| queue.push('a', item));
        queue.push('b', 10);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), [1, 10, 2, 3]);
        assert!(queue.is_empty());
    }
}
