//! Ties the bridge's loop to the mailboxes.

use std::io;
use std::os::fd::OwnedFd;

use millrace_bridges::eventmesh::{Arrival, Lines, ReturnAddress, Utterance};
use millrace_core::{Message, ShardId};

use super::wiring::{Mail, Milestone, Wiring};

pub(crate) struct BridgeLines {
    wiring: Wiring,
    outgoing: Vec<(ShardId, Mail)>,
}

impl BridgeLines {
    pub(crate) fn new(wiring: Wiring) -> Self {
        Self { wiring, outgoing: Vec::new() }
    }
}

impl Lines for BridgeLines {
    fn waker(&self) -> io::Result<OwnedFd> {
        self.wiring.waker().descriptor()
    }

    fn collect(&mut self) -> Vec<Arrival> {
        self.wiring.waker().begin_turn();
        let arrival = |mail| match mail {
            Mail::Messages(messages) => Arrival::Messages(messages),
            Mail::ToBridge(arrival) => *arrival,
            Mail::Drain => Arrival::Drain,
            Mail::Close => Arrival::Close,
            _ => unreachable!("the bridge has no logs, and no connections of a shard's"),
        };
        self.wiring.mail().map(arrival).collect()
    }

    fn dispatch(
        &mut self,
        messages: &mut [Vec<Message>],
        utterances: Vec<(ReturnAddress, Utterance)>,
    ) -> bool {
        self.outgoing
            .extend(utterances.into_iter().map(|it| (it.0.shard, Mail::FromBridge(Box::new(it)))));
        self.wiring.pass_messages(messages) & self.wiring.post(&mut self.outgoing)
    }

    fn may_sleep(&self) -> bool {
        self.wiring.waker().try_sleep()
    }

    fn report_started(&self) {
        self.wiring.reach(Milestone::Started);
    }

    fn report_drained(&self) {
        self.wiring.reach(Milestone::Drained);
    }
}
