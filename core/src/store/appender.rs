//! Every way by which events get into the log: a publish, dead letters, and a mirror's batch.
//!
//! Each checks its limits and reserves room first, after which only a failing disk can stop it. Feeds
//! get new events at once. Subscribers get them when a publisher would get its answer.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wal::record::{Published, Record};
use millrace_wal::{AppendError, DeadLetter, EventFlags, Merge, Offset, StoredEvent};

use super::apply::apply_record;
use super::commit_log::{AfterSync, CommitLog};
use super::dead_letters;
use super::dedup::{Dedup, Lookup};
use super::feeds::FeedSource;
use super::lite_topics::LiteTopics;
use super::merging::Merger;
use super::mirrors::Mirrors;
use super::publishers::{Publishers, record_of};
use super::refusing::{BatchSize, Refusing};
use super::subscriptions::{GroupStatus, Subscriptions};
use super::topics::{TopicCatalog, TopicId, stored_bytes_max};
use super::write_queue::{WaitFor, WriteError};
use crate::backend::MirrorBatch;
use crate::cache::DropCause;
use crate::feed::FeedPosition;
use crate::group::{BackendProgress, GroupId};
use crate::message::{Context, PublishProgress};
use crate::{
    Answer, ApiError, Config, Cursor, EventBuf, EventRef, Events, MirrorStep, Name, Parser,
    PartitionOffsets, Receipt, log_errors,
};

/// A private mirror waits while its subscription has this much backlog.
const PRIVATE_BACKLOG_BYTES_MAX: u64 = 8 << 20;

/// The work of appending one event, without its bytes.
const APPEND_WORK: usize = 150;

/// The parts of a store that an append changes, borrowed for one call.
pub(super) struct Appender<'a> {
    pub(super) log: &'a mut CommitLog,
    pub(super) topics: &'a mut TopicCatalog,
    pub(super) subscriptions: &'a mut Subscriptions,
    pub(super) feeds: &'a mut FeedSource,
    pub(super) refusing: &'a mut Refusing,
}

/// The flags of the events that are appended together.
#[derive(Default)]
pub(super) struct BatchFlags {
    /// Zero unless their publisher has made them a batch.
    batch_len: usize,
    /// Empty unless their topic merges.
    merges: Vec<Merge>,
}

impl BatchFlags {
    #[inline]
    pub(super) fn of(&self, index: usize) -> EventFlags {
        EventFlags {
            has_more: index + 1 < self.batch_len,
            merge: self.merges.get(index).copied().unwrap_or_default(),
        }
    }
}

impl Appender<'_> {
    /// Answers a numbered batch that has been stored before, or whose numbers cannot be.
    pub(super) fn answer_if_resent(
        &self,
        name: &Name,
        events: &Events,
        user: Option<&Name>,
        publishers: &Publishers,
        cx: &Context,
    ) -> Option<Result<Answer, WriteError>> {
        match publishers.is_resent(&record_of(events)?, user) {
            Ok(false) => None,
            Ok(true) => {
                cx.stats.duplicates.add(events.len());
                let (offset, mark) = (self.topics.extent_of(name).head, self.log.wal().tail());
                let cursor = Cursor::new(name.key(), FeedPosition { offset, mark });
                Some(Ok(Answer::Accepted(Receipt { cursor, duplicates: events.len() })))
            }
            Err(error) => Some(Err(error.into())),
        }
    }

    /// Appends the events that are not duplicates, as one batch.
    pub(super) fn publish(
        &mut self,
        name: &Name,
        (events, progress): (&Events, PublishProgress),
        user: Option<&Name>,
        (dedup, publishers): (&mut Dedup, &mut Publishers),
        cx: &mut Context,
    ) -> Result<Answer, WriteError> {
        self.check_log(cx)?;
        let corrections = self.log.wal().corrections();
        let deleted_through = || self.topics.deleted_through_of(name);
        let lookups = (dedup.is_enabled() && !progress.is_own).then(|| {
            dedup.find_duplicates(name, events.iter(), None, deleted_through, (cx.now, corrections))
        });
        let is_new =
            |index: usize| lookups.as_ref().is_none_or(|it| matches!(it[index], Lookup::New(_)));
        let new = || events.iter().enumerate().filter(|(index, _)| is_new(*index)).map(|it| it.1);
        let count = if lookups.is_some() { new().count() } else { events.len() };
        let numbers = record_of(events);
        // An event can be read only once its whole batch is appended, so all are kept until then.
        let mut stored = std::mem::take(self.log.spare_list());
        if count > 0 {
            let flags = self.plan(name, (events, new()), count, progress, cx)?;
            let topic = self.reserve(name, user, new(), cx)?;
            self.topics.spend_rate(topic, count);
            for (index, event) in new().enumerate() {
                let is_continued = index + 1 < count || numbers.is_some();
                stored.push(self.append(topic, event, (None, flags.of(index)), is_continued, cx));
            }
            self.end_numbered(numbers, user, publishers, cx);
            self.check_log(cx)?;
            if let Some(lookups) = &lookups {
                dedup.remember(topic, lookups, stored.iter(), &cx.stats);
            }
            self.announce(topic, stored.iter(), cx);
            cx.stats.published.add(count);
        }
        let cursor = match lookups.as_ref().and_then(|lookups| lookups.last()) {
            Some(Lookup::Seen(cursor)) => Some(*cursor),
            Some(Lookup::SeenInBatch(index)) => stored.get(*index).map(Cursor::after),
            _ => None,
        };
        let cursor =
            cursor.or_else(|| stored.last().map(Cursor::after)).expect("a publish has an event");
        stored.clear();
        *self.log.spare_list() = stored;
        let duplicates = events.len() - count;
        cx.stats.duplicates.add(duplicates);
        Ok(Answer::Accepted(Receipt { cursor, duplicates }))
    }

    /// Works out the flags of the `count` events of a publish that are `new`.
    #[inline]
    pub(super) fn plan<'e>(
        &self,
        name: &Name,
        (events, new): (&Events, impl Iterator<Item = EventRef<'e>>),
        count: usize,
        progress: PublishProgress,
        cx: &Context,
    ) -> Result<BatchFlags, WriteError> {
        let merger = Merger::new(name, self.feeds.snapshots(), self.topics, &cx.stats);
        let merges = merger.map(|mut merger| merger.plan(new, progress.is_prepared)).transpose()?;
        let is_atomic = events.numbering().is_none_or(|numbering| numbering.is_atomic);
        Ok(BatchFlags {
            batch_len: if is_atomic { count } else { 0 },
            merges: merges.unwrap_or_default(),
        })
    }

    /// Ends a batch with the numbers that its publisher gave it, if there are any.
    pub(super) fn end_numbered(
        &mut self,
        numbers: Option<Published>,
        user: Option<&Name>,
        publishers: &mut Publishers,
        cx: &Context,
    ) {
        if let Some(record) = numbers {
            cx.stats.charge(APPEND_WORK);
            self.log.wal_mut().append_published(&record);
            publishers.on_appended(record, user, cx.now.steady);
        }
    }

    pub(super) fn check_log(&self, cx: &Context) -> Result<(), ApiError> {
        if self.log.has_failed() {
            cx.stats.publishes_failed.add(1);
            return Err(log_errors::storage_failed());
        }
        Ok(())
    }

    /// Checks every limit of a publish and reserves room for it. Only then is a new topic created.
    pub(super) fn reserve<'e>(
        &mut self,
        name: &Name,
        user: Option<&Name>,
        events: impl Iterator<Item = EventRef<'e>>,
        cx: &mut Context,
    ) -> Result<TopicId, WriteError> {
        let (mut count, mut json_bytes, mut stored_bytes) = (0, 0, 0);
        for event in events {
            count += 1;
            json_bytes += event.json_len as u64;
            stored_bytes += stored_bytes_max(name, event);
        }
        let size = BatchSize { json_bytes: Some(json_bytes), stored_bytes: stored_bytes as u64 };
        let known = self.topics.find(name.key());
        if let Some(topic) = known {
            self.topics.check_rate(topic, count, cx)?;
            self.check_backlogs(topic, size, cx)?;
        }
        let reserved = self.log.wal_mut().reserve(stored_bytes + Published::STORED_BYTES);
        let reserved = reserved.map_err(WriteError::from);
        if let Err(WriteError::Refused(_)) = reserved {
            cx.stats.publishes_failed.add(1);
            self.refusing.on_refused(name, size);
        }
        reserved?;
        if let Some(topic) = known {
            return Ok(topic);
        }
        // A subscription to a pattern makes even the first events a backlog.
        let topic = self.topics.admit(name, user, self.subscriptions)?;
        self.check_backlogs(topic, size, cx)?;
        Ok(topic)
    }

    fn check_backlogs(
        &mut self,
        topic: TopicId,
        size: BatchSize,
        cx: &Context,
    ) -> Result<(), ApiError> {
        let groups = self.subscriptions.statuses(self.topics);
        self.refusing.check(topic, size, groups, self.topics, &cx.stats)
    }

    fn find_or_create(&mut self, name: &Name) -> TopicId {
        self.topics.find_or_create(name.key(), self.subscriptions)
    }

    pub(super) fn append(
        &mut self,
        topic: TopicId,
        event: EventRef<'_>,
        relations: (Option<DeadLetter>, EventFlags),
        is_continued: bool,
        cx: &Context,
    ) -> StoredEvent {
        cx.stats.charge(
            APPEND_WORK + (event.own.text.len() + event.binary.map_or(0, |it| it.bytes.len())) / 2,
        );
        let wal = self.log.wal_mut();
        self.topics.append(topic, event, relations, is_continued, wal, cx.now.unix_ms)
    }

    /// Passes a complete batch on to the feeds, and to the groups when that is due.
    fn announce<'e>(
        &mut self,
        topic: TopicId,
        events: impl Iterator<Item = &'e StoredEvent> + Clone,
        cx: &mut Context,
    ) {
        // The append itself may have failed, and then the events would not even survive a kill.
        if self.log.has_failed() {
            return;
        }
        self.pass_on(topic, events, cx);
        self.deliver_when_due(topic);
    }

    /// Shows the next events of a complete batch to all parts that follow each event.
    pub(super) fn pass_on<'e>(
        &mut self,
        topic: TopicId,
        events: impl Iterator<Item = &'e StoredEvent> + Clone,
        cx: &mut Context,
    ) {
        self.subscriptions.on_appended(topic, events.clone());
        self.feeds.on_appended(topic, self.topics.name(topic), events, cx);
    }

    pub(super) fn deliver_when_due(&mut self, topic: TopicId) {
        let head = self.topics.extent(topic).head;
        if self.log.publishes_await_sync() {
            self.log.after_sync(AfterSync::Deliver(topic, head));
        } else {
            self.topics.set_deliverable(topic, head);
            self.subscriptions.groups_mut().on_deliverable(topic, self.topics);
        }
    }

    /// Appends a publisher's entries to a lite topic, on a broker without a backend.
    pub(super) fn publish_lite(
        &mut self,
        name: &Name,
        entries: &Events,
        user: Option<&Name>,
        lites: &mut LiteTopics,
        cx: &mut Context,
    ) -> Result<Answer, WriteError> {
        self.log.wal_mut().reserve(entries.iter().map(|it| stored_bytes_max(name, it)).sum())?;
        let topic = self.topics.admit(name, user, self.subscriptions)?;
        let mut last = None;
        for (index, entry) in entries.iter().enumerate() {
            last =
                Some(self.append(topic, entry, Default::default(), index + 1 < entries.len(), cx));
        }
        cx.stats.lite_entries.add(entries.len());
        lites.on_appended(topic, self.topics, self.log, cx);
        let cursor = Cursor::after(&last.expect("a publish has an entry"));
        Ok(Answer::Accepted(Receipt { cursor, duplicates: 0 }))
    }

    /// Appends a group's due dead letters in one batch with the progress that settles their events. A
    /// crash thus leaves each event either unsettled or a dead letter, never both or neither.
    pub(super) fn write_dead_letters(
        &mut self,
        id: GroupId,
        parser: &mut Parser,
        cx: &mut Context,
    ) -> Result<(), AppendError> {
        // Finding out now saves building the dead letters again and again while the disk is full.
        self.log.wal_mut().reserve(0)?;
        let group = self.subscriptions.groups()[id].group();
        let name = group.topic().dead_letters();
        if self.refusing.must_wait(&name, self.subscriptions.statuses(self.topics), self.topics) {
            return Err(AppendError::WouldBlock);
        }
        let (built, bytes) = dead_letters::build(group, &name, parser);
        let progress_bytes = group.progress_bytes_max(built.len());
        cx.stats.charge(dead_letters::batch_work(built.len(), bytes + progress_bytes));
        self.log.wal_mut().reserve(bytes + progress_bytes)?;

        let topic = self.find_or_create(&name);
        let first = self.topics.extent(topic).head.next();
        let append = |(event, original): &(EventBuf, _)| {
            self.append(topic, event.view(), (Some(*original), EventFlags::default()), true, cx)
        };
        let stored = Vec::from_iter(built.iter().map(append));
        let entry = self.subscriptions.groups_mut().mark_dirty(id, self.topics);
        let group = entry.expect("it was just found").group_mut();
        for (index, (_, original)) in (0..).zip(&built) {
            group.on_dead_lettered(Offset(original.offset), first + index);
        }
        self.log
            .wal_mut()
            .append_records(&[group.progress()])
            .expect("the batch reserved room for it");
        self.announce(topic, stored.iter(), cx);
        cx.stats.dead_lettered.add(stored.len());
        Ok(())
    }

    /// Appends what a tail has brought, in one batch with the mirror's new offsets. While it
    /// cannot be stored, the tail waits.
    pub(super) fn append_mirrored(
        &mut self,
        batch: &MirrorBatch,
        mirrors: &mut Mirrors,
        lites: &mut LiteTopics,
        config: &Config,
        cx: &mut Context,
    ) -> Result<Answer, WriteError> {
        let MirrorBatch { internal_topic, events, .. } = batch;
        mirrors.check_batch(internal_topic)?;
        let topic = self.topics.find(internal_topic.key());
        let lacks_records = matches!(batch.step, MirrorStep::Advance { .. })
            && topic.is_some_and(|id| mirrors.lacks_records(id, self.topics, cx.now.unix_ms));
        let Some((topic, mirror)) = topic.and_then(|id| Some((id, mirrors.get_mut(id)?))) else {
            return Ok(Answer::Count(0));
        };
        let (extent, is_private) = (self.topics.extent(topic), internal_topic.is_private());
        let groups = self.subscriptions.statuses(self.topics);
        let is_behind = |group: GroupStatus<'_>| group.backlog_bytes >= PRIVATE_BACKLOG_BYTES_MAX;
        if (is_private && groups.largest_backlog(topic).is_some_and(is_behind))
            || self.refusing.must_wait(internal_topic, groups, self.topics)
        {
            return Err(WriteError::Wait(WaitFor::Maintenance));
        }
        let wait = |append_error: AppendError| match append_error.into() {
            WriteError::Refused(_) => WriteError::Wait(WaitFor::Maintenance),
            wait => wait,
        };
        let (records, records_bytes) =
            mirror.batch_records(batch, extent.head, config, cx.now.unix_ms);
        if let MirrorStep::BeginRebuild { .. } = batch.step {
            // The snapshots are dropped with these records, and their readers start over.
            let drop =
                (extent.head > Offset(0)).then_some(((topic, DropCause::Rebuilt), extent.head));
            let (drops, wal) = (BTreeMap::from_iter(drop), self.log.wal_mut());
            self.feeds.append_drops(&records, &drops, self.topics, wal, cx).map_err(wait)?;
            self.apply(topic, records, mirrors);
            return Ok(Answer::Count(0));
        }

        // Each event of a carrier is an entry of the lite topic that its subject names.
        let (entries, events) =
            events.split_at(if internal_topic.is_lite() { events.len() } else { 0 });
        let merges =
            match Merger::new(internal_topic, self.feeds.snapshots(), self.topics, &cx.stats) {
                Some(mut merger) => merger
                    .plan_mirrored(events, lacks_records)
                    .ok_or(WriteError::Wait(WaitFor::Preparation))?,
                None => Vec::new(),
            };
        let flags = BatchFlags { batch_len: 0, merges };
        let entries_bytes = entries
            .iter()
            .map(|it| stored_bytes_max(&internal_topic.lite(it.subject()), it.view()));
        let events_bytes =
            events.iter().map(|event| stored_bytes_max(internal_topic, event.view()));
        let bytes = entries_bytes.chain(events_bytes).sum::<usize>() + records_bytes;
        self.log.wal_mut().reserve(bytes).map_err(wait)?;

        if let Some(before) = batch.before.as_ref().filter(|_| !internal_topic.is_lite()) {
            if !mirror.has_had_batch() {
                self.start_backend_progress(topic, before);
            }
            mirror.add_waypoint(extent.head, before, self.log.wal(), cx.now.steady);
        }
        let mut lite_topics = BTreeSet::new();
        for entry in entries {
            let lite = self.find_or_create(&internal_topic.lite(entry.subject()));
            self.append(lite, entry.view(), Default::default(), true, cx);
            lite_topics.insert(lite);
        }
        let append = |(index, event): (_, &EventBuf)| {
            self.append(topic, event.view(), (None, flags.of(index)), true, cx)
        };
        let stored = Vec::from_iter(events.iter().enumerate().map(append));
        self.log.wal_mut().append_records(&records).expect("the batch reserved room for them");
        mirror.on_batch_appended(batch.lag, self.log.wal().tail().position);
        self.apply(topic, records, mirrors);

        // No feed reads a private mirror.
        let for_feeds = if is_private { &[] } else { &stored[..] };
        self.announce(topic, for_feeds.iter(), cx);
        lite_topics.into_iter().for_each(|lite| lites.on_appended(lite, self.topics, self.log, cx));
        cx.stats.lite_entries.add(entries.len());
        cx.stats.published.add(for_feeds.len());
        Ok(Answer::Count(stored.len()))
    }

    fn apply(&mut self, topic: TopicId, records: Vec<Record>, mirrors: &mut Mirrors) {
        for record in records {
            apply_record(record, self.topics, self.subscriptions, mirrors);
        }
        if mirrors.get(topic).is_some_and(|mirror| mirror.is_partial()) {
            self.feeds.mark_maybe_incomplete(topic, self.topics.name(topic));
        }
    }

    /// A mirror's first batch says where in the backend the groups begin that read it from its start.
    fn start_backend_progress(&mut self, topic: TopicId, start: &PartitionOffsets) {
        let groups = self.subscriptions.groups_mut();
        for id in Vec::from_iter(groups.ids_on(topic)) {
            let group = groups.mark_dirty(id, self.topics).expect("it was just listed").group_mut();
            if !group.has_backend_progress() {
                group.set_backend_progress(BackendProgress::new(&start.clone().into(), start));
                groups.mark_unreported(id);
            }
        }
    }
}
