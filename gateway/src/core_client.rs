//! The gateway's shard of the core, with futures in place of request ids. Dropping the future of a
//! poll cancels that poll.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_core::lite::{LitePoll, StoredEntry};
use millrace_core::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, ConsumerId, Delivery, EventBatch,
    FeedNotice, Message, Millis, Name, Now, Request, RequestId, Shard,
};
use slab::Slab;
use tokio::sync::{Notify, oneshot};

use crate::payload::unix_ms;

type AnswerResult = Result<Answer, ApiError>;

/// The connection id of all polls, which have no connection of their own.
const NO_CONN: ConnectionId = ConnectionId(0);

/// Makes requests to the core, and waits for their answers.
pub struct CoreClient {
    shard: RefCell<Shard<()>>,
    /// When the shards' clock was zero.
    started: Instant,
    pending: RefCell<Slab<oneshot::Sender<AnswerResult>>>,
    buffers: RefCell<HashMap<ConnectionId, Rc<DeliveryBuffer>>>,
    /// Wakes the event loop.
    pub(crate) has_work: Notify,
    last_conn: Cell<u64>,
}

/// Holds a stream's deliveries until they are taken.
#[derive(Default)]
struct DeliveryBuffer {
    deliveries: RefCell<Vec<Delivery>>,
    is_awaited: Cell<bool>,
    error: RefCell<Option<ApiError>>,
    filled: Notify,
}

impl CoreClient {
    pub(crate) fn new(core: Shard<()>, started: Instant) -> Self {
        let (pending, buffers, has_work, last_conn) = Default::default();
        Self { shard: RefCell::new(core), started, pending, buffers, has_work, last_conn }
    }

    pub(crate) fn now(&self) -> Millis {
        Millis(self.started.elapsed().as_millis() as u64)
    }

    fn shard_at_present_time(&self) -> RefMut<'_, Shard<()>> {
        let mut core = self.shard.borrow_mut();
        core.set_time(Now { steady: self.now(), unix_ms: unix_ms() });
        core
    }

    /// Lends the shard for one call, after which the event loop gives it a turn.
    pub(crate) fn shard(&self) -> RefMut<'_, Shard<()>> {
        self.has_work.notify_one();
        self.shard_at_present_time()
    }

    pub(crate) fn receive(&self, messages: Vec<Message>) {
        self.shard.borrow_mut().receive(messages);
    }

    /// Runs the core, and hands its messages to `send`. Returns how long it can now wait.
    pub(crate) fn turn(&self, send: impl FnOnce(&mut [Vec<Message>])) -> Duration {
        let mut core = self.shard_at_present_time();
        let due = core.turn(&mut { self });
        send(core.outboxes());
        Duration::from_millis(due.0.saturating_sub(self.now().0))
    }

    /// Whether a client has any subscription, as far as this shard knows.
    pub fn has_subscriptions(&self, caller: &Caller, client: &Name) -> bool {
        self.shard.borrow().has_subscriptions(caller, client.clone())
    }

    fn add_request(&self) -> (RequestId, impl Future<Output = AnswerResult> + use<>) {
        let (sender, answer) = oneshot::channel();
        let request_id = RequestId(self.pending.borrow_mut().insert(sender));
        (request_id, async { answer.await.unwrap_or_else(|_| Err(ApiError::draining())) })
    }

    /// Starts a request, which runs whether or not the future is awaited.
    pub fn request(
        &self,
        caller: &Caller,
        request: Request,
    ) -> impl Future<Output = AnswerResult> + use<> {
        let (request_id, answer) = self.add_request();
        self.shard().request(request_id, caller, request);
        answer
    }

    /// Waits for one delivery. It takes no more, because a delivery's ack timeout starts when it is
    /// taken.
    pub async fn poll_one(
        &self,
        caller: &Caller,
        client: Name,
        timeout: Duration,
    ) -> Result<Option<Delivery>, ApiError> {
        let (request_id, answer) = self.add_request();
        let id =
            self.shard().poll(request_id, NO_CONN, caller, client, 1, timeout.as_millis() as u64);
        let _cancel_on_drop = scopeguard::guard((), |()| self.shard().hang_up(id));
        let Answer::Deliveries(mut found) = answer.await? else { return Ok(None) };
        Ok(found.pop())
    }

    /// Polls a lite topic.
    pub async fn poll_lite(
        &self,
        caller: &Caller,
        poll: LitePoll,
    ) -> Result<Vec<StoredEntry>, ApiError> {
        let (request_id, answer) = self.add_request();
        let id = self.shard().poll_lite(request_id, NO_CONN, caller, poll);
        let _cancel_on_drop = scopeguard::guard((), |()| self.shard().cancel_lite_poll(id));
        let Answer::Entries(found) = answer.await? else { return Ok(Vec::new()) };
        Ok(found)
    }
}

/// A stream of one client's deliveries. When it is dropped, those that were not acked are
/// redelivered at once.
pub struct DeliveryStream<'a> {
    core: &'a CoreClient,
    conn: ConnectionId,
    id: ConsumerId,
    buffer: Rc<DeliveryBuffer>,
}

impl<'a> DeliveryStream<'a> {
    /// Opens the stream of a `clientId`.
    pub fn open(core: &'a CoreClient, caller: &Caller, client: Name) -> Self {
        core.last_conn.set(core.last_conn.get() + 1);
        let (conn, buffer) = (ConnectionId(core.last_conn.get()), Rc::<DeliveryBuffer>::default());
        core.buffers.borrow_mut().insert(conn, Rc::clone(&buffer));
        Self { core, conn, id: core.shard().open_stream(conn, (), caller, client), buffer }
    }

    /// Waits for at least one delivery. The core hands out more only while this is awaited.
    pub async fn next(&self) -> Result<Vec<Delivery>, ApiError> {
        self.buffer.is_awaited.set(self.buffer.deliveries.borrow().is_empty());
        self.core.shard().on_writable(self.conn);
        while self.buffer.deliveries.borrow().is_empty() {
            self.buffer.error.take().map_or(Ok(()), Err)?;
            self.buffer.filled.notified().await;
        }
        Ok(self.buffer.deliveries.take())
    }

    /// Returns deliveries that the client has not read, so that they use no attempt. Call it just
    /// before the stream is dropped.
    pub fn unfetch(&self, unread: &[Delivery]) {
        self.core.shard().unfetch(self.id, unread);
    }

    /// Gives the stream its client's present rights.
    pub fn reauthorize(&self, caller: &Caller) {
        self.core.shard().reauthorize_consumer(self.id, caller);
    }
}

impl Drop for DeliveryStream<'_> {
    fn drop(&mut self) {
        self.core.buffers.borrow_mut().remove(&self.conn);
        self.unfetch(&self.buffer.deliveries.take());
        self.core.shard().hang_up(self.id);
    }
}

impl ClientSink<()> for &CoreClient {
    fn answer(&mut self, request_id: RequestId, answer: AnswerResult) {
        // The receiver is gone if the future was dropped.
        let _ = self.pending.borrow_mut().remove(request_id.0).send(answer);
    }

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        self.buffers.borrow().get(&conn).is_some_and(|buffer| buffer.is_awaited.get())
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn deliver(&mut self, conn: ConnectionId, (): (), deliveries: Result<&[Delivery], ApiError>) {
        let Some(buffer) = self.buffers.borrow().get(&conn).cloned() else { return };
        match deliveries {
            Ok(deliveries) => buffer.deliveries.borrow_mut().extend_from_slice(deliveries),
            Err(error) => *buffer.error.borrow_mut() = Some(error),
        }
        buffer.is_awaited.set(false);
        buffer.filled.notify_one();
    }

    // The gateway's requests hold no credit, and it opens no feeds.
    fn stored(&mut self, _: RequestId) {}
    fn begin_events(&mut self) {}
    fn events(&mut self, _: ConnectionId, (): (), _: EventBatch<'_>, _: usize) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}
