//! The owner of one log: its topics, and the groups that consume them.
//!
//! This file decides *when*: a write waits here for room, and its answer for the sync. The files
//! beside it decide *what*.

mod adoption;
mod answers;
mod buckets;
mod catalog;
mod checkpoint;
mod commit;
mod consume;
mod coverage;
mod custody;
mod dedup;
mod dispatch;
mod doze;
mod drops;
mod families;
mod forwarding;
mod interventions;
mod letters;
mod listings;
mod lites;
mod mirror;
mod pages;
mod publish;
mod recovery;
mod retain;
mod rights;
mod subscribe;
mod upkeep;
mod watch;
mod waypoints;

use std::collections::VecDeque;
use std::sync::Arc;

use millrace_wal::{
    Damage, Disk, Done, Job, Log, NoRoom, Offset, OpenError, Outcome, Position, Query, Replayed,
    StoredEvent,
};
use slab::Slab;

use self::answers::Reports;
use self::catalog::{Catalog, TopicId};
use self::custody::Custody;
use self::dedup::Dedup;
use self::drops::Drops;
use self::lites::Lites;
use self::pages::Paging;
use self::recovery::Recovery;
use self::upkeep::Upkeep;
use self::watch::Watchers;
use crate::cache::Cache;
use crate::group::{GroupId, Want};
use crate::message::{Command, Context, LetterScan, LiteFetch, PageRequest, ReturnTo, Write};
use crate::timers::Timers;
use crate::{
    Answer, ApiError, BackendRequest, Broker, Caller, DeliveryId, LogId, Mirroring, Name, Parser,
};

/// One log and everything that is stored in it. Opened before the shards start, then given to one.
pub struct Store {
    id: LogId,
    broker: Arc<Broker>,
    log: Log,
    catalog: Catalog,
    cache: Cache,
    drops: Drops,
    dedup: Option<Dedup>,
    watchers: Watchers,
    lites: Lites,
    /// Writes that wait for room in the log, in the order they came.
    awaiting_room: VecDeque<(Write, ReturnTo)>,
    /// Writes that would make old events needed again, while retention is deciding what is.
    awaiting_trim: Vec<(Write, ReturnTo)>,
    /// Writes of mirrors, which try again at the next upkeep.
    awaiting_upkeep: Vec<(Write, ReturnTo)>,
    /// What happens once the log is synced up to each position, in rising order.
    awaiting_sync: VecDeque<(Position, AfterSync)>,
    /// Reads that went to the disk.
    reads: Slab<Reader>,
    follows: Slab<Paging>,
    timers: Timers<GroupId>,
    reports: Reports,
    upkeep: Upkeep,
    custody: Custody,
    parser: Parser,
}

enum AfterSync {
    Answer(ReturnTo, Answer),
    Deliver(TopicId, Offset),
    DeliverLite(TopicId, Offset),
    BackendRequest(Box<BackendRequest>),
}

/// Who asked for a read.
enum Reader {
    Group(GroupId, Want),
    Feed(PageRequest),
    Letters(Box<LetterScan>, ReturnTo),
    Lite(Box<LiteFetch>, (Offset, Offset)),
    /// It was a group that has since been disbanded or moved.
    Nobody,
}

/// Why a write did not happen.
enum Setback {
    Refused(ApiError),
    AwaitRoom,
    AwaitTrim,
    AwaitUpkeep,
}

impl From<ApiError> for Setback {
    fn from(refusal: ApiError) -> Self {
        Self::Refused(refusal)
    }
}

impl From<NoRoom> for Setback {
    fn from(no_room: NoRoom) -> Self {
        crate::log_errors::for_no_room(no_room).map_or(Self::AwaitRoom, Self::Refused)
    }
}

impl Store {
    /// Recovers a log, which blocks. `random` is where its new epoch comes from.
    pub fn open(
        id: LogId,
        disk: Arc<dyn Disk>,
        broker: &Arc<Broker>,
        random: u32,
    ) -> Result<Self, OpenError> {
        let mut recovery = Recovery::new(
            Catalog::new(id, Arc::clone(broker)),
            Cache::new(broker.config.cache_events_max),
        );
        let mut dedup = Dedup::new(&broker.config);
        let log = Log::open(disk, broker.log_config(), random, |replayed: Replayed<'_>| {
            if let Some(dedup) = &mut dedup {
                dedup.replay(&replayed);
            }
            recovery.replay(replayed);
        })?;
        let (catalog, mut cache, drops) = recovery.finish(log.replayed_from());
        cache.corrections = log.corrections().clone();
        Ok(Self {
            id,
            broker: Arc::clone(broker),
            log,
            catalog,
            cache,
            drops,
            dedup: dedup.map(Dedup::finish_replay),
            watchers: Watchers::default(),
            lites: Lites::default(),
            awaiting_room: VecDeque::new(),
            awaiting_trim: Vec::new(),
            awaiting_upkeep: Vec::new(),
            awaiting_sync: VecDeque::new(),
            reads: Slab::new(),
            follows: Slab::new(),
            timers: Timers::default(),
            reports: Reports::default(),
            upkeep: Upkeep::default(),
            custody: Custody::default(),
            parser: Parser::default(),
        })
    }

    /// Which log it is.
    pub fn id(&self) -> LogId {
        self.id
    }

    /// The topics that it holds.
    pub fn topic_names(&self) -> impl Iterator<Item = &Name> {
        self.catalog.topics.keys()
    }

    pub(crate) fn receive(&mut self, command: Command, cx: &mut Context) {
        if let Some(command) = self.defer(command, cx) {
            self.handle(command, cx);
        }
    }

    fn handle(&mut self, command: Command, cx: &mut Context) {
        match command {
            Command::Resume(command) => self.handle(*command, cx),
            Command::Write(write, to) if self.awaiting_room.is_empty() => self.write(write, to, cx),
            Command::Write(write, to) => self.awaiting_room.push_back((write, to)),
            Command::List(scan, to) => self.list(scan, to, cx),
            Command::GroupQuery(group_query, to) => self.perform(*group_query, to, cx),
            Command::Ack(.., to) | Command::UpdateDelivery { to, .. }
                if !self.takes_settling_from(to, cx) =>
            {
                cx.answer(to, Err(custody::no_mandate()));
            }
            Command::Ack(mut ids, caller, to) => {
                ids.retain(|id| self.may_settle(id, &caller, to, cx));
                let count = self.ack(&ids, cx);
                cx.answer(to, Ok(Answer::Count(count)));
            }
            Command::UpdateDelivery { id, attempt, update, caller, to } => {
                let count = match self.may_settle(&id, &caller, to, cx) {
                    true => self.amend(id, attempt, update, cx),
                    false => Ok(0),
                };
                cx.answer(to, count.map(Answer::Count));
            }
            Command::Answered(client, age_ms) => self.on_report(&client, age_ms, cx),
            Command::Fetch(fetch) => self.fetch(fetch, cx),
            Command::Unfetch(consumer, ids) => self.unfetch(consumer, &ids),
            Command::Detach { client, consumer, hung_up } => {
                self.detach(&client, consumer, hung_up, cx)
            }
            Command::Watch { topics, watcher, feed, after, snapshot_of } => {
                self.watch(&topics, (watcher, feed), after.as_deref(), snapshot_of.as_deref(), cx)
            }
            Command::Unwatch { topics, watcher } => self.watchers.remove(&topics, watcher),
            Command::Stale(topic, is_stale) => self.tell_staleness(topic.as_ref(), is_stale, cx),
            Command::Consumed(shard, events) => self.watchers.credit(shard, events),
            Command::Lite(command) => self.handle_lite(*command, cx),
            Command::Page(request) => self.page(*request, cx),
        }
    }

    fn may_settle(&self, id: &DeliveryId, caller: &Caller, by: ReturnTo, cx: &Context) -> bool {
        caller.name().is_none_or(|user| self.catalog.was_delivered_to(id, user))
            && self.is_adapters_or_not_forwarded(id, by, cx)
    }

    fn write(&mut self, write: Write, to: ReturnTo, cx: &mut Context) {
        let result = match write {
            Write::Publish { topic, events } if self.broker.config.mirroring.is_some() => {
                return self.relay(topic, events, to, cx);
            }
            Write::Publish { ref topic, ref events } => self.publish(topic, events, cx),
            Write::PublishLite(stream, entries) if self.broker.config.mirroring.is_some() => {
                return self.relay(stream.to_shared(), entries, to, cx);
            }
            Write::PublishLite(ref stream, ref entries) => self.publish_lite(stream, entries, cx),
            Write::TakeOwnership(ref adoption) => self.adopt(adoption, cx),
            Write::Subscribe(ref wanted, ref subscriber) if self.is_in_cluster() => {
                self.subscribe_in_cluster(wanted, subscriber, cx)
            }
            Write::Subscribe(ref wanted, ref subscriber) => {
                match wanted.topics.single().filter(|it| self.is_mirrored(it)) {
                    Some(topic) => self.subscribe_to_backend(topic, wanted, subscriber, cx),
                    None => self.subscribe(wanted, subscriber, Vec::new(), cx),
                }
            }
            Write::Unsubscribe { ref client, ref topics, ref caller } => {
                self.unsubscribe(client, topics.as_ref(), caller, cx)
            }
            Write::Limit(ref topic, limit) => self.limit(topic, limit, cx),
            Write::Seek { ref client, ref topics, start } => self.seek(client, topics, start, cx),
            Write::DeleteTopic(ref topic) => self.delete_topic(topic, cx),
            Write::Follow(ref topic) if !self.is_mirrored(topic) => Ok(Answer::Count(0)),
            Write::Follow(ref topic) => {
                self.follow_backend(topic, cx).map(|_| Answer::Count(1)).map_err(Setback::from)
            }
            Write::Mirror(ref haul) => self.append_mirrored(haul, cx),
            Write::ScanLetters(scan) => return self.scan_letters(scan, to, cx),
        };
        let awaits_sync = match write {
            Write::Publish { .. } | Write::PublishLite(..) => self.publishes_await_sync(),
            Write::Mirror(_) => self.broker.config.mirroring == Some(Mirroring::ByAck),
            Write::DeleteTopic(_) => true,
            _ => !self.is_in_cluster(),
        };
        match result {
            Ok(answer) if awaits_sync => self.after_sync(AfterSync::Answer(to, answer), cx),
            Ok(answer) => cx.answer(to, Ok(answer)),
            Err(setback) => self.set_back(write, to, setback, cx),
        }
    }

    fn set_back(&mut self, write: Write, to: ReturnTo, setback: Setback, cx: &mut Context) {
        match setback {
            Setback::Refused(refusal) => cx.answer(to, Err(refusal)),
            Setback::AwaitRoom => self.awaiting_room.push_back((write, to)),
            Setback::AwaitTrim => self.awaiting_trim.push((write, to)),
            Setback::AwaitUpkeep => self.awaiting_upkeep.push((write, to)),
        }
    }

    fn retry(&mut self, writes: impl IntoIterator<Item = (Write, ReturnTo)>, cx: &mut Context) {
        for (write, to) in writes {
            self.handle(Command::Write(write, to), cx);
        }
    }

    fn publishes_await_sync(&self) -> bool {
        self.broker.config.sync_interval_ms.is_none() || self.log.failure().is_some()
    }

    /// The one gate between the log and a promise: does `action` when all that has been appended so
    /// far is on disk.
    fn after_sync(&mut self, action: AfterSync, cx: &mut Context) {
        self.awaiting_sync.push_back((self.log.tail().position, action));
        self.release_synced(cx);
    }

    fn release_synced(&mut self, cx: &mut Context) {
        let synced = self.log.synced();
        while let Some((_, action)) =
            self.awaiting_sync.pop_front_if(|(position, _)| *position <= synced)
        {
            match action {
                AfterSync::Answer(to, answer) => cx.answer(to, Ok(answer)),
                AfterSync::Deliver(topic, offset) => self.catalog.make_deliverable(topic, offset),
                AfterSync::DeliverLite(topic, offset) => self.deliver_lite(topic, offset, cx),
                AfterSync::BackendRequest(backend_request) => cx.backend_request(*backend_request),
            }
        }
        if self.log.failure().is_some() {
            for (_, action) in self.awaiting_sync.drain(..) {
                let (to, is_publish) = match action {
                    AfterSync::Answer(to, answer) => (to, matches!(answer, Answer::Accepted(_))),
                    AfterSync::BackendRequest(backend_request) => match *backend_request {
                        BackendRequest::Produce { publisher, .. } => (publisher.0, true),
                        _ => continue,
                    },
                    AfterSync::Deliver(..) | AfterSync::DeliverLite(..) => continue,
                };
                cx.stats.publishes_failed.add(is_publish.into());
                cx.answer(to, Err(crate::log_errors::storage_failed()));
            }
        }
    }

    /// The events if they are at hand. Otherwise `reader` gets them when the disk has answered.
    fn read(&mut self, query: Query, reader: Reader) -> Option<(Reader, Vec<StoredEvent>)> {
        let Some(events) = self.log.read(query, self.reads.vacant_key() as u64) else {
            self.reads.insert(reader);
            return None;
        };
        Some((reader, events))
    }

    fn on_read(
        &mut self,
        reader: Reader,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        match reader {
            Reader::Group(group, want) => self.on_group_read(group, want, found, cx),
            Reader::Lite(fetch, span) => self.on_lite_read(*fetch, span, found, cx),
            Reader::Nobody => {}
            Reader::Feed(request) => self.on_topic_read(request, found, false, cx),
            Reader::Letters(scan, to) => self.on_letters_read(scan, to, found, cx),
        }
    }

    pub(crate) fn poll_job(&mut self) -> Option<Job> {
        self.log.poll_job()
    }

    pub(crate) fn complete(&mut self, done: Done, cx: &mut Context) {
        match self.log.complete(done) {
            Outcome::None => return,
            Outcome::Read { token, found } => {
                let reader = self.reads.remove(token as usize);
                return self.on_read(reader, checked(found, cx), cx);
            }
            Outcome::Followed { token, found } => {
                let paging = self.follows.remove(token as usize);
                return self.on_followed(paging, checked(found, cx), false, cx);
            }
            Outcome::Synced => {
                cx.stats.syncs.add(1);
                self.release_synced(cx);
            }
            Outcome::Room => {}
        }
        let writes = std::mem::take(&mut self.awaiting_room);
        self.retry(writes, cx);
    }
}

/// Counts and logs damage, and puts it in words for a client.
fn checked<T>(found: Result<T, Damage>, cx: &Context) -> Result<T, ApiError> {
    cx.stats.damaged_reads.add(found.is_err().into());
    found.map_err(|damage| crate::log_errors::damaged(&damage))
}
