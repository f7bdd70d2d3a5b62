//! One shard's work from a publish to the last of its feeds, on a log in memory. Encoding and
//! sockets are the server's, and `millrace-load` measures those.

use std::hint::black_box;
use std::sync::Arc;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput};
use millrace_benches::{EVENT_BYTES, event_json, parse_event};
use millrace_core::{
    Answer, ApiError, Broker, Caller, ClientSink, Config, ConnectionId, Delivery, EventBatch,
    EventBuf, FeedNotice, FeedRequest, LogId, LogSet, Millis, Name, Now, Parser, Placement,
    Request, RequestId, Shard, ShardId, Store,
};
use millrace_wal::MemoryDisk;

/// Clients that always have room, and count down the answers and events that they expect.
struct Clients {
    answers_due: usize,
    events_due: usize,
}

impl ClientSink<()> for Clients {
    fn answer(&mut self, _: RequestId, answer: Result<Answer, ApiError>) {
        answer.unwrap();
        self.answers_due -= 1;
    }

    fn events(&mut self, conn: ConnectionId, (): (), run: EventBatch<'_>, skip: usize) {
        self.events_due -= black_box((conn, &run.events[skip..])).1.len();
    }

    fn has_room(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn is_connected(&mut self, _: ConnectionId) -> bool {
        true
    }

    fn stored(&mut self, _: RequestId) {}
    fn deliver(&mut self, _: ConnectionId, (): (), _: Result<&[Delivery], ApiError>) {}
    fn begin_events(&mut self) {}
    fn notice(&mut self, _: ConnectionId, (): (), _: FeedNotice) {}
}

struct Fixture {
    shard: Shard<()>,
    clients: Clients,
    topic: Name,
    feeds: usize,
    now_ms: u64,
}

impl Fixture {
    fn new(feeds: usize) -> Self {
        let stores = vec![
            Store::open(
                LogId(0),
                Arc::new(MemoryDisk),
                &LogSet::default_of(&Broker::new(Config {
                    sync_interval_ms: Some(100),
                    ..Config::example()
                })),
                1,
            )
            .unwrap(),
        ];
        let placement =
            Arc::new(Placement::new(stores.iter().map(Store::topic_names), 1, Vec::new()));
        let mut shard = Shard::new(ShardId(0), placement, stores, Arc::default(), [0; 32]);
        let topic = Name::topic("fx").unwrap();
        for feed in 0..feeds {
            shard.open_feed(
                RequestId(feed),
                ConnectionId(feed as u64),
                (),
                &Caller::default(),
                FeedRequest::new(topic.clone().into()),
            );
        }
        let clients = Clients { answers_due: feeds, events_due: 0 };
        let mut fixture = Self { shard, clients, topic, feeds, now_ms: 0 };
        fixture.settle();
        fixture
    }

    /// Publishes each event as a request of its own, all in one turn.
    fn publish(&mut self, events: Vec<EventBuf>) {
        self.clients = Clients { answers_due: events.len(), events_due: events.len() * self.feeds };
        for (request_id, event) in events.into_iter().enumerate() {
            let request = Request::Publish { topic: self.topic.clone(), events: event.into() };
            self.shard.request(RequestId(request_id), &Caller::default(), request);
        }
        self.settle();
    }

    fn settle(&mut self) {
        while self.clients.answers_due + self.clients.events_due > 0 {
            // Retention runs by the clock, and without it the log would outgrow the memory.
            self.now_ms += 1;
            self.shard.set_time(Now { steady: Millis(self.now_ms), unix_ms: self.now_ms });
            self.shard.turn(&mut self.clients);
            while let Some((log, job)) = self.shard.poll_job() {
                self.shard.complete(log, job.run());
            }
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("fan_out");
    let event = parse_event(&mut Parser::default(), &event_json(EVENT_BYTES));
    for (feeds, events) in [(1, 1), (1, 64), (1000, 1), (1000, 64)] {
        let mut fixture = Fixture::new(feeds);
        group.throughput(Throughput::Elements((feeds * events) as u64));
        group.bench_function(BenchmarkId::new(format!("{feeds}_feeds"), events), |bencher| {
            let batch = || vec![event.clone(); events];
            bencher.iter_batched(batch, |batch| fixture.publish(batch), BatchSize::LargeInput);
        });
    }
    group.finish();
    criterion.final_summary();
}
