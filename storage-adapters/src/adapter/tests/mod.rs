//! The adapter between a real store and a fake backend.

mod mirrors;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use millrace_core::{
    BackendOffset, Broker, Caller, Config, ErrorCode, EventBuf, LogId, LogSet, Mirroring, Parser,
    Placement, Request, ShardId, Store, TailFrom,
};
use millrace_wal::{MemoryDisk, Value};

use super::*;
use crate::{ErrorKind, OutgoingEvent, ProduceId, TailId};

/// Each write, with the ids of its events.
type Written = Rc<RefCell<Vec<(ProduceId, Vec<String>)>>>;

/// The running tail of each topic, and where it started.
type Tailed = Rc<RefCell<HashMap<String, (TailId, TailFrom)>>>;

struct FakeBackend(Written, Tailed);

impl Backend for FakeBackend {
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<OutgoingEvent>) {
        let name = |event: &OutgoingEvent| {
            format!("{}{}", topic.as_str(), event.attribute("id").map(Value::to_text).unwrap())
        };
        self.0.borrow_mut().push((id, events.iter().map(name).collect()));
    }

    fn tail(&mut self, id: TailId, topic: &Name, from: TailFrom, _: bool) {
        self.1.borrow_mut().insert(topic.as_str().into(), (id, from));
    }

    fn advance(&mut self, _: TailId) {}
    fn untail(&mut self, _: TailId) {}
    fn list_topics(&mut self) {}
}

#[derive(Default)]
struct Answers(Vec<Result<Answer, ApiError>>, Feeds);

/// For each connection, the ids of the events and the names of the notices that it has been sent.
type Feeds = HashMap<ConnectionId, Vec<String>>;

impl ClientSink<()> for Answers {
    fn answer(&mut self, _: RequestId, answer: Result<Answer, ApiError>) {
        self.0.push(answer);
    }

    fn has_room(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn deliver(&mut self, _: ConnectionId, (): (), _: Result<&[Delivery], ApiError>) {}
    fn stored(&mut self, _: RequestId) {}
    fn begin_events(&mut self) {}

    fn events(&mut self, conn: ConnectionId, (): (), batch: EventBatch<'_>, skip: usize) {
        for event in &batch.events[skip..] {
            let id = event.attribute("id").unwrap().to_text();
            let note = if event.view().json().contains(r#""emlate":true"#) { "(late)" } else { "" };
            self.1.entry(conn).or_default().push(format!("{id}{note}"));
        }
    }

    fn notice(&mut self, conn: ConnectionId, (): (), notice: FeedNotice) {
        let name = match notice {
            FeedNotice::Live(_) => "live",
            FeedNotice::Stale => "stale",
            FeedNotice::Resync(_) => "resync",
            _ => return,
        };
        self.1.entry(conn).or_default().push(name.into());
    }
}

struct Fixture {
    shard: Shard<()>,
    adapter: Adapter,
    written: Written,
    tailed: Tailed,
    answers: Answers,
    now_ms: u64,
    connections: u32,
}

const CONFIG: AdapterConfig = AdapterConfig {
    is_in_cluster: false,
    batch_events: 3,
    batch_timeout_ms: 50,
    throttle_ms: 0,
    retries_max: None,
    retry_interval_ms: 1000,
    followed: Vec::new(),
};

impl Fixture {
    fn forwarding(adapter_config: AdapterConfig) -> Self {
        Self::new(
            Config { forwarded: vec![Topics::parse("f*").unwrap()], ..Config::example() },
            adapter_config,
        )
    }

    fn mirroring(adapter_config: AdapterConfig) -> Self {
        Self::new(
            Config { mirroring: Some(Mirroring::ByPosition), ..Config::example() },
            adapter_config,
        )
    }

    fn new(config: Config, adapter_config: AdapterConfig) -> Self {
        let stores = vec![
            Store::open(
                LogId(0),
                Arc::new(MemoryDisk),
                &LogSet::default_of(&Broker::new(config)),
                1,
            )
            .unwrap(),
        ];
        let placement = Arc::new(
            Placement::new(stores.iter().map(Store::topic_names), 1, Vec::new()).with_adapter(),
        );
        let shard = |id, stores| {
            Shard::new(ShardId(id), Arc::clone(&placement), stores, Arc::default(), [0; 32])
        };
        let (written, tailed) = (Written::default(), Tailed::default());
        let adapter = Adapter::new(
            shard(1, Vec::new()),
            Box::new(FakeBackend(Rc::clone(&written), Rc::clone(&tailed))),
            adapter_config,
            Arc::default(),
        );
        Self {
            shard: shard(0, stores),
            adapter,
            written,
            tailed,
            answers: Answers::default(),
            now_ms: 0,
            connections: 0,
        }
    }

    /// Advances the clock, and then runs both sides until they are idle.
    fn wait(&mut self, ms: u64) {
        self.now_ms += ms;
        let now = Now { steady: Millis(self.now_ms), unix_ms: self.now_ms };
        self.shard.set_time(now);
        self.adapter.set_time(now);
        for _ in 0..20 {
            self.shard.turn(&mut self.answers);
            while let Some((log, job)) = self.shard.poll_job() {
                self.shard.complete(log, job.run());
            }
            self.adapter.core().receive(std::mem::take(&mut self.shard.outboxes()[1]));
            self.adapter.turn();
            self.shard.receive(std::mem::take(&mut self.adapter.core().outboxes()[0]));
        }
    }

    fn publish(&mut self, topic: &str, ids: impl IntoIterator<Item = u32>) {
        self.publish_with(topic, ids, |_| String::new());
    }

    /// `members` returns further JSON members of an event, each with its leading comma.
    fn publish_with(
        &mut self,
        topic: &str,
        ids: impl IntoIterator<Item = u32>,
        members: fn(u32) -> String,
    ) {
        let event = |id| {
            let more = members(id);
            let json =
                format!(r#"{{"specversion":"1.0","id":"{id}","source":"/t","type":"t"{more}}}"#);
            EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), 1000).unwrap()
        };
        let (topic, events) = (Name::topic(topic).unwrap(), ids.into_iter().map(event).collect());
        self.shard.request(RequestId(0), &Caller::default(), Request::Publish { topic, events });
        self.wait(0);
    }

    /// Asserts which writes were made since the last call, and returns their ids.
    #[track_caller]
    fn expect(&mut self, expected: &[&str]) -> Vec<ProduceId> {
        let (ids, events): (_, Vec<_>) =
            self.written.take().into_iter().map(|(id, events)| (id, events.join(" "))).unzip();
        assert_eq!(events, expected);
        ids
    }

    fn complete(&mut self, id: ProduceId, errors: &[Option<ErrorKind>]) {
        let result = |(kind, offset): (&Option<_>, _)| {
            kind.map(error_of).map_or(Ok(BackendOffset { partition: 2, offset }), Err)
        };
        self.adapter.report(Report::Produced(id, errors.iter().zip(0..).map(result).collect()));
        self.wait(0);
    }

    fn codes(&mut self) -> Vec<Option<ErrorCode>> {
        self.answers.0.drain(..).map(|answer| answer.err().map(|error| error.code)).collect()
    }
}

fn error_of(kind: ErrorKind) -> BackendError {
    BackendError { kind, message: "fake".into() }
}

const UNAVAILABLE: Option<ErrorKind> = Some(ErrorKind::Unavailable);
const TOO_LARGE: Option<ErrorKind> = Some(ErrorKind::TooLarge);

#[test]
fn an_idle_topic_sends_at_once_and_a_busy_one_batches() {
    let mut fixture = Fixture::forwarding(CONFIG);
    fixture.publish("other", [1]);
    fixture.publish("f", [1]);
    fixture.expect(&["f1"]);
    fixture.publish("f", 2..=5);
    fixture.expect(&["f2 f3 f4"]);
    fixture.wait(49);
    fixture.expect(&[]);
    fixture.wait(2);
    fixture.expect(&["f5"]);
}

#[test]
fn after_a_failure_the_later_events_of_its_key_are_forwarded_again_in_order() {
    let mut fixture = Fixture::forwarding(CONFIG);
    fixture.publish("f", 1..=6);
    let ids = fixture.expect(&["f1 f2 f3", "f4 f5 f6"]);
    fixture.complete(ids[0], &[None, UNAVAILABLE, None]);
    fixture.publish("f", [7]);
    fixture.wait(500);
    fixture.expect(&[]);
    fixture.complete(ids[1], &[None; 3]);
    fixture.wait(100);
    fixture.expect(&["f2 f3 f4", "f5 f6 f7"]);
}

#[test]
fn a_failure_does_not_repeat_the_events_of_other_keys() {
    let mut fixture = Fixture::forwarding(CONFIG);
    fixture.publish_with("f", 1..=6, |id| format!(r#","subject":"s{}""#, id % 2));
    let ids = fixture.expect(&["f1 f2 f3", "f4 f5 f6"]);
    fixture.complete(ids[0], &[None, UNAVAILABLE, None]);
    fixture.complete(ids[1], &[None, None, UNAVAILABLE]);
    fixture.wait(100);
    let ids = fixture.expect(&["f2 f4 f6"]);
    fixture.complete(ids[0], &[None; 3]);
    fixture.wait(5000);
    fixture.expect(&[]);
}

#[test]
fn an_event_that_the_backend_always_refuses_becomes_a_dead_letter() {
    let mut fixture = Fixture::forwarding(CONFIG);
    fixture.publish("f", 1..=2);
    let ids = fixture.expect(&["f1 f2"]);
    fixture.complete(ids[0], &[TOO_LARGE, None]);
    fixture.wait(500);
    fixture.expect(&[]);
    fixture.shard.request(
        RequestId(0),
        &Caller::default(),
        Request::ReplayDeadLetters { topic: Name::topic("f").unwrap(), max: 9 },
    );
    fixture.wait(0);
    fixture.expect(&["f1"]);
}

#[test]
fn a_throttle_spaces_the_writes_and_gives_each_topic_its_turn() {
    let mut fixture = Fixture::forwarding(AdapterConfig { throttle_ms: 100, ..CONFIG });
    fixture.publish("f", 1..=9);
    fixture.publish("fx", 1..=3);
    for expected in ["f1 f2 f3", "f4 f5 f6", "fx1 fx2 fx3", "f7 f8 f9"] {
        fixture.expect(&[expected]);
        fixture.wait(101);
    }
}

#[test]
fn a_publisher_gets_the_backends_result_and_no_earlier_answer() {
    let mut fixture = Fixture::mirroring(CONFIG);
    for (errors, code) in [
        ([None, None], None),
        ([TOO_LARGE, TOO_LARGE], Some(ErrorCode::TooLarge)),
        ([TOO_LARGE, None], Some(ErrorCode::BackendUnavailable)),
        ([None, UNAVAILABLE], Some(ErrorCode::BackendUnavailable)),
    ] {
        fixture.publish("t", 1..=2);
        let ids = fixture.expect(&["t1 t2"]);
        assert_eq!(fixture.codes(), []);
        fixture.complete(ids[0], &errors);
        assert_eq!(fixture.codes(), [code]);
    }
}

#[test]
fn publishes_fail_at_once_during_an_outage_and_retries_are_limited() {
    let mut fixture = Fixture::mirroring(AdapterConfig { retries_max: Some(1), ..CONFIG });
    for report in [
        Report::Down(error_of(ErrorKind::Denied)),
        Report::Up,
        Report::Down(error_of(ErrorKind::Denied)),
    ] {
        fixture.adapter.report(report);
    }
    fixture.publish("t", [1]);
    assert_eq!(
        (fixture.codes(), fixture.adapter.has_given_up()),
        (vec![Some(ErrorCode::BackendDenied)], None)
    );
    fixture.adapter.report(Report::Down(error_of(ErrorKind::Denied)));
    assert!(fixture.adapter.has_given_up().is_some());
}
