//! The interface between the world and a simulated client.

use fastrand::Rng;
use millrace_core::{ConnectionId, Request, RequestId};

use crate::network::{ClientId, Output};
use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::process::Process;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Faults are injected, and clients misbehave.
    Faults,
    /// No new fault is injected, and clients finish their work correctly.
    Settling,
}

pub(crate) trait Client {
    /// Called every millisecond. No other method may start a request.
    fn tick(&mut self, cx: &mut Context<'_>);

    fn receive(&mut self, output: Output, cx: &mut Context<'_>);

    /// Ends the client's poll, stream or feed, because the broker is stopping.
    fn disconnect(&mut self, _cx: &mut Context<'_>) {}

    /// All connections are gone, and no pending request will be answered.
    fn on_broker_gone(&mut self);

    /// Describes what the client is still waiting for, if anything.
    fn unfinished(&self, oracle: &Oracle) -> Option<String>;
}

/// The parts of the simulation that a client may use during one call.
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
    pub(super) fn connect(&mut self) -> ConnectionId {
        self.process.connect(self.id)
    }

    /// Sends a request on a new connection, which can be on any shard.
    pub(super) fn request(&mut self, request: Request) -> RequestId {
        tracing::debug!("{}: {:?} requests {request:?}", self.now, self.id);
        let conn = self.connect();
        let request_id = self.process.request(self.id, conn, request);
        self.process.network.close(conn);
        request_id
    }

    /// A random time within `ms` from now.
    pub(super) fn within(&mut self, ms: u64) -> u64 {
        self.now + self.rng.u64(..=ms)
    }
}
