//! A driver for each kind of server, to publish and to read feeds. The events and their checks are
//! the same for all.

mod centrifugo;
mod fast_batch;
mod http;
mod http_batch;
mod multiplex;
mod native;
mod nats;
mod redis;

use anyhow::Result;

use crate::event::SubjectName;
use crate::options::{Peer, Scenario, Transport};
use crate::plan::Plan;

/// Called with the id of a publish, and with the server's error if it was refused.
pub(crate) type OnAnswer<'a> = &'a mut dyn FnMut(usize, Option<String>) -> Result<()>;

/// A publisher's side of a connection.
pub(crate) trait PublishDriver {
    /// Precomputes what [`Self::write`] needs for a topic.
    fn route(&self, topic: &str) -> String;

    fn write(&mut self, route: &str, id: usize, event: &[u8], output: &mut Vec<u8>);

    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnAnswer) -> Result<()>;

    /// Gives the next event a subject, for a protocol that does not have it in the event's bytes.
    fn set_subject(&mut self, _subject: SubjectName) {}

    /// Writes the events that [`Self::write`] has gathered.
    fn flush(&mut self, _output: &mut Vec<u8>) {}

    /// Whether the protocol's own flow control allows another event.
    fn has_room(&self) -> bool {
        true
    }

    fn is_open(&self) -> bool {
        true
    }

    fn close(&self, _output: &mut Vec<u8>) {}
}

pub(crate) type OnEvent<'a> = &'a mut dyn FnMut(&[u8]);

/// A reader's side of a connection.
pub(crate) trait FeedDriver {
    fn receive(&mut self, input: &mut [u8], output: &mut Vec<u8>, on: OnEvent) -> Result<()>;

    /// Whether the reader must receive whatever is published from now on.
    fn is_open(&self) -> bool;

    fn close(&self, _output: &mut Vec<u8>) {}
}

/// What a reader asks for.
#[derive(Default)]
pub(crate) struct Interest {
    /// The id to give the feed, where the client chooses one.
    pub feed_id: usize,
    pub topic: String,
    pub subject: Option<String>,
    pub filter: Option<String>,
}

/// Creates the peer's driver for a publisher, and writes its opening request to `output`.
pub(crate) fn publisher(
    plan: &Plan,
    publisher: u32,
    output: &mut Vec<u8>,
) -> Box<dyn PublishDriver> {
    match plan.peer {
        Peer::Nats => Box::new(nats::Publish::open(None, output)),
        Peer::Jetstream => {
            let inbox = plan.name(format_args!("answers-{publisher}"));
            match plan.workload.batch {
                Some(events) => Box::new(fast_batch::Publish::open(inbox, events, output)),
                None => Box::new(nats::Publish::open(Some(inbox), output)),
            }
        }
        Peer::Redis => Box::new(redis::Publish::new(matches!(
            plan.scenario,
            Scenario::Durable | Scenario::Ingest
        ))),
        Peer::Centrifugo => Box::new(centrifugo::Publish::open(&plan.endpoint.headers, output)),
        _ if plan.workload.is_native() => Box::new(native::Publish::open(plan, output)),
        _ if let Some(events) = plan.workload.batch => {
            Box::new(http_batch::Publish::new(plan, events))
        }
        _ if plan.workload.pipelined => Box::new(multiplex::Publish::open(plan, output)),
        _ => Box::new(http::Publish::new(plan)),
    }
}

/// Creates the peer's driver for a reader, and writes its opening request to `output`.
pub(crate) fn feed(plan: &Plan, interest: Interest, output: &mut Vec<u8>) -> Box<dyn FeedDriver> {
    let headers = &plan.feeds.headers;
    match (plan.peer, plan.workload.transport) {
        (Peer::Nats | Peer::Jetstream, _) => Box::new(nats::Follow::open(
            plan.has_own_feed_url.then_some(headers.as_str()),
            interest,
            output,
        )),
        (Peer::Redis, _) => Box::new(redis::Follow::open(&interest, output)),
        (Peer::Centrifugo, _) => Box::new(centrifugo::Follow::open(headers, interest, output)),
        (_, Transport::Native) => Box::new(native::Follow::open(headers, interest, output)),
        (_, Transport::Websocket) => Box::new(http::Socket::open(headers, &interest, output)),
        (_, Transport::Sse) => Box::new(http::Stream::open(headers, &interest, output)),
        (_, Transport::Multiplexed) => Box::new(multiplex::Follow::open(headers, interest, output)),
    }
}
