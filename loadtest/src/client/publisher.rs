//! Publishes to each of its lanes in turn, and matches the answers to the events.

use std::time::Duration;

use anyhow::{Context, Result};
use slab::Slab;

use super::Client;
use crate::dialect::{self, Outlet};
use crate::event::Stamp;
use crate::options::Peer;
use crate::plan::Plan;
use crate::tally::Tally;

pub(crate) struct Publisher {
    outlet: Box<dyn Outlet>,
    /// Each lane, with its route.
    lanes: Vec<(u32, String)>,
    next_lane: usize,
    event: Vec<u8>,
    is_answered: bool,
    /// Keyed by request id.
    unanswered: Slab<Stamp>,
    unanswered_max: usize,
}

impl Publisher {
    pub(crate) fn new(plan: &Plan, index: u32, output: &mut Vec<u8>) -> Self {
        let (outlet, lanes) = (dialect::outlet(plan, index, output), plan.workload.lanes());
        let routed = |lane| {
            let topic = plan.workload.topic_of(lanes.channel(lane));
            (lane, outlet.route(&plan.topic_name(topic)))
        };
        Self {
            lanes: lanes.of_publisher(index).map(routed).collect(),
            outlet,
            next_lane: 0,
            event: Vec::new(),
            is_answered: plan.peer != Peer::Nats,
            unanswered: Slab::new(),
            unanswered_max: plan.pipeline_depth() as usize,
        }
    }

    pub(crate) fn may_publish(&self) -> bool {
        self.unanswered.len() < self.unanswered_max
    }

    pub(crate) fn publish(
        &mut self,
        output: &mut Vec<u8>,
        tally: &mut Tally,
        due: Duration,
        now: Duration,
    ) {
        let (lane, route) = &self.lanes[self.next_lane];
        self.next_lane = (self.next_lane + 1) % self.lanes.len();
        self.event.clear();
        let stamp = tally.issue(*lane, due, now, &mut self.event);
        self.outlet.write(route, self.unanswered.vacant_key(), &self.event, output);
        match self.is_answered {
            true => drop(self.unanswered.insert(stamp)),
            false => tally.presume_accepted(),
        }
    }
}

impl Client for Publisher {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        tally: &mut Tally,
        now: Duration,
    ) -> Result<()> {
        self.outlet.receive(input, output, &mut |id, refusal| {
            let stamp = self.unanswered.try_remove(id).context("the server answered no request")?;
            match refusal {
                None => tally.accepted(stamp, now),
                Some(reason) => tally.refused(stamp, reason),
            }
            Ok(())
        })
    }

    fn is_waiting(&self) -> bool {
        !self.outlet.is_open()
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.outlet.close(output);
    }
}
