//! A lane is the traffic from one publisher to one topic.
//!
//! Separate connections race, so a lane is the widest scope in which a server owes us an order.
//! There are just enough lanes for every topic and every publisher to have one.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    topics: u32,
    publishers: u32,
    per_topic: u32,
}

impl Lanes {
    pub(crate) fn new(topics: u32, publishers: u32) -> Self {
        Self { topics, publishers, per_topic: publishers.div_ceil(topics) }
    }

    pub(crate) fn count(self) -> u32 {
        self.topics * self.per_topic
    }

    pub(crate) fn topic(self, lane: u32) -> u32 {
        lane / self.per_topic
    }

    pub(crate) fn to_topic(self, topic: u32) -> Range<u32> {
        topic * self.per_topic..(topic + 1) * self.per_topic
    }

    pub(crate) fn of_publisher(self, publisher: u32) -> impl Iterator<Item = u32> {
        (publisher..self.count()).step_by(self.publishers as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lane_has_one_publisher_and_one_topic() {
        for (topics, publishers) in [(1, 1), (1, 64), (1000, 50), (3, 7), (7, 3)] {
            let lanes = Lanes::new(topics, publishers);
            assert!((0..publishers).all(|each| lanes.of_publisher(each).next().is_some()));

            let mut all: Vec<_> = (0..publishers).flat_map(|p| lanes.of_publisher(p)).collect();
            all.sort_unstable();
            assert_eq!(all, (0..topics).flat_map(|t| lanes.to_topic(t)).collect::<Vec<_>>());
            assert!(all.iter().all(|lane| lanes.to_topic(lanes.topic(*lane)).contains(lane)));
        }
    }
}
