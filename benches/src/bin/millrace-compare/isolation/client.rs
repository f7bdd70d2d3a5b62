//! The heavy client. Its bytes are made beforehand, so that it needs little of the bystander's core.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use crate::http::{Connection, Reply};

/// Where a step's requests go.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Traffic,
    Admin,
    /// A new connection to the traffic port, which stays open and is not read again.
    Stream,
}

/// Pipelined requests. The next step begins when all of them have their answers.
pub(super) struct Step {
    pub target: Target,
    pub bytes: Vec<u8>,
    pub requests: usize,
    pub repeats: usize,
}

pub(super) struct Client {
    port: u16,
    traffic: Connection,
    admin: Connection,
    streams: Vec<Connection>,
    /// How many answers had each status and code.
    pub outcomes: BTreeMap<String, u64>,
}

impl Client {
    pub(super) fn connect(port: u16) -> Result<Self> {
        let (traffic, admin) = (Connection::open(port)?, Connection::open(port + 1)?);
        Ok(Self { port, traffic, admin, streams: Vec::new(), outcomes: BTreeMap::new() })
    }

    /// Returns whether all answers came before the deadline.
    pub(super) fn run(&mut self, steps: &[Step], deadline: Instant) -> Result<bool> {
        for step in steps.iter().flat_map(|step| std::iter::repeat_n(step, step.repeats)) {
            let connection = match step.target {
                Target::Traffic => &mut self.traffic,
                Target::Admin => &mut self.admin,
                Target::Stream => self.streams.push_mut(Connection::open(self.port)?),
            };
            let count = |reply: Reply<'_>| *self.outcomes.entry(reply.outcome()).or_default() += 1;
            if !connection.exchange(&step.bytes, step.requests, deadline, count)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
