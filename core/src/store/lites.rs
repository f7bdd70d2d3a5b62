//! The lite topics of one log, and the polls that wait for them.
//!
//! An idle lite topic is only a topic, whose ack floor is its read position. Entries that a poll takes
//! are *lent* to its edge, and the position moves when that has found the client still there.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use millrace_wal::record::Record;
use millrace_wal::{NoRoom, Offset, Query, StoredEvent};

use super::catalog::TopicId;
use super::publish::stored_bytes_max;
use super::upkeep::SLICE;
use super::{AfterSync, Reader, Setback, Store};
use crate::lite::{Reading, StoredEntry};
use crate::message::{Consumer, Context, LiteCommand, LiteFetch, Notice};
use crate::timers::Timers;
use crate::{Answer, ApiError, Cursor, ErrorCode, EventBuf, Millis, Name, Receipt};

/// A poll's answer ends with the entry that reaches this many bytes.
const POLL_BYTES_MAX: usize = 1 << 20;

/// Each entry looks at every poll of its lite topic.
const POLLS_MAX: usize = 1024;
/// Further positions wait for the next upkeep.
const SAVED_AT_ONCE_MAX: usize = 8 * SLICE;

#[derive(Default)]
pub(super) struct Lites {
    /// By their numbers, so in the order they came.
    waiting: HashMap<Name, BTreeMap<u64, LiteFetch>>,
    last_number: u64,
    deadlines: Timers<(u64, Name)>,
    numbers: HashMap<Consumer, u64>,
    lent: HashSet<Name>,
    /// Those whose position has moved since it was saved.
    unsaved: BTreeSet<TopicId>,
    save_at: Millis,
}

impl Lites {
    pub(super) fn deadline(&self) -> Option<Millis> {
        self.deadlines.deadline()
    }

    pub(super) fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    fn park(&mut self, fetch: LiteFetch) {
        self.last_number += 1;
        self.numbers.insert(fetch.consumer, self.last_number);
        self.deadlines.insert(fetch.deadline, (self.last_number, fetch.stream.clone()));
        self.waiting.entry(fetch.stream.clone()).or_default().insert(self.last_number, fetch);
    }

    fn unpark(&mut self, stream: &Name, number: u64) -> LiteFetch {
        let waiting = self.waiting.get_mut(stream).expect("a numbered poll waits");
        let fetch = waiting.remove(&number).expect("a numbered poll waits");
        if waiting.is_empty() {
            self.waiting.remove(stream);
        }
        self.numbers.remove(&fetch.consumer);
        self.deadlines.remove(fetch.deadline, (number, stream.clone()));
        fetch
    }
}

impl Store {
    pub(super) fn handle_lite(&mut self, command: LiteCommand, cx: &mut Context) {
        match command {
            LiteCommand::Open(stream, to) => {
                let head = self.catalog.extent_of(&stream).head;
                cx.answer(to, Ok(Answer::LiteHead(head)));
            }
            LiteCommand::Fetch(fetch)
                if self
                    .lites
                    .waiting
                    .get(&fetch.stream)
                    .is_some_and(|it| it.len() >= POLLS_MAX) =>
            {
                let message = format!("a lite topic may have {POLLS_MAX} polls at a time");
                answer(&fetch, None, Err(ApiError::new(ErrorCode::LimitReached, message)), cx);
            }
            LiteCommand::Fetch(fetch) => self.fetch_lite(fetch, cx),
            LiteCommand::Abandon(stream, consumer) => {
                if let Some(number) = self.lites.numbers.get(&consumer).copied() {
                    self.lites.unpark(&stream, number);
                }
            }
            LiteCommand::Return(stream, taken) => {
                self.lites.lent.remove(&stream);
                self.move_position(&stream, taken);
                self.wake_lite(&stream, cx);
            }
            LiteCommand::Pass(stream, through, to) => {
                self.move_position(&stream, through);
                cx.answer(to, Ok(Answer::Count(1)));
            }
        }
    }

    /// Without a backend, stores a publisher's entries.
    pub(super) fn publish_lite(
        &mut self,
        stream: &Name,
        entries: &[EventBuf],
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        if !self.catalog.topics.contains_key(stream) {
            self.check_new_topic(stream)?;
        }
        self.log.reserve(entries.iter().map(|entry| stored_bytes_max(stream, entry)).sum())?;
        let topic = self.catalog.topic(stream.key());
        let append =
            |(place, entry)| self.append(topic, entry, None, place + 1 < entries.len(), cx);
        let stored: Vec<_> = entries.iter().enumerate().map(append).collect();
        cx.stats.lite_entries.add(stored.len());
        self.announce_lite(topic, cx);
        let cursor = Cursor::after(stored.last().expect("a publish has an entry"));
        Ok(Answer::Accepted(Receipt { cursor, duplicates: 0 }))
    }

    /// Appends what a carrier's tail has brought, each entry to its own lite topic, as the start of
    /// a batch. Returns those topics.
    pub(super) fn deal_entries(
        &mut self,
        carrier: &Name,
        entries: &[EventBuf],
        cx: &Context,
    ) -> BTreeSet<TopicId> {
        cx.stats.lite_entries.add(entries.len());
        let deal = |entry: &EventBuf| {
            let topic = self.catalog.topic(carrier.lite(entry.subject()).key());
            self.append(topic, entry, None, true, cx);
            topic
        };
        entries.iter().map(deal).collect()
    }

    /// Polls get new entries when a publisher would get its answer.
    pub(super) fn announce_lite(&mut self, topic: TopicId, cx: &mut Context) {
        let head = self.catalog.topics[topic].extent.head;
        match self.publishes_await_sync() {
            true => self.after_sync(AfterSync::DeliverLite(topic, head), cx),
            false => self.deliver_lite(topic, head, cx),
        }
    }

    pub(super) fn deliver_lite(&mut self, topic: TopicId, head: Offset, cx: &mut Context) {
        self.catalog.make_deliverable(topic, head);
        self.wake_lite(&self.catalog.name_of(topic).clone(), cx);
    }

    /// The first entry that a poll would get now, if there is one.
    fn first_for(&self, fetch: &LiteFetch) -> Option<Offset> {
        let topic = self.catalog.topics.get(&fetch.stream)?;
        let after = match fetch.reading {
            Reading::Take if self.lites.lent.contains(&fetch.stream) => return None,
            Reading::Take | Reading::Peek => topic.floor,
            Reading::After(offset) => offset,
        };
        (after < topic.extent.deliverable).then(|| after.next())
    }

    fn wake_lite(&mut self, stream: &Name, cx: &mut Context) {
        let Some(waiting) = self.lites.waiting.get(stream) else { return };
        for number in Vec::from_iter(waiting.keys().copied()) {
            if self.first_for(&self.lites.waiting[stream][&number]).is_some() {
                let fetch = self.lites.unpark(stream, number);
                self.fetch_lite(fetch, cx);
            }
        }
    }

    fn fetch_lite(&mut self, fetch: LiteFetch, cx: &mut Context) {
        let Some(from) = self.first_for(&fetch) else { return self.lites.park(fetch) };
        self.lites.lent.extend((fetch.reading == Reading::Take).then(|| fetch.stream.clone()));
        let last = self.catalog.extent_of(&fetch.stream).deliverable;
        let query = Query {
            topic: fetch.stream.key().clone(),
            from,
            not_before_ms: 0,
            hint: Default::default(),
            events_max: fetch.max,
            bytes_max: POLL_BYTES_MAX,
        };
        if let Some((reader, found)) = self.read(query, Reader::Lite(Box::new(fetch), (from, last)))
        {
            self.on_read(reader, Ok(found), cx);
        }
    }

    /// `first` to `last` could be handed out when the read began.
    pub(super) fn on_lite_read(
        &mut self,
        mut fetch: LiteFetch,
        (first, last): (Offset, Offset),
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        let entries = found.map(|events| {
            let is_due = |event: &StoredEvent| event.offset() <= last;
            Vec::from_iter(events.into_iter().take_while(is_due).map(StoredEntry))
        });
        if let Ok(entries) = &entries {
            // Retention has taken whatever lies before the first of them.
            let gone = entries.first().map_or(last, |entry| entry.offset().previous());
            cx.stats.lite_skipped.add((gone.0 - first.previous().0) as usize);
            match &mut fetch.reading {
                Reading::After(offset) => *offset = gone,
                Reading::Take | Reading::Peek => self.move_position(&fetch.stream, gone),
            }
        }
        let (stream, is_loan) = (fetch.stream.clone(), fetch.reading == Reading::Take);
        match entries {
            Ok(entries) if entries.is_empty() && is_loan => {
                self.lites.park(fetch);
                cx.command(self.id, LiteCommand::Return(stream, Offset(0)).into());
            }
            Ok(entries) if entries.is_empty() => self.fetch_lite(fetch, cx),
            entries => answer(&fetch, is_loan.then_some(stream), entries, cx),
        }
    }

    fn move_position(&mut self, stream: &Name, through: Offset) {
        if let Some((id, _, topic)) = self.catalog.topics.get_full_mut(stream)
            && topic.floor < through
        {
            topic.floor = through.min(topic.extent.deliverable);
            self.lites.unsaved.insert(id);
        }
    }

    pub(super) fn end_lite_polls(&mut self, cx: &mut Context) {
        while let Some((number, stream)) = self.lites.deadlines.pop_due(cx.now.steady) {
            answer(&self.lites.unpark(&stream, number), None, Ok(Vec::new()), cx);
        }
    }

    /// Writes the positions that have moved, if that is due.
    pub(super) fn save_lites(&mut self, now: Millis) -> Result<(), NoRoom> {
        let interval_ms = self.broker.config.lite_save_interval_ms;
        if !self.upkeep.is_closing && (interval_ms.is_none() || now < self.lites.save_at) {
            return Ok(());
        }
        let due = Vec::from_iter(self.lites.unsaved.iter().copied().take(SAVED_AT_ONCE_MAX));
        for slice in due.chunks(SLICE) {
            let records = slice.iter().map(|id| Record::Topic(self.catalog.topic_record(*id)));
            self.log.append_records(&Vec::from_iter(records))?;
            slice.iter().for_each(|id| _ = self.lites.unsaved.remove(id));
        }
        if self.lites.is_saved() {
            self.lites.save_at = now.after(interval_ms.unwrap_or(0));
        }
        Ok(())
    }
}

fn answer(
    fetch: &LiteFetch,
    loan: Option<Name>,
    entries: Result<Vec<StoredEntry>, ApiError>,
    cx: &mut Context,
) {
    cx.notify(fetch.consumer.shard, Notice::Entries { poll: fetch.consumer.id, loan, entries });
}
