//! Joins a backend to the stores. Like the core, it is handed the time and never blocks.

mod awaited_writes;
mod lag_tracker;
mod mirror;
mod patterns;
mod subject_times;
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
use crate::{Backend, BackendError, Report, Status};

/// For requests whose answer changes nothing.
const NO_REQUEST_ID: RequestId = RequestId(usize::MAX);

/// The adapter's settings. `docs/configuration.md` explains each.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct AdapterConfig {
    pub batch_events: usize,
    pub batch_timeout_ms: u64,
    pub throttle_ms: u64,
    /// `None` retries without end.
    pub retries_max: Option<u32>,
    pub retry_interval_ms: u64,
    /// Topics to follow without waiting for their first use.
    pub followed: Vec<Topics>,
    /// In a cluster, a reader must find the same topics and positions on every instance.
    pub is_in_cluster: bool,
}

/// Moves events between the stores and a backend. In each turn the caller passes in the time, the
/// backend's reports and the stores' messages, calls [`Self::turn`], and forwards the outgoing
/// messages of [`Self::core`].
pub struct Adapter {
    cx: Context,
    writes: Writes,
    tails: Tails,
    /// How many attempts to reach the backend have failed in a row.
    failures: u32,
}

/// The state that [`Writes`] and [`Tails`] both borrow.
struct Context {
    core: Shard<()>,
    backend: Box<dyn Backend>,
    config: AdapterConfig,
    status: Arc<Status>,
    now: Millis,
    unix_ms: u64,
    /// Why the backend cannot be reached, while it cannot.
    outage: Option<BackendError>,
}

impl Context {
    fn request(&mut self, request_id: RequestId, request: Request) {
        self.core.request(request_id, &Caller::default(), request);
    }
}

impl Adapter {
    /// Creates an adapter. `core` is a shard of its own, without logs.
    pub fn new(
        mut core: Shard<()>,
        backend: Box<dyn Backend>,
        config: AdapterConfig,
        status: Arc<Status>,
    ) -> Self {
        core.open_stream(ConnectionId(0), (), &Caller::default(), Name::forwarder());
        let cx =
            Context { core, backend, config, status, now: Millis(0), unix_ms: 0, outage: None };
        Self { cx, writes: Writes::default(), tails: Tails::default(), failures: 0 }
    }

    /// The shard through which it exchanges messages with the stores.
    pub fn core(&mut self) -> &mut Shard<()> {
        &mut self.cx.core
    }

    /// Sets the time that all later calls use.
    pub fn set_time(&mut self, now: Now) {
        (self.cx.now, self.cx.unix_ms) = (now.steady, now.unix_ms);
        self.cx.core.set_time(now);
    }

    /// Handles a report from the backend.
    pub fn report(&mut self, report: Report) {
        let cx = &mut self.cx;
        match report {
            Report::Produced(id, results) => {
                let now = cx.now;
                self.writes.on_produced(id, results, cx, |topic, backend_offset| {
                    self.tails.expect(topic, backend_offset, now)
                });
            }
            Report::Fetched(id, fetched) => self.tails.on_fetched(id, fetched, cx),
            Report::Topics(topics) => self.tails.on_topics(&topics, cx),
            Report::Up => {
                tracing::info!("the backend is reachable");
                self.failures = 0;
                if cx.outage.take().is_some() {
                    self.tails.on_backend_up(cx);
                    cx.core.set_stale(None, false);
                }
                cx.status.set_error(None);
            }
            Report::Down(error) => {
                if cx.outage.as_ref().is_none_or(|known| known.kind != error.kind) {
                    tracing::error!(%error, "cannot reach the backend");
                }
                self.failures = self.failures.saturating_add(1);
                cx.status.stats.connection_errors.add(1);
                cx.status.set_error(Some(error.clone()));
                if cx.outage.replace(error).is_none() {
                    cx.core.set_stale(None, true);
                }
            }
        }
    }

    /// Does what is due. Returns when to call it again if nothing happens before then.
    pub fn turn(&mut self) -> Millis {
        let cx = &mut self.cx;
        let next_intake_at = self.writes.next_intake_at(cx.now);
        let has_room = next_intake_at.is_some_and(|at| at <= cx.now);
        let mut output = StoreOutput { has_room, ..StoreOutput::default() };
        if output.has_room {
            cx.core.on_writable(ConnectionId(0));
        }
        let core_due = cx.core.turn(&mut output);
        output.deliveries.into_iter().for_each(|delivery| self.writes.forward(delivery, cx.now));
        output.stored.into_iter().for_each(|request_id| self.tails.on_stored(request_id, cx));
        for backend_request in cx.core.take_backend_requests() {
            match backend_request {
                BackendRequest::Produce { topic, events, publisher } => {
                    self.writes.publish(topic, events, publisher, cx)
                }
                BackendRequest::Tail { internal_topic, from, coverage } => {
                    self.tails.start(internal_topic, from, coverage, cx)
                }
                BackendRequest::Untail { internal_topic } => self.tails.end(&internal_topic, cx),
                BackendRequest::CatchUp { topics, deferred } => {
                    self.tails.defer(topics, deferred, cx)
                }
                BackendRequest::Follow(topics) => self.tails.follow(topics, cx),
            }
        }
        let due = core_due.min(self.writes.turn(cx)).min(self.tails.turn(cx));
        next_intake_at.filter(|_| !has_room).map_or(due, |at| at.min(due))
    }

    /// Returns the last error, once more attempts to reach the backend have failed than are
    /// allowed.
    pub fn has_given_up(&self) -> Option<&BackendError> {
        let is_exhausted = self.cx.config.retries_max.is_some_and(|max| self.failures > max);
        self.cx.outage.as_ref().filter(|_| is_exhausted)
    }

    /// Starts the shutdown: queued publishes and waiting readers are released at once, and
    /// forwarding stops.
    pub fn drain(&mut self) {
        self.writes.drain();
        self.tails.drain();
    }

    /// Whether no write is in flight.
    pub fn is_idle(&self) -> bool {
        self.writes.is_idle()
    }
}

/// Collects what the stores send in one turn.
#[derive(Default)]
struct StoreOutput {
    has_room: bool,
    deliveries: Vec<Delivery>,
    stored: Vec<RequestId>,
}

impl ClientSink<()> for StoreOutput {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        match answer {
            Ok(_) => self.stored.extend((request_id != NO_REQUEST_ID).then_some(request_id)),
            Err(error) => tracing::warn!(%error, "a store refused a request of the adapter"),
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
            Err(error) => {
                tracing::error!(%error, "forwarding has stopped until the next start")
            }
        }
    }

    // The adapter sends no request-reply requests, and has no feeds.
    fn stored(&mut self, _: RequestId) {}
    fn begin_events(&mut self) {}
    fn events(&mut self, _: ConnectionId, (): (), _: EventBatch<'_>, _: usize) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}
