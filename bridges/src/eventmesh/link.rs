//! The bridge's share of the core, with its tickets turned into futures. A future that is dropped
//! withdraws its poll.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::lite::{LitePoll, StoredEntry};
use millrace_core::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, Delivery, EventBatch, FeedNotice, Message,
    Millis, Name, Now, Request, RequestId, Shard,
};
use slab::Slab;
use tokio::sync::{Notify, oneshot};

use super::payload::unix_ms;

type Outcome = Result<Answer, ApiError>;

/// Polls have no connection of their own.
const NO_CONN: ConnectionId = ConnectionId(0);

pub(super) struct Link {
    core: RefCell<Shard<()>>,
    /// When the shards' clock was zero.
    started: Instant,
    awaited: RefCell<Slab<oneshot::Sender<Outcome>>>,
    trays: RefCell<HashMap<ConnectionId, Rc<Tray>>>,
    /// There is work for the pump.
    pub(super) stirred: Notify,
    last_conn: Cell<u64>,
}

/// Holds a stream's deliveries until they are taken.
#[derive(Default)]
struct Tray {
    held: RefCell<Vec<Delivery>>,
    is_awaited: Cell<bool>,
    failure: RefCell<Option<ApiError>>,
    filled: Notify,
}

impl Link {
    pub(super) fn new(core: Shard<()>, started: Instant) -> Self {
        let (awaited, trays, stirred, last_conn) = Default::default();
        Self { core: RefCell::new(core), started, awaited, trays, stirred, last_conn }
    }

    pub(super) fn now(&self) -> Millis {
        Millis(self.started.elapsed().as_millis() as u64)
    }

    fn timed_core(&self) -> RefMut<'_, Shard<()>> {
        let mut core = self.core.borrow_mut();
        core.set_time(Now { steady: self.now(), unix_ms: unix_ms() });
        core
    }

    /// For one call, after which the core gets a turn.
    pub(super) fn core(&self) -> RefMut<'_, Shard<()>> {
        self.stirred.notify_one();
        self.timed_core()
    }

    pub(super) fn receive(&self, messages: Vec<Message>) {
        self.core.borrow_mut().receive(messages);
    }

    /// Runs the core, and hands its messages to `send`. Returns how long it can now wait.
    pub(super) fn turn(&self, send: impl FnOnce(&mut [Vec<Message>])) -> Duration {
        let mut core = self.timed_core();
        let due = core.turn(&mut { self });
        send(core.outboxes());
        Duration::from_millis(due.0.saturating_sub(self.now().0))
    }

    pub(super) fn has_subscriptions(&self, caller: &Caller, client: &Name) -> bool {
        self.core.borrow().has_subscriptions(caller, client.clone())
    }

    fn issue(&self) -> (RequestId, impl Future<Output = Outcome> + use<>) {
        let (sender, answer) = oneshot::channel();
        let request_id = RequestId(self.awaited.borrow_mut().insert(sender));
        (request_id, async { answer.await.unwrap_or_else(|_| Err(ApiError::draining())) })
    }

    /// The request is under way whether or not its answer is awaited.
    pub(super) fn request(
        &self,
        caller: &Caller,
        request: Request,
    ) -> impl Future<Output = Outcome> + use<> {
        let (request_id, answer) = self.issue();
        self.core().request(request_id, caller, request);
        answer
    }

    /// One at a time, since a delivery's ack clock starts when it is handed over.
    pub(super) async fn poll_one(
        &self,
        caller: &Caller,
        client: Name,
        timeout: Duration,
    ) -> Result<Option<Delivery>, ApiError> {
        let (request_id, answer) = self.issue();
        let id =
            self.core().poll(request_id, NO_CONN, caller, client, 1, timeout.as_millis() as u64);
        let _withdrawal = scopeguard::guard((), |()| self.core().hang_up(id));
        let Answer::Deliveries(mut found) = answer.await? else { return Ok(None) };
        Ok(found.pop())
    }

    pub(super) async fn poll_lite(
        &self,
        caller: &Caller,
        poll: LitePoll,
    ) -> Result<Vec<StoredEntry>, ApiError> {
        let (request_id, answer) = self.issue();
        let id = self.core().poll_lite(request_id, NO_CONN, caller, poll);
        let _withdrawal = scopeguard::guard((), |()| self.core().abandon(id));
        let Answer::Entries(found) = answer.await? else { return Ok(Vec::new()) };
        Ok(found)
    }
}

/// A client's deliveries. When it is dropped, those that were not acknowledged come again at once.
pub(super) struct Deliveries<'a> {
    link: &'a Link,
    conn: ConnectionId,
    id: millrace_core::ConsumerId,
    tray: Rc<Tray>,
}

#[cfg_attr(not(feature = "grpc"), expect(dead_code))]
impl<'a> Deliveries<'a> {
    pub(super) fn open(link: &'a Link, caller: &Caller, client: Name) -> Self {
        link.last_conn.set(link.last_conn.get() + 1);
        let (conn, tray) = (ConnectionId(link.last_conn.get()), Rc::<Tray>::default());
        link.trays.borrow_mut().insert(conn, Rc::clone(&tray));
        Self { link, conn, id: link.core().open_stream(conn, (), caller, client), tray }
    }

    /// At least one. More are fetched only while this is awaited.
    pub(super) async fn next(&self) -> Result<Vec<Delivery>, ApiError> {
        self.tray.is_awaited.set(self.tray.held.borrow().is_empty());
        self.link.core().drained(self.conn);
        while self.tray.held.borrow().is_empty() {
            self.tray.failure.take().map_or(Ok(()), Err)?;
            self.tray.filled.notified().await;
        }
        Ok(self.tray.held.take())
    }

    /// At the stream's end, these come again with no attempt used, since the client has not read them.
    pub(super) fn give_back(&self, unread: &[Delivery]) {
        self.link.core().give_back(self.id, unread);
    }

    pub(super) fn review(&self, caller: &Caller) {
        self.link.core().review_consumer(self.id, caller);
    }
}

impl Drop for Deliveries<'_> {
    fn drop(&mut self) {
        self.link.trays.borrow_mut().remove(&self.conn);
        self.give_back(&self.tray.held.take());
        self.link.core().hang_up(self.id);
    }
}

impl ClientSink<()> for &Link {
    fn answer(&mut self, request_id: RequestId, answer: Outcome) {
        // Its future may have been dropped.
        let _ = self.awaited.borrow_mut().remove(request_id.0).send(answer);
    }

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        self.trays.borrow().get(&conn).is_some_and(|tray| tray.is_awaited.get())
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn deliver(&mut self, conn: ConnectionId, (): (), deliveries: Result<&[Delivery], ApiError>) {
        let Some(tray) = self.trays.borrow().get(&conn).cloned() else { return };
        match deliveries {
            Ok(deliveries) => tray.held.borrow_mut().extend_from_slice(deliveries),
            Err(refusal) => *tray.failure.borrow_mut() = Some(refusal),
        }
        tray.is_awaited.set(false);
        tray.filled.notify_one();
    }

    // Its requests hold no credit, and it has no feeds.
    fn stored(&mut self, _: RequestId) {}
    fn begin_events(&mut self) {}
    fn events(&mut self, _: ConnectionId, (): (), _: EventBatch<'_>, _: usize) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}
