//! The roles that a connection can have. None of them touches a socket or a clock.

mod follower;
mod native_worker;
mod publisher;
mod pull_worker;
mod reader;
mod worker;

use std::time::Duration;

use anyhow::Result;

pub(crate) use self::follower::{FeedPosition, Follower};
use self::native_worker::NativeWorker;
pub(crate) use self::publisher::Publisher;
use self::pull_worker::PullWorker;
use self::reader::Reader;
use self::worker::Worker;
use crate::options::{Peer, Scenario};
use crate::plan::Plan;
use crate::recorder::Recorder;

pub(crate) trait Client {
    /// Consumes `input`, which arrived at `now`.
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        now: Duration,
    ) -> Result<()>;

    /// Writes what the client has gathered, before its output is sent.
    fn flush(&mut self, _output: &mut Vec<u8>) {}

    /// Whether the server has yet to confirm that this client has joined, or left.
    fn is_waiting(&self) -> bool;

    /// Removes any state on the server that would outlive the connection.
    fn leave(&mut self, _output: &mut Vec<u8>) {}

    /// Writes the protocol's closing message. No answer will be read.
    fn close(&self, output: &mut Vec<u8>);
}

/// Creates the plan's consumer number `index`, and writes its opening request to `output`.
pub(crate) fn consumer(plan: &Plan, index: usize, output: &mut Vec<u8>) -> Box<dyn Client> {
    let topic = (index % plan.workload.topics as usize) as u32;
    let bystander =
        index.checked_sub(plan.workload.topics as usize * plan.workload.readers as usize);
    if let Some((number, by)) = bystander.zip(plan.workload.by) {
        return Box::new(Reader::bystander(plan, topic, number, by, output));
    }
    match (plan.scenario, plan.peer) {
        (Scenario::Queue, Peer::Jetstream) => {
            Box::new(PullWorker::new(plan, topic, plan.client_id(index), output))
        }
        (Scenario::Queue, _) if plan.workload.is_native() => {
            Box::new(NativeWorker::new(plan, topic, plan.client_id(index), output))
        }
        (Scenario::Queue, _) => Box::new(Worker::new(plan, topic, plan.client_id(index), output)),
        _ => Box::new(Reader::new(plan, index, output)),
    }
}
