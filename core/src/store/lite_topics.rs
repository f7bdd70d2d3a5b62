//! The polls that wait for the lite topics of one log, and those topics' read positions.
//!
//! An idle lite topic is only a topic, whose floor is its read position. A poll that takes entries *locks*
//! it, and the position moves when the client router has found the client still there and unlocks it.
//! The topic is removed when it has been idle for a while with nothing to read.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use millrace_wal::record::Record;
use millrace_wal::{AppendError, Offset, Position, ReadRequest, StoredEvent};

use super::commit_log::{AfterSync, CommitLog, Reader};
use super::topics::{TopicCatalog, TopicId};
use crate::lite::{ReadMode, StoredEntry};
use crate::message::{Consumer, Context, LiteCommand, LiteFetch, Notice};
use crate::timers::Timers;
use crate::{
    Answer, ApiError, ErrorCode, LOOKUP_WORK, Millis, Name, SLICE_WORK, Slice, Stats, Step,
};

/// A poll's answer ends with the entry that reaches this many bytes.
const POLL_BYTES_MAX: usize = 1 << 20;

/// The most polls of one lite topic at a time. Each new entry looks at all of them.
const POLLS_MAX: usize = 1024;

/// How many read positions are saved in one batch.
const SAVE_BATCH_MAX: usize = 64;
/// The work of saving a read position, of answering a poll, and of reading one entry for it.
const SAVE_WORK: usize = 3 * LOOKUP_WORK;
const POLL_WORK: usize = 5 * LOOKUP_WORK;
const ENTRY_WORK: usize = 40;

#[derive(Default)]
pub(super) struct LiteTopics {
    /// The waiting polls of each lite topic, numbered in the order they came.
    waiting: HashMap<Name, BTreeMap<u64, LiteFetch>>,
    last_number: u64,
    numbers: HashMap<Consumer, u64>,
    deadlines: Timers<(u64, Name)>,
    /// The lite topics that a poll has locked.
    locked: HashSet<Name>,
    /// The lite topics whose read position has moved since it was saved.
    unsaved: BTreeSet<TopicId>,
    /// How many of those are still to be saved in this round, and from which id.
    saves_due: (usize, TopicId),
    /// How many positions have moved since the last step.
    moved_count: usize,
    /// The lite topics whose polls were too many to wake at once, and the number to go on from.
    waking: BTreeMap<Name, u64>,
    save_at: Millis,
}

impl LiteTopics {
    pub(super) fn handle(
        &mut self,
        command: LiteCommand,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        let topic = topics.find(command.internal_topic().key());
        topic.into_iter().for_each(|topic| topics.touch(topic, None, cx.now.steady));
        match command {
            LiteCommand::Open(_, to) => {
                let head = topic.map_or(Offset(0), |topic| topics.extent(topic).head);
                cx.answer(to, Ok(Answer::LiteHead(head)));
            }
            LiteCommand::Fetch(fetch) => {
                if self.waiting.get(&fetch.topic).is_some_and(|polls| polls.len() >= POLLS_MAX) {
                    let message = format!("a lite topic may have {POLLS_MAX} polls at a time");
                    let error = ApiError::new(ErrorCode::LimitReached, message);
                    return answer(&fetch, None, Err(error), cx);
                }
                self.fetch(fetch, topics, log, cx);
            }
            LiteCommand::Cancel(name, consumer) => {
                if let Some(number) = self.numbers.get(&consumer).copied() {
                    self.remove_waiting(&name, number);
                }
            }
            LiteCommand::Unlock(name, taken) => {
                self.locked.remove(&name);
                self.move_position(&name, taken, topics);
                self.wake(&name, 0, topics, log, cx);
            }
            LiteCommand::Advance(name, through, to) => {
                self.move_position(&name, through, topics);
                cx.answer(to, Ok(Answer::Count(1)));
            }
        }
    }

    /// Polls get new entries when a publisher would get its answer.
    pub(super) fn on_appended(
        &mut self,
        topic: TopicId,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        topics.touch(topic, Some(log.wal().tail().position), cx.now.steady);
        let head = topics.extent(topic).head;
        if log.publishes_await_sync() {
            log.after_sync(AfterSync::DeliverLite(topic, head));
        } else {
            self.deliver(topic, head, topics, log, cx);
        }
    }

    /// Lets polls have a lite topic's entries up to `head`.
    pub(super) fn deliver(
        &mut self,
        topic: TopicId,
        head: Offset,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        topics.set_deliverable(topic, head);
        self.wake(&topics.name(topic).clone(), 0, topics, log, cx);
    }

    /// Serves a slice of a lite topic's polls, from the one with this number on.
    fn wake(
        &mut self,
        name: &Name,
        mut from: u64,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        // A poll that finds nothing waits again under a higher number.
        let (slice, last) = (Slice::new(&cx.stats), self.last_number);
        while let Some((&number, fetch)) = self
            .waiting
            .get(name)
            .and_then(|polls| polls.range(from..).next())
            .filter(|it| *it.0 <= last)
        {
            if slice.is_over(&cx.stats) {
                let rest = self.waking.entry(name.clone()).or_insert(number);
                *rest = number.min(*rest);
                return;
            }
            cx.stats.charge(LOOKUP_WORK);
            if self.first_for(fetch, topics).is_some() {
                let fetch = self.remove_waiting(name, number);
                self.fetch(fetch, topics, log, cx);
            }
            from = number + 1;
        }
    }

    /// The first entry that a poll would get now, if there is one.
    fn first_for(&self, fetch: &LiteFetch, topics: &TopicCatalog) -> Option<Offset> {
        let topic = topics.find(fetch.topic.key())?;
        let after = match fetch.reading {
            ReadMode::Take if self.locked.contains(&fetch.topic) => return None,
            ReadMode::Take | ReadMode::Peek => topics.floor(topic),
            ReadMode::After(offset) => offset.max(topics.deleted_through(topic)),
        };
        (after < topics.extent(topic).deliverable).then(|| after.next())
    }

    fn fetch(
        &mut self,
        fetch: LiteFetch,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        let Some(from) = self.first_for(&fetch, topics) else { return self.add_waiting(fetch) };
        if fetch.reading == ReadMode::Take {
            self.locked.insert(fetch.topic.clone());
        }
        let span = (from, topics.extent_of(&fetch.topic).deliverable);
        let query = ReadRequest {
            topic: fetch.topic.key().clone(),
            from,
            not_before_ms: 0,
            hint: Position::default(),
            events_max: fetch.max,
            bytes_max: POLL_BYTES_MAX,
        };
        if let Some((fetch, events)) =
            log.read(query, "lite topics", fetch, |it| Reader::Lite(Box::new(it), span))
        {
            self.on_read(fetch, span, Ok(events), topics, log, cx);
        }
    }

    /// The entries from `first` to `last` were deliverable when the read began.
    pub(super) fn on_read(
        &mut self,
        mut fetch: LiteFetch,
        (first, last): (Offset, Offset),
        found: Result<Vec<StoredEvent>, ApiError>,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) {
        let entries = found.map(|events| {
            Vec::from_iter(events.into_iter().take_while(|it| it.offset() <= last).map(StoredEntry))
        });
        if let Ok(entries) = &entries {
            cx.stats.charge(entries.len() * ENTRY_WORK);
            // Retention has removed whatever lies before the first of them.
            let gone = entries.first().map_or(last, |entry| entry.offset().previous());
            cx.stats.lite_skipped.add((gone.0 - first.previous().0) as usize);
            match &mut fetch.reading {
                ReadMode::After(offset) => *offset = gone,
                ReadMode::Take | ReadMode::Peek => self.move_position(&fetch.topic, gone, topics),
            }
        }
        let (name, takes_lock) = (fetch.topic.clone(), fetch.reading == ReadMode::Take);
        match entries {
            Ok(entries) if entries.is_empty() && takes_lock => {
                self.add_waiting(fetch);
                cx.command(log.id(), LiteCommand::Unlock(name, Offset(0)).into());
            }
            Ok(entries) if entries.is_empty() => self.fetch(fetch, topics, log, cx),
            entries => answer(&fetch, takes_lock.then_some(name), entries, cx),
        }
    }

    fn add_waiting(&mut self, fetch: LiteFetch) {
        self.last_number += 1;
        self.numbers.insert(fetch.consumer, self.last_number);
        self.deadlines.insert(fetch.deadline, (self.last_number, fetch.topic.clone()));
        self.waiting.entry(fetch.topic.clone()).or_default().insert(self.last_number, fetch);
    }

    fn remove_waiting(&mut self, name: &Name, number: u64) -> LiteFetch {
        let polls = self.waiting.get_mut(name).expect("a numbered poll waits");
        let fetch = polls.remove(&number).expect("a numbered poll waits");
        if polls.is_empty() {
            self.waiting.remove(name);
        }
        self.numbers.remove(&fetch.consumer);
        self.deadlines.remove(fetch.deadline, (number, name.clone()));
        fetch
    }

    /// When the first waiting poll times out.
    pub(super) fn deadline(&self) -> Option<Millis> {
        self.deadlines.deadline()
    }

    /// Serves a slice of the polls that are still to be woken, and answers a slice of those that have
    /// timed out.
    pub(super) fn step(
        &mut self,
        topics: &mut TopicCatalog,
        log: &mut CommitLog,
        cx: &mut Context,
    ) -> Step {
        let slice = Slice::new(&cx.stats);
        while !slice.is_over(&cx.stats) {
            if let Some((name, from)) = self.waking.pop_first() {
                self.wake(&name, from, topics, log, cx);
            } else if let Some((number, name)) = self.deadlines.pop_due(cx.now.steady) {
                answer(&self.remove_waiting(&name, number), None, Ok(Vec::new()), cx);
            } else {
                return Step::Done;
            }
        }
        Step::More
    }

    fn move_position(&mut self, name: &Name, through: Offset, topics: &mut TopicCatalog) {
        if let Some(topic) = topics.find(name.key()).filter(|id| topics.floor(*id) < through) {
            topics.set_floor(topic, through);
            self.moved_count += usize::from(self.unsaved.insert(topic));
        }
    }

    pub(super) fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    pub(super) fn on_topic_removed(&mut self, topic: TopicId) {
        self.unsaved.remove(&topic);
    }

    /// Makes the read positions that have moved due, every `interval_ms` and when the log closes.
    pub(super) fn begin_interval(
        &mut self,
        interval_ms: Option<u64>,
        is_closing: bool,
        now: Millis,
    ) {
        if is_closing || (interval_ms.is_some() && now >= self.save_at) {
            self.saves_due.0 = self.unsaved.len();
            self.save_at = now.after(interval_ms.unwrap_or(0));
        }
    }

    /// Writes a slice of the read positions that are due, each topic in its turn.
    pub(super) fn save(
        &mut self,
        topics: &TopicCatalog,
        log: &mut CommitLog,
        stats: &Stats,
    ) -> Result<Step, AppendError> {
        let slice =
            Slice::of(SLICE_WORK + SAVE_WORK * std::mem::take(&mut self.moved_count), stats);
        while let (due @ 1.., from) = self.saves_due {
            if slice.is_over(stats) {
                return Ok(Step::More);
            }
            let in_turn = self.unsaved.range(from..).chain(self.unsaved.range(..from));
            let batch = Vec::from_iter(in_turn.copied().take(due.min(SAVE_BATCH_MAX)));
            let Some(last) = batch.last() else { break };
            let records = batch.iter().map(|id| Record::Topic(topics.record(*id)));
            log.wal_mut().append_records(&Vec::from_iter(records))?;
            stats.charge(batch.len() * SAVE_WORK);
            batch.iter().for_each(|id| _ = self.unsaved.remove(id));
            self.saves_due = (due - batch.len(), last + 1);
        }
        self.saves_due.0 = 0;
        Ok(Step::Done)
    }
}

fn answer(
    fetch: &LiteFetch,
    locked: Option<Name>,
    entries: Result<Vec<StoredEntry>, ApiError>,
    cx: &mut Context,
) {
    cx.stats.charge(POLL_WORK);
    cx.notify(fetch.consumer.shard, Notice::Entries { poll: fetch.consumer.id, locked, entries });
}
