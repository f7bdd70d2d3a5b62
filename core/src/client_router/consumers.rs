//! Polls and streams: the two ways in which a client takes its deliveries.
//!
//! A client's subscriptions may be in several logs. A consumer fetches from one at a time, and only
//! from those that said they have something, so it never takes more than it can hand on.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;

use crate::access::foreign_client;
use crate::ids::ConsumerId;
use crate::leases::Isolation;
use crate::message::{Command, Consumer, Context, Fetch, Fetched, Notice};
use crate::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, Delivery, LogId, Millis, Name, RequestId,
};

/// A poll's answer ends with the event that reaches this much JSON.
const POLL_BYTES_MAX: usize = 8 << 20;

/// About what a connection takes in one turn.
const STREAM_FETCH_BYTES: usize = 32 << 10;

pub(crate) struct Consumers<Tag> {
    last_id: u64,
    takers: HashMap<ConsumerId, Taker<Tag>>,
    by_client: BTreeSet<(Name, ConsumerId)>,
    /// The logs that hold subscriptions of each client of the broker.
    directory: HashMap<Name, Vec<LogId>>,
    /// A log knows only the owners of its own clients, so these keep a `clientId` to one user.
    owners: HashMap<Name, Name>,
    deadlines: BTreeSet<(Millis, ConsumerId)>,
    /// Streams whose connection has no room.
    blocked: HashMap<ConnectionId, Vec<ConsumerId>>,
}

struct Taker<Tag> {
    caller: Caller,
    client: Name,
    conn: ConnectionId,
    kind: Kind<Tag>,
    /// The logs to fetch from.
    ready: VecDeque<LogId>,
    /// The logs that know of it.
    attached: Vec<LogId>,
    /// The only log that a stream fetches from, while its client has a suspect from there.
    confined_to: Option<LogId>,
    state: State,
    /// Its client has gone. It ends as soon as no fetch is under way.
    hung_up: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Starting,
    Idle,
    Fetching,
    Blocked,
}

enum Kind<Tag> {
    Poll(Box<Poll>),
    Stream(Tag),
}

struct Poll {
    request_id: RequestId,
    deadline: Millis,
    is_due: bool,
    events_left: usize,
    bytes_left: usize,
    found: Vec<Delivery>,
    failure: Option<ApiError>,
}

impl<Tag: Copy> Consumers<Tag> {
    pub(crate) fn new() -> Self {
        Self {
            last_id: 0,
            takers: HashMap::default(),
            by_client: BTreeSet::new(),
            directory: HashMap::default(),
            owners: HashMap::default(),
            deadlines: BTreeSet::new(),
            blocked: HashMap::default(),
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
        let (events_left, bytes_left) = (max.max(1), POLL_BYTES_MAX);
        let poll = Poll {
            request_id,
            deadline,
            is_due: false,
            events_left,
            bytes_left,
            found: Vec::new(),
            failure: None,
        };
        let id = self.open(conn, client, Kind::Poll(Box::new(poll)), cx);
        self.deadlines.insert((deadline, id));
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

    pub(crate) fn knows(&self, client: &Name) -> bool {
        self.directory.contains_key(client)
    }

    pub(crate) fn check_owner(&self, client: &Name, caller: &Caller) -> Result<(), ApiError> {
        if caller.may_act_for(self.owners.get(client)) { Ok(()) } else { Err(foreign_client()) }
    }

    /// Has every log look at a consumer's new rights, also those with nothing to deliver.
    pub(crate) fn review(
        &mut self,
        id: ConsumerId,
        caller: Caller,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(taker) = self.takers.get_mut(&id) else { return };
        taker.caller = caller;
        for log in taker.attached.clone() {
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
        let (ready, attached) = (VecDeque::new(), Vec::new());
        self.takers.insert(
            id,
            Taker {
                caller: caller.clone(),
                client,
                conn,
                kind,
                ready,
                attached,
                confined_to: None,
                state: State::Starting,
                hung_up: false,
            },
        );
        cx.notify(cx.shard, Notice::Start(id));
        id
    }

    pub(crate) fn hang_up(&mut self, id: ConsumerId, cx: &mut Context) {
        if let Some(taker) = self.takers.get_mut(&id) {
            taker.hung_up = true;
            cx.notify(cx.shard, Notice::Start(id));
        }
    }

    pub(crate) fn drained(&mut self, conn: ConnectionId, cx: &mut Context) {
        self.blocked
            .remove(&conn)
            .into_iter()
            .flatten()
            .for_each(|id| cx.notify(cx.shard, Notice::Start(id)));
    }

    pub(super) fn start(
        &mut self,
        id: ConsumerId,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(taker) = self.takers.get_mut(&id).filter(|taker| taker.state != State::Fetching)
        else {
            return;
        };
        if taker.state == State::Starting {
            taker.ready =
                self.directory.get(&taker.client).into_iter().flatten().copied().collect();
            // Each poll starts at another log, or a busy one would fill every answer.
            taker.ready.rotate_left(id.0 as usize % taker.ready.len().max(1));
        }
        taker.state = State::Idle;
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
        let logs = self.directory.entry(client.clone()).or_default();
        logs.retain(|other| *other != log);
        logs.extend(present.then_some(log));
        if logs.is_empty() {
            self.directory.remove(&client);
            self.owners.remove(&client);
        } else if let Some(owner) = owner {
            self.owners.insert(client.clone(), owner);
        }
        let of_client =
            self.by_client.range((client.clone(), ConsumerId(0))..=(client, ConsumerId(u64::MAX)));
        for id in of_client.map(|(_, id)| *id).collect::<Vec<_>>() {
            // A log that no longer has the client says in its answer that there is no suspect.
            if present || self.takers[&id].confined_to == Some(log) {
                self.on_ready(id, log, cx, out);
            }
        }
    }

    pub(super) fn on_answered(&self, client: &Name, log: LogId, age_ms: u64, cx: &mut Context) {
        for other in self.directory.get(client).into_iter().flatten().filter(|it| **it != log) {
            cx.command(*other, Command::Answered(client.clone(), age_ms));
        }
    }

    pub(super) fn on_ready(
        &mut self,
        id: ConsumerId,
        log: LogId,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Some(taker) = self.takers.get_mut(&id) else { return };
        let is_due = matches!(&taker.kind, Kind::Poll(poll) if poll.is_due);
        if !is_due && !taker.ready.contains(&log) {
            taker.ready.push_back(log);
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
        let taker =
            self.takers.get_mut(&id).expect("a consumer waits for its fetch before it ends");
        taker.state = State::Idle;
        if more && !taker.ready.contains(&log) {
            taker.ready.push_back(log);
        }
        if let Kind::Stream(_) = taker.kind {
            taker.confined_to = (isolation == Isolation::Alone).then_some(log);
        }
        match (&mut taker.kind, deliveries) {
            (Kind::Poll(poll), Ok(mut deliveries)) => {
                let bytes = deliveries.iter().map(|delivery| delivery.event().json().len()).sum();
                poll.events_left -= deliveries.len();
                poll.bytes_left = poll.bytes_left.saturating_sub(bytes);
                poll.found.append(&mut deliveries);
                if isolation != Isolation::None && !poll.found.is_empty() {
                    poll.events_left = 0;
                }
            }
            (Kind::Poll(poll), Err(refusal)) => poll.failure = Some(refusal),
            (Kind::Stream(_), Ok(deliveries)) if taker.hung_up || deliveries.is_empty() => {
                unfetch(id, &deliveries, cx)
            }
            (Kind::Stream(tag), Ok(deliveries)) => out.deliver(taker.conn, *tag, Ok(&deliveries)),
            (Kind::Stream(tag), Err(refusal)) => {
                if !std::mem::replace(&mut taker.hung_up, true) {
                    out.deliver(taker.conn, *tag, Err(refusal));
                }
            }
        }
        self.advance(id, cx, out);
    }

    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    /// Ends the polls whose deadline is at or before `now`.
    pub(crate) fn handle_timeout(
        &mut self,
        now: Millis,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        while let Some((_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now).copied() {
            self.deadlines.pop_first();
            if let Some(Taker { kind: Kind::Poll(poll), .. }) = self.takers.get_mut(&id) {
                poll.is_due = true;
            }
            self.advance(id, cx, out);
        }
    }

    /// Has an idle consumer fetch, wait or end.
    fn advance(&mut self, id: ConsumerId, cx: &mut Context, out: &mut impl ClientSink<Tag>) {
        let Some(taker) = self.takers.get_mut(&id).filter(|taker| taker.state == State::Idle)
        else {
            return;
        };
        let (events_max, bytes_max) = match &taker.kind {
            _ if taker.hung_up => return self.end(id, cx, out),
            Kind::Poll(poll) => {
                let has_answer = poll.is_due || !poll.found.is_empty() || poll.failure.is_some();
                if poll.events_left == 0
                    || poll.bytes_left == 0
                    || (has_answer && taker.ready.is_empty())
                    || poll.failure.is_some()
                {
                    return self.end(id, cx, out);
                }
                (poll.events_left, poll.bytes_left)
            }
            Kind::Stream(_) if !taker.ready.is_empty() && !out.has_room(taker.conn) => {
                taker.state = State::Blocked;
                return self.blocked.entry(taker.conn).or_default().push(id);
            }
            Kind::Stream(_) => (usize::MAX, STREAM_FETCH_BYTES),
        };
        let next = taker.ready.iter().position(|log| taker.confined_to.is_none_or(|it| it == *log));
        let Some(log) = next.and_then(|place| taker.ready.remove(place)) else { return };
        let has_company = matches!(&taker.kind, Kind::Poll(poll) if !poll.found.is_empty());
        if !taker.attached.contains(&log) {
            taker.attached.push(log);
        }
        taker.state = State::Fetching;
        let consumer = Consumer { shard: cx.shard, id };
        cx.command(
            log,
            Command::Fetch(Fetch {
                caller: taker.caller.clone(),
                client: taker.client.clone(),
                consumer,
                events_max,
                bytes_max,
                has_company,
            }),
        );
    }

    fn end(&mut self, id: ConsumerId, cx: &mut Context, out: &mut impl ClientSink<Tag>) {
        let Taker { client, conn, kind, attached, mut hung_up, .. } =
            self.takers.remove(&id).expect("it was just advanced");
        if let Some(blocked) = self.blocked.get_mut(&conn) {
            blocked.retain(|other| *other != id);
            if blocked.is_empty() {
                self.blocked.remove(&conn);
            }
        }
        if let Kind::Poll(poll) = kind {
            let Poll { request_id, deadline, mut found, failure, .. } = *poll;
            self.deadlines.remove(&(deadline, id));
            hung_up |= !found.is_empty() && !out.is_connected(conn);
            if hung_up {
                unfetch(id, &std::mem::take(&mut found), cx);
            }
            out.answer(
                request_id,
                failure.filter(|_| found.is_empty()).map_or(Ok(Answer::Deliveries(found)), Err),
            );
        }
        for log in attached {
            cx.command(
                log,
                Command::Detach {
                    client: client.clone(),
                    consumer: Consumer { shard: cx.shard, id },
                    hung_up,
                },
            );
        }
        self.by_client.remove(&(client, id));
    }
}

pub(crate) fn unfetch(id: ConsumerId, deliveries: &[Delivery], cx: &mut Context) {
    let ids = deliveries.iter().map(|delivery| delivery.id);
    for (log, ids) in super::by_log(ids, &cx.placement).collect::<Vec<_>>() {
        cx.command(log, Command::Unfetch(Consumer { shard: cx.shard, id }, ids));
    }
}
