//! Compares the cache with a plain list of all events.

use millrace_wal::Offset;

use super::event_list::EventLists;
use super::*;
use crate::{Broker, Config, Pattern, Selection, Slice};

const HISTORY_MAX: usize = 5;

#[derive(Clone, Copy)]
struct Event {
    found: FoundEvent,
    subject: usize,
    effect: Effect,
}

struct Fixture {
    rng: fastrand::Rng,
    subjects: usize,
    topics: std::ops::Range<usize>,
    cache: Cache,
    set: std::sync::Arc<LogSet>,
    events: Vec<Event>,
}

impl Fixture {
    fn new(seed: u64) -> Self {
        let config = Config { cache_events_max: HISTORY_MAX, ..Config::example() };
        let set = LogSet::default_of(&Broker::new(config));
        let mut rng = fastrand::Rng::with_seed(seed);
        let subjects = *rng.choice(&[3, 40, 500]).unwrap();
        Self { rng, subjects, topics: 0..2, cache: Cache::new(&set), set, events: Vec::new() }
    }

    fn publish(&mut self, count: usize) {
        const REPLACE: Effect = Effect::Replace { json_len: 100 };
        for _ in 0..count {
            let number = self.events.len() as u64 + 1;
            let (position, offset) = (Position(8 * number), Offset(number));
            let found = FoundEvent { topic: self.rng.usize(self.topics.clone()), offset, position };
            let effect =
                *self.rng.choice(&[REPLACE, REPLACE, Effect::Keep, Effect::Delete]).unwrap();
            let subject = self.rng.usize(..self.subjects);
            let location = Location { position, offset, time_ms: 0 };
            self.cache.insert(found.topic, &subject.to_string(), location, effect);
            self.events.push(Event { found, subject, effect });
        }
    }

    /// Evicts until the history, the subjects and the snapshots each fit these sizes.
    fn shrink_to(&mut self, [history, subjects, snapshots]: [u64; 3]) {
        let (cache, stats) = (&mut self.cache, Stats::default());
        self.set.history.set_bytes(history);
        self.set.subjects.set_bytes(subjects);
        self.set.snapshots.set_bytes(snapshots);
        while let Some(due) = cache.find_evictions(Slice::new(&stats), &stats) {
            cache.drop_due(&due);
        }
        while cache.expire(None, 0, Position(0), Slice::new(&stats), &stats) == crate::Step::More {}
    }

    fn usage(&self) -> [u64; 3] {
        let Cache { history_usage, subject_usage, snapshot_usage, .. } = &self.cache;
        [history_usage, subject_usage, snapshot_usage].map(Usage::bytes)
    }

    fn head(&self) -> Position {
        Position(8 * self.events.len() as u64)
    }

    /// What a walk should find now.
    fn expected(&self, depth: Depth, is_wanted: impl Fn(&Event) -> bool) -> Vec<FoundEvent> {
        let mut later = std::collections::HashMap::<_, (usize, bool)>::new();
        let mut found_events = Vec::new();
        for event in self.events.iter().rev().filter(|event| is_wanted(event)) {
            let (count, is_replaced) = later.entry((event.found.topic, event.subject)).or_default();
            let has_role = match depth.role {
                Some(Role::Newest) => *count == 0,
                Some(Role::Snapshot) => {
                    !*is_replaced && matches!(event.effect, Effect::Replace { .. })
                }
                None => false,
            };
            found_events.extend((has_role || *count < depth.history).then_some(event.found));
            (*count, *is_replaced) = (*count + 1, *is_replaced || event.effect != Effect::Keep);
        }
        found_events.reverse();
        found_events
    }

    /// Walks to the present head, with `churn` new events between two steps.
    fn walk(
        &mut self,
        topic: Option<usize>,
        selection: &Selection,
        depth: Depth,
        churn: usize,
    ) -> Vec<FoundEvent> {
        let (mut after, end, mut found) = (Position(0), self.head(), Vec::new());
        while after < end {
            let walk = Walk { topic, covers: &|_| true, selection, depth, after, end };
            let (found_events, reached) = self.cache.walk(&walk, &Stats::default());
            found.extend(found_events);
            after = reached;
            self.cache.keep_for_walk(end);
            self.publish(churn);
        }
        found
    }
}

#[test]
fn a_walk_shows_each_subject_as_it_was_when_the_walk_began() {
    for seed in 0..60 {
        let mut fixture = Fixture::new(seed);
        for role in [Role::Newest, Role::Snapshot].repeat(2) {
            fixture.publish(1000);
            let (depth, topic) =
                (Depth { role: Some(role), history: 0 }, fixture.rng.bool().then_some(1));
            let expected =
                fixture.expected(depth, |event| topic.is_none_or(|it| it == event.found.topic));
            assert_eq!(
                fixture.walk(topic, &Selection::default(), depth, 300),
                expected,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn history_comes_in_order_with_or_without_the_snapshot() {
    for seed in 0..60 {
        let mut fixture = Fixture::new(seed);
        fixture.publish(2000);
        let depth = Depth {
            role: fixture.rng.bool().then_some(Role::Snapshot),
            history: fixture.rng.usize(1..=HISTORY_MAX),
        };
        let expected = fixture.expected(depth, |_| true);
        assert_eq!(fixture.walk(None, &Selection::default(), depth, 0), expected, "seed {seed}");

        let one = Selection { subject: Some(Pattern::of_name("2")), ..Selection::default() };
        let expected =
            fixture.expected(depth, |event| (event.found.topic, event.subject) == (0, 2));
        assert_eq!(fixture.walk(Some(0), &one, depth, 0), expected, "seed {seed}");
    }
}

#[test]
fn one_subjects_snapshot_is_kept_for_a_reader_that_is_still_in_its_history() {
    let one = Selection { subject: Some(Pattern::of_name("2")), ..Selection::default() };
    let depth = Depth { role: Some(Role::Snapshot), history: HISTORY_MAX };
    let is_wanted = |event: &Event| (event.found.topic, event.subject) == (0, 2);
    for seed in 0..60 {
        let mut fixture = Fixture::new(seed);
        fixture.publish(2000);
        let allowed = fixture.expected(depth, is_wanted);
        let snapshot = fixture.expected(Depth { history: 0, ..depth }, is_wanted).pop();
        let end = fixture.head();
        let walk =
            |after| Walk { topic: Some(0), covers: &|_| true, selection: &one, depth, after, end };
        // Each page has room for one event.
        let (mut after, mut found) = (Position(0), Vec::new());
        while let Some(event) =
            fixture.cache.walk(&walk(after), &Stats::default()).0.first().copied()
        {
            found.push(event);
            after = event.position;
            fixture.cache.keep_for_walk(end);
            fixture.publish(300);
        }
        assert!(snapshot.is_none_or(|it| found.contains(&it)), "seed {seed}");
        assert!(found.iter().all(|it| allowed.contains(it)), "seed {seed}");
    }
}

#[test]
fn memory_is_bounded_by_the_contents_and_is_all_released() {
    for seed in 0..20 {
        let mut fixture = Fixture::new(seed);
        for _ in 0..20 {
            fixture.publish(1000);
            let sizes = fixture.usage().map(|bytes| fixture.rng.u64(..=bytes));
            fixture.shrink_to(sizes);
            assert!(
                fixture.usage().iter().zip(sizes).all(|(used, size)| *used <= size),
                "seed {seed}"
            );
        }
        let cache = &fixture.cache;
        let lengths = |cache: &Cache| [&cache.current, &cache.history].map(EventLists::len);
        let bound = 4 * 2 * fixture.subjects * HISTORY_MAX;
        assert!(
            lengths(cache).iter().all(|len| *len <= bound),
            "seed {seed}: {:?}",
            lengths(cache)
        );

        fixture.shrink_to([0; 3]);
        let cache = &fixture.cache;
        assert_eq!((cache.subject_count(), lengths(cache)), (0, [0, 0]), "seed {seed}");
        assert_eq!(fixture.usage(), [0; 3], "seed {seed}");
        assert!(!cache.has_topic(0) && !cache.has_topic(1), "seed {seed}");
    }
}

#[test]
fn a_small_topic_keeps_its_oldest_events_while_a_large_one_overflows() {
    let depth = Depth { role: Some(Role::Snapshot), history: HISTORY_MAX };
    for seed in 0..20 {
        let mut fixture = Fixture::new(seed);
        (fixture.subjects, fixture.topics) = (3, 2..3);
        fixture.publish(30);
        (fixture.subjects, fixture.topics) = (5000, 0..2);
        for _ in 0..10 {
            fixture.publish(1000);
            fixture.shrink_to([20_000; 3]);
        }
        assert!(fixture.cache.evicted.topics().eq([0, 1]), "seed {seed}");
        let expected = fixture.expected(depth, |event| event.found.topic == 2);
        assert_eq!(fixture.walk(Some(2), &Selection::default(), depth, 0), expected, "seed {seed}");
    }
}
