//! The adapter between a real store and a backend that the test plays.

use std::cell::RefCell;
use std::rc::Rc;

use millrace_core::{
    BackendOffset, Broker, Caller, Config, ErrorCode, EventBuf, LogId, Mirroring, Parser,
    Placement, Request, ShardId, Store, TailFrom,
};
use millrace_wal::{MemoryDisk, Value};

use super::*;
use crate::{FaultKind, Outgoing, ProduceId, TailId};

/// Each write, with the ids of its events.
type Written = Rc<RefCell<Vec<(ProduceId, Vec<String>)>>>;

struct Played(Written);

impl Backend for Played {
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<Outgoing>) {
        let name = |event: &Outgoing| {
            format!("{}{}", topic.as_str(), event.attribute("id").map(Value::to_text).unwrap())
        };
        self.0.borrow_mut().push((id, events.iter().map(name).collect()));
    }

    fn tail(&mut self, _: TailId, _: &Name, _: TailFrom, _: bool) {}
    fn advance(&mut self, _: TailId) {}
    fn untail(&mut self, _: TailId) {}
    fn list_topics(&mut self) {}
}

#[derive(Default)]
struct Answers(Vec<Result<Answer, ApiError>>);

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
    fn events(&mut self, _: ConnectionId, (): (), _: EventBatch<'_>, _: usize) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}

struct Rig {
    shard: Shard<()>,
    adapter: Adapter,
    written: Written,
    answers: Answers,
    now_ms: u64,
}

const TUNING: Tuning = Tuning {
    is_in_cluster: false,
    batch_events: 3,
    batch_timeout_ms: 50,
    throttle_ms: 0,
    retries_max: None,
    retry_interval_ms: 1000,
    followed: Vec::new(),
};

impl Rig {
    fn forwarding(tuning: Tuning) -> Self {
        Self::new(
            Config { forwarded: vec![Topics::parse("f*").unwrap()], ..Config::example() },
            tuning,
        )
    }

    fn mirroring(tuning: Tuning) -> Self {
        Self::new(Config { mirroring: Some(Mirroring::ByPosition), ..Config::example() }, tuning)
    }

    fn new(config: Config, tuning: Tuning) -> Self {
        let stores =
            vec![Store::open(LogId(0), Arc::new(MemoryDisk), &Broker::new(config), 1).unwrap()];
        let placement = Arc::new(
            Placement::new(stores.iter().map(Store::topic_names), 1, Vec::new()).with_adapter(),
        );
        let shard = |id, stores| {
            Shard::new(ShardId(id), Arc::clone(&placement), stores, Arc::default(), [0; 32])
        };
        let written = Written::default();
        let adapter = Adapter::new(
            shard(1, Vec::new()),
            Box::new(Played(Rc::clone(&written))),
            tuning,
            Arc::default(),
        );
        Self { shard: shard(0, stores), adapter, written, answers: Answers::default(), now_ms: 0 }
    }

    /// Lets time pass, and then everything happen that can.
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
        let draft = |id| {
            let json = format!(r#"{{"specversion":"1.0","id":"{id}","source":"/t","type":"t"}}"#);
            EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), 1000).unwrap()
        };
        let (topic, events) = (Name::topic(topic).unwrap(), ids.into_iter().map(draft).collect());
        self.shard.request(RequestId(0), &Caller::default(), Request::Publish { topic, events });
        self.wait(0);
    }

    /// The writes since the last call.
    #[track_caller]
    fn expect(&mut self, expected: &[&str]) -> Vec<ProduceId> {
        let (ids, events): (_, Vec<_>) =
            self.written.take().into_iter().map(|(id, events)| (id, events.join(" "))).unzip();
        assert_eq!(events, expected);
        ids
    }

    fn conclude(&mut self, id: ProduceId, faults: &[Option<FaultKind>]) {
        let outcome = |(kind, offset): (&Option<_>, _)| {
            kind.map(fault).map_or(Ok(BackendOffset { partition: 2, offset }), Err)
        };
        self.adapter.report(Report::Produced(id, faults.iter().zip(0..).map(outcome).collect()));
        self.wait(0);
    }

    fn codes(&mut self) -> Vec<Option<ErrorCode>> {
        self.answers.0.drain(..).map(|answer| answer.err().map(|refusal| refusal.code)).collect()
    }
}

fn fault(kind: FaultKind) -> Fault {
    Fault { kind, message: "played".into() }
}

const AWAY: Option<FaultKind> = Some(FaultKind::Unavailable);
const TOO_LARGE: Option<FaultKind> = Some(FaultKind::TooLarge);

#[test]
fn an_idle_topic_sends_at_once_and_a_busy_one_gathers() {
    let mut rig = Rig::forwarding(TUNING);
    rig.publish("other", [1]);
    rig.publish("f", [1]);
    rig.expect(&["f1"]);
    rig.publish("f", 2..=5);
    rig.expect(&["f2 f3 f4"]);
    rig.wait(49);
    rig.expect(&[]);
    rig.wait(2);
    rig.expect(&["f5"]);
}

#[test]
fn after_a_failure_everything_from_there_is_forwarded_again_in_order() {
    let mut rig = Rig::forwarding(TUNING);
    rig.publish("f", 1..=6);
    let ids = rig.expect(&["f1 f2 f3", "f4 f5 f6"]);
    rig.conclude(ids[0], &[None, AWAY, None]);
    rig.publish("f", [7]);
    rig.wait(500);
    rig.expect(&[]);
    rig.conclude(ids[1], &[None; 3]);
    rig.wait(100);
    rig.expect(&["f2 f3 f4", "f5 f6 f7"]);
}

#[test]
fn an_event_that_the_backend_will_never_take_becomes_a_dead_letter() {
    let mut rig = Rig::forwarding(TUNING);
    rig.publish("f", 1..=2);
    let ids = rig.expect(&["f1 f2"]);
    rig.conclude(ids[0], &[TOO_LARGE, None]);
    rig.wait(500);
    rig.expect(&[]);
    rig.shard.request(
        RequestId(0),
        &Caller::default(),
        Request::ReplayLetters { topic: Name::topic("f").unwrap(), max: 9 },
    );
    rig.wait(0);
    rig.expect(&["f1"]);
}

#[test]
fn a_throttle_spaces_the_writes_and_gives_each_topic_its_turn() {
    let mut rig = Rig::forwarding(Tuning { throttle_ms: 100, ..TUNING });
    rig.publish("f", 1..=9);
    rig.publish("fx", 1..=3);
    for expected in ["f1 f2 f3", "f4 f5 f6", "fx1 fx2 fx3", "f7 f8 f9"] {
        rig.expect(&[expected]);
        rig.wait(101);
    }
}

#[test]
fn a_publisher_is_told_only_what_the_backend_has_said() {
    let mut rig = Rig::mirroring(TUNING);
    for (faults, code) in [
        ([None, None], None),
        ([TOO_LARGE, TOO_LARGE], Some(ErrorCode::TooLarge)),
        ([TOO_LARGE, None], Some(ErrorCode::BackendUnavailable)),
        ([None, AWAY], Some(ErrorCode::BackendUnavailable)),
    ] {
        rig.publish("t", 1..=2);
        let ids = rig.expect(&["t1 t2"]);
        assert_eq!(rig.codes(), []);
        rig.conclude(ids[0], &faults);
        assert_eq!(rig.codes(), [code]);
    }
}

#[test]
fn an_absent_backend_refuses_at_once_and_is_given_so_many_attempts() {
    let mut rig = Rig::mirroring(Tuning { retries_max: Some(1), ..TUNING });
    for report in
        [Report::Down(fault(FaultKind::Denied)), Report::Up, Report::Down(fault(FaultKind::Denied))]
    {
        rig.adapter.report(report);
    }
    rig.publish("t", [1]);
    assert_eq!(
        (rig.codes(), rig.adapter.has_given_up()),
        (vec![Some(ErrorCode::BackendDenied)], None)
    );
    rig.adapter.report(Report::Down(fault(FaultKind::Denied)));
    assert!(rig.adapter.has_given_up().is_some());
}
