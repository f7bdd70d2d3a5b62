//! Joins a backend to the stores. Like the core, it is handed the time and never blocks.

mod lateness;
mod mirror;
mod tails;
#[cfg(test)]
mod tests;
mod writes;

use std::sync::Arc;

use millrace_core::{
    Answer, ApiError, BackendRequest, Caller, ClientSink, ConnectionId, Delivery, EventBatch,
    FeedNotice, Millis, Name, Now, Request, RequestId, Shard, Topics,
};

use self::tails::Tails;
pub use self::writes::PRODUCE_TIMEOUT;
use self::writes::Writes;
use crate::{Backend, Fault, Report, Status};

/// For requests whose answer changes nothing.
const NO_REQUEST_ID: RequestId = RequestId(usize::MAX);

/// How the adapter goes about its work. `docs/configuration.md` explains each.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct Tuning {
    pub batch_events: usize,
    pub batch_timeout_ms: u64,
    pub throttle_ms: u64,
    /// `None` is for ever.
    pub retries_max: Option<u32>,
    pub retry_interval_ms: u64,
    /// Topics to follow without waiting for their first use.
    pub followed: Vec<Topics>,
    /// A reader must then find the same topics and places on every instance.
    pub is_in_cluster: bool,
}

/// Each turn, the caller hands in the time, the backend's reports and the stores' messages, calls
/// [`Self::turn`], and passes on the messages in [`Self::core`].
pub struct Adapter {
    link: Link,
    writes: Writes,
    tails: Tails,
    /// Attempts to reach the backend that have failed in a row.
    failures: u32,
}

/// What both directions work with.
struct Link {
    core: Shard<()>,
    backend: Box<dyn Backend>,
    tuning: Tuning,
    status: Arc<Status>,
    now: Millis,
    unix_ms: u64,
    /// Why the backend cannot be reached.
    fault: Option<Fault>,
}

impl Link {
    fn request(&mut self, request_id: RequestId, request: Request) {
        self.core.request(request_id, &Caller::default(), request);
    }
}

impl Adapter {
    /// `core` is the adapter's own, without logs.
    pub fn new(
        mut core: Shard<()>,
        backend: Box<dyn Backend>,
        tuning: Tuning,
        status: Arc<Status>,
    ) -> Self {
        core.open_stream(ConnectionId(0), (), &Caller::default(), Name::forwarder());
        let link = Link { core, backend, tuning, status, now: Millis(0), unix_ms: 0, fault: None };
        Self { link, writes: Writes::default(), tails: Tails::default(), failures: 0 }
    }

    /// Its way to the stores.
    pub fn core(&mut self) -> &mut Shard<()> {
        &mut self.link.core
    }

    /// Sets the time for all calls until the next.
    pub fn set_time(&mut self, now: Now) {
        (self.link.now, self.link.unix_ms) = (now.steady, now.unix_ms);
        self.link.core.set_time(now);
    }

    /// Takes in what the backend has said.
    pub fn report(&mut self, report: Report) {
        let link = &mut self.link;
        match report {
            Report::Produced(id, outcomes) => {
                self.writes.on_produced(id, outcomes, link, |topic, origin| {
                    self.tails.expect(topic, origin)
                });
            }
            Report::Fetched(id, fetched) => self.tails.on_fetched(id, fetched, link),
            Report::Topics(topics) => self.tails.on_topics(topics, link),
            Report::Up => {
                tracing::info!("the backend answers");
                self.failures = 0;
                if link.fault.take().is_some() {
                    self.tails.on_backend_back(link);
                    link.core.set_stale(None, false);
                }
                link.status.set_fault(None);
            }
            Report::Down(fault) => {
                if link.fault.as_ref().is_none_or(|known| known.kind != fault.kind) {
                    tracing::error!(%fault, "cannot reach the backend");
                }
                self.failures = self.failures.saturating_add(1);
                link.status.stats.faults.add(1);
                link.status.set_fault(Some(fault.clone()));
                if link.fault.replace(fault).is_none() {
                    link.core.set_stale(None, true);
                }
            }
        }
    }

    /// Does what is due. Returns when to call it again if nothing happens before then.
    pub fn turn(&mut self) -> Millis {
        let link = &mut self.link;
        let takes_more_at = self.writes.takes_more_at(link.now);
        let has_room = takes_more_at.is_some_and(|at| at <= link.now);
        let mut heard = Heard { has_room, ..Heard::default() };
        if heard.has_room {
            link.core.drained(ConnectionId(0));
        }
        let core_due = link.core.turn(&mut heard);
        heard.deliveries.into_iter().for_each(|delivery| self.writes.forward(delivery, link.now));
        heard.stored.into_iter().for_each(|request_id| self.tails.on_stored(request_id, link));
        for backend_request in link.core.take_backend_requests() {
            match backend_request {
                BackendRequest::Produce { topic, events, publisher } => {
                    self.writes.publish(topic, events, publisher, link)
                }
                BackendRequest::Tail { stream, from, coverage } => {
                    self.tails.start(stream, from, coverage, link)
                }
                BackendRequest::Untail { stream } => self.tails.end(&stream, link),
                BackendRequest::CatchUp { topics, deferred } => {
                    self.tails.defer(topics, deferred, link)
                }
                BackendRequest::Follow(topics) => self.tails.follow(topics, link),
            }
        }
        let due = core_due.min(self.writes.turn(link)).min(self.tails.turn(link));
        takes_more_at.filter(|_| !has_room).map_or(due, |at| at.min(due))
    }

    /// The fault, once the backend has been away for more attempts than it is given.
    pub fn has_given_up(&self) -> Option<&Fault> {
        self.link
            .fault
            .as_ref()
            .filter(|_| self.link.tuning.retries_max.is_some_and(|max| self.failures > max))
    }

    /// From now on nothing is held back, and no more is forwarded.
    pub fn drain(&mut self) {
        self.writes.drain();
        self.tails.drain();
    }

    /// Whether the backend owes no answer.
    pub fn is_idle(&self) -> bool {
        self.writes.is_idle()
    }
}

/// What the stores have said in one turn.
#[derive(Default)]
struct Heard {
    has_room: bool,
    deliveries: Vec<Delivery>,
    stored: Vec<RequestId>,
}

impl ClientSink<()> for Heard {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        match answer {
            Ok(_) => self.stored.extend((request_id != NO_REQUEST_ID).then_some(request_id)),
            Err(refusal) => tracing::warn!(%refusal, "a log refuses the adapter"),
        }
    }

    fn has_room(&mut self, _: ConnectionId) -> bool {
        self.has_room
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn deliver(&mut self, _: ConnectionId, (): (), deliveries: Result<&[Delivery], ApiError>) {
        match deliveries {
            Ok(deliveries) => self.deliveries.extend_from_slice(deliveries),
            Err(refusal) => {
                tracing::error!(%refusal, "forwarding has stopped until the next start")
            }
        }
    }

    // It makes no requests that wait for a reply, and has no feeds.
    fn stored(&mut self, _: RequestId) {}
    fn begin_events(&mut self) {}
    fn events(&mut self, _: ConnectionId, (): (), _: EventBatch<'_>, _: usize) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}
