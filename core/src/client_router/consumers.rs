//! Polls and streams, the two kinds of consumer through which a client receives its deliveries.
//!
//! A client's subscriptions may be in several logs. A consumer fetches from one log at a time, and
//! only from logs that have reported deliveries, so it never fetches more than it can send on.

use std::collections::{BTreeSet, VecDeque};

use crate::access::foreign_client;
use crate::ids::ConsumerId;
use crate::leases::Isolation;
use crate::message::{Command, Consumer, Context, Fetch, Fetched, Notice};
use crate::tables::ChunkedMap;
use crate::timers::Timers;
use crate::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, Delivery, LogId, Millis, Name, RequestId,
    SEND_WORK,
};

/// A poll's answer ends with the event that reaches this much JSON.
const POLL_BYTES_MAX: usize = 8 << 20;

/// A stream fetches about as much as its connection accepts in one turn.
const STREAM_FETCH_BYTES: usize = 32 << 10;

pub(crate) struct Consumers<Tag> {
    last_id: u64,
    consumers: ChunkedMap<ConsumerId, ConsumerState<Tag>>,
    by_client: BTreeSet<(Name, ConsumerId)>,
    /// The logs that hold subscriptions of each client of the broker.
    client_logs: ChunkedMap<Name, Vec<LogId>>,
    /// The user who owns each `clientId`. A log knows only the owners of its own clients, so this
    /// map is what keeps a `clientId` to one user across logs.
    owners: ChunkedMap<Name, Name>,
    deadlines: Timers<ConsumerId>,
    /// Streams whose connection has no room.
    blocked: ChunkedMap<ConnectionId, Vec<ConsumerId>>,
}

struct ConsumerState<Tag> {
    caller: Caller,
    client: Name,
    conn: ConnectionId,
    kind: Kind<Tag>,
    /// The logs that may have deliveries, in the order in which to fetch from them.
    ready: VecDeque<LogId>,
    /// The logs that it has fetched from, and must detach from when it ends.
    attached: Vec<LogId>,
    /// While a stream's client has an isolated delivery from this log, the stream fetches from no
    /// other.
    isolated_to: Option<LogId>,
    state: State,
    /// True once the client has disconnected. The consumer ends as soon as no fetch is in flight.
    hung_up: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The consumer waits for its first [`Notice::Start`].
    Starting,
    Idle,
    Fetching,
    /// The stream waits for its connection to have room.
    Blocked,
}

enum Kind<Tag> {
    Poll(Box<Poll>),
    Stream(Tag),
}

struct Poll {
    request_id: RequestId,
    deadline: Millis,
    /// True once the deadline has passed.
    is_due: bool,
    events_left: usize,
    bytes_left: usize,
    found: Vec<Delivery>,
    error: Option<ApiError>,
}

impl<Tag: Copy> Consumers<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            last_id: 0,
            consumers: ChunkedMap::default(),
            by_client: BTreeSet::new(),
            client_logs: ChunkedMap::default(),
            owners: ChunkedMap::default(),
            deadlines: Timers::default(),
            blocked: ChunkedMap::default(),
        }
    }

    pub(crate) fn poll(
        &mut self,
        request_id: RequestId,
        conn: ConnectionId,
        client: (&Caller, Name),
        max: usize,
        deadline: Millis,
        cx: &mut Context,
    ) -> ConsumerId {
        let poll = Poll {
            request_id,
            deadline,
            is_due: false,
            events_left: max.max(1),
            bytes_left: POLL_BYTES_MAX,
            found: Vec::new(),
            error: None,
        };
        let id = self.open(conn, client, Kind::Poll(Box::new(poll)), cx);
        self.deadlines.insert(deadline, id);
        id
    }

    pub(crate) fn stream(
        &mut self,
        conn: ConnectionId,
        tag: Tag,
        client: (&Caller, Name),
        cx: &mut Context,
    ) -> ConsumerId {
        self.open(conn, client, Kind::Stream(tag), cx)
    }

    pub(crate) fn has_client(&self, client: &Name) -> bool {
        self.client_logs.contains_key(client)
    }

    pub(crate) fn check_owner(&self, client: &Name, caller: &Caller) -> Result<(), ApiError> {
        if caller.may_act_for(self.owners.get(client)) { Ok(()) } else { Err(foreign_client()) }
    }

    /// Makes every attached log check a consumer's new rights, even a log with nothing to deliver.
    pub(crate) fn reauthorize(
        &mut self,
        id: ConsumerId,
        caller: Caller,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        consumer.caller = caller;
        for log in consumer.attached.clone() {
            self.on_ready(id, log, cx, out);
        }
    }

    fn open(
        &mut self,
        conn: ConnectionId,
        (caller, mut client): (&Caller, Name),
        kind: Kind<Tag>,
        cx: &mut Context,
    ) -> ConsumerId {
        caller.scope(&mut client);
        self.last_id += 1;
        let id = ConsumerId(self.last_id);
        self.by_client.insert((client.clone(), id));
        let consumer = ConsumerState {
            caller: caller.clone(),
            client,
            conn,
            kind,
            ready: VecDeque::new(),
            attached: Vec::new(),
            isolated_to: None,
            state: State::Starting,
            hung_up: false,
        };
        self.consumers.insert(id, consumer);
        cx.notify(cx.shard, Notice::Start(id));
        id
    }

    pub(crate) fn hang_up(&mut self, id: ConsumerId, cx: &mut Context) {
        if let Some(consumer) = self.consumers.get_mut(&id) {
            consumer.hung_up = true;
            cx.notify(cx.shard, Notice::Start(id));
        }
    }

    pub(crate) fn on_writable(&mut self, conn: ConnectionId, cx: &mut Context) {
        for id in self.blocked.remove(&conn).unwrap_or_default() {
            cx.notify(cx.shard, Notice::Start(id));
        }
    }

    /// Starts a new consumer, or wakes one that was blocked or has disconnected.
    pub(super) fn start(
        &mut self,
        id: ConsumerId,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(consumer) = self.consumers.get_mut(&id).filter(|it| it.state != State::Fetching)
        else {
            return;
        };
        if consumer.state == State::Starting {
            consumer.ready =
                self.client_logs.get(&consumer.client).into_iter().flatten().copied().collect();
            // Each poll starts at a different log, or a busy log would fill every answer.
            consumer.ready.rotate_left(id.0 as usize % consumer.ready.len().max(1));
        }
        consumer.state = State::Idle;
        self.advance(id, cx, out);
    }

    pub(super) fn on_presence(
        &mut self,
        (client, owner): (Name, Option<Name>),
        log: LogId,
        present: bool,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let logs = self.client_logs.entry(client.clone()).or_default();
        logs.retain(|other| *other != log);
        logs.extend(present.then_some(log));
        if logs.is_empty() {
            self.client_logs.remove(&client);
            self.owners.remove(&client);
        } else if let Some(owner) = owner {
            self.owners.insert(client.clone(), owner);
        }
        let of_client =
            self.by_client.range((client.clone(), ConsumerId(0))..=(client, ConsumerId(u64::MAX)));
        for id in of_client.map(|(_, id)| *id).collect::<Vec<_>>() {
            // A log that has lost the client is asked too, since its answer ends the isolation.
            if present || self.consumers[&id].isolated_to == Some(log) {
                self.on_ready(id, log, cx, out);
            }
        }
    }

    /// Passes on to a client's other logs that it has responded to a delivery.
    pub(super) fn on_client_responded(
        &self,
        client: &Name,
        log: LogId,
        age_ms: u64,
        cx: &mut Context,
    ) {
        for other in self.client_logs.get(client).into_iter().flatten().filter(|it| **it != log) {
            cx.command(*other, Command::ClientResponded(client.clone(), age_ms));
        }
    }

    pub(super) fn on_ready(
        &mut self,
        id: ConsumerId,
        log: LogId,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let is_due = matches!(&consumer.kind, Kind::Poll(poll) if poll.is_due);
        if !is_due && !consumer.ready.contains(&log) {
            consumer.ready.push_back(log);
        }
        self.advance(id, cx, out);
    }

    pub(super) fn on_fetched(
        &mut self,
        id: ConsumerId,
        log: LogId,
        Fetched { deliveries, more, isolation }: Fetched,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let consumer =
            self.consumers.get_mut(&id).expect("a consumer waits for its fetch before it ends");
        consumer.state = State::Idle;
        if more && !consumer.ready.contains(&log) {
            consumer.ready.push_back(log);
        }
        if let Kind::Stream(_) = consumer.kind {
            consumer.isolated_to = (isolation == Isolation::Alone).then_some(log);
        }
        match (&mut consumer.kind, deliveries) {
            (Kind::Poll(poll), Ok(mut deliveries)) => {
                let bytes = deliveries.iter().map(|delivery| delivery.event().json_len).sum();
                poll.events_left -= deliveries.len();
                poll.bytes_left = poll.bytes_left.saturating_sub(bytes);
                poll.found.append(&mut deliveries);
                if isolation != Isolation::None && !poll.found.is_empty() {
                    poll.events_left = 0;
                }
            }
            (Kind::Poll(poll), Err(error)) => poll.error = Some(error),
            (Kind::Stream(_), Ok(deliveries)) if consumer.hung_up || deliveries.is_empty() => {
                unfetch(id, &deliveries, cx)
            }
            (Kind::Stream(tag), Ok(deliveries)) => {
                out.deliver(consumer.conn, *tag, Ok(&deliveries))
            }
            (Kind::Stream(tag), Err(error)) => {
                if !std::mem::replace(&mut consumer.hung_up, true) {
                    out.deliver(consumer.conn, *tag, Err(error));
                }
            }
        }
        self.advance(id, cx, out);
    }

    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.deadlines.deadline()
    }

    /// Ends a slice of the polls whose deadline is at or before `now`.
    pub(crate) fn handle_timeout(
        &mut self,
        now: Millis,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let slice = cx.background_slice();
        while !slice.is_over(&cx.stats)
            && let Some(id) = self.deadlines.pop_due(now)
        {
            cx.stats.charge(SEND_WORK);
            if let Some(ConsumerState { kind: Kind::Poll(poll), .. }) = self.consumers.get_mut(&id)
            {
                poll.is_due = true;
            }
            self.advance(id, cx, out);
        }
    }

    /// Decides the next step of an idle consumer: to fetch, to wait or to end.
    fn advance(&mut self, id: ConsumerId, cx: &mut Context, out: &mut impl ClientSink<Tag>) {
        let Some(consumer) = self.consumers.get_mut(&id).filter(|it| it.state == State::Idle)
        else {
            return;
        };
        let (events_max, bytes_max) = match &consumer.kind {
            _ if consumer.hung_up => return self.end(id, cx, out),
            Kind::Poll(poll) => {
                let is_full = poll.events_left == 0 || poll.bytes_left == 0;
                let has_answer = poll.is_due || !poll.found.is_empty();
                if is_full || poll.error.is_some() || (has_answer && consumer.ready.is_empty()) {
                    return self.end(id, cx, out);
                }
                (poll.events_left, poll.bytes_left)
            }
            Kind::Stream(_) if !consumer.ready.is_empty() && !out.has_room(consumer.conn) => {
                consumer.state = State::Blocked;
                return self.blocked.entry(consumer.conn).or_default().push(id);
            }
            Kind::Stream(_) => (Fetch::STREAM_EVENTS_MAX, STREAM_FETCH_BYTES),
        };
        let next =
            consumer.ready.iter().position(|log| consumer.isolated_to.is_none_or(|it| it == *log));
        let Some(log) = next.and_then(|index| consumer.ready.remove(index)) else { return };
        let has_other_deliveries =
            matches!(&consumer.kind, Kind::Poll(poll) if !poll.found.is_empty());
        if !consumer.attached.contains(&log) {
            consumer.attached.push(log);
        }
        consumer.state = State::Fetching;
        let (caller, client) = (consumer.caller.clone(), consumer.client.clone());
        let consumer = Consumer { shard: cx.shard, id };
        let fetch = Fetch { caller, client, consumer, events_max, bytes_max, has_other_deliveries };
        cx.command(log, Command::Fetch(fetch));
    }

    fn end(&mut self, id: ConsumerId, cx: &mut Context, out: &mut impl ClientSink<Tag>) {
        let ConsumerState { client, conn, kind, attached, mut hung_up, .. } =
            self.consumers.remove(&id).expect("it was just advanced");
        if let Some(blocked) = self.blocked.get_mut(&conn) {
            blocked.retain(|other| *other != id);
            if blocked.is_empty() {
                self.blocked.remove(&conn);
            }
        }
        if let Kind::Poll(poll) = kind {
            let Poll { request_id, deadline, mut found, error, .. } = *poll;
            self.deadlines.remove(deadline, id);
            hung_up |= !found.is_empty() && !out.is_connected(conn);
            if hung_up {
                unfetch(id, &std::mem::take(&mut found), cx);
            }
            match error {
                Some(error) if found.is_empty() => out.answer(request_id, Err(error)),
                _ => out.answer(request_id, Ok(Answer::Deliveries(found))),
            }
        }
        let consumer = Consumer { shard: cx.shard, id };
        for log in attached {
            cx.command(log, Command::Detach { client: client.clone(), consumer, hung_up });
        }
        self.by_client.remove(&(client, id));
    }
}

/// Returns deliveries that never reached the client to their logs, without using up an attempt.
pub(crate) fn unfetch(id: ConsumerId, deliveries: &[Delivery], cx: &mut Context) {
    let ids = deliveries.iter().map(|delivery| delivery.id);
    for (log, ids) in cx.placement.group_by_log(ids).collect::<Vec<_>>() {
        cx.command(log, Command::Unfetch(Consumer { shard: cx.shard, id }, ids));
    }
}
