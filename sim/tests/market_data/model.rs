//! The publisher, and what each topic's subjects have held after each of its events.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use millrace_core::{Answer, ConnectionId, Offset, Request, SnapshotMode, TopicRead};
use serde_json::{Map, Value, json};

use crate::process::{Output, Process, event_of, name};

pub(crate) const TOPICS: [&str; 2] = ["t0", "t1"];
pub(crate) const SUBJECTS: [&str; 6] = ["a/1", "a/2", "b/1", "b/2", "c", "large"];
pub(crate) const PUBLISHER_CONN: ConnectionId = ConnectionId(102);

pub(crate) type States = BTreeMap<&'static str, Rc<Value>>;

pub(crate) struct Entry {
    pub(crate) subject: &'static str,
    pub(crate) ends_batch: bool,
    pub(crate) states: States,
}

pub(crate) struct Model {
    pub(crate) merges: bool,
    /// Each topic's events, with those that have no answer yet.
    topics: [Vec<Entry>; 2],
    unanswered: usize,
    /// How long each topic was when all had been answered.
    accepted: [usize; 2],
}

/// RFC 7386, as it is written there.
pub(crate) fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    let target = target.as_object_mut().unwrap();
    for (name, value) in patch {
        match value {
            Value::Null => drop(target.remove(name)),
            _ => merge(target.entry(name).or_insert(Value::Null), value),
        }
    }
}

fn draw_data(subject: &str, rng: &mut Rng) -> Value {
    let mut data = Map::new();
    for _ in 0..rng.usize(..4) {
        let (name, value) = match rng.u8(..10) {
            0 => (rng.choice(["bid", "ask", "book"]).unwrap(), Value::Null),
            1 | 2 => ("book", json!({ rng.u8(..4).to_string(): rng.bool().then(|| rng.u8(..3)) })),
            _ => (rng.choice(["bid", "ask", "size"]).unwrap(), json!(rng.u8(..4))),
        };
        data.insert(name.into(), value);
    }
    if subject == "large" && rng.u8(..4) == 0 {
        data.insert(format!("text{}", rng.u8(..6)), "x".repeat(rng.usize(800..1200)).into());
    }
    data.into()
}

impl Model {
    pub(crate) fn new(mode: SnapshotMode) -> Self {
        Self {
            merges: mode == SnapshotMode::Merge,
            topics: Default::default(),
            unanswered: 0,
            accepted: [0; 2],
        }
    }

    /// The event with the offset 1 comes first.
    pub(crate) fn entries(&self, topic: &str) -> &[Entry] {
        &self.topics[usize::from(topic == TOPICS[1])]
    }

    pub(crate) fn publish(&mut self, process: &mut Process, rng: &mut Rng) {
        if self.unanswered > 3 || rng.u8(..3) > 0 {
            return;
        }
        let topic = rng.usize(..2);
        let count =
            if rng.u8(..100) == 0 { rng.choice([300, 600]) } else { rng.choice([1, 1, 2, 5]) }
                .unwrap();
        let entries = &mut self.topics[topic];
        let draw = |index| {
            let (subject, mut states) = (
                rng.choice(SUBJECTS).unwrap(),
                entries.last().map(|it| it.states.clone()).unwrap_or_default(),
            );
            let data = draw_data(subject, rng);
            let mut event = json!({ "specversion": "1.0", "id": "1", "source": "/", "type": "t", "subject": subject, "data": data });
            let mut state = states.remove(subject).map(Rc::unwrap_or_clone);
            match rng.u8(..60) {
                0 => (event["emdelete"], state) = (true.into(), None),
                1 if self.merges => event["emretain"] = false.into(),
                _ if !self.merges => state = Some(data),
                draw => {
                    if draw == 2 {
                        (event["emreplace"], state) = (true.into(), None);
                    }
                    merge(state.get_or_insert(Value::Null), &data);
                }
            }
            states.extend(state.map(|state| (subject, Rc::new(state))));
            entries.push(Entry { subject, ends_batch: index + 1 == count, states });
            event_of(&event)
        };
        let events = (0..count).map(draw).collect();
        process.request(PUBLISHER_CONN, Request::Publish { topic: name(TOPICS[topic]), events });
        self.unanswered += 1;
    }

    pub(crate) fn receive(&mut self, output: Output) {
        let Output::Answer(answer) = output else { panic!("a publisher gets only answers") };
        answer.unwrap();
        self.unanswered -= 1;
        if self.unanswered == 0 {
            self.accepted = self.topics.each_ref().map(Vec::len);
        }
    }

    /// Finds out which of the unanswered batches have survived.
    pub(crate) fn on_restart(&mut self, process: &mut Process) {
        self.unanswered = 0;
        for (index, topic) in TOPICS.into_iter().enumerate() {
            let read =
                TopicRead { topic: name(topic), from: Offset(1), events_max: 0, bytes_max: 0 };
            process.request(PUBLISHER_CONN, Request::Read(Box::new(read)));
            let [Output::Answer(Ok(Answer::TopicPage(page)))] = &process.settle()[..] else {
                panic!("no answer")
            };
            let head = page.head.offset().0 as usize;
            assert!((self.accepted[index]..=self.topics[index].len()).contains(&head));
            self.topics[index].truncate(head);
            assert!(self.topics[index].last().is_none_or(|last| last.ends_batch));
        }
    }
}
