//! How logs that are over their budget divide it between topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_wal::{
    AppendError, Config, DeadLetter, Event, JobOutcome, Log, MemoryDisk, Offset, Position,
    ReadRequest, RetainSet, SizeBudget,
};

const BUDGET: u64 = 1 << 20;
const AGE_MS: u64 = 1_000_000;
const DEAD_LETTERS: &str = "orders_DLQ";

/// Some logs with one budget, whose retention keeps up with each event.
struct Logs {
    budget: Arc<SizeBudget>,
    logs: Vec<Log>,
    heads: BTreeMap<String, u64>,
    now_ms: u64,
    /// A topic of which every event is needed.
    backlog: Option<&'static str>,
    /// Each group that exists, and its owner.
    owners: Vec<(u64, u64)>,
    evicted_dead_letters: usize,
    kept_max: u64,
}

impl Logs {
    fn new(count: usize) -> Self {
        let budget = Arc::new(SizeBudget::new(BUDGET, count).in_memory(true));
        let config = Config {
            segment_bytes: 1 << 20,
            batch_bytes_max: 4096,
            page_cache_bytes: 8192,
            retention_ms: AGE_MS,
            size_budget: Arc::clone(&budget),
        };
        let open = |_| Log::open(Arc::new(MemoryDisk), config.clone(), 1, |_| {}).unwrap();
        let (heads, now_ms, backlog, owners, evicted_dead_letters, kept_max) = Default::default();
        let logs = (0..count).map(open).collect();
        Self { budget, logs, heads, now_ms, backlog, owners, evicted_dead_letters, kept_max }
    }

    /// Appends events of about a thousandth of the budget each.
    fn publish(&mut self, log: usize, topic: &str, count: usize) {
        (0..count).for_each(|_| self.append(log, topic, None));
    }

    fn dead_letter(&mut self, group: u64, count: usize) {
        let dead_letter = DeadLetter { group, offset: 1, original_len: 1 };
        (0..count).for_each(|_| self.append(0, DEAD_LETTERS, Some(dead_letter)));
    }

    fn append(&mut self, log: usize, topic: &str, dead_letter: Option<DeadLetter>) {
        let (text, log) = (&"x".repeat(930), &mut self.logs[log]);
        let content = crate::fixture::in_json_form(text, &[]);
        while let Err(error) = log.reserve(millrace_wal::stored_bytes_max(topic.len(), content)) {
            assert_eq!(error, AppendError::WouldBlock);
            assert!(!log.run_jobs().is_empty(), "the log waits for nothing");
        }
        let head = self.heads.entry(topic.into()).or_default();
        *head += 1;
        let event = Event {
            offset: Offset(*head),
            time_ms: self.now_ms,
            bytes_before: 0,
            topic,
            content,
            dead_letter,
            flags: Default::default(),
        };
        log.append_event(&event, false);
        self.pass(20);
    }

    fn pass(&mut self, ms: u64) {
        self.now_ms += ms;
        for log in &mut self.logs {
            log.maintain(self.now_ms);
            log.run_jobs();
            let Some(end) = log.plan_compaction(self.now_ms) else { continue };
            let (mut retained, all) = (RetainSet::default(), || Offset(1)..=Offset(u64::MAX));
            self.backlog.inspect(|topic| retained.add_range(&Arc::from(*topic), all()));
            retained.add_dead_letters(&DEAD_LETTERS.into(), all());
            self.owners.iter().for_each(|(group, owner)| retained.add_owner(*group, *owner));
            log.begin_compaction(end, retained, self.now_ms);
            log.run_jobs();
            self.evicted_dead_letters += log.end_compaction().unwrap().evicted_dead_letters;
        }
        self.kept_max = self.kept_max.max(self.budget.kept());
    }

    fn held(&mut self, log: usize, topic: &str) -> Vec<u64> {
        let (log, mut offsets) = (&mut self.logs[log], Vec::new());
        loop {
            let query = ReadRequest {
                topic: topic.into(),
                from: Offset(offsets.last().map_or(1, |last| last + 1)),
                not_before_ms: 0,
                hint: Position::default(),
                events_max: usize::MAX,
                bytes_max: usize::MAX,
            };
            let answer = |outcome| match outcome {
                JobOutcome::Read { found, .. } => found.ok(),
                _ => None,
            };
            let events = log.read(query, 0).or_else(|| log.run_jobs().into_iter().find_map(answer));
            match events.unwrap() {
                events if events.is_empty() => return offsets,
                events => offsets.extend(events.iter().map(|event| event.offset().0)),
            }
        }
    }

    #[track_caller]
    fn assert_within(&self, bytes: u64) {
        assert!(self.budget.total() <= bytes * 17 / 16, "{} of {bytes}", self.budget.total());
    }
}

#[test]
fn a_small_topic_outlasts_a_flood_until_its_age() {
    let mut logs = Logs::new(1);
    for _ in 0..50 {
        logs.publish(0, "orders", 1);
        logs.publish(0, "quotes", 80);
    }
    assert_eq!(logs.held(0, "orders"), Vec::from_iter(1..=50));
    logs.assert_within(BUDGET);
    (0..3).for_each(|_| logs.pass(AGE_MS));
    assert_eq!((logs.held(0, "orders"), logs.budget.kept()), (Vec::new(), 0));
}

#[test]
fn a_topic_beyond_its_share_keeps_its_newest_events() {
    let mut logs = Logs::new(1);
    logs.publish(0, "orders", 600);
    logs.publish(0, "quotes", 3000);
    let held = logs.held(0, "orders");
    assert!((240..350).contains(&held.len()), "{}", held.len());
    assert_eq!(held, Vec::from_iter(held[0]..=600));
}

#[test]
fn small_topics_keep_more_than_their_logs_part_of_the_budget() {
    let mut logs = Logs::new(8);
    (0..30).for_each(|number| logs.publish(0, &format!("orders{number}"), 10));
    logs.publish(1, "quotes", 3000);
    (0..30).for_each(|number| assert_eq!(logs.held(0, &format!("orders{number}")).len(), 10));
    logs.assert_within(BUDGET);
}

#[test]
fn with_more_topics_than_fit_the_newest_stay() {
    let mut logs = Logs::new(2);
    (0..3000).for_each(|number| logs.publish(number % 2, &format!("t{number}"), 1));
    logs.publish(0, "quotes", 3000);
    logs.assert_within(BUDGET);
    let is_held = |number: &usize| !logs.held(number % 2, &format!("t{number}")).is_empty();
    let held = Vec::from_iter((0..3000).filter(is_held));
    assert!(held.len() > 300 && held[0] > 1500, "{held:?}");
}

#[test]
fn nothing_is_kept_of_equally_busy_topics() {
    for (count, topics) in [(1, 1), (1, 5), (3, 3), (3, 7)] {
        let mut logs = Logs::new(count);
        for topic in (0..topics).cycle().take(4000) {
            logs.publish(topic % count, &format!("t{topic}"), 1);
        }
        assert_eq!(logs.kept_max, 0, "{topics} topics in {count} logs");
        logs.assert_within(BUDGET);
    }
}

#[test]
fn a_backlog_as_large_as_the_budget_leaves_a_quarter_to_the_others() {
    let mut logs = Logs::new(1);
    logs.backlog = Some("jobs");
    logs.publish(0, "jobs", 1000);
    logs.publish(0, "orders", 20);
    logs.publish(0, "quotes", 2000);
    assert_eq!([logs.held(0, "jobs").len(), logs.held(0, "orders").len()], [1000, 20]);
    assert!(logs.held(0, "quotes").len() > 120);
    logs.assert_within(BUDGET * 5 / 4);
}

#[test]
fn an_owner_with_many_dead_letters_loses_only_its_own() {
    for is_gone in [false, true] {
        let mut logs = Logs::new(1);
        logs.owners = vec![(1, 1)];
        logs.owners.extend((2..102).filter(|_| !is_gone).map(|group| (group, 2)));
        logs.publish(0, "orders", 350);
        logs.dead_letter(1, 50);
        (2..102).for_each(|group| logs.dead_letter(group, 30));
        let held = logs.held(0, DEAD_LETTERS);
        assert_eq!(held[..50], Vec::from_iter(1..=50));
        assert_eq!(held.len() + logs.evicted_dead_letters, 3050);
        assert_eq!(logs.held(0, "orders").len(), 350);
        logs.assert_within(BUDGET);
    }
}

#[test]
fn the_budget_and_the_age_can_change() {
    let mut logs = Logs::new(1);
    for bytes in [BUDGET / 8, 2 * BUDGET] {
        logs.budget.set_bytes(bytes);
        logs.logs[0].reconfigure(AGE_MS);
        logs.publish(0, "quotes", 3000);
        logs.assert_within(bytes);
        assert!(logs.budget.total() > bytes * 3 / 4);
    }
    logs.logs[0].reconfigure(100);
    (0..3).for_each(|_| logs.pass(100));
    assert!(logs.held(0, "quotes").is_empty());
}
