//! Publishes to each of its flows in turn, and matches the answers to the events.

use std::time::Duration;

use anyhow::{Context, Result};
use slab::Slab;

use super::Client;
use crate::driver::{self, PublishDriver};
use crate::event::Stamp;
use crate::options::Peer;
use crate::plan::Plan;
use crate::recorder::Recorder;

pub(crate) struct Publisher {
    protocol: Box<dyn PublishDriver>,
    /// Each flow, with its route.
    flows: Vec<(u32, String)>,
    next_flow: usize,
    event: Vec<u8>,
    is_answered: bool,
    needs_subject: bool,
    /// Keyed by request id.
    unanswered: Slab<Stamp>,
    unanswered_max: usize,
}

impl Publisher {
    pub(crate) fn new(plan: &Plan, index: u32, output: &mut Vec<u8>) -> Self {
        let (protocol, flows) = (driver::publisher(plan, index, output), plan.workload.flows());
        let routed = |flow| {
            let topic = plan.workload.topic_of(flows.channel(flow));
            (flow, protocol.route(&plan.topic_name(topic)))
        };
        Self {
            flows: flows.of_publisher(index).map(routed).collect(),
            protocol,
            next_flow: 0,
            event: Vec::new(),
            is_answered: plan.peer != Peer::Nats,
            needs_subject: plan.workload.is_native(),
            unanswered: Slab::new(),
            unanswered_max: plan.pipeline_depth() as usize,
        }
    }

    pub(crate) fn may_publish(&self) -> bool {
        self.unanswered.len() < self.unanswered_max && self.protocol.has_room()
    }

    pub(crate) fn publish(
        &mut self,
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        due: Duration,
        now: Duration,
    ) {
        let (flow, route) = &self.flows[self.next_flow];
        self.next_flow = Some(self.next_flow + 1).filter(|it| *it < self.flows.len()).unwrap_or(0);
        self.event.clear();
        let stamp = recorder.on_publish(*flow, due, now, &mut self.event);
        if let Some(subject) = self.needs_subject.then(|| recorder.subject_of(stamp)).flatten() {
            self.protocol.set_subject(subject);
        }
        self.protocol.write(route, self.unanswered.vacant_key(), &self.event, output);
        match self.is_answered {
            true => drop(self.unanswered.insert(stamp)),
            false => recorder.assume_accepted(),
        }
    }
}

impl Client for Publisher {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        now: Duration,
    ) -> Result<()> {
        self.protocol.receive(input, output, &mut |id, error| {
            let stamp = self.unanswered.try_remove(id).context("the server answered no request")?;
            match error {
                None => recorder.on_accepted(stamp, now),
                Some(reason) => recorder.on_refused(stamp, reason),
            }
            Ok(())
        })
    }

    fn flush(&mut self, output: &mut Vec<u8>) {
        self.protocol.flush(output);
    }

    fn is_waiting(&self) -> bool {
        !self.protocol.is_open()
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.protocol.close(output);
    }
}
