//! One core's share of the broker, and the only way in to it.

use std::sync::Arc;

use millrace_wal::{Done, Job};

use crate::client_router::ClientRouter;
use crate::lite::LitePoll;
use crate::message::{Addressed, Command, Context, Notice};
use crate::reply_router::ReplyRouter;
use crate::{
    Answer, ApiError, BackendOffset, BackendRequest, Caller, ClientSink, ConnectionId, ConsumerId,
    Deferred, FeedId, FeedRequest, LitePollId, LogId, Message, Millis, Name, Now, Placement,
    Publisher, Request, RequestId, ShardId, Stats, Store,
};

/// How often a turn goes back to the messages that the shard has sent itself. That lets a local
/// publish reach a local stream in one turn, and keeps a long catch-up from filling it.
const ROUNDS_MAX: usize = 16;

/// A shard with a log asks for ten turns in this time, so a longer gap means that it was not running.
const PAUSE_MS: u64 = 1000;

/// Each turn, the caller sets the time, hands in what has happened, calls [`Self::turn`], and then
/// takes out the messages for other shards and the jobs for the disk.
pub struct Shard<Tag> {
    cx: Context,
    client_router: ClientRouter<Tag>,
    stores: Vec<Store>,
    reply_router: ReplyRouter,
    backend_requests: Vec<BackendRequest>,
    is_draining: bool,
}

impl<Tag: Copy> Shard<Tag> {
    /// `stores` are the logs that `placement` gives this shard, in order. Subscription and
    /// correlation ids are only as unguessable as `seed`.
    pub fn new(
        id: ShardId,
        placement: Arc<Placement>,
        stores: Vec<Store>,
        stats: Arc<Stats>,
        seed: [u8; 32],
    ) -> Self {
        let own = placement.logs().filter(|log| placement.shard_of(*log) == id);
        assert!(own.eq(stores.iter().map(Store::id)), "a shard gets exactly its logs");
        Self {
            cx: Context::new(id, placement, stats, seed),
            client_router: ClientRouter::new(),
            stores,
            reply_router: ReplyRouter::default(),
            backend_requests: Vec::new(),
            is_draining: false,
        }
    }

    /// Sets the time for all calls until the next.
    pub fn set_time(&mut self, now: Now) {
        if now.steady > self.cx.now.steady.after(PAUSE_MS) {
            self.cx.resumed_at = now.steady;
        }
        self.cx.now = now;
    }

    /// Starts a request.
    pub fn request(&mut self, request_id: RequestId, caller: &Caller, request: Request) {
        self.client_router.request(request_id, caller, request, &mut self.cx);
    }

    /// Starts a poll for up to `max` deliveries. It is answered when there are some, or after
    /// `timeout_ms`.
    pub fn poll(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        caller: &Caller,
        client: Name,
        max: usize,
        timeout_ms: u64,
    ) -> ConsumerId {
        let deadline = self.cx.now.steady.after(timeout_ms);
        self.client_router.consumers.poll(
            request_id,
            conn,
            (caller, client),
            max,
            deadline,
            &mut self.cx,
        )
    }

    /// Starts a poll of a lite topic.
    pub fn poll_lite(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        caller: &Caller,
        mut poll: LitePoll,
    ) -> LitePollId {
        if self.is_draining {
            poll.timeout_ms = 0;
        }
        self.client_router.lites.open((request_id, conn), caller, poll, &mut self.cx)
    }

    /// Has a poll of a lite topic answered now. It takes nothing.
    pub fn abandon(&mut self, poll: LitePollId) {
        self.client_router.lites.abandon(poll, &mut self.cx);
    }

    /// Refuses a poll of a lite topic if its user has lost the right to it.
    pub fn review_lite_poll(&mut self, poll: LitePollId, caller: &Caller) {
        self.client_router.lites.review(poll, caller, &mut self.cx);
    }

    /// Refuses a `clientId` that is known to be another user's. A stream would only end when it fetched.
    pub fn check_client(&self, caller: &Caller, mut client: Name) -> Result<(), ApiError> {
        caller.scope(&mut client);
        self.client_router.consumers.check_owner(&client, caller)
    }

    /// As far as this shard has heard.
    pub fn has_subscriptions(&self, caller: &Caller, mut client: Name) -> bool {
        caller.scope(&mut client);
        self.client_router.consumers.knows(&client)
    }

    /// Starts pushing a client's deliveries to a connection.
    pub fn open_stream(
        &mut self,
        conn: ConnectionId,
        tag: Tag,
        caller: &Caller,
        client: Name,
    ) -> ConsumerId {
        self.client_router.consumers.stream(conn, tag, (caller, client), &mut self.cx)
    }

    /// Gives a poll or stream the present rights of the user who started it.
    pub fn review_consumer(&mut self, consumer: ConsumerId, caller: &Caller) {
        self.cx.notify(self.cx.shard, Notice::ReviewConsumer(consumer, caller.clone()));
    }

    /// Gives a feed the present rights of the user who opened it. It may end, or be told to resync.
    pub fn review_feed(&mut self, feed: FeedId, caller: &Caller) {
        self.cx.notify(self.cx.shard, Notice::ReviewFeed(feed, caller.clone()));
    }

    /// Takes back deliveries that a stream's client has not read, with no attempt used. Call
    /// [`hang_up`](Self::hang_up) next, or the stream may be handed them again.
    pub fn give_back(&mut self, consumer: ConsumerId, unread: &[crate::Delivery]) {
        crate::client_router::unfetch(consumer, unread, &mut self.cx);
    }

    /// Ends a poll or stream whose client has gone. What it had not acknowledged comes again at once.
    pub fn hang_up(&mut self, consumer: ConsumerId) {
        self.client_router.consumers.hang_up(consumer, &mut self.cx);
    }

    /// Starts a feed. The ticket is answered when it is in place, or refused.
    pub fn open_feed(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        tag: Tag,
        caller: &Caller,
        request: FeedRequest,
    ) -> FeedId {
        self.client_router.feeds.open(request_id, conn, tag, (caller, request), &mut self.cx)
    }

    /// Ends a feed. Nothing more is sent for it.
    pub fn close_feed(&mut self, feed: FeedId) {
        self.client_router.feeds.close(feed, &mut self.cx);
    }

    /// Says that a connection which had no room has some again.
    pub fn drained(&mut self, conn: ConnectionId) {
        self.client_router.consumers.drained(conn, &mut self.cx);
        self.client_router.feeds.drained(conn);
    }

    /// Takes in messages from another shard.
    pub fn receive(&mut self, messages: Vec<Message>) {
        self.cx.inbox.extend(messages);
    }

    /// Takes in the result of a job from [`Self::poll_job`].
    pub fn complete(&mut self, log: LogId, done: Done) {
        self.stores[self.cx.placement.index_in_shard(log)].complete(done, &mut self.cx);
    }

    /// Does what is due. Returns when to call it again if nothing happens before then.
    pub fn turn(&mut self, out: &mut impl ClientSink<Tag>) -> Millis {
        let cx = &mut self.cx;
        let now = cx.now.steady;
        self.reply_router.handle_timeout(cx);
        self.client_router.consumers.handle_timeout(
            if self.is_draining { Millis(u64::MAX) } else { now },
            cx,
            out,
        );
        for _ in 0..ROUNDS_MAX {
            for _ in 0..cx.inbox.len() {
                match cx.inbox.pop_front().expect("they were just counted").0 {
                    Addressed::Store(log, command) => {
                        self.stores[cx.placement.index_in_shard(log)].receive(command, cx)
                    }
                    Addressed::ClientRouter(notice) => self.client_router.handle(notice, cx, out),
                    Addressed::ReplyRouter(call) => self.reply_router.handle(call, cx),
                    Addressed::Adapter(backend_request) => {
                        self.backend_requests.push(*backend_request)
                    }
                    Addressed::Cluster(..) => unreachable!("a petition goes to the relay"),
                }
            }
            self.stores.iter_mut().for_each(|store| store.dispatch(cx));
            if self.is_draining {
                self.reply_router.drain(cx);
            }
            if cx.inbox.is_empty() {
                break;
            }
        }
        let feeds = self.client_router.feeds.turn(cx, out);
        let upkeep = self.stores.iter_mut().map(|store| store.upkeep(cx)).min();
        self.report();

        if !self.cx.inbox.is_empty() {
            return now;
        }
        [upkeep, feeds, self.client_router.consumers.deadline(), self.reply_router.deadline()]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(Millis(u64::MAX))
    }

    fn report(&self) {
        let sum = |of: fn(&Store) -> usize| self.stores.iter().map(of).sum::<usize>() as u64;
        self.cx.stats.subscriptions.set(sum(Store::subscriptions));
        self.cx.stats.memberships.set(sum(Store::memberships));
        self.cx.stats.subjects.set(sum(Store::subjects));
        self.cx.stats.logs_failed.set(sum(|store| store.has_failed().into()));
        self.cx.stats.logs_full.set(sum(|store| store.is_disk_full().into()));
    }

    /// The messages for each other shard, by its number. Whatever the caller leaves in there keeps
    /// its place before later ones.
    pub fn outboxes(&mut self) -> &mut [Vec<Message>] {
        &mut self.cx.outboxes
    }

    /// The next job for the disk. Those of one log and lane must run in order.
    pub fn poll_job(&mut self) -> Option<(LogId, Job)> {
        self.stores.iter_mut().find_map(|store| Some((store.id(), store.poll_job()?)))
    }

    /// On the adapter's shard: what the stores have asked of it.
    pub fn take_backend_requests(&mut self) -> Vec<BackendRequest> {
        std::mem::take(&mut self.backend_requests)
    }

    /// Ends an [`BackendRequest::Produce`], with the place of its last event.
    pub fn answer_publisher(
        &mut self,
        publisher: Publisher,
        outcome: Result<BackendOffset, ApiError>,
    ) {
        self.cx.answer(publisher.0, outcome.map(Answer::Relayed));
    }

    /// Ends an [`BackendRequest::CatchUp`].
    pub fn resume(&mut self, Deferred(log, command): Deferred) {
        self.cx.command(log, Command::Resume(command));
    }

    /// On the adapter's shard: says whether a mirror is stale, or without a topic, whether all are.
    pub fn set_stale(&mut self, topic: Option<&Name>, is_stale: bool) {
        let own = topic.map(|topic| self.cx.placement.log_of(topic));
        for log in self.cx.placement.logs().filter(|log| own.is_none_or(|own| own == *log)) {
            self.cx.command(log, Command::Stale(topic.cloned(), is_stale));
        }
    }

    /// From now on, polls and requests are answered without waiting.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.client_router.lites.drain(&mut self.cx);
    }

    /// Has the logs saved, synced and stamped. Turns go on until [`Self::is_closed`].
    pub fn close(&mut self) {
        self.stores.iter_mut().for_each(Store::close);
    }

    /// Whether everything that can be on disk is.
    pub fn is_closed(&self) -> bool {
        self.cx.inbox.is_empty() && self.stores.iter().all(Store::is_closed)
    }
}
