//! The deliveries that the server still owes.
//!
//! An event is in flight from its publication until it is owed to nobody.

use std::collections::VecDeque;

pub(crate) struct Ledger {
    lanes: Vec<Lane>,
    /// Deliveries due for each event.
    audience: u32,
    in_flight: u64,
}

#[derive(Clone, Default)]
struct Lane {
    /// Nothing is owed below this sequence number.
    floor: u64,
    /// Deliveries owed for each event from `floor` on.
    owed: VecDeque<u32>,
}

impl Lane {
    fn next(&self) -> u64 {
        self.floor + self.owed.len() as u64
    }

    fn owed_mut(&mut self, sequence: u64) -> Option<&mut u32> {
        self.owed.get_mut(sequence.checked_sub(self.floor)? as usize).filter(|owed| **owed > 0)
    }

    fn raise_floor(&mut self) {
        while self.owed.pop_front_if(|owed| *owed == 0).is_some() {
            self.floor += 1;
        }
    }
}

impl Ledger {
    pub(crate) fn new(lanes: u32, audience: u32) -> Self {
        Self { lanes: vec![Lane::default(); lanes as usize], audience, in_flight: 0 }
    }

    /// Enters a new event and returns its sequence number.
    pub(crate) fn open(&mut self, lane: u32) -> u64 {
        let lane = &mut self.lanes[lane as usize];
        let sequence = lane.next();
        lane.owed.push_back(self.audience);
        lane.raise_floor();
        self.in_flight += u64::from(self.audience > 0);
        sequence
    }

    pub(crate) fn was_opened(&self, lane: u32, sequence: u64) -> bool {
        self.lanes.get(lane as usize).is_some_and(|lane| sequence < lane.next())
    }

    /// Strikes off one delivery of an event. Returns whether any was owed.
    pub(crate) fn settle(&mut self, lane: u32, sequence: u64) -> bool {
        self.strike_off(lane, sequence, 1)
    }

    /// Expects no more of an event.
    pub(crate) fn cancel(&mut self, lane: u32, sequence: u64) {
        self.strike_off(lane, sequence, self.audience);
    }

    fn strike_off(&mut self, lane: u32, sequence: u64, deliveries: u32) -> bool {
        let lane = &mut self.lanes[lane as usize];
        let Some(owed) = lane.owed_mut(sequence) else { return false };
        *owed = owed.saturating_sub(deliveries);
        if *owed == 0 {
            self.in_flight -= 1;
            lane.raise_floor();
        }
        true
    }

    pub(crate) fn in_flight(&self) -> u64 {
        self.in_flight
    }

    pub(crate) fn deliveries_owed(&self) -> u64 {
        self.lanes.iter().flat_map(|lane| &lane.owed).map(|&owed| u64::from(owed)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_in_flight_until_its_last_delivery() {
        let mut ledger = Ledger::new(1, 2);
        let event = ledger.open(0);
        assert!(ledger.settle(0, event));
        assert_eq!((ledger.in_flight(), ledger.deliveries_owed()), (1, 1));
        assert!(ledger.settle(0, event));
        assert_eq!((ledger.in_flight(), ledger.deliveries_owed()), (0, 0));
        assert!(!ledger.settle(0, event));
    }

    #[test]
    fn events_settle_in_any_order_and_numbering_goes_on() {
        let mut ledger = Ledger::new(1, 1);
        let (first, second) = (ledger.open(0), ledger.open(0));
        assert!(ledger.settle(0, second));
        assert!(!ledger.settle(0, second));
        assert!(ledger.settle(0, first));
        assert_eq!(ledger.open(0), 2);
    }

    #[test]
    fn without_readers_nothing_is_kept() {
        let mut ledger = Ledger::new(1, 0);
        assert_eq!([ledger.open(0), ledger.open(0)], [0, 1]);
        assert_eq!((ledger.in_flight(), ledger.lanes[0].owed.len()), (0, 0));
    }
}
