//! The owner of one log: its topics, and the groups and feeds that read them.
//!
//! [`Store`] only passes commands, finished disk jobs and the time to its parts, each of which has
//! private state and is lent what else it needs:
//!
//! | Part | Owns |
//! |---|---|
//! | [`CommitLog`] | the log, and what waits for its syncs and reads |
//! | [`WriteQueue`] | the writes that have to wait |
//! | [`ControlQueue`] | the writes that change subscriptions, until they are done |
//! | [`LongAppend`] | a large batch while it is published, and what waits for it |
//! | [`Preparations`] | the slow part of merging, for the batches that need it |
//! | [`TopicCatalog`] | topics, their offsets, owners and rate limits |
//! | [`Dedup`] | the ids of recent events |
//! | [`Publishers`] | the numbers of the events that publishers may resend |
//! | [`Subscriptions`] | groups and clients |
//! | [`FeedSource`] | the subject cache, and the shards that watch |
//! | [`LiteTopics`] | the polls of lite topics |
//! | [`Mirrors`] | how far each topic of a backend is copied |
//! | [`Ownership`] | what is to be reported to the cluster |
//! | [`MemoryDefinitions`] | the subscriptions that it stores for logs in memory |
//! | [`Wills`] | the events that publishers have left, to be published when they are gone |
//! | [`Refusing`] | the size of all backlogs, and the topics that refuse publishes |
//! | [`Maintenance`] | the running checkpoint and retention scan |
//!
//! Three kinds of write change several parts at once: the [`Appender`] adds events, the [`Controller`]
//! commits records, and the [`Remover`] removes unused topics. None has state of its own.

mod appender;
mod apply;
mod backlog_budget;
mod commit_log;
mod control_queue;
mod controller;
mod dead_letters;
mod dedup;
mod end_of_turn;
mod feeds;
mod listing;
mod lite_topics;
mod long_append;
mod maintenance;
mod memory_definitions;
mod merging;
mod mirrors;
mod moving;
mod ownership;
mod publishers;
mod recovery;
mod refusing;
mod removal;
mod subscriptions;
mod topic_reads;
mod topics;
mod wills;
mod write_queue;

use std::sync::Arc;

use millrace_wal::{AppendError, Disk, Job, JobOutcome, JobResult, OpenError, StoredEvent};

use self::appender::Appender;
use self::commit_log::{AfterSync, CommitLog, Reader, check_read};
use self::control_queue::ControlQueue;
use self::controller::Controller;
use self::dead_letters::Scanner;
use self::dedup::Dedup;
use self::feeds::{FeedSource, PageSource};
use self::listing::Lister;
use self::lite_topics::LiteTopics;
use self::long_append::LongAppend;
use self::maintenance::Maintenance;
use self::memory_definitions::MemoryDefinitions;
pub use self::memory_definitions::restore_definitions;
use self::merging::Preparations;
use self::mirrors::Mirrors;
pub use self::moving::{MoveError, PatternGroups, move_topics};
use self::ownership::Ownership;
use self::publishers::Publishers;
use self::recovery::{Recovered, recover};
use self::refusing::Refusing;
use self::subscriptions::Subscriptions;
use self::topic_reads::TopicReader;
use self::topics::TopicCatalog;
use self::wills::Wills;
use self::write_queue::{WaitFor, WriteError, WriteQueue};
use crate::group::GroupId;
use crate::message::{Command, Context, Fetch, PublishProgress, Publisher, ReturnTo, Write};
use crate::work::LOOKUP_WORK;
use crate::{
    Answer, ApiError, BackendRequest, Caller, Events, LogId, LogSet, Mirroring, Name, Parser, Step,
};

/// One log and everything that is stored in it. It is opened before the shards start, and then given
/// to one of them.
pub struct Store {
    set: Arc<LogSet>,
    log: CommitLog,
    writes: WriteQueue,
    long_append: Option<Box<LongAppend>>,
    control: ControlQueue,
    preparations: Preparations,
    wills: Wills,
    topics: TopicCatalog,
    dedup: Dedup,
    publishers: Publishers,
    subscriptions: Subscriptions,
    feeds: FeedSource,
    lites: LiteTopics,
    mirrors: Mirrors,
    ownership: Ownership,
    memory_definitions: MemoryDefinitions,
    refusing: Refusing,
    maintenance: Maintenance,
    /// Parses the events that become dead letters.
    parser: Parser,
}

impl Store {
    /// Recovers a log, which blocks. Its new epoch is derived from `random`.
    pub fn open(
        id: LogId,
        disk: Arc<dyn Disk>,
        set: &Arc<LogSet>,
        random: u32,
    ) -> Result<Self, OpenError> {
        let Recovered {
            wal,
            topics,
            subscriptions,
            mirrors,
            snapshots,
            dedup,
            publishers,
            memory_definitions,
            wills,
        } = recover(id, disk, set, random)?;
        Ok(Self {
            set: Arc::clone(set),
            log: CommitLog::new(id, wal, set.config.sync_interval_ms),
            writes: WriteQueue::default(),
            long_append: None,
            control: ControlQueue::default(),
            preparations: Preparations::default(),
            wills,
            topics,
            dedup,
            publishers,
            subscriptions,
            feeds: FeedSource::new(id, snapshots),
            lites: LiteTopics::default(),
            mirrors,
            ownership: Ownership::default(),
            memory_definitions,
            refusing: Refusing::new(&set.broker),
            maintenance: Maintenance::default(),
            parser: Parser::default(),
        })
    }

    /// The number of the store's log.
    pub fn id(&self) -> LogId {
        self.log.id()
    }

    /// The topics that the store holds.
    pub fn topic_names(&self) -> impl Iterator<Item = &Name> {
        self.topics.names()
    }

    /// Applies new settings to the log and to all that it holds.
    pub fn reconfigure(&mut self, set: &Arc<LogSet>) {
        self.set = Arc::clone(set);
        self.log.reconfigure(set);
        self.topics.reconfigure(set);
        self.subscriptions.reconfigure(set);
        self.mirrors.reconfigure(set);
        self.dedup.reconfigure(set);
        self.feeds.snapshots_mut().cache_mut().reconfigure(set);
    }

    fn controller(&mut self) -> Controller<'_> {
        let Self { log, topics, subscriptions, mirrors, ownership, set, .. } = self;
        Controller { log, topics, subscriptions, mirrors, ownership, config: &set.config }
    }

    fn dead_letter_scanner(&mut self) -> Scanner<'_> {
        let Self { log, topics, subscriptions, writes, .. } = self;
        Scanner { log, topics, groups: subscriptions.groups_mut(), writes }
    }

    pub(crate) fn receive(&mut self, command: Command, cx: &mut Context) {
        if let Some(append) = self.frozen_by() {
            return append.hold_command(command);
        }
        let Self { log, topics, subscriptions, mirrors, .. } = self;
        if !mirrors.is_enabled() {
            self.handle(command, cx);
        } else if let Some(command) = mirrors.defer(command, topics, subscriptions, log.wal(), cx) {
            self.handle(command, cx);
        }
    }

    fn handle(&mut self, command: Command, cx: &mut Context) {
        let Self { log, topics, subscriptions, feeds, lites, mirrors, .. } = self;
        let now = cx.now.steady;
        match command {
            Command::Resume(command) => {
                mirrors.on_resumed(&command, topics);
                self.handle(*command, cx)
            }
            Command::Write(write, to) => self.write(write, to, cx),
            Command::List(mut scan, to) => {
                scan.rows.set = Some(Arc::clone(&self.set));
                Lister { log: log.id(), topics, subscriptions }.step(scan, to, cx)
            }
            Command::GroupQuery(query, to) => {
                // An ack that has been answered must be in the report.
                self.dispatch(cx);
                let report = self.controller().query_groups(*query, cx);
                cx.answer(to, Ok(Answer::GroupReport(Box::new(report))));
            }
            Command::Fetch(fetch) => self.fetch(fetch, cx),
            Command::Ack(ids, caller, to) => {
                subscriptions.allow_for_events(ids.len());
                let count = subscriptions.consumers(topics).ack(ids, &caller, to, cx);
                cx.answer(to, count.map(Answer::Count));
            }
            Command::UpdateDelivery { id, attempt, update, caller, to } => {
                let count =
                    subscriptions.consumers(topics).update(id, attempt, update, &caller, to, cx);
                cx.answer(to, count.map(Answer::Count));
            }
            Command::Unfetch(consumer, ids) => {
                subscriptions.consumers(topics).unfetch(consumer, &ids)
            }
            Command::Detach { client, consumer, hung_up } => {
                subscriptions.consumers(topics).detach(&client, consumer, hung_up, now);
            }
            Command::ClientResponded(client, age_ms) => {
                subscriptions.clients_mut().on_report(&client, age_ms, now)
            }
            Command::Watch { topics: selected, watcher, feed, after, snapshot_of, .. } => {
                let (after, snapshot_of) = (after.as_deref(), snapshot_of.as_deref());
                let mut pager = feeds.pager(log, topics, mirrors);
                pager.watch(&selected, watcher, feed, after, snapshot_of, cx);
            }
            Command::Read(read, to) => TopicReader { log, topics }.read(read, to, cx),
            Command::Unwatch { topics, watcher } => feeds.unwatch(&topics, watcher),
            Command::Page(request) => feeds.pager(log, topics, mirrors).page(*request, cx),
            Command::Credit(shard, events) => feeds.return_credit(shard, events),
            Command::Stale(topic, is_stale) => {
                mirrors.announce_staleness(topic.as_ref(), is_stale, cx)
            }
            Command::StoreDefinitions(passed) => {
                self.memory_definitions.add(passed.0, passed.1, cx)
            }
            Command::Will(command) => self.on_will_command(*command, cx),
            Command::Lite(command) => lites.handle(*command, topics, log, cx),
        }
    }

    fn is_holding_writes(&self) -> bool {
        self.writes.is_waiting_for_room() || self.long_append.is_some()
    }

    fn write(&mut self, write: Write, to: ReturnTo, cx: &mut Context) {
        if self.is_holding_writes() {
            self.writes.push(WaitFor::Room, write, to);
        } else if self.writes.is_behind_unprepared(&write) {
            self.writes.push(WaitFor::Preparation, write, to);
        } else {
            self.write_now(write, to, cx);
        }
    }

    /// Carries out a write that no earlier one holds up.
    fn write_now(&mut self, write: Write, to: ReturnTo, cx: &mut Context) {
        if let Some(key) = control_queue::key_of(&write).cloned() {
            self.control.push(key, write, to);
            return self.run_control(cx);
        }
        let Self { log, topics, subscriptions, feeds, lites, mirrors, refusing, .. } = self;
        let (dedup, publishers, config) = (&mut self.dedup, &mut self.publishers, &self.set.config);
        let mut appender = Appender { log, topics, subscriptions, feeds, refusing };
        let result = match write {
            Write::Publish { topic, events, caller, progress } if mirrors.is_enabled() => {
                match appender.plan(&topic, (&events, events.iter()), events.len(), progress, cx) {
                    Ok(_) => self.produce(topic, events, caller, to, cx),
                    Err(error) => self.writes.on_error(
                        Write::Publish { topic, events, caller, progress },
                        to,
                        error,
                        cx,
                    ),
                }
                return;
            }
            Write::PublishLite(topic, entries, caller) if mirrors.is_enabled() => {
                return self.produce(topic.to_shared(), entries, caller, to, cx);
            }
            Write::Publish { ref topic, ref events, ref caller, progress } => {
                let user = caller.name();
                match appender.answer_if_resent(topic, events, user, publishers, cx) {
                    Some(result) => result,
                    None if long_append::is_long(events) => {
                        return self.long_append = Some(LongAppend::new(write, to));
                    }
                    None => {
                        appender.publish(topic, (events, progress), user, (dedup, publishers), cx)
                    }
                }
            }
            Write::PublishLite(ref topic, ref entries, ref caller) => {
                appender.publish_lite(topic, entries, caller.name(), lites, cx)
            }
            Write::Mirror(ref batch) => appender.append_mirrored(batch, mirrors, lites, config, cx),
            Write::Limit(ref topic, limit) => self.controller().set_rate_limit(topic, limit, cx),
            Write::TakeOwnership(ref owned) => self.controller().take_ownership(owned, cx),
            Write::Follow(ref topic) => match self.controller().follow(topic, cx) {
                Ok(is_mirrored) => {
                    self.mirrors.pin(topic, &self.topics);
                    Ok(Answer::Count(is_mirrored.into()))
                }
                Err(error) => Err(WriteError::Refused(error)),
            },
            Write::ScanDeadLetters(scan) => return self.dead_letter_scanner().step(scan, to, cx),
            Write::Will(change) => return self.pass_on_will(change, to, cx),
            Write::StoreWill(ref change) => self.wills.change(change, log.wal_mut(), cx),
            Write::MarkStale(scan) => return self.mark_stale(scan, to, cx),
            _ => unreachable!("the other writes have a key"),
        };
        let awaits_sync = match write {
            Write::Publish { .. } | Write::PublishLite(..) => self.log.publishes_await_sync(),
            Write::Mirror(_) => self.set.config.mirroring == Some(Mirroring::ByAck),
            Write::StoreWill(_) => true,
            // In a cluster, the meta store keeps what the other writes change.
            _ => self.set.config.instance_id.is_none(),
        };
        match result {
            Ok(answer) if awaits_sync => self.log.answer_after_sync(to, answer, cx),
            Ok(answer) => cx.answer(to, Ok(answer)),
            Err(error) => self.writes.on_error(write, to, error, cx),
        }
    }

    fn run_control(&mut self, cx: &mut Context) {
        let Self { log, topics, subscriptions, mirrors, ownership, set, control, feeds, .. } = self;
        let controller =
            Controller { log, topics, subscriptions, mirrors, ownership, config: &set.config };
        control.run(controller, feeds, cx);
    }

    /// Hands a publish to the adapter, which writes it to the backend and answers it.
    fn produce(
        &mut self,
        topic: Name,
        events: Events,
        caller: Caller,
        to: ReturnTo,
        cx: &mut Context,
    ) {
        let Self { log, topics, subscriptions, mirrors, ownership, refusing, set, .. } = self;
        if mirrors.is_mirrored(&topic) {
            match mirrors.follow_for(&topic, caller.name(), topics, subscriptions, log.wal(), cx) {
                Ok(_) => mirrors.pin(&topic, topics),
                Err(error) => return cx.answer(to, Err(error)),
            }
        }
        let mut controller =
            Controller { log, topics, subscriptions, mirrors, ownership, config: &set.config };
        match controller.prepare_produce(&topic, &events, refusing, cx) {
            Ok(position) => {
                let request = BackendRequest::Produce { topic, events, publisher: Publisher(to) };
                self.log.send_after_sync(position, request, cx);
            }
            Err(error) => {
                let progress = PublishProgress { is_prepared: true, ..PublishProgress::default() };
                self.writes.on_error(
                    Write::Publish { topic, events, caller, progress },
                    to,
                    error,
                    cx,
                )
            }
        }
    }

    fn retry_writes(&mut self, wait: WaitFor, cx: &mut Context) {
        if self.control.retry_stalled() {
            self.run_control(cx);
        }
        for (write, to) in self.writes.take(wait) {
            self.write(write, to, cx);
        }
    }

    fn fetch(&mut self, fetch: Fetch, cx: &mut Context) {
        let authorized = self.controller().authorize_fetch(&fetch.client, &fetch.caller, cx);
        if let Ok(Step::More) = authorized {
            return cx.command(self.id(), Command::Fetch(fetch));
        }
        let mut consumers = self.subscriptions.consumers(&self.topics);
        match authorized.and_then(|_| consumers.attach(&fetch, cx.now.steady)) {
            Ok(()) => self.subscriptions.queue_fetch(fetch, &self.topics),
            Err(error) => consumers.reply(&fetch, Err(error), false, cx),
        }
    }

    /// Does this turn's share of the work that waits: the writes that change subscriptions, the steps of
    /// groups, and the fetches.
    pub(crate) fn dispatch(&mut self, cx: &mut Context) {
        if self.frozen_by().is_some() {
            return;
        }
        self.run_control(cx);
        let slice = self.subscriptions.begin_dispatch(cx);
        while let Some(id) = self.subscriptions.dispatcher(&self.topics).next_step(slice, cx) {
            self.step(id, cx);
        }
        self.subscriptions.end_dispatch(slice, &self.topics, &mut self.log, cx);
    }

    fn step(&mut self, id: GroupId, cx: &mut Context) {
        if let Some(idle) = self.subscriptions.dispatcher(&self.topics).check_members(id, cx) {
            self.controller().remove_idle(id, idle, cx);
        }
        let Self { log, topics, subscriptions, feeds, refusing, parser, set, .. } = self;
        let mut dispatcher = subscriptions.dispatcher(topics);
        let Some(entry) = dispatcher.begin_step(id, false, cx) else { return };
        let is_pattern = entry.is_pattern();
        let mut has_dead_letters = entry.group().scheduler().has_due_dead_letters();
        if has_dead_letters
            && (entry.source().is_forwarding() || set.broker.has_delivery_lease(cx.now.steady))
        {
            let mut appender = Appender { log, topics, subscriptions, feeds, refusing };
            has_dead_letters = appender.write_dead_letters(id, parser, cx).is_err();
        }
        let _ = subscriptions.dispatcher(topics).end_step(id, has_dead_letters, log, cx);
        if is_pattern {
            self.controller().step_pattern(id, cx);
        }
    }

    pub(crate) fn poll_job(&mut self) -> Option<Job> {
        if self.frozen_by().is_some() {
            return None;
        }
        self.log.poll_job()
    }

    pub(crate) fn complete(&mut self, done: JobResult, cx: &mut Context) {
        if let Some(append) = self.frozen_by() {
            return append.hold_result(done);
        }
        match self.log.complete(done) {
            JobOutcome::None => {}
            JobOutcome::Allocated => self.retry_writes(WaitFor::Room, cx),
            JobOutcome::Synced => {
                cx.stats.syncs.add(1);
                self.release_synced(cx);
                self.log.refuse_if_failed(cx);
                self.retry_writes(WaitFor::Room, cx);
            }
            JobOutcome::Read { token, found } => {
                let reader = self.log.take_reader(token);
                self.on_read(reader, check_read(found, cx), cx)
            }
            JobOutcome::Scanned { token, found } => {
                let mut pager = self.feeds.pager(&mut self.log, &self.topics, &self.mirrors);
                pager.on_scanned(token, check_read(found, cx), cx);
            }
        }
    }

    fn release_synced(&mut self, cx: &mut Context) {
        let Self { log, topics, subscriptions, lites, .. } = self;
        while let Some(action) = log.pop_synced() {
            cx.stats.charge(LOOKUP_WORK);
            match action {
                AfterSync::Answer(to, answer) => cx.answer(to, Ok(answer)),
                // Once the sync setting has changed, a later publish may have been delivered first.
                AfterSync::Deliver(topic, head) | AfterSync::DeliverLite(topic, head)
                    if head < topics.extent(topic).deliverable => {}
                AfterSync::Deliver(topic, head) => {
                    topics.set_deliverable(topic, head);
                    subscriptions.groups_mut().on_deliverable(topic, topics);
                }
                AfterSync::DeliverLite(topic, head) => lites.deliver(topic, head, topics, log, cx),
                AfterSync::BackendRequest(request) => cx.backend_request(*request),
            }
        }
    }

    fn on_read(
        &mut self,
        reader: Reader,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        let Self { log, topics, subscriptions, feeds, lites, mirrors, .. } = self;
        match reader {
            Reader::Group(id, read) => {
                subscriptions.dispatcher(topics).on_read(id, read, found, cx)
            }
            Reader::Feed(request) => {
                feeds.pager(log, topics, mirrors).on_topic_read(
                    request,
                    found,
                    PageSource::Disk,
                    cx,
                );
            }
            Reader::DeadLetters(scan, to) => {
                self.dead_letter_scanner().on_read(scan, to, found, cx)
            }
            Reader::Topic(read, to) => TopicReader { log, topics }.on_read(*read, to, found, cx),
            Reader::Snapshots => self.on_snapshots_read(found, cx),
            Reader::Stale(scan, to) => self.on_stale_read(scan, to, found, cx),
            Reader::Lite(fetch, span) => lites.on_read(*fetch, span, found, topics, log, cx),
        }
    }

    /// Begins a clean stop. The following turns save the progress, and sync and stamp the log.
    pub(crate) fn close(&mut self) {
        if let Some(append) = &mut self.long_append {
            return append.is_last = true;
        }
        self.log.close();
    }

    pub(crate) fn is_closed(&self) -> bool {
        if self.long_append.is_some() {
            return false;
        }
        let (groups, wal) = (self.subscriptions.groups(), self.log.wal());
        let is_saved = groups.unsaved_count() == 0
            && !self.subscriptions.has_work()
            && self.control.is_empty()
            && self.lites.is_saved()
            && !self.writes.has_unprepared()
            && !self.writes.is_waiting_for_room();
        let is_stored = wal.is_closed() && (is_saved || wal.allocation_error().is_some());
        (self.has_failed() || is_stored) && !self.log.has_synced_actions()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.log.has_failed()
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.log.wal().allocation_error() == Some(AppendError::DiskFull)
    }

    pub(crate) fn subject_count(&self) -> usize {
        self.feeds.snapshots().cache().subject_count()
    }

    pub(crate) fn membership_count(&self) -> usize {
        self.subscriptions.membership_count()
    }

    pub(crate) fn subscription_count(&self) -> usize {
        self.subscriptions.count()
    }
}
