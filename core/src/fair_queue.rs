//! A queue that serves its owners in turn, however many items each of them has in it.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::HashMap;

/// So many owners that have just come are served in a row, if others have been waiting.
const NEWCOMERS_IN_A_ROW: usize = 16;
const SPARE_ITEMS_MAX: usize = 64;

/// The items of one owner keep their order. An owner that had no items goes ahead of those that have
/// been served and have more, so an occasional item does not wait for a whole round.
pub(crate) struct FairQueue<K, T> {
    newcomers: VecDeque<K>,
    others: VecDeque<K>,
    /// The owner of the last item that was taken. It is no newcomer if that item leads to another.
    current: Option<K>,
    newcomers_served: usize,
    items: HashMap<K, VecDeque<T>>,
    len: usize,
    /// An empty list, kept so that a queue which is mostly empty allocates nothing.
    spare: VecDeque<T>,
}

impl<K, T> Default for FairQueue<K, T> {
    fn default() -> Self {
        let (newcomers, others, current, newcomers_served, items, len, spare) = Default::default();
        Self { newcomers, others, current, newcomers_served, items, len, spare }
    }
}

impl<K: Copy + Eq + Hash, T> FairQueue<K, T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn push(&mut self, owner: K, item: T) {
        let items = self.items.entry(owner).or_insert_with(|| {
            self.newcomers.push_back(owner);
            std::mem::take(&mut self.spare)
        });
        items.push_back(item);
        self.len += 1;
    }

    /// Takes the first item of the owner whose turn it is.
    pub(crate) fn pop(&mut self) -> Option<T> {
        if let Some(owner) = self.current.take() {
            if self.items[&owner].is_empty() {
                self.spare = self.items.remove(&owner).expect("it was just found");
                self.spare.shrink_to(SPARE_ITEMS_MAX);
            } else {
                self.others.push_back(owner);
            }
        }
        let may_go_ahead = self.newcomers_served < NEWCOMERS_IN_A_ROW || self.others.is_empty();
        self.current = self.newcomers.pop_front_if(|_| may_go_ahead);
        self.newcomers_served = if self.current.is_some() { self.newcomers_served + 1 } else { 0 };
        self.current = self.current.or_else(|| self.others.pop_front());
        let items = self.items.get_mut(&self.current?).expect("an owner that waits has items");
        self.len -= 1;
        items.pop_front()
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

    #[test]
    fn newcomers_go_ahead_but_do_not_starve_the_others() {
        let mut queue = FairQueue::default();
        (0..2).for_each(|_| queue.push(0, 0));
        assert_eq!(queue.pop(), Some(0));
        (1..100).for_each(|owner| queue.push(owner, owner));
        let order = Vec::from_iter(std::iter::from_fn(|| queue.pop()));
        assert_eq!(order.iter().position(|item| *item == 0), Some(NEWCOMERS_IN_A_ROW - 1));
    }
}
