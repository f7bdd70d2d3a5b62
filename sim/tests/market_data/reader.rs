//! A reader that keeps each subject's state, as a client would.
//!
//! After every event it holds what the model had for that subject at that offset. With `batches`, after
//! an event without `emmore` it holds what the whole topic had at the end of some batch. Unless it is
//! conflated or has fields, it gets every event of its subjects once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use millrace_core::{
    Caller, ConnectionId, EventOptions, FeedId, FeedNotice, FeedRequest, FeedUpdate, FieldNames,
    InitialKind, InitialState, ListChange, Pattern, SubjectList, Topics,
};
use serde_json::{Value, json};

use crate::Coverage;
use crate::model::{Model, SUBJECTS, States, TOPICS, merge};
use crate::process::{Output, Process, Received};

const FIELDS: [&str; 2] = ["bid", "book"];

type List = BTreeSet<&'static str>;

#[derive(Debug)]
struct Options {
    topic: &'static str,
    snapshot: bool,
    conflate: bool,
    interval_ms: u32,
    has_fields: bool,
    delta: bool,
    batches: bool,
}

pub(crate) struct Reader {
    conn: ConnectionId,
    options: Options,
    feed: Option<FeedId>,
    /// The watch list in force, and after each unanswered request.
    list: Option<List>,
    unanswered: VecDeque<Option<List>>,
    /// The broker's form of the last of those.
    subjects: SubjectList,
    cursor: Option<String>,
    is_live: bool,
    held: BTreeMap<(String, &'static str), Value>,
    /// The offset of each subject's last event, if the next must follow it directly.
    offsets: BTreeMap<(String, &'static str), usize>,
}

fn pattern(entry: &str) -> Pattern {
    Pattern::parse("subject", entry).unwrap()
}

fn draw_entry(rng: &mut Rng) -> &'static str {
    if rng.u8(..6) == 0 { "a/*" } else { rng.choice(SUBJECTS).unwrap() }
}

impl Reader {
    pub(crate) fn draw(index: usize, rng: &mut Rng) -> Self {
        let delta = rng.bool();
        let options = Options {
            topic: rng.choice(["t0", "t0", "t1", "t*"]).unwrap(),
            snapshot: !delta || rng.u8(..4) > 0,
            conflate: rng.u8(..3) == 0,
            interval_ms: rng.choice([0, 0, 0, 30]).unwrap(),
            has_fields: rng.u8(..3) == 0,
            delta,
            batches: rng.bool(),
        };
        let list = (rng.u8(..3) == 0).then(|| (0..3).map(|_| draw_entry(rng)).collect());
        let (unanswered, subjects, held, offsets) = Default::default();
        Self {
            conn: ConnectionId(index as u64),
            options,
            feed: None,
            list,
            unanswered,
            subjects,
            cursor: None,
            is_live: false,
            held,
            offsets,
        }
    }

    fn watches(&self, subject: &str) -> bool {
        self.list.as_ref().is_none_or(|list| {
            list.contains(subject) || (list.contains("a/*") && subject.starts_with("a/"))
        })
    }

    fn topics(&self) -> impl Iterator<Item = &'static str> {
        TOPICS.into_iter().filter(|topic| [*topic, "t*"].contains(&self.options.topic))
    }

    pub(crate) fn wanted_of(&self, topic: &str) -> Vec<String> {
        let entries = self.list.clone().unwrap_or([">"].into());
        entries
            .into_iter()
            .filter(|_| self.topics().any(|own| own == topic))
            .map(String::from)
            .collect()
    }

    pub(crate) fn tick(
        &mut self,
        process: &mut Process,
        has_faults: bool,
        rng: &mut Rng,
        coverage: &mut Coverage,
    ) {
        match (self.feed, rng.u16(..600)) {
            (None, draw) if draw < 10 || !has_faults => self.open(process, coverage),
            (None, _) => {}
            _ if !has_faults => {}
            (Some(feed), 0) => {
                process.shard(self.conn).close_feed(feed);
                process.disconnect(self.conn);
                self.on_disconnect();
            }
            (Some(_), 1..6) => process.stall(self.conn, rng.u64(1..300)),
            (Some(feed), 6..16) if self.list.is_some() => self.update(feed, process, rng),
            _ => {}
        }
    }

    fn open(&mut self, process: &mut Process, coverage: &mut Coverage) {
        let Options { topic, snapshot, conflate, interval_ms, has_fields, delta, batches } =
            self.options;
        let fields = has_fields.then(|| FieldNames::new(FIELDS.iter()).unwrap());
        let mut request = FeedRequest {
            initial: InitialState { snapshot, history: 0 },
            after: self.cursor.as_ref().map(|cursor| cursor.parse().unwrap()),
            conflate,
            interval_ms,
            options: EventOptions { fields, delta, marks_batches: batches },
            ..FeedRequest::new(Topics::parse(topic).unwrap())
        };
        self.subjects = SubjectList::default();
        self.list
            .iter()
            .flatten()
            .for_each(|entry| assert!(self.subjects.insert(&pattern(entry)).unwrap()));
        request.selection.subjects = self.list.as_ref().map(|_| self.subjects.clone());
        coverage.resumed += usize::from(self.cursor.is_some());
        self.unanswered = [self.list.clone()].into();
        let id = process.request_id(self.conn);
        self.feed = Some(process.shard(self.conn).open_feed(
            id,
            self.conn,
            (),
            &Caller::default(),
            request,
        ));
    }

    fn update(&mut self, feed: FeedId, process: &mut Process, rng: &mut Rng) {
        let mut list = self.unanswered.back().unwrap_or(&self.list).clone().unwrap();
        let mut change = ListChange::default();
        for entry in List::from_iter((0..rng.usize(1..3)).map(|_| draw_entry(rng))) {
            if list.remove(entry) {
                assert!(
                    self.subjects.remove(&pattern(entry))
                        && change.removed.insert(&pattern(entry)).unwrap()
                );
            } else {
                assert!(
                    list.insert(entry)
                        && self.subjects.insert(&pattern(entry)).unwrap()
                        && change.added.insert(&pattern(entry)).unwrap()
                );
            }
        }
        change.list = self.subjects.clone();
        let interval_ms = (rng.u8(..30) == 0).then(|| rng.choice([0, 20]).unwrap());
        self.options.conflate |= self.options.interval_ms > 0 || interval_ms > Some(0);
        self.unanswered.push_back(Some(list));
        let id = process.request_id(self.conn);
        process.shard(self.conn).update_feed(
            id,
            feed,
            FeedUpdate { subjects: Some(change), interval_ms },
        );
    }

    pub(crate) fn on_disconnect(&mut self) {
        (self.feed, self.is_live) = (None, false);
        // Under a pattern, and just after an update, a cursor may repeat events. Real clients cope with that.
        if self.options.topic == "t*" || self.list.is_some() {
            self.start_over();
        }
    }

    fn start_over(&mut self) {
        (self.cursor, self.is_live) = (None, false);
        self.held.clear();
        self.offsets.clear();
    }

    pub(crate) fn receive(&mut self, output: Output, model: &Model, coverage: &mut Coverage) {
        match output {
            Output::Answer(answer) => {
                answer.unwrap();
                let (list, watched) =
                    (self.unanswered.pop_front().unwrap(), SUBJECTS.map(|it| self.watches(it)));
                let has_new_entry =
                    list.iter().zip(&self.list).any(|(new, old)| !new.is_subset(old));
                self.list = list;
                self.is_live &= !(has_new_entry && self.options.snapshot);
                for (subject, _) in SUBJECTS
                    .into_iter()
                    .zip(watched)
                    .filter(|(it, was)| *was && !self.watches(it))
                    .collect::<Vec<_>>()
                {
                    self.held.retain(|(_, other), _| *other != subject);
                    self.offsets.retain(|(_, other), _| *other != subject);
                }
            }
            Output::Notice(FeedNotice::Live(cursor)) => {
                (self.cursor, self.is_live) = (Some(cursor.to_string()), true)
            }
            Output::Notice(FeedNotice::Resync(_)) => {
                coverage.resyncs += 1;
                self.start_over();
            }
            Output::Notice(FeedNotice::Position(_)) => {}
            Output::Notice(other) => panic!("{other:?} for {:?}", self.options),
            Output::Event(received) => self.on_event(received, model, coverage),
        }
    }

    fn on_event(
        &mut self,
        Received { topic, offset, cursor, kind, event }: Received,
        model: &Model,
        coverage: &mut Coverage,
    ) {
        let (entries, options) = (model.entries(&topic), &self.options);
        let (subject, about) = (
            entries[offset - 1].subject,
            format!("{topic} {offset} {kind:?} {event} for {options:?}"),
        );
        assert!(event["subject"] == subject && self.watches(subject), "{about}");
        coverage.added_snapshots += usize::from(
            kind == Some(InitialKind::Snapshot) && self.list.is_some() && self.cursor.is_some(),
        );
        self.cursor = Some(cursor);

        let key = (topic.clone(), subject);
        let gets_all = !(options.conflate || options.interval_ms > 0 || options.has_fields);
        if let Some(last) = self.offsets.insert(key.clone(), offset) {
            let skipped =
                entries.get(last..offset - 1).unwrap_or_else(|| panic!("a repeat: {about}"));
            // Events that are not retained leave no trace in a snapshot, so they may lie just after one.
            let is_gap = skipped
                .iter()
                .zip(&entries[last - 1..])
                .any(|(entry, before)| entry.states.get(subject) != before.states.get(subject));
            assert!(!(gets_all && options.snapshot && is_gap), "a gap after {last}: {about}");
        }
        let is_patch = (model.merges || options.delta) && event["emreplace"] != true;
        coverage.deltas += usize::from(options.delta && is_patch);
        match () {
            () if event["emdelete"] == true => drop(self.held.remove(&key)),
            () if event["emretain"] == false => {}
            () if is_patch => merge(self.held.entry(key).or_default(), &event["data"]),
            () if model.merges && !options.delta => {
                self.held.remove(&key);
                merge(self.held.entry(key).or_default(), &event["data"]);
            }
            () => drop(self.held.insert(key, event["data"].clone())),
        }
        if event["emretain"] != false {
            assert_eq!(
                self.holding(&topic, subject),
                self.visible(&entries[offset - 1].states, subject),
                "{about}"
            );
        }
        if self.options.batches && event["emmore"] != true && self.is_live && self.is_exact(model) {
            let mut ends = entries[offset - 1..].iter().filter(|entry| entry.ends_batch);
            assert!(
                ends.any(|end| self.holds(&topic, &end.states)),
                "half a batch: {about}: {:?}",
                self.held
            );
            coverage.whole_batches += 1;
        }
    }

    /// Whether it must hold every subject's state. Without merging, an event that lacks its fields is skipped.
    fn is_exact(&self, model: &Model) -> bool {
        self.options.snapshot && (model.merges || !self.options.has_fields)
    }

    fn holding(&self, topic: &str, subject: &'static str) -> Value {
        self.held.get(&(topic.into(), subject)).cloned().unwrap_or(json!({}))
    }

    fn visible(&self, states: &States, subject: &str) -> Value {
        let mut state = states.get(subject).map_or(json!({}), |state| Value::clone(state));
        state
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !self.options.has_fields || FIELDS.contains(&name.as_str()));
        state
    }

    fn holds(&self, topic: &str, states: &States) -> bool {
        SUBJECTS
            .into_iter()
            .filter(|it| self.watches(it))
            .all(|it| self.holding(topic, it) == self.visible(states, it))
    }

    pub(crate) fn check_end(&self, model: &Model) {
        assert!(self.is_live && self.unanswered.is_empty(), "{:?} is not live", self.options);
        for topic in self.topics().filter(|_| self.is_exact(model)) {
            let states = &model.entries(topic).last().unwrap().states;
            assert!(
                self.holds(topic, states),
                "{:?} holds {:?} of {topic}, and not {states:?}",
                self.options,
                self.held
            );
        }
    }
}
