//! What a script can have the heavy client do. It stands in for the front end, which gives the core
//! only so many requests in a turn, and only while few are unanswered and the core keeps up.

use millrace_core::{
    Answer, ApiError, Caller, ConnectionId, ConsumerId, Delivery, FeedId, FeedRequest, Request,
    RequestId, Resource, Shard,
};

use crate::requests::{heavy, name, publish, publish_batch};
use crate::run::Run;

const CALLS_PER_TURN: usize = 16;
const UNANSWERED_MAX: usize = 1024;
const UNANSWERED_SUBSCRIBES_MAX: usize = 64;
const BATCH_EVENTS: usize = 50;

const REQUEST: RequestId = RequestId(1);
/// The id of requests whose answers are only counted.
pub(crate) const UNAWAITED: RequestId = RequestId(2);

pub(crate) fn connection(number: usize) -> ConnectionId {
    ConnectionId(2 + number as u64)
}

fn unanswered_max(request: &Request) -> usize {
    if matches!(request, Request::Subscribe(_)) {
        UNANSWERED_SUBSCRIBES_MAX
    } else {
        UNANSWERED_MAX
    }
}

impl Run {
    /// Makes calls that get no answer, or whose answers come later.
    pub(crate) fn call(&mut self, count: usize, mut call: impl FnMut(&mut Shard<()>, usize)) {
        for first in (0..count).step_by(CALLS_PER_TURN) {
            let numbers = first..count.min(first + CALLS_PER_TURN);
            self.turn(|shard| numbers.for_each(|number| call(shard, number)));
        }
    }

    /// Starts `count` things, each of which is made outside the turn, and hands over their answers.
    fn pipeline<T>(
        &mut self,
        (count, unanswered_max): (usize, usize),
        make: impl Fn(usize) -> T,
        mut start: impl FnMut(&mut Shard<()>, usize, T),
        mut on_answer: impl FnMut(Result<Answer, ApiError>),
    ) {
        let (mut started, mut answered) = (0, 0);
        while answered < count {
            let calls = if self.process().shard.is_overloaded() { 0 } else { CALLS_PER_TURN };
            let end = count.min(started + calls).min(answered + unanswered_max);
            let made = Vec::from_iter((started..end).map(|number| (number, make(number))));
            match made.is_empty() {
                true => self.idle_turn(),
                false => {
                    self.turn(|shard| made.into_iter().for_each(|(n, it)| start(shard, n, it)))
                }
            }
            (started, answered) = (end, answered + self.clients.answers.len());
            self.clients.answers.drain(..).for_each(&mut on_answer);
        }
    }

    /// Sends requests, of which none may be refused.
    pub(crate) fn send(&mut self, count: usize, request: impl Fn(usize) -> Request) {
        self.send_as(&heavy(), count, request);
    }

    pub(crate) fn send_as(
        &mut self,
        caller: &Caller,
        count: usize,
        request: impl Fn(usize) -> Request,
    ) {
        let start = |shard: &mut Shard<()>, _, request| shard.request(REQUEST, caller, request);
        self.pipeline((count, unanswered_max(&request(0))), request, start, |answer| {
            drop(answer.expect("it is not refused"))
        });
    }

    /// Sends requests, and returns how many were refused.
    pub(crate) fn offer(&mut self, count: usize, request: impl Fn(usize) -> Request) -> usize {
        self.offer_as(&heavy(), count, request)
    }

    pub(crate) fn offer_as(
        &mut self,
        caller: &Caller,
        count: usize,
        request: impl Fn(usize) -> Request,
    ) -> usize {
        let mut refused = 0;
        let start = |shard: &mut Shard<()>, _, request| shard.request(REQUEST, caller, request);
        self.pipeline((count, unanswered_max(&request(0))), request, start, |answer| {
            refused += usize::from(answer.is_err())
        });
        refused
    }

    /// Sends one request as an operator.
    pub(crate) fn ask(&mut self, request: Request) -> Answer {
        self.turn(|shard| shard.request(REQUEST, &Caller::default(), request));
        self.answer()
    }

    /// Waits for the next answer.
    fn answer(&mut self) -> Answer {
        while self.clients.answers.is_empty() {
            self.idle_turn();
        }
        self.clients.answers.remove(0).expect("it is not refused")
    }

    /// Makes the topics `t/0` and so on, with one event each.
    pub(crate) fn make_topics(&mut self, count: usize) {
        self.send(count, |n| publish(format!("t/{n}"), n, ""));
    }

    /// Publishes events with these further attributes to the topic `t`, a small batch at a time.
    pub(crate) fn fill(&mut self, count: usize, attributes: impl Fn(usize) -> String) {
        for first in (0..count).step_by(BATCH_EVENTS) {
            self.send(1, |_| {
                publish_batch("t", first..count.min(first + BATCH_EVENTS), &attributes)
            });
        }
    }

    pub(crate) fn poll(&mut self, client: &str, max: usize) -> Vec<Delivery> {
        let (caller, client) = (heavy(), name(client));
        self.turn(|shard| _ = shard.poll(REQUEST, connection(0), &caller, client, max, 100));
        let Answer::Deliveries(deliveries) = self.answer() else {
            panic!("a poll gets deliveries")
        };
        deliveries
    }

    /// Polls until the client has had `count` deliveries, which it does not ack.
    pub(crate) fn take(
        &mut self,
        client: &str,
        count: usize,
        mut on_delivery: impl FnMut(Delivery),
    ) {
        let mut taken = 0;
        while taken < count {
            let deliveries = self.poll(client, 100);
            assert!(!deliveries.is_empty(), "only {taken} of {count} deliveries come");
            taken += deliveries.len();
            deliveries.into_iter().for_each(&mut on_delivery);
        }
    }

    /// Opens a stream, whose deliveries are only counted.
    pub(crate) fn stream(&mut self, client: &str) -> ConsumerId {
        let (caller, client, mut consumer) = (heavy(), name(client), None);
        self.turn(|shard| consumer = Some(shard.open_stream(connection(0), (), &caller, client)));
        self.rest();
        consumer.expect("the turn has run")
    }

    /// Opens feeds, each on a connection of its own, until the account has no room for the next.
    pub(crate) fn open_feeds(
        &mut self,
        count: usize,
        request: impl Fn(usize) -> FeedRequest,
    ) -> Vec<FeedId> {
        let has_room = |n: &usize| self.try_charge(self.process().shard.feed_bytes(&request(*n)));
        let (caller, count) = (heavy(), (0..count).take_while(has_room).count());
        let mut feeds = Vec::with_capacity(count);
        let start = |shard: &mut Shard<()>, n, request| {
            feeds.push(shard.open_feed(REQUEST, connection(n), (), &caller, request));
        };
        self.pipeline((count, UNANSWERED_MAX), request, start, |answer| {
            drop(answer.expect("the feed opens"))
        });
        self.rest();
        feeds
    }

    /// Charges the heavy client until the next restart. The front end does that for feeds and for
    /// requests that wait, by the core's estimates.
    pub(crate) fn try_charge(&mut self, bytes: usize) -> bool {
        let charge = &mut self.process_mut().front_end_charge;
        let has_room = charge.account().has_room(Resource::Memory, bytes as u64);
        if has_room {
            charge.set(charge.amount() + bytes as u64);
        }
        has_room
    }
}
