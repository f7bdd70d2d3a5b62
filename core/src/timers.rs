//! An ordered set of timers.
//!
//! A timer is a time and a key. The set has no index by key, so whoever cancels a timer passes its
//! time again. Timers with equal times fire in the order of their keys, which keeps a simulation
//! reproducible.

use std::collections::BTreeSet;

use crate::Millis;

pub(crate) struct Timers<K>(BTreeSet<(Millis, K)>);

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord> Timers<K> {
    /// Sets a timer. Returns false if it was set already.
    pub(crate) fn insert(&mut self, at: Millis, key: K) -> bool {
        self.0.insert((at, key))
    }

    /// Cancels a timer. Returns false if it was not set.
    pub(crate) fn remove(&mut self, at: Millis, key: K) -> bool {
        self.0.remove(&(at, key))
    }

    /// Makes the one timer of `key` fire no later than `at`. `current` is the caller's note of that
    /// timer, which it must clear when the timer fires.
    ///
    /// The timer is never postponed: firing early now and then costs less than moving it on every event.
    pub(crate) fn set_no_later_than(&mut self, at: Millis, key: K, current: &mut Option<Millis>)
    where
        K: Copy,
    {
        if current.is_none_or(|current| at < current) {
            if let Some(later) = current.replace(at) {
                self.remove(later, key);
            }
            self.insert(at, key);
        }
    }

    /// When the earliest timer is due.
    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.0.first().map(|(at, _)| *at)
    }

    /// The key of the earliest timer, if it is due. The timer stays set.
    pub(crate) fn peek_due(&self, now: Millis) -> Option<&K> {
        self.0.first().filter(|(at, _)| *at <= now).map(|(_, key)| key)
    }

    /// Removes the earliest timer if it is due, and returns its key.
    pub(crate) fn pop_due(&mut self, now: Millis) -> Option<K> {
        self.peek_due(now)?;
        self.0.pop_first().map(|(_, key)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn due_timers_fire_by_time_and_then_by_key() {
        let mut timers = Timers::default();
        for (at, key) in [(5, 'b'), (9, 'c'), (5, 'a'), (2, 'x'), (3, 'y')] {
            assert!(timers.insert(Millis(at), key));
        }
        assert!(timers.remove(Millis(3), 'y') && !timers.remove(Millis(3), 'x'));
        assert_eq!(String::from_iter(std::iter::from_fn(|| timers.pop_due(Millis(5)))), "xab");
        assert_eq!(timers.deadline(), Some(Millis(9)));
    }

    #[test]
    fn set_no_later_than_only_moves_a_timer_forward() {
        let (mut timers, mut current) = (Timers::default(), None);
        for at in [7, 9, 4, 6] {
            timers.set_no_later_than(Millis(at), (), &mut current);
        }
        assert_eq!((current, timers.deadline()), (Some(Millis(4)), Some(Millis(4))));
        assert_eq!([(); 2].map(|()| timers.pop_due(Millis(10))), [Some(()), None]);
    }
}
