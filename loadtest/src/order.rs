//! Checks the order of one reader's events, in each flow of its topic.

use std::ops::Range;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// Later than any earlier event. In a correct run, `skipped` is empty.
    New { skipped: Range<u64> },
    /// Seen or skipped already.
    Repeat,
    /// From another topic.
    Stray,
}

pub(crate) struct OrderCheck {
    first_flow: u32,
    /// The sequence number expected next on each flow.
    next: Box<[u64]>,
}

impl OrderCheck {
    pub(crate) fn new(flows: Range<u32>) -> Self {
        Self { first_flow: flows.start, next: vec![0; flows.len()].into() }
    }

    pub(crate) fn observe(&mut self, flow: u32, sequence: u64) -> Arrival {
        match self.next.get_mut(flow.wrapping_sub(self.first_flow) as usize) {
            None => Arrival::Stray,
            Some(next) if sequence < *next => Arrival::Repeat,
            Some(next) => Arrival::New { skipped: std::mem::replace(next, sequence + 1)..sequence },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_may_interleave_freely() {
        let mut order = OrderCheck::new(4..6);
        for (flow, sequence) in [(5, 0), (5, 1), (4, 0), (5, 2), (4, 1)] {
            assert_eq!(order.observe(flow, sequence), Arrival::New { skipped: sequence..sequence });
        }
    }

    #[test]
    fn a_gap_is_reported_once_even_at_the_start() {
        let mut order = OrderCheck::new(0..1);
        assert_eq!(order.observe(0, 3), Arrival::New { skipped: 0..3 });
        assert_eq!(order.observe(0, 4), Arrival::New { skipped: 4..4 });
    }

    #[test]
    fn going_back_is_a_repeat_and_does_not_move_the_reader() {
        let mut order = OrderCheck::new(0..1);
        order.observe(0, 1);
        assert_eq!(order.observe(0, 1), Arrival::Repeat);
        assert_eq!(order.observe(0, 0), Arrival::Repeat);
        assert_eq!(order.observe(0, 2), Arrival::New { skipped: 2..2 });
    }

    #[test]
    fn the_flows_of_other_topics_are_stray() {
        let mut order = OrderCheck::new(4..6);
        assert_eq!(order.observe(3, 0), Arrival::Stray);
        assert_eq!(order.observe(6, 0), Arrival::Stray);
    }
}
