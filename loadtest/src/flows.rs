//! A channel is what a reader selects: a topic, or one subject of it. A flow is the traffic from
//! one publisher to one channel.
//!
//! Separate connections race, so a flow is the widest scope in which a server must keep order.
//! There are just enough flows for every channel and every publisher to have one.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) struct Flows {
    channels: u32,
    publishers: u32,
    per_channel: u32,
}

impl Flows {
    pub(crate) fn new(channels: u32, publishers: u32) -> Self {
        Self { channels, publishers, per_channel: publishers.div_ceil(channels) }
    }

    pub(crate) fn count(self) -> u32 {
        self.channels * self.per_channel
    }

    pub(crate) fn channel(self, flow: u32) -> u32 {
        flow / self.per_channel
    }

    pub(crate) fn to_channel(self, channel: u32) -> Range<u32> {
        channel * self.per_channel..(channel + 1) * self.per_channel
    }

    pub(crate) fn publisher(self, flow: u32) -> u32 {
        flow % self.publishers
    }

    pub(crate) fn of_publisher(self, publisher: u32) -> impl Iterator<Item = u32> {
        (publisher..self.count()).step_by(self.publishers as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flow_has_one_publisher_and_one_channel() {
        for (channels, publishers) in [(1, 1), (1, 64), (1000, 50), (3, 7), (7, 3)] {
            let flows = Flows::new(channels, publishers);
            assert!((0..publishers).all(|each| flows.of_publisher(each).next().is_some()));

            let mut all: Vec<_> = (0..publishers).flat_map(|p| flows.of_publisher(p)).collect();
            all.sort_unstable();
            assert_eq!(all, (0..channels).flat_map(|c| flows.to_channel(c)).collect::<Vec<_>>());
            assert!(all.iter().all(|flow| flows.to_channel(flows.channel(*flow)).contains(flow)));
        }
    }
}
