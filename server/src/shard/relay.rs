//! The loop of the relay's thread, which in a cluster stands for the logs of the other instances.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use millrace_cluster::Instance;
use millrace_core::relay::{Input, Relay};
use millrace_io::{Net, NextTurn, Service};

use super::{Channels, Mail, Milestone};

/// The relay has no timers, and is woken for everything else.
const IDLE: Duration = Duration::from_secs(60);
const FULL_QUEUE_RETRY: Duration = Duration::from_millis(1);

pub(crate) struct RelayLoop {
    relay: Relay,
    channels: Channels,
    inputs: mpsc::Receiver<Input>,
    instance: Arc<Instance>,
}

impl RelayLoop {
    pub(crate) fn new(
        relay: Relay,
        channels: Channels,
        inputs: mpsc::Receiver<Input>,
        instance: Arc<Instance>,
    ) -> Self {
        channels.reach(Milestone::Started);
        Self { relay, channels, inputs, instance }
    }
}

impl Service for RelayLoop {
    fn turn(&mut self, _: &mut Net) -> NextTurn {
        let Self { relay, channels, inputs, instance } = self;
        for mail in channels.mail() {
            match mail {
                Mail::Messages(messages) => relay.receive(messages),
                // The relay has nothing to drain, because the shards wait for their clients'
                // requests to it.
                Mail::Drain => channels.reach(Milestone::Drained),
                Mail::Close => return NextTurn::Stop,
                _ => unreachable!("the relay has neither logs nor connections"),
            }
        }
        inputs.try_iter().for_each(|input| relay.handle(input));
        relay.take_outputs().into_iter().for_each(|output| instance.handle_output(output));
        let all_passed_on = channels.pass_messages(relay.outboxes());
        NextTurn::At(Instant::now() + if all_passed_on { IDLE } else { FULL_QUEUE_RETRY })
    }
}
