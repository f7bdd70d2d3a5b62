//! Drives a backend as the adapter does, but waits for its reports.

#![allow(dead_code, reason = "each test program uses a part")]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use millrace_core::{BackendOffset, EventBuf, Name, Parser, TailFrom};
use millrace_storage_adapters::{
    Backend, BackendError, BackendOptions, Fetched, OutgoingEvent, ProduceId, Report, Reporter,
    TailId, Tls,
};

/// How long a report that must come may take.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const FROM_START: TailFrom = TailFrom::Records(Vec::new(), Vec::new());

pub(crate) type EventResults = Vec<Result<BackendOffset, BackendError>>;

/// Settings with a namespace that no other test has.
pub(crate) fn options() -> BackendOptions {
    BackendOptions {
        namespace: Some(format!("test{:016x}", fastrand::u64(..))),
        group_suffix: String::new(),
        event_bytes_max: 256 << 10,
        produce_timeout: Duration::from_secs(20),
        retry_interval: Duration::from_millis(500),
        tls: Tls::default(),
    }
}

/// A variable that `scripts/test-servers start` sets.
pub(crate) fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; see scripts/test-servers"))
}

/// Builds an event with further JSON `members`, each with its leading comma.
pub(crate) fn event_with(id: usize, members: &str) -> OutgoingEvent {
    let json = format!(r#"{{"specversion":"1.0","id":"{id}","source":"/t","type":"t"{members}}}"#);
    let mut parser = Parser::default();
    OutgoingEvent::Published(
        EventBuf::new(parser.parse(json.as_bytes()).unwrap(), usize::MAX).unwrap(),
    )
}

/// Builds an event without a key, so that all such events keep their order.
pub(crate) fn event_of_size(id: usize, bytes: usize) -> OutgoingEvent {
    let data: String = std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect();
    event_with(id, &format!(r#","data":"{data}""#))
}

/// Builds events with enough subjects to reach every partition.
pub(crate) fn events(ids: Range<usize>) -> Vec<OutgoingEvent> {
    ids.map(|id| event_with(id, &format!(r#","subject":"s{}""#, id % 31))).collect()
}

pub(crate) fn id_of(event: &EventBuf) -> usize {
    event.text_attribute("id").unwrap().parse().unwrap()
}

/// The sum of a tail's reports.
#[derive(Debug, Default)]
pub(crate) struct Received {
    pub(crate) events: Vec<(EventBuf, BackendOffset)>,
    pub(crate) next: BTreeMap<u32, u64>,
    pub(crate) times_caught_up: usize,
    pub(crate) unreadable: u64,
    pub(crate) lost: u64,
}

impl Received {
    pub(crate) fn add(&mut self, fetched: Fetched) {
        let readable = fetched.events.into_iter().filter(|it| !it.is_placeholder);
        self.events.extend(readable.map(|it| (it.event, it.backend_offset)));
        self.next.extend(fetched.next.iter().map(|next| (next.partition, next.offset)));
        self.times_caught_up += usize::from(fetched.is_caught_up);
        self.unreadable += fetched.unreadable;
        self.lost += fetched.lost;
    }

    pub(crate) fn position(&self) -> TailFrom {
        let backend_offset = |(&partition, &offset)| BackendOffset { partition, offset };
        TailFrom::Records(self.next.iter().map(backend_offset).collect(), Vec::new())
    }

    /// The events' ids, sorted, since partitions are read in any order.
    pub(crate) fn ids(&self) -> Vec<usize> {
        let mut ids: Vec<_> = self.events.iter().map(|(event, _)| id_of(event)).collect();
        ids.sort_unstable();
        ids
    }

    #[track_caller]
    pub(crate) fn assert_has(&self, ids: Range<usize>) {
        assert_eq!(self.ids(), Vec::from_iter(ids));
    }
}

pub(crate) struct Driver {
    pub(crate) backend: Box<dyn Backend>,
    reports: mpsc::Receiver<Report>,
    /// The reports that arrived while another was awaited.
    unclaimed: Vec<Report>,
    last_id: u64,
}

impl Driver {
    pub(crate) fn new(connect: impl FnOnce(Reporter) -> Box<dyn Backend>) -> Self {
        let (sender, reports) = mpsc::channel();
        let backend = connect(Arc::new(move |report| _ = sender.send(report)));
        Self { backend, reports, unclaimed: Vec::new(), last_id: 0 }
    }

    /// Takes the oldest report that is `wanted`, if one comes in time.
    fn claim(&mut self, time: Duration, wanted: impl Fn(&Report) -> bool) -> Option<Report> {
        if let Some(index) = self.unclaimed.iter().position(&wanted) {
            return Some(self.unclaimed.remove(index));
        }
        let deadline = Instant::now() + time;
        loop {
            match self.reports.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(report) if wanted(&report) => return Some(report),
                Ok(report) => self.unclaimed.push(report),
                Err(_) => return None,
            }
        }
    }

    /// Waits for an `Up`, and forgets each `Down` before it.
    #[track_caller]
    pub(crate) fn up(&mut self) {
        let (deadline, mut last) = (Instant::now() + TIMEOUT, None);
        while Instant::now() < deadline {
            last = self.claim(TIMEOUT, |it| matches!(it, Report::Up | Report::Down(_)));
            if let Some(Report::Up) = last {
                return;
            }
        }
        panic!("no Up, but {last:?}");
    }

    #[track_caller]
    pub(crate) fn down(&mut self) -> BackendError {
        match self.claim(TIMEOUT, |report| matches!(report, Report::Down(_))) {
            Some(Report::Down(error)) => error,
            _ => panic!("no Down"),
        }
    }

    #[track_caller]
    pub(crate) fn topics(&mut self) -> Vec<String> {
        self.backend.list_topics();
        let Some(Report::Topics(topics)) =
            self.claim(TIMEOUT, |it| matches!(it, Report::Topics(_)))
        else {
            panic!("no Topics");
        };
        let mut topics: Vec<_> = topics.iter().map(|topic| topic.as_str().to_owned()).collect();
        topics.sort();
        topics
    }

    pub(crate) fn produce(&mut self, topic: &str, events: Vec<OutgoingEvent>) -> ProduceId {
        self.last_id += 1;
        self.backend.produce(ProduceId(self.last_id), &Name::topic(topic).unwrap(), events);
        ProduceId(self.last_id)
    }

    #[track_caller]
    pub(crate) fn results(&mut self, id: ProduceId) -> EventResults {
        match self.claim(TIMEOUT, |it| matches!(it, Report::Produced(of, _) if *of == id)) {
            Some(Report::Produced(_, results)) => results,
            _ => panic!("no Produced"),
        }
    }

    #[track_caller]
    pub(crate) fn try_write(&mut self, topic: &str, events: Vec<OutgoingEvent>) -> EventResults {
        let (count, id) = (events.len(), self.produce(topic, events));
        let results = self.results(id);
        assert_eq!(results.len(), count);
        results
    }

    #[track_caller]
    pub(crate) fn write(&mut self, topic: &str, events: Vec<OutgoingEvent>) -> Vec<BackendOffset> {
        self.try_write(topic, events).into_iter().collect::<Result<_, _>>().unwrap()
    }

    pub(crate) fn tail(&mut self, topic: &str, from: TailFrom) -> TailId {
        self.start_tail(topic, from, true)
    }

    pub(crate) fn private_tail(&mut self, topic: &str, from: TailFrom) -> TailId {
        self.start_tail(topic, from, false)
    }

    fn start_tail(&mut self, topic: &str, from: TailFrom, is_shared: bool) -> TailId {
        self.last_id += 1;
        self.backend.tail(TailId(self.last_id), &Name::topic(topic).unwrap(), from, is_shared);
        TailId(self.last_id)
    }

    /// A tail's next report, if it comes in time. The tail is not advanced.
    pub(crate) fn fetched_within(&mut self, tail: TailId, time: Duration) -> Option<Fetched> {
        match self.claim(time, |it| matches!(it, Report::Fetched(of, _) if *of == tail))? {
            Report::Fetched(_, fetched) => Some(fetched),
            _ => None,
        }
    }

    #[track_caller]
    pub(crate) fn fetched(&mut self, tail: TailId) -> Fetched {
        self.fetched_within(tail, TIMEOUT).expect("a report")
    }

    /// Advances a tail up to its first report with events, and returns that without advancing.
    #[track_caller]
    pub(crate) fn hold(&mut self, tail: TailId) -> Fetched {
        loop {
            let fetched = self.fetched(tail);
            if !fetched.events.is_empty() {
                return fetched;
            }
            self.backend.advance(tail);
        }
    }

    #[track_caller]
    pub(crate) fn read_until(
        &mut self,
        tail: TailId,
        is_done: impl Fn(&Received) -> bool,
    ) -> Received {
        let mut received = Received::default();
        while !is_done(&received) {
            let Some(fetched) = self.fetched_within(tail, TIMEOUT) else {
                panic!(
                    "the tail stalls after {} events, at {:?}",
                    received.events.len(),
                    received.next
                );
            };
            received.add(fetched);
            self.backend.advance(tail);
        }
        received
    }

    #[track_caller]
    pub(crate) fn read(&mut self, tail: TailId, count: usize) -> Received {
        self.read_until(tail, |received| received.events.len() >= count)
    }

    #[track_caller]
    pub(crate) fn catch_up(&mut self, tail: TailId) -> Received {
        self.read_until(tail, |received| received.times_caught_up > 0)
    }

    /// Writes events to a new topic, and waits until readers see them, which may be a moment later.
    #[track_caller]
    pub(crate) fn fill(&mut self, topic: &str, events: Vec<OutgoingEvent>) -> Received {
        let count = self.write(topic, events).len() as u64;
        let tail = self.private_tail(topic, FROM_START);
        let received = self.read_until(tail, |it| it.events.len() as u64 + it.unreadable >= count);
        self.backend.untail(tail);
        received
    }
}
