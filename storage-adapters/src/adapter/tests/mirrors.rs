//! What feeds and snapshots get from a mirror, given the reports of its tail.

use millrace_core::{FeedRequest, InitialState};

use super::*;
use crate::{Fetched, FetchedEvent};

/// A record's partition, offset, timestamp and subject. The event's id is the subject followed by
/// the timestamp.
type Record<'a> = (u32, u64, u64, &'a str);

/// A report in which the tail has caught up, and has read each partition up to `next`.
fn report(records: &[Record<'_>], next: &[u64]) -> Fetched {
    let event = |&(partition, offset, time_ms, subject): &Record<'_>| {
        let json = format!(
            r#"{{"specversion":"1.0","id":"{subject}{time_ms}","source":"/t","type":"t","subject":"{subject}"}}"#
        );
        let event = EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), 1000).unwrap();
        FetchedEvent {
            event,
            backend_offset: BackendOffset { partition, offset },
            time_ms,
            is_placeholder: false,
        }
    };
    let next = (0..).zip(next).map(|(partition, &offset)| BackendOffset { partition, offset });
    Fetched {
        events: records.iter().map(event).collect(),
        next: next.collect(),
        starts_at_oldest: true,
        is_caught_up: true,
        ..Fetched::default()
    }
}

impl Fixture {
    fn fetch(&mut self, topic: &str, fetched: Fetched) {
        let (id, _) = self.tailed.borrow()[topic];
        self.adapter.report(Report::Fetched(id, fetched));
        self.wait(0);
        // Changes of staleness reach the feeds in batches.
        self.wait(60);
    }

    fn open(&mut self, topics: &str, initial_only: bool) -> ConnectionId {
        self.connections += 1;
        let conn = ConnectionId(self.connections as _);
        let request = FeedRequest {
            initial: InitialState::SNAPSHOT,
            initial_only,
            ..FeedRequest::new(Topics::parse(topics).unwrap())
        };
        self.answers.0.clear();
        self.shard.open_feed(RequestId(0), conn, (), &Caller::default(), request);
        self.wait(0);
        conn
    }

    fn feed(&mut self, topics: &str) -> ConnectionId {
        self.open(topics, false)
    }

    /// What a feed has been sent since the last call.
    fn received(&mut self, conn: ConnectionId) -> String {
        self.wait(60);
        self.answers.1.remove(&conn).unwrap_or_default().join(" ")
    }

    /// The answer to a request for a snapshot, which must come at once.
    #[track_caller]
    fn snapshot(&mut self, topics: &str) -> Result<String, ErrorCode> {
        let conn = self.open(topics, true);
        let [code] = self.codes()[..] else { panic!("the snapshot waits") };
        code.map_or_else(|| Ok(self.received(conn).replace(" live", "")), Err)
    }

    /// Publishes an event to `t`, which the backend stores at offset 0 of partition 2.
    fn publish_confirmed(&mut self) {
        self.publish("t", [1]);
        let ids = self.expect(&["t1"]);
        self.complete(ids[0], &[None]);
    }
}

/// A mirror of `t` that holds one event, and a live feed on it.
fn live_mirror() -> (Fixture, ConnectionId) {
    let mut fixture = Fixture::mirroring(CONFIG);
    fixture.wait(1_000_000);
    let feed = fixture.feed("t");
    fixture.fetch("t", report(&[(0, 0, 1, "a")], &[1, 0, 0]));
    assert_eq!(fixture.received(feed), "a1 live");
    (fixture, feed)
}

#[test]
fn a_mirror_is_stale_while_a_confirmed_write_does_not_arrive() {
    let (mut fixture, feed) = live_mirror();
    fixture.publish_confirmed();
    fixture.open("t", true);
    fixture.wait(1500);
    assert_eq!((fixture.codes(), &*fixture.received(feed)), (vec![], ""));
    fixture.wait(1000);
    assert_eq!(fixture.codes(), [Some(ErrorCode::BackendUnavailable)]);
    assert_eq!(fixture.snapshot("t"), Err(ErrorCode::BackendUnavailable));

    // Records of other partitions do not make up for it.
    fixture.fetch("t", report(&[(0, 1, 2, "b")], &[2]));
    assert_eq!(fixture.received(feed), "stale b2");
    fixture.fetch("t", report(&[(2, 0, 3, "a")], &[2, 0, 1]));
    assert_eq!(fixture.received(feed), "a3 live");
    assert_eq!(fixture.snapshot("t").unwrap(), "b2 a3");
}

#[test]
fn a_write_that_never_arrives_is_not_awaited_for_ever() {
    let (mut fixture, feed) = live_mirror();
    fixture.publish_confirmed();
    fixture.wait(60_000);
    assert_eq!(fixture.received(feed), "stale");
    fixture.wait(awaited_writes::WAIT_MS_MAX);
    assert_eq!(fixture.received(feed), "live");
    assert_eq!(fixture.snapshot("t").unwrap(), "a1");
}

#[test]
fn a_snapshot_waits_for_a_mirror_that_catches_up_but_not_for_one_that_is_stuck() {
    let (mut fixture, _) = live_mirror();
    fixture.fetch("t", Fetched { is_unreachable: true, ..Fetched::default() });
    assert_eq!(fixture.snapshot("t"), Err(ErrorCode::BackendUnavailable));

    fixture.feed("slow");
    fixture.wait(3000);
    let snapshot = fixture.open("slow", true);
    fixture.wait(3000);
    fixture.fetch("slow", report(&[(0, 0, 1, "a")], &[1]));
    assert_eq!(fixture.received(snapshot), "a1 live");
}

fn following_a_pattern() -> Fixture {
    let followed = vec![Topics::parse("g*").unwrap()];
    let mut fixture = Fixture::mirroring(AdapterConfig { followed, ..CONFIG });
    fixture.wait(1_000_000);
    fixture
}

fn listing(topics: &[&str]) -> Report {
    Report::Topics(topics.iter().map(|topic| Name::topic(topic).unwrap()).collect())
}

#[test]
fn after_an_outage_a_pattern_is_stale_until_its_topics_are_listed_and_mirrored() {
    let mut fixture = following_a_pattern();
    fixture.adapter.report(Report::Down(error_of(ErrorKind::Unavailable)));
    let feeds = ["g*", "ga*", ">"].map(|pattern| fixture.feed(pattern));
    let other = fixture.feed("h*");
    fixture.adapter.report(Report::Up);
    fixture.wait(100);
    assert_eq!(fixture.received(other), "stale live");
    fixture.adapter.report(listing(&["ga", "h"]));
    fixture.wait(100);
    assert_eq!(feeds.map(|feed| fixture.received(feed)), ["stale"; 3]);
    fixture.fetch("ga", report(&[(0, 0, 1, "a")], &[1]));
    assert_eq!(feeds.map(|feed| fixture.received(feed)), ["a1 live"; 3]);
}

#[test]
fn a_pattern_has_no_snapshot_until_the_backend_has_listed_its_topics() {
    let mut fixture = following_a_pattern();
    fixture.open("ga*", true);
    fixture.wait(10_100);
    assert_eq!(fixture.codes(), [Some(ErrorCode::BackendUnavailable)]);
    assert_eq!(fixture.snapshot("g*"), Err(ErrorCode::BackendUnavailable));
    fixture.adapter.report(listing(&[]));
    fixture.wait(0);
    assert_eq!(fixture.snapshot("g*").unwrap(), "live");
}

#[test]
fn a_late_record_from_another_partition_is_delivered_and_does_not_become_the_snapshot() {
    let (mut fixture, feed) = live_mirror();
    fixture.fetch("t", report(&[(1, 0, 20, "a"), (1, 1, 20, "b"), (1, 2, 20, "c")], &[]));
    fixture.fetch("t", report(&[(0, 1, 10, "a"), (0, 2, 30, "b"), (1, 3, 10, "c")], &[]));
    assert_eq!(fixture.received(feed), "a20 b20 c20 a10(late) b30 c10");
    // Within a partition, the order counts and not the timestamp.
    assert_eq!(fixture.snapshot("t").unwrap(), "a20 b30 c10");

    // What a topic held before it was replaced is not newer than anything.
    fixture.fetch("t", Fetched { lost: 1, ..report(&[], &[0, 0, 0]) });
    fixture.fetch("t", report(&[], &[0, 0, 0]));
    fixture.fetch("t", report(&[(0, 0, 5, "a")], &[1, 0, 0]));
    assert_eq!(fixture.snapshot("t").unwrap(), "a5");
}

#[test]
fn a_mirror_that_may_have_missed_a_tombstone_is_rebuilt_once() {
    let (mut fixture, feed) = live_mirror();
    let after_gap = |records, next| Fetched {
        is_compacted: true,
        may_miss_deletions: true,
        ..report(records, next)
    };
    // The report that starts the rebuild, the rebuild, and the tail that meets the same gap again.
    for _ in 0..3 {
        fixture.fetch("t", after_gap(&[(0, 2, 3, "b")], &[3, 0, 0]));
    }
    assert_eq!(fixture.received(feed), "stale resync b3 live");
    assert_eq!(fixture.snapshot("t").unwrap(), "b3");
}
