//! A limit in bytes that the topics of a set of logs share, and the choice of who pays when it runs out.
//!
//! The topic that holds the most pays. Topics are sorted into *size classes* that are about 6% wide,
//! so a topic's rank seldom changes, and changing it is a few writes to a linked list. Each log shows
//! the others its highest class, and gives up bytes only while no other log has a higher one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::tables::ChunkedVec;

/// Each doubling of size has two to the power of this many classes.
const CLASS_BITS: u32 = 4;
const CLASSES: usize = 64 << CLASS_BITS;
const NO_TOPIC: u32 = u32::MAX;

#[derive(Debug)]
pub(crate) struct Budget {
    bytes: AtomicU64,
    used: AtomicU64,
    /// The highest size class of each log.
    highest_classes: Box<[AtomicUsize]>,
    /// How many logs have taken their place in `highest_classes`.
    joined: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(bytes: u64, logs: usize) -> Self {
        let highest_classes = (0..logs).map(|_| AtomicUsize::new(0)).collect();
        Self { bytes: bytes.into(), used: 0.into(), highest_classes, joined: 0.into() }
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub(crate) fn set_bytes(&self, bytes: u64) {
        self.bytes.store(bytes, Relaxed);
    }
}

fn class_shift(bytes: u64) -> u32 {
    (bytes >> CLASS_BITS | 1).ilog2()
}

/// Class 0 is for the topics that hold nothing, and has no list.
fn class_of(bytes: u64) -> usize {
    let shift = class_shift(bytes);
    ((shift as usize) << CLASS_BITS) + (bytes >> shift) as usize
}

#[derive(Clone, Copy, Default)]
struct Holder {
    bytes: u64,
    previous: u32,
    next: u32,
}

/// What the topics of one log hold of a [`Budget`].
pub(crate) struct Usage {
    budget: Arc<Budget>,
    /// This log's place in the budget's `highest_classes`.
    place: usize,
    by_topic: ChunkedVec<Holder>,
    /// The first topic in each class.
    classes: Box<[u32; CLASSES]>,
    /// No topic is in a higher class.
    highest_class: usize,
    bytes: u64,
    reported_bytes: u64,
}

/// Bytes that a topic must give up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Excess {
    pub(crate) topic: usize,
    pub(crate) bytes: u64,
}

impl Usage {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self {
            place: budget.joined.fetch_add(1, Relaxed) % budget.highest_classes.len(),
            budget: Arc::clone(budget),
            by_topic: ChunkedVec::default(),
            classes: Box::new([NO_TOPIC; CLASSES]),
            highest_class: 0,
            bytes: 0,
            reported_bytes: 0,
        }
    }

    #[cfg(test)]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn of(&self, topic: usize) -> u64 {
        self.by_topic.get(topic).map_or(0, |holder| holder.bytes)
    }

    /// An equal share of the budget.
    pub(crate) fn share(&self) -> u64 {
        self.budget.bytes.load(Relaxed) / self.budget.highest_classes.len() as u64
    }

    /// An equal share of what no log uses.
    pub(crate) fn share_of_unused(&self) -> u64 {
        let Budget { bytes, used, highest_classes, .. } = &*self.budget;
        bytes.load(Relaxed).saturating_sub(used.load(Relaxed)) / highest_classes.len() as u64
    }

    /// What the other logs leave of the budget, and at least an equal share.
    pub(crate) fn room(&mut self) -> u64 {
        self.report(self.bytes, self.highest_class);
        let others = self.budget.used.load(Relaxed) - self.bytes;
        self.budget.bytes.load(Relaxed).saturating_sub(others).max(self.share())
    }

    /// Notes that something of a topic's took `old` bytes, and now takes `new`.
    pub(crate) fn change(&mut self, topic: usize, old: u64, new: u64) {
        if old == new {
            return;
        }
        self.bytes = self.bytes - old + new;
        let holder = self.by_topic.get_or_default(topic);
        let before = *holder;
        holder.bytes = holder.bytes - old + new;
        let (from, to) = (class_of(before.bytes), class_of(holder.bytes));
        if from != to {
            self.unlink(before, from);
            self.link(topic, to);
        }
    }

    fn unlink(&mut self, Holder { previous, next, .. }: Holder, class: usize) {
        if class == 0 {
            return;
        }
        match previous {
            NO_TOPIC => self.classes[class] = next,
            _ => self.by_topic[previous as usize].next = next,
        }
        if next != NO_TOPIC {
            self.by_topic[next as usize].previous = previous;
        }
    }

    fn link(&mut self, topic: usize, class: usize) {
        if class == 0 {
            return;
        }
        let next = std::mem::replace(&mut self.classes[class], topic as u32);
        let holder = &mut self.by_topic[topic];
        (holder.previous, holder.next) = (NO_TOPIC, next);
        if next != NO_TOPIC {
            self.by_topic[next as usize].previous = topic as u32;
        }
        self.highest_class = self.highest_class.max(class);
    }

    /// Shows the other logs what this one holds, and returns what it must give up next.
    pub(crate) fn excess(&mut self) -> Option<Excess> {
        self.lower_highest_class();
        self.report(self.bytes, self.highest_class);
        let Budget { bytes, used, highest_classes, .. } = &*self.budget;
        let limit = bytes.load(Relaxed);
        let over = used.load(Relaxed).checked_sub(limit).filter(|over| *over > 0)?;
        let is_highest = highest_classes.iter().all(|it| it.load(Relaxed) <= self.highest_class);
        // A log that alone exceeds the budget need not wait for another, which may be idle.
        self.excess_over(if is_highest { self.bytes.saturating_sub(over) } else { limit })
    }

    /// What this log must give up next if it may hold `bytes_max`, whatever the others hold.
    pub(crate) fn excess_over(&mut self, bytes_max: u64) -> Option<Excess> {
        let over = self.bytes.checked_sub(bytes_max).filter(|over| *over > 0)?;
        self.lower_highest_class();
        let topic = self.classes[self.highest_class] as usize;
        // Once the topic has left its class, another may hold more.
        let held = self.by_topic[topic].bytes;
        Some(Excess { topic, bytes: over.min(held % (1 << class_shift(held)) + 1) })
    }

    /// Takes the place of [`Self::excess`] while this log can give up nothing. The others then neither
    /// wait for it, nor pay for more than its share.
    pub(crate) fn stand_aside(&mut self) {
        self.report(self.bytes.min(self.share()), 0);
    }

    fn lower_highest_class(&mut self) {
        while self.highest_class > 0 && self.classes[self.highest_class] == NO_TOPIC {
            self.highest_class -= 1;
        }
    }

    fn report(&mut self, bytes: u64, class: usize) {
        if bytes != self.reported_bytes {
            let reported = std::mem::replace(&mut self.reported_bytes, bytes);
            self.budget.used.fetch_add(bytes.wrapping_sub(reported), Relaxed);
        }
        let shown = &self.budget.highest_classes[self.place];
        if shown.load(Relaxed) != class {
            shown.store(class, Relaxed);
        }
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        self.report(0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_largest_topics_of_all_logs_pay() {
        for seed in 0..20 {
            let (mut rng, budget) = (fastrand::Rng::with_seed(seed), Budget::new(100_000, 3));
            let budget = Arc::new(budget);
            let mut logs = [(); 3].map(|()| Usage::new(&budget));
            for _ in 0..500 {
                let (log, topic) = (&mut logs[rng.usize(..3)], rng.usize(..20));
                log.change(topic, log.of(topic), rng.u64(..20_000) >> rng.u32(..8));
                let _ = log.excess();
                while budget.used.load(Relaxed) > 100_000 {
                    let all = logs.iter().flat_map(|log| (0..20).map(|topic| log.of(topic)));
                    let (largest, log) = (all.max().unwrap(), &mut logs[rng.usize(..3)]);
                    let Some(Excess { topic, bytes }) = log.excess() else { continue };
                    assert!(log.of(topic) * 17 / 16 >= largest, "seed {seed}");
                    log.change(topic, bytes, 0);
                    let _ = log.excess();
                    assert!(budget.used.load(Relaxed) >= 100_000, "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn a_log_that_cannot_pay_leaves_the_others_their_share() {
        let budget = Arc::new(Budget::new(1000, 2));
        let [mut stuck, mut other] = [(); 2].map(|()| Usage::new(&budget));
        stuck.change(0, 0, 900);
        other.change(0, 0, 510);
        assert_eq!((stuck.excess(), other.excess()), (None, None));
        stuck.stand_aside();
        assert_eq!(other.excess(), Some(Excess { topic: 0, bytes: 10 }));
    }
}
