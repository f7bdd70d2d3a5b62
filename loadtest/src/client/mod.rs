//! The parts that a connection can play. None of them touches a socket or a clock.

mod follower;
mod publisher;
mod puller;
mod reader;
mod worker;

use std::time::Duration;

use anyhow::Result;

pub(crate) use self::follower::{Follower, Place};
pub(crate) use self::publisher::Publisher;
use self::puller::Puller;
use self::reader::Reader;
use self::worker::Worker;
use crate::options::{Peer, Scenario};
use crate::plan::Plan;
use crate::tally::Tally;

pub(crate) trait Client {
    /// Consumes `input`, which arrived at `now`.
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        tally: &mut Tally,
        now: Duration,
    ) -> Result<()>;

    /// Whether the server has yet to confirm that this client has joined, or left.
    fn is_waiting(&self) -> bool;

    /// Undoes whatever would outlive the connection.
    fn leave(&mut self, _output: &mut Vec<u8>) {}

    /// Says goodbye. No answer will be read.
    fn close(&self, output: &mut Vec<u8>);
}

/// The plan's consumer number `index`, with its opening request written to `output`.
pub(crate) fn consumer(plan: &Plan, index: usize, output: &mut Vec<u8>) -> Box<dyn Client> {
    let topic = (index % plan.workload.topics as usize) as u32;
    let bystander =
        index.checked_sub(plan.workload.topics as usize * plan.workload.readers as usize);
    if let Some((number, by)) = bystander.zip(plan.workload.by) {
        return Box::new(Reader::bystander(plan, topic, number, by, output));
    }
    match (plan.scenario, plan.peer) {
        (Scenario::Queue, Peer::Jetstream) => {
            Box::new(Puller::new(plan, topic, plan.client_id(index), output))
        }
        (Scenario::Queue, _) => Box::new(Worker::new(plan, topic, plan.client_id(index), output)),
        _ => Box::new(Reader::new(plan, index as u32 % plan.workload.channels(), output)),
    }
}
