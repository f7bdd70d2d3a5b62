//! The deliveries that the server still owes. All threads of a run share it.
//!
//! An event is in flight from its publication until it is owed to nobody.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct Ledger {
    lanes: Box<[Lane]>,
    /// By the thread that published them.
    in_flight: Box<[AtomicU64]>,
}

/// Who publishes on a lane, and how many deliveries each of its events is due.
pub(crate) struct Terms {
    pub thread: usize,
    pub audience: u32,
}

struct Lane {
    terms: Terms,
    opened: AtomicU64,
    debts: Mutex<Debts>,
}

#[derive(Default)]
struct Debts {
    /// Nothing is owed below this sequence number.
    floor: u64,
    /// Deliveries owed for each event from `floor` on.
    owed: VecDeque<u32>,
}

/// What came of striking a delivery off.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Struck {
    NotOwed,
    OneOfSeveral,
    /// The event, which this thread published, has landed.
    Last {
        thread: usize,
    },
}

impl Lane {
    fn debts(&self) -> MutexGuard<'_, Debts> {
        self.debts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Debts {
    fn raise_floor(&mut self) {
        while self.owed.pop_front_if(|owed| *owed == 0).is_some() {
            self.floor += 1;
        }
    }
}

impl Ledger {
    pub(crate) fn new(threads: usize, lanes: impl IntoIterator<Item = Terms>) -> Self {
        let lane = |terms| Lane { terms, opened: AtomicU64::new(0), debts: Mutex::default() };
        Self {
            lanes: lanes.into_iter().map(lane).collect(),
            in_flight: (0..threads).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Enters a new event and returns its sequence number.
    pub(crate) fn open(&self, lane: u32) -> u64 {
        let lane = &self.lanes[lane as usize];
        let (Terms { thread, audience }, mut debts) = (&lane.terms, lane.debts());
        debts.owed.push_back(*audience);
        debts.raise_floor();
        self.in_flight[*thread].fetch_add(u64::from(*audience > 0), Release);
        lane.opened.fetch_add(1, AcqRel)
    }

    pub(crate) fn was_opened(&self, lane: u32, sequence: u64) -> bool {
        self.lanes.get(lane as usize).is_some_and(|lane| sequence < lane.opened.load(Acquire))
    }

    /// Strikes off up to so many deliveries of an event.
    pub(crate) fn strike(&self, lane: u32, sequence: u64, deliveries: u32) -> Struck {
        let lane = &self.lanes[lane as usize];
        let mut debts = lane.debts();
        let index = sequence.checked_sub(debts.floor);
        let Some(owed @ 1..) = index.and_then(|index| debts.owed.get_mut(index as usize)) else {
            return Struck::NotOwed;
        };
        *owed = owed.saturating_sub(deliveries);
        if *owed > 0 {
            return Struck::OneOfSeveral;
        }
        debts.raise_floor();
        self.in_flight[lane.terms.thread].fetch_sub(1, Release);
        Struck::Last { thread: lane.terms.thread }
    }

    pub(crate) fn in_flight(&self, thread: usize) -> u64 {
        self.in_flight[thread].load(Acquire)
    }

    pub(crate) fn deliveries_owed(&self, thread: usize) -> u64 {
        let owed = |lane: &Lane| lane.debts().owed.iter().map(|&owed| u64::from(owed)).sum::<u64>();
        self.lanes.iter().filter(|lane| lane.terms.thread == thread).map(owed).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST: Struck = Struck::Last { thread: 1 };

    fn ledger(audience: u32) -> Ledger {
        Ledger::new(2, [Terms { thread: 1, audience }])
    }

    #[test]
    fn an_event_is_in_flight_for_its_thread_until_its_last_delivery() {
        let ledger = ledger(2);
        let event = ledger.open(0);
        assert_eq!(ledger.strike(0, event, 1), Struck::OneOfSeveral);
        assert_eq!((ledger.in_flight(1), ledger.deliveries_owed(1)), (1, 1));
        assert_eq!((ledger.in_flight(0), ledger.deliveries_owed(0)), (0, 0));
        assert_eq!(ledger.strike(0, event, 1), LAST);
        assert_eq!((ledger.in_flight(1), ledger.deliveries_owed(1)), (0, 0));
        assert_eq!(ledger.strike(0, event, 1), Struck::NotOwed);
    }

    #[test]
    fn events_settle_in_any_order_and_numbering_goes_on() {
        let ledger = ledger(1);
        let (first, second) = (ledger.open(0), ledger.open(0));
        assert_eq!(ledger.strike(0, second, 1), LAST);
        assert_eq!(ledger.strike(0, second, 1), Struck::NotOwed);
        assert_eq!(ledger.strike(0, first, 1), LAST);
        assert_eq!(ledger.open(0), 2);
    }

    #[test]
    fn without_readers_nothing_is_kept() {
        let ledger = ledger(0);
        assert_eq!([ledger.open(0), ledger.open(0)], [0, 1]);
        assert_eq!((ledger.in_flight(1), ledger.lanes[0].debts().owed.len()), (0, 0));
    }
}
