//! Counts the work of each turn while many feeds with costly filters are open.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_wal::MemoryDisk;

use crate::{
    Answer, ApiError, Broker, Caller, ClientSink, Config, ConnectionId, Delivery, EventBatch,
    EventBuf, FeedId, FeedNotice, FeedRequest, Filter, LogId, LogSet, Millis, Name, Now, Parser,
    Placement, Request, RequestId, SLICE_WORK, Shard, ShardId, Store,
};

/// The offsets that each connection has been sent.
#[derive(Default)]
struct Clients {
    offsets: BTreeMap<u64, Vec<u64>>,
    pending_sends: usize,
}

impl ClientSink<()> for Clients {
    fn answer(&mut self, _: RequestId, answer: Result<Answer, ApiError>) {
        answer.unwrap();
    }

    fn events(&mut self, conn: ConnectionId, (): (), batch: EventBatch<'_>, skip: usize) {
        let offsets = batch.events[skip..].iter().map(|event| event.offset().0);
        self.offsets.entry(conn.0).or_default().extend(offsets);
    }

    fn has_room(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn pending_sends(&self) -> usize {
        self.pending_sends
    }

    fn stored(&mut self, _: RequestId) {}
    fn deliver(&mut self, _: ConnectionId, (): (), _: Result<&[Delivery], ApiError>) {}
    fn begin_events(&mut self) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}

struct Fixture {
    shard: Shard<()>,
    clients: Clients,
    published: u64,
}

impl Fixture {
    const NOW: Now = Now { steady: Millis(0), unix_ms: 1_700_000_000_000 };

    fn new() -> Self {
        let broker = Broker::new(Config { sync_interval_ms: Some(100), ..Config::example() });
        let store = Store::open(LogId(0), Arc::new(MemoryDisk), &LogSet::default_of(&broker), 1);
        let stores = vec![store.unwrap()];
        let placement = Placement::new(stores.iter().map(Store::topic_names), 1, Vec::new());
        let mut shard = Shard::new(ShardId(0), placement.into(), stores, Arc::default(), [0; 32]);
        shard.set_time(Self::NOW);
        Self { shard, clients: Clients::default(), published: 0 }
    }

    fn open(&mut self, conn: u64, filter: Option<&str>) -> FeedId {
        let mut request = FeedRequest::new(Name::topic("t").unwrap().into());
        request.selection.filter = filter.map(|source| Filter::parse(source).unwrap());
        self.shard.open_feed(RequestId(0), ConnectionId(conn), (), &Caller::default(), request)
    }

    fn publish(&mut self, count: u64, subject: &str) {
        let (mut parser, first) = (Parser::default(), self.published);
        self.published += count;
        let event = |id| {
            let json = format!(
                r#"{{"specversion":"1.0","id":"{id}","source":"/","type":"t","subject":"{subject}"}}"#
            );
            EventBuf::new(parser.parse(json.as_bytes()).unwrap(), 1 << 20).unwrap()
        };
        let (topic, events) = (Name::topic("t").unwrap(), (first..self.published).map(event));
        let request = Request::Publish { topic, events: events.collect() };
        self.shard.request(RequestId(0), &Caller::default(), request);
    }

    /// Returns the turn's work, or `None` if it left nothing to do.
    fn turn(&mut self) -> Option<usize> {
        let before = self.shard.stats().work.get();
        let mut is_busy = self.shard.turn(&mut self.clients) <= Self::NOW.steady;
        let work = (self.shard.stats().work.get() - before) as usize;
        while let Some((log, job)) = self.shard.poll_job() {
            self.shard.complete(log, job.run());
            is_busy = true;
        }
        is_busy.then_some(work)
    }

    /// Returns the work of the longest turn.
    fn settle(&mut self) -> usize {
        std::iter::from_fn(|| self.turn()).max().unwrap_or(0)
    }

    fn received(&self, conn: u64) -> &[u64] {
        self.clients.offsets.get(&conn).map_or(&[], Vec::as_slice)
    }

    fn assert_has_all(&self, conn: u64) {
        assert!(self.received(conn).iter().copied().eq(1..=self.published), "connection {conn}");
    }
}

#[test]
fn costly_filters_take_short_turns_and_delay_no_cheap_one() {
    let mut fixture = Fixture::new();
    // The log gets its first segment.
    fixture.publish(1, "s");
    fixture.settle();
    for n in 0..300 {
        fixture.open(100 + n, Some(&format!("subject LIKE '%a_b{n}%' OR id <> 'x'")));
    }
    for (conn, filter) in [(1, None), (2, Some("type = 't'")), (3, Some("id <> 'x'"))] {
        fixture.open(conn, filter);
    }
    fixture.settle();
    let subject = "a".repeat(2000);
    for offset in 2..=5 {
        fixture.publish(1, &subject);
        assert!(fixture.turn().unwrap() < 3 * SLICE_WORK);
        (1..=3).for_each(|conn| assert_eq!(fixture.received(conn).last(), Some(&offset)));
    }
    assert!(fixture.settle() < 3 * SLICE_WORK);
    (100..400).for_each(|conn| assert_eq!(fixture.received(conn), [2, 3, 4, 5]));
}

#[test]
fn readers_that_close_in_the_middle_of_a_batch_make_no_other_miss_or_repeat_it() {
    let mut fixture = Fixture::new();
    let mut feeds = Vec::from_iter((0..3000).map(|conn| (conn, fixture.open(conn, None))));
    fixture.settle();
    fixture.publish(20, "s");
    let mut turns = 0;
    while fixture.turn().is_some() {
        turns += 1;
        for _ in 0..20 {
            let (_, feed) = feeds.swap_remove(feeds.len() * 7919 % 1000);
            fixture.shard.close_feed(feed);
        }
    }
    assert!(turns > 10, "{turns}");
    feeds.iter().for_each(|(conn, _)| fixture.assert_has_all(*conn));
}

#[test]
fn a_lane_that_cannot_keep_up_goes_on_by_pages_and_the_others_stay_live() {
    let mut fixture = Fixture::new();
    fixture.open(1, None);
    for n in 0..4 {
        fixture.open(8 * (n + 1), Some(&format!("subject LIKE '%a_b{n}%' OR id <> 'x'")));
    }
    fixture.settle();
    while fixture.shard.stats().feeds_behind.get() == 0 {
        assert!(fixture.published < 200_000, "the costly feeds never fell behind");
        fixture.publish(500, &"a".repeat(40));
        let goal = fixture.published as usize;
        while fixture.received(1).len() < goal {
            fixture.turn();
        }
    }
    fixture.settle();
    assert_eq!(fixture.shard.stats().feeds_behind.get(), 4);
    [1, 8, 16, 24, 32].into_iter().for_each(|conn| fixture.assert_has_all(conn));
}

#[test]
fn a_long_batch_takes_short_turns_and_later_publishes_stay_behind_it() {
    let mut fixture = Fixture::new();
    fixture.open(1, None);
    fixture.publish(1, "s");
    fixture.settle();
    fixture.publish(20_000, "s");
    let mut longest = 0;
    for _ in 0..5 {
        longest = longest.max(fixture.turn().unwrap());
        fixture.publish(1, "s");
    }
    assert_eq!(fixture.received(1), [1], "a part of the batch was sent");
    longest = longest.max(fixture.settle());
    assert!(longest < 25 * SLICE_WORK, "{longest}");
    fixture.assert_has_all(1);
}

#[test]
fn events_that_come_late_in_a_turn_share_the_sends_that_are_due_already() {
    let mut fixture = Fixture::new();
    (0..1000).for_each(|conn| _ = fixture.open(conn, None));
    fixture.publish(1, "s");
    fixture.settle();
    fixture.clients.pending_sends = 1000;
    fixture.publish(60, &"a".repeat(200));
    fixture.turn();
    (0..1000).for_each(|conn| fixture.assert_has_all(conn));
}
