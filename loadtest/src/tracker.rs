//! Tracks the deliveries that the server has yet to make. All threads of a run share one tracker.
//!
//! An event is in flight from its publication until its last expected delivery.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct DeliveryTracker {
    flows: Box<[Flow]>,
    /// How many events are in flight, for each publishing thread.
    in_flight: Box<[AtomicU64]>,
}

/// The thread that publishes on a flow, and how many deliveries each of its events must have.
pub(crate) struct FlowSpec {
    pub thread: usize,
    pub deliveries_per_event: u32,
}

struct Flow {
    spec: FlowSpec,
    published: AtomicU64,
    pending: Mutex<Pending>,
}

#[derive(Default)]
struct Pending {
    /// Every event below this sequence number is fully delivered.
    floor: u64,
    /// The missing deliveries of each event from `floor` on.
    missing: VecDeque<u32>,
}

/// The result of counting a delivery.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Counted {
    NotExpected,
    OneOfSeveral,
    /// The event is now fully delivered. `thread` is the one that published it.
    Last {
        thread: usize,
    },
}

impl Flow {
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pending {
    fn raise_floor(&mut self) {
        while self.missing.pop_front_if(|missing| *missing == 0).is_some() {
            self.floor += 1;
        }
    }
}

impl DeliveryTracker {
    pub(crate) fn new(threads: usize, flows: impl IntoIterator<Item = FlowSpec>) -> Self {
        let flow = |spec| Flow { spec, published: AtomicU64::new(0), pending: Mutex::default() };
        Self {
            flows: flows.into_iter().map(flow).collect(),
            in_flight: (0..threads).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Adds a new event and returns its sequence number.
    pub(crate) fn add_event(&self, flow: u32) -> u64 {
        let flow = &self.flows[flow as usize];
        let (FlowSpec { thread, deliveries_per_event }, mut pending) = (&flow.spec, flow.pending());
        pending.missing.push_back(*deliveries_per_event);
        pending.raise_floor();
        self.in_flight[*thread].fetch_add(u64::from(*deliveries_per_event > 0), Release);
        flow.published.fetch_add(1, AcqRel)
    }

    pub(crate) fn was_published(&self, flow: u32, sequence: u64) -> bool {
        self.flows.get(flow as usize).is_some_and(|flow| sequence < flow.published.load(Acquire))
    }

    /// Counts up to `deliveries` of an event's missing deliveries as done.
    pub(crate) fn count_deliveries(&self, flow: u32, sequence: u64, deliveries: u32) -> Counted {
        let flow = &self.flows[flow as usize];
        let mut pending = flow.pending();
        let index = sequence.checked_sub(pending.floor);
        let Some(missing @ 1..) = index.and_then(|index| pending.missing.get_mut(index as usize))
        else {
            return Counted::NotExpected;
        };
        *missing = missing.saturating_sub(deliveries);
        if *missing > 0 {
            return Counted::OneOfSeveral;
        }
        pending.raise_floor();
        self.in_flight[flow.spec.thread].fetch_sub(1, Release);
        Counted::Last { thread: flow.spec.thread }
    }

    pub(crate) fn in_flight(&self, thread: usize) -> u64 {
        self.in_flight[thread].load(Acquire)
    }

    pub(crate) fn missing_deliveries(&self, thread: usize) -> u64 {
        let missing = |flow: &Flow| {
            flow.pending().missing.iter().map(|&missing| u64::from(missing)).sum::<u64>()
        };
        self.flows.iter().filter(|flow| flow.spec.thread == thread).map(missing).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST: Counted = Counted::Last { thread: 1 };

    fn tracker(deliveries_per_event: u32) -> DeliveryTracker {
        DeliveryTracker::new(2, [FlowSpec { thread: 1, deliveries_per_event }])
    }

    #[test]
    fn an_event_is_in_flight_for_its_thread_until_its_last_delivery() {
        let tracker = tracker(2);
        let event = tracker.add_event(0);
        assert_eq!(tracker.count_deliveries(0, event, 1), Counted::OneOfSeveral);
        assert_eq!((tracker.in_flight(1), tracker.missing_deliveries(1)), (1, 1));
        assert_eq!((tracker.in_flight(0), tracker.missing_deliveries(0)), (0, 0));
        assert_eq!(tracker.count_deliveries(0, event, 1), LAST);
        assert_eq!((tracker.in_flight(1), tracker.missing_deliveries(1)), (0, 0));
        assert_eq!(tracker.count_deliveries(0, event, 1), Counted::NotExpected);
    }

    #[test]
    fn events_complete_in_any_order_and_numbering_goes_on() {
        let tracker = tracker(1);
        let (first, second) = (tracker.add_event(0), tracker.add_event(0));
        assert_eq!(tracker.count_deliveries(0, second, 1), LAST);
        assert_eq!(tracker.count_deliveries(0, second, 1), Counted::NotExpected);
        assert_eq!(tracker.count_deliveries(0, first, 1), LAST);
        assert_eq!(tracker.add_event(0), 2);
    }

    #[test]
    fn without_readers_nothing_is_kept() {
        let tracker = tracker(0);
        assert_eq!([tracker.add_event(0), tracker.add_event(0)], [0, 1]);
        assert_eq!((tracker.in_flight(1), tracker.flows[0].pending().missing.len()), (0, 0));
    }
}
