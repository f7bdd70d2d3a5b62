//! One CPU core's share of the broker, and the only entry point to it.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use millrace_wal::{Job, JobResult};

use crate::client_router::{ClientRouter, send_will, unfetch};
use crate::fair_queue::FairQueue;
use crate::filter::FilterCost;
use crate::lite::LitePoll;
use crate::message::{Command, Context, Notice, PageRequest, ReturnTo, Routed, WillAction};
use crate::policy_change::{ChangeReport, ChangeStep, PolicyChange};
use crate::reply_router::ReplyRouter;
use crate::{
    Account, Answer, ApiError, BackendOffset, BackendRequest, Caller, ClientSink, ConnectionId,
    ConsumerId, Deferred, Delivery, FeedId, FeedRequest, FeedUpdate, LitePollId, LogId, Message,
    Millis, Name, Now, PayloadLimits, Placement, Publisher, Request, RequestId, SLICE_WORK,
    ShardId, Slice, Stats, Store, Topics, WillOwner,
};

/// The most rounds in which one turn handles the messages that the shard sends itself. Several let a
/// local publish reach a local stream in one turn, and the limit keeps a long catch-up from filling
/// the turn.
const ROUNDS_MAX: usize = 16;

/// The most work that one turn does on its messages. The rest keep their place for the next. The
/// front end limits what each connection adds, so only an overloaded shard comes near this.
const MESSAGES_WORK_MAX: usize = 1_000_000;

/// The work of passing on a message, beside what its receiver charges.
const NOTICE_WORK: usize = 40;
const COMMAND_WORK: usize = 200;

/// The most that a long turn adds to each slice of background work in the next.
const EXTRA_BACKGROUND_WORK_MAX: usize = 1_000_000;

/// A shard with a log asks for ten turns in this time, so a longer gap means that it was not running.
const PAUSE_MS: u64 = 1000;

/// One shard's state machine.
///
/// Each turn, its driver sets the time, passes in what has happened, calls [`Self::turn`], and then
/// takes out the messages for other shards and the jobs for the disk.
pub struct Shard<Tag> {
    cx: Context,
    client_router: ClientRouter<Tag>,
    /// The stores, in the order of their logs.
    stores: Vec<Store>,
    reply_router: ReplyRouter,
    policy_change: PolicyChange,
    /// The requests for pages, which nothing else waits behind. Those with cheap filters do not wait
    /// for those with costly ones either.
    page_requests: FairQueue<Option<FilterCost>, (LogId, Box<PageRequest>)>,
    /// True if the last turn could not handle all its messages.
    is_overloaded: bool,
    backend_requests: Vec<BackendRequest>,
    is_draining: bool,
}

impl<Tag: Copy> Shard<Tag> {
    /// Creates a shard. `stores` are the logs that `placement` gives it, in order. Subscription and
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
            policy_change: PolicyChange::default(),
            page_requests: FairQueue::default(),
            is_overloaded: false,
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

    /// The limits that multicast lines put on their topics' events.
    pub fn payload_limits(&self) -> &PayloadLimits {
        &self.client_router.payload_limits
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
        let consumers = &mut self.client_router.consumers;
        consumers.poll(request_id, conn, (caller, client), max, deadline, &mut self.cx)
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
        self.client_router.lite_polls.open((request_id, conn), caller, poll, &mut self.cx)
    }

    /// Cancels a poll of a lite topic. It is answered at once, and consumes no entries.
    pub fn cancel_lite_poll(&mut self, poll: LitePollId) {
        self.client_router.lite_polls.cancel(poll, &mut self.cx);
    }

    /// Ends a poll of a lite topic with an error if its user has lost the right to read it.
    pub fn reauthorize_lite_poll(&mut self, poll: LitePollId, caller: &Caller) {
        self.client_router.lite_polls.reauthorize(poll, caller, &mut self.cx);
    }

    /// Refuses a `clientId` that is known to belong to another user. Without this check, a stream
    /// would fail only at its first fetch.
    pub fn check_client(&self, caller: &Caller, mut client: Name) -> Result<(), ApiError> {
        caller.scope(&mut client);
        self.client_router.consumers.check_owner(&client, caller)
    }

    /// Whether the client has any subscription, as far as the stores have reported to this shard.
    pub fn has_subscriptions(&self, caller: &Caller, mut client: Name) -> bool {
        caller.scope(&mut client);
        self.client_router.consumers.has_client(&client)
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

    /// Applies the current rights of the user who started a poll or stream.
    pub fn reauthorize_consumer(&mut self, consumer: ConsumerId, caller: &Caller) {
        self.cx.notify(self.cx.shard, Notice::ReauthorizeConsumer(consumer, caller.clone()));
    }

    /// Applies the current rights of the user who opened a feed. The feed may end or resync.
    pub fn reauthorize_feed(&mut self, feed: FeedId, caller: &Caller) {
        self.cx.notify(self.cx.shard, Notice::ReauthorizeFeed(feed, caller.clone()));
    }

    /// Returns deliveries that a stream's client has not read, without using up an attempt. Call
    /// [`hang_up`](Self::hang_up) next, or the stream may receive them again.
    pub fn unfetch(&mut self, consumer: ConsumerId, unread: &[Delivery]) {
        unfetch(consumer, unread, &mut self.cx);
    }

    /// Ends a poll or stream whose client has disconnected. Its unacknowledged deliveries are
    /// redelivered at once.
    pub fn hang_up(&mut self, consumer: ConsumerId) {
        self.client_router.consumers.hang_up(consumer, &mut self.cx);
    }

    /// Starts a feed. The request is answered when the feed is open, or with an error.
    pub fn open_feed(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        tag: Tag,
        caller: &Caller,
        request: FeedRequest,
    ) -> FeedId {
        self.client_router.feeds.open(request_id, conn, tag, caller, request, &mut self.cx)
    }

    /// An estimate of the memory that a feed would take while it is open.
    pub fn feed_bytes(&self, request: &FeedRequest) -> usize {
        request.memory_bytes(self.log_count(&request.topics))
    }

    /// In how many logs a feed of these topics has its watch list indexed.
    pub fn log_count(&self, topics: &Topics) -> usize {
        self.cx.placement.logs_holding(topics).len()
    }

    /// Changes an open feed. The request is answered when the change takes effect, and counts as
    /// [stored](ClientSink::stored) until then.
    pub fn update_feed(&mut self, request_id: RequestId, feed: FeedId, update: FeedUpdate) {
        self.cx.notify(self.cx.shard, Notice::UpdateFeed(feed, request_id, Box::new(update)));
    }

    /// Starts to tell a publisher which subjects of a topic have readers. The demand is a feed that has only
    /// notices, and `account` pays for what it takes.
    pub fn open_demand(
        &mut self,
        (conn, tag): (ConnectionId, Tag),
        (caller, account): (&Caller, &Account),
        topic: Name,
    ) -> Result<FeedId, ApiError> {
        let id = self.client_router.feeds.new_id();
        self.client_router
            .demands
            .open(id, (conn, tag), (caller, account), topic, &mut self.cx)
            .map(|()| id)
    }

    /// Ends a feed or a demand. Nothing more is sent for it.
    pub fn close_feed(&mut self, feed: FeedId) {
        self.client_router.feeds.close(feed, &mut self.cx);
        self.client_router.demands.close(feed, &mut self.cx);
    }

    /// Publishes the wills that a connection has left for a topic. A broker that is stopping keeps them for its
    /// next start, since their publishers may be well.
    pub fn publish_wills(&mut self, mut topic: Name, owner: WillOwner, caller: &Caller) {
        if !self.is_draining {
            caller.scope(&mut topic);
            send_will(
                topic,
                WillAction::Publish(owner, caller.clone()),
                ReturnTo::Nobody,
                &mut self.cx,
            );
        }
    }

    /// Reports that a connection which had no room accepts output again.
    pub fn on_writable(&mut self, conn: ConnectionId) {
        self.client_router.consumers.on_writable(conn, &mut self.cx);
        self.client_router.feeds.on_writable(conn);
        self.client_router.demands.on_writable(conn);
    }

    /// Queues messages from another shard for the next turn.
    pub fn receive(&mut self, messages: Vec<Message>) {
        self.cx.inbox.extend(messages);
    }

    /// Takes a step of a change of the policies, and sends a report when it has.
    pub fn change(&mut self, step: ChangeStep, reports: Sender<ChangeReport>) {
        let Self { policy_change, stores, client_router, cx, .. } = self;
        policy_change.begin_step(step, reports, stores, client_router, cx);
    }

    /// Handles the result of a job from [`Self::poll_job`].
    pub fn complete(&mut self, log: LogId, done: JobResult) {
        store_of(&mut self.stores, log).complete(done, &mut self.cx);
    }

    /// Runs one turn. Returns when to run the next, if nothing happens before then.
    pub fn turn(&mut self, out: &mut impl ClientSink<Tag>) -> Millis {
        let cx = &mut self.cx;
        let now = cx.now.steady;
        self.reply_router.handle_timeout(cx);
        let polls_due_by = if self.is_draining { Millis(u64::MAX) } else { now };
        self.client_router.consumers.handle_timeout(polls_due_by, cx, out);
        let mut command_work = self.handle_messages(out);
        if !self.page_requests.is_empty() {
            self.serve_pages();
            if !self.is_overloaded {
                command_work += self.handle_messages(out);
            }
        }
        let cx = &mut self.cx;
        let feeds = self.client_router.feeds.turn(cx, out);
        let demands = self.client_router.demands.turn(cx, out);
        let maintenance = self.stores.iter_mut().map(|store| store.maintain(cx)).min();
        let is_checking = self.policy_change.turn(&self.stores, &self.client_router, cx);
        let input_work = command_work + self.client_router.feeds.live_work();
        cx.background_work = SLICE_WORK + (input_work / 2).min(EXTRA_BACKGROUND_WORK_MAX);
        cx.inbox.extend(cx.next_turn.drain(..));
        self.update_gauges();

        let polls = self.client_router.consumers.deadline();
        if !self.cx.inbox.is_empty()
            || !self.page_requests.is_empty()
            || is_checking
            || (self.is_draining && polls.is_some())
        {
            return now;
        }
        let deadlines = [maintenance, feeds, demands, polls, self.reply_router.deadline()];
        deadlines.into_iter().flatten().min().unwrap_or(Millis(u64::MAX))
    }

    /// Handles messages in order, and lets the stores dispatch. Returns the work that publishes and acks
    /// took.
    fn handle_messages(&mut self, out: &mut impl ClientSink<Tag>) -> usize {
        let cx = &mut self.cx;
        let (slice, mut command_work) = (Slice::of(MESSAGES_WORK_MAX, &cx.stats), 0);
        for _ in 0..ROUNDS_MAX {
            for _ in 0..cx.inbox.len() {
                match cx.inbox.pop_front().expect("they were just counted").0 {
                    Routed::Store(log, Command::Page(request)) => {
                        self.page_requests.push(request.interest.filter_cost(), (log, request));
                    }
                    Routed::Store(log, command) => {
                        let (before, moves_events) = (cx.stats.work.get(), command.moves_events());
                        cx.stats.charge(COMMAND_WORK);
                        if !self.policy_change.is_routing() {
                            store_of(&mut self.stores, log).receive(command, cx);
                        } else if let Some((log, command)) =
                            self.policy_change.admit(log, command, cx)
                        {
                            store_of(&mut self.stores, log).receive(command, cx);
                        }
                        command_work +=
                            if moves_events { (cx.stats.work.get() - before) as usize } else { 0 };
                    }
                    Routed::ClientRouter(notice) => self.client_router.handle(notice, cx, out),
                    Routed::ReplyRouter(command) => self.reply_router.handle(command, cx),
                    Routed::Adapter(request) => self.backend_requests.push(*request),
                    Routed::Cluster(..) => unreachable!("a control request goes to the relay"),
                }
                cx.stats.charge(NOTICE_WORK);
                if slice.is_over(&cx.stats) {
                    break;
                }
            }
            self.stores.iter_mut().for_each(|store| store.dispatch(cx));
            if self.is_draining {
                self.reply_router.drain(cx);
            }
            if cx.inbox.is_empty() || slice.is_over(&cx.stats) {
                break;
            }
        }
        self.is_overloaded = !cx.inbox.is_empty() && slice.is_over(&cx.stats);
        command_work
    }

    /// Serves a slice of the requests for pages. Each is charged for encoding the page too, which
    /// follows when it arrives.
    fn serve_pages(&mut self) {
        let cx = &mut self.cx;
        let slice = cx.background_slice();
        while !slice.is_over(&cx.stats)
            && let Some((log, request)) = self.page_requests.pop()
        {
            cx.stats.charge(request.bytes_max / 4);
            store_of(&mut self.stores, log).receive(Command::Page(request), cx);
        }
    }

    /// Whether messages wait that the last turn had no time for. New requests would wait behind them.
    pub fn is_overloaded(&self) -> bool {
        self.is_overloaded
    }

    /// The shard's metrics, among which is the work that it has done.
    pub fn stats(&self) -> &Arc<Stats> {
        &self.cx.stats
    }

    fn update_gauges(&self) {
        let sum = |of: fn(&Store) -> usize| self.stores.iter().map(of).sum::<usize>() as u64;
        self.cx.stats.subscriptions.set(sum(Store::subscription_count));
        self.cx.stats.memberships.set(sum(Store::membership_count));
        self.cx.stats.subjects.set(sum(Store::subject_count));
        self.cx.stats.logs_failed.set(sum(|store| store.has_failed().into()));
        self.cx.stats.logs_full.set(sum(|store| store.is_disk_full().into()));
    }

    /// The messages for each other shard, by its number. Messages that the driver leaves there stay
    /// ahead of later ones.
    pub fn outboxes(&mut self) -> &mut [Vec<Message>] {
        &mut self.cx.outboxes
    }

    /// The next job for the disk. The jobs of one log and queue must run in order.
    pub fn poll_job(&mut self) -> Option<(LogId, Job)> {
        self.stores.iter_mut().find_map(|store| Some((store.id(), store.poll_job()?)))
    }

    /// On the adapter's shard, takes the requests that the stores have sent.
    pub fn take_backend_requests(&mut self) -> Vec<BackendRequest> {
        std::mem::take(&mut self.backend_requests)
    }

    /// Completes a [`BackendRequest::Produce`], with the backend offset of its last event.
    pub fn answer_publisher(
        &mut self,
        publisher: Publisher,
        outcome: Result<BackendOffset, ApiError>,
    ) {
        self.cx.answer(publisher.0, outcome.map(Answer::Produced));
    }

    /// Completes a [`BackendRequest::CatchUp`].
    pub fn resume(&mut self, Deferred(log, command): Deferred) {
        self.cx.command(log, Command::Resume(command));
    }

    /// On the adapter's shard, reports whether a mirror is stale. Without a topic, this applies to
    /// all mirrors. A pattern is stale while some of its topics may have no mirror.
    pub fn set_stale(&mut self, topic: Option<&Name>, is_stale: bool) {
        let own =
            topic.filter(|topic| !topic.is_pattern()).map(|topic| self.cx.placement.log_of(topic));
        for log in self.cx.placement.logs().filter(|log| own.is_none_or(|own| own == *log)) {
            self.cx.command(log, Command::Stale(topic.cloned(), is_stale));
        }
    }

    /// From now on, polls and requests are answered without waiting.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.client_router.lite_polls.drain(&mut self.cx);
    }

    /// Starts to checkpoint, sync and close the logs. Turns must continue until
    /// [`Self::is_closed`].
    pub fn close(&mut self) {
        self.stores.iter_mut().for_each(Store::close);
    }

    /// Whether everything that can be written to disk has been.
    pub fn is_closed(&self) -> bool {
        self.cx.inbox.is_empty()
            && self.cx.next_turn.is_empty()
            && self.stores.iter().all(Store::is_closed)
    }
}

fn store_of(stores: &mut [Store], log: LogId) -> &mut Store {
    let index = stores.binary_search_by_key(&log, Store::id);
    &mut stores[index.expect("a shard is sent commands only for its logs")]
}
