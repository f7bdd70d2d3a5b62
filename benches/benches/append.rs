//! Appends to a log on disk: what a shard pays, and what a group commit takes with its sync.

use std::sync::Arc;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput};
use millrace_benches::{EVENT_BYTES, event_json};
use millrace_core::{EventBuf, Parser};
use millrace_wal::{
    AppendError, Config, Event, FileDisk, Log, Offset, SizeBudget, stored_bytes_max,
};
use tempfile::TempDir;

const TOPIC: &str = "fx";
const SEGMENT_BYTES: usize = 64 << 20;

/// An empty log that has already reserved space for its events. Each measurement gets a new one, so
/// that the benchmark does not fill the disk.
struct Fixture {
    log: Log,
    event: EventBuf,
    _folder: TempDir,
}

impl Fixture {
    fn new(events: usize) -> Self {
        // Under `target/`, because `/tmp` may be in memory, where a sync is free.
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let config = Config {
            segment_bytes: SEGMENT_BYTES,
            batch_bytes_max: SEGMENT_BYTES,
            page_cache_bytes: u64::MAX,
            retention_ms: u64::MAX,
            size_budget: Arc::new(SizeBudget::new(1 << 40, 1)),
        };
        let log =
            Log::open(Arc::new(FileDisk::new(folder.path().into())), config, 1, |_| {}).unwrap();
        let json = event_json(EVENT_BYTES);
        let event = EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), usize::MAX);
        let mut fixture = Self { log, event: event.unwrap(), _folder: folder };
        while let Err(append_error) = fixture.log.reserve(events * fixture.event_bytes_max()) {
            assert!(matches!(append_error, AppendError::WouldBlock), "{append_error:?}");
            fixture.log.run_jobs();
        }
        fixture.log.run_jobs();
        fixture
    }

    fn event_bytes_max(&self) -> usize {
        stored_bytes_max(TOPIC.len(), self.event.view())
    }

    fn append(&mut self, events: usize) {
        for before in 0..events as u64 {
            let event = Event {
                offset: Offset(before + 1),
                time_ms: 0,
                bytes_before: before * EVENT_BYTES as u64,
                topic: TOPIC,
                content: self.event.view(),
                dead_letter: None,
                flags: Default::default(),
            };
            self.log.reserve(self.event_bytes_max()).unwrap();
            self.log.append_event(&event, false);
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("append");
    for (name, events, syncs) in
        [("unsynced", 4096, false), ("synced", 1, true), ("synced", 64, true)]
    {
        let run = |fixture: &mut Fixture| {
            fixture.append(events);
            if syncs {
                fixture.log.run_jobs();
                assert_eq!(fixture.log.synced(), fixture.log.tail().position);
            }
        };
        group.throughput(Throughput::Elements(events as u64));
        group.bench_function(BenchmarkId::new(name, events), |bencher| {
            bencher.iter_batched_ref(|| Fixture::new(events), run, BatchSize::PerIteration);
        });
    }
    group.finish();
    criterion.final_summary();
}
