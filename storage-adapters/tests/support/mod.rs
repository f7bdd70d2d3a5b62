//! Drives a backend as the adapter does, but waits for its reports.

#![allow(dead_code, reason = "each test program uses a part")]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use millrace_core::{BackendOffset, EventBuf, Name, Parser, TailFrom};
use millrace_storage_adapters::{
    Backend, Common, Fault, Fetched, Outgoing, ProduceId, Report, Reporter, TailId, Tls,
};

/// How long a report that must come may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const FROM_START: TailFrom = TailFrom::Records(Vec::new(), Vec::new());

pub(crate) type Outcomes = Vec<Result<BackendOffset, Fault>>;

/// Settings with a namespace that no other test has.
pub(crate) fn common() -> Common {
    Common {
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

/// Takes the members that follow the required ones, each with its leading comma.
pub(crate) fn event_with(id: usize, members: &str) -> Outgoing {
    let json = format!(r#"{{"specversion":"1.0","id":"{id}","source":"/t","type":"t"{members}}}"#);
    let mut parser = Parser::default();
    Outgoing::Published(EventBuf::new(parser.parse(json.as_bytes()).unwrap(), usize::MAX).unwrap())
}

/// One without a key, so that all such keep their order.
pub(crate) fn event_of_size(id: usize, bytes: usize) -> Outgoing {
    let data: String = std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect();
    event_with(id, &format!(r#","data":"{data}""#))
}

/// They have enough subjects to reach every partition.
pub(crate) fn events(ids: Range<usize>) -> Vec<Outgoing> {
    ids.map(|id| event_with(id, &format!(r#","subject":"s{}""#, id % 31))).collect()
}

pub(crate) fn id_of(event: &EventBuf) -> usize {
    event.text_attribute("id").unwrap().parse().unwrap()
}

/// The sum of a tail's reports.
#[derive(Debug, Default)]
pub(crate) struct Seen {
    pub(crate) events: Vec<(EventBuf, BackendOffset)>,
    pub(crate) next: BTreeMap<u32, u64>,
    pub(crate) times_caught_up: usize,
    pub(crate) unreadable: u64,
    pub(crate) gone: u64,
}

impl Seen {
    pub(crate) fn add(&mut self, fetched: Fetched) {
        self.events.extend(fetched.events);
        self.next.extend(fetched.next.iter().map(|next| (next.partition, next.offset)));
        self.times_caught_up += usize::from(fetched.is_caught_up);
        self.unreadable += fetched.unreadable;
        self.gone += fetched.gone;
    }

    pub(crate) fn position(&self) -> TailFrom {
        let origin = |(&partition, &offset)| BackendOffset { partition, offset };
        TailFrom::Records(self.next.iter().map(origin).collect(), Vec::new())
    }

    /// Sorted, since partitions come in any order.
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
    /// Those that came while another was awaited.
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
        let (deadline, mut last) = (Instant::now() + PATIENCE, None);
        while Instant::now() < deadline {
            last = self.claim(PATIENCE, |it| matches!(it, Report::Up | Report::Down(_)));
            if let Some(Report::Up) = last {
                return;
            }
        }
        panic!("no Up, but {last:?}");
    }

    #[track_caller]
    pub(crate) fn down(&mut self) -> Fault {
        match self.claim(PATIENCE, |report| matches!(report, Report::Down(_))) {
            Some(Report::Down(fault)) => fault,
            _ => panic!("no Down"),
        }
    }

    #[track_caller]
    pub(crate) fn topics(&mut self) -> Vec<String> {
        self.backend.list_topics();
        let Some(Report::Topics(topics)) =
            self.claim(PATIENCE, |it| matches!(it, Report::Topics(_)))
        else {
            panic!("no Topics");
        };
        let mut topics: Vec<_> = topics.iter().map(|topic| topic.as_str().to_owned()).collect();
        topics.sort();
        topics
    }

    pub(crate) fn produce(&mut self, topic: &str, events: Vec<Outgoing>) -> ProduceId {
        self.last_id += 1;
        self.backend.produce(ProduceId(self.last_id), &Name::topic(topic).unwrap(), events);
        ProduceId(self.last_id)
    }

    #[track_caller]
    pub(crate) fn outcomes(&mut self, id: ProduceId) -> Outcomes {
        match self.claim(PATIENCE, |it| matches!(it, Report::Produced(of, _) if *of == id)) {
            Some(Report::Produced(_, outcomes)) => outcomes,
            _ => panic!("no Produced"),
        }
    }

    #[track_caller]
    pub(crate) fn try_write(&mut self, topic: &str, events: Vec<Outgoing>) -> Outcomes {
        let (count, id) = (events.len(), self.produce(topic, events));
        let outcomes = self.outcomes(id);
        assert_eq!(outcomes.len(), count);
        outcomes
    }

    #[track_caller]
    pub(crate) fn write(&mut self, topic: &str, events: Vec<Outgoing>) -> Vec<BackendOffset> {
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
        self.fetched_within(tail, PATIENCE).expect("a report")
    }

    /// Advances a tail up to its first report with events, and holds that.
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
    pub(crate) fn read_until(&mut self, tail: TailId, is_done: impl Fn(&Seen) -> bool) -> Seen {
        let mut seen = Seen::default();
        while !is_done(&seen) {
            let Some(fetched) = self.fetched_within(tail, PATIENCE) else {
                panic!("the tail stalls after {} events, at {:?}", seen.events.len(), seen.next);
            };
            seen.add(fetched);
            self.backend.advance(tail);
        }
        seen
    }

    #[track_caller]
    pub(crate) fn read(&mut self, tail: TailId, count: usize) -> Seen {
        self.read_until(tail, |seen| seen.events.len() >= count)
    }

    #[track_caller]
    pub(crate) fn catch_up(&mut self, tail: TailId) -> Seen {
        self.read_until(tail, |seen| seen.times_caught_up > 0)
    }

    /// Writes events to a new topic, and waits until readers see them, which may be a moment later.
    #[track_caller]
    pub(crate) fn fill(&mut self, topic: &str, events: Vec<Outgoing>) -> Seen {
        let count = self.write(topic, events).len() as u64;
        let tail = self.private_tail(topic, FROM_START);
        let seen = self.read_until(tail, |it| it.events.len() as u64 + it.unreadable >= count);
        self.backend.untail(tail);
        seen
    }
}
