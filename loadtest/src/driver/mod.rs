//! How each peer is published to and followed. What is sent, and how it is checked, is the same for all.

mod http;
mod multiplex;
mod nats;
mod redis;

use anyhow::Result;

use crate::options::{Peer, Scenario, Transport};
use crate::plan::Plan;

/// The id that a publish was given, and the server's words if it refused it.
pub(crate) type OnAnswer<'a> = &'a mut dyn FnMut(usize, Option<String>) -> Result<()>;

/// A publisher's side of a connection.
pub(crate) trait Outlet {
    /// What [`Self::write`] needs to know of a topic, worked out once.
    fn route(&self, topic: &str) -> String;

    fn write(&mut self, route: &str, id: usize, event: &[u8], output: &mut Vec<u8>);

    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnAnswer) -> Result<()>;

    fn is_open(&self) -> bool {
        true
    }

    fn close(&self, _output: &mut Vec<u8>) {}
}

pub(crate) type OnEvent<'a> = &'a mut dyn FnMut(&[u8]);

/// A reader's side of a connection.
pub(crate) trait Feed {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()>;

    /// Whether whatever is published from now on is owed to it.
    fn is_open(&self) -> bool;

    fn close(&self, _output: &mut Vec<u8>) {}
}

/// What a reader asks for.
#[derive(Default)]
pub(crate) struct Interest {
    pub topic: String,
    pub subject: Option<String>,
    pub filter: Option<String>,
}

/// Each of these writes its opening request to `output`.
pub(crate) fn outlet(plan: &Plan, publisher: u32, output: &mut Vec<u8>) -> Box<dyn Outlet> {
    match plan.peer {
        Peer::Nats => Box::new(nats::Publish::open(None, output)),
        Peer::Jetstream => {
            let inbox = plan.name(format_args!("answers-{publisher}"));
            Box::new(nats::Publish::open(Some(inbox), output))
        }
        Peer::Redis => Box::new(redis::Publish::new(plan.scenario == Scenario::Durable)),
        _ if plan.workload.pipelined => Box::new(multiplex::Publish::open(plan, output)),
        _ => Box::new(http::Publish::new(plan)),
    }
}

pub(crate) fn feed(plan: &Plan, interest: Interest, output: &mut Vec<u8>) -> Box<dyn Feed> {
    let headers = &plan.feeds.headers;
    match (plan.peer, plan.workload.transport) {
        (Peer::Nats | Peer::Jetstream, _) => {
            Box::new(nats::Follow::open(headers, interest, output))
        }
        (Peer::Redis, _) => Box::new(redis::Follow::open(&interest, output)),
        (_, Transport::Websocket) => Box::new(http::Socket::open(headers, &interest, output)),
        (_, Transport::Sse) => Box::new(http::Stream::open(headers, &interest, output)),
        (_, Transport::Multiplexed) => Box::new(multiplex::Follow::open(headers, interest, output)),
    }
}
