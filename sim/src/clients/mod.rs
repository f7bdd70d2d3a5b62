//! The programs that use the broker, with habits drawn from the seed. Each tells the oracle what it
//! sends and hears.

mod feed;
mod operator;
mod publisher;
mod worker;

use fastrand::Rng;
use millrace_core::{ConnectionId, Request, RequestId};

use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::process::Process;
use crate::wire::Heard;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientId(pub(crate) usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Clients are as unreliable as their habits say.
    Storm,
    /// They finish their work, and do it well.
    Calm,
}

pub(crate) trait Client {
    /// Called every millisecond. Only this may start a request.
    fn act(&mut self, cx: &mut Context<'_>);

    fn hear(&mut self, heard: Heard, cx: &mut Context<'_>);

    /// Ends its poll, stream or feed, because the broker is stopping.
    fn hang_up(&mut self, _cx: &mut Context<'_>) {}

    /// All connections are gone, and no answer to what was asked will come.
    fn on_broker_gone(&mut self);

    /// What it is still waiting for.
    fn unfinished(&self, oracle: &Oracle) -> Option<String>;
}

/// What a client has at hand.
pub(crate) struct Context<'a> {
    pub(crate) id: ClientId,
    pub(crate) now: u64,
    pub(crate) phase: Phase,
    /// The last time that [`Process::is_quiet`] held.
    pub(crate) quiet_at: u64,
    pub(crate) rng: &'a mut Rng,
    pub(crate) plan: &'a Plan,
    pub(crate) process: &'a mut Process,
    pub(crate) oracle: &'a mut Oracle,
}

impl Context<'_> {
    fn connect(&mut self) -> ConnectionId {
        self.process.connect(self.id)
    }

    /// Sends a request on a connection of its own, so through any shard.
    fn request(&mut self, request: Request) -> RequestId {
        tracing::debug!("{}: {:?} asks {request:?}", self.now, self.id);
        let conn = self.connect();
        let request_id = self.process.request(self.id, conn, request);
        self.process.wire.close(conn);
        request_id
    }

    /// Any time within `ms` from now.
    fn within(&mut self, ms: u64) -> u64 {
        self.now + self.rng.u64(..=ms)
    }
}

pub(crate) fn draw(plan: &Plan, oracle: &mut Oracle, rng: &mut Rng) -> Vec<Box<dyn Client>> {
    let pools: Vec<_> = plan.pools.iter().map(|terms| oracle.add_group(terms.clone())).collect();
    let mut clients: Vec<Box<dyn Client>> = vec![Box::new(operator::Operator::draw(rng))];
    for _ in 0..plan.publishers {
        clients.push(Box::new(publisher::Publisher::draw(rng)));
    }
    for _ in 0..plan.workers {
        clients.push(Box::new(worker::Worker::draw(plan, &pools, rng)));
    }
    for interest in &plan.feeds {
        clients.push(Box::new(feed::Feed::draw(interest.clone(), rng)));
    }
    clients
}
