//! What a store does differently when a backend is the truth.
//!
//! A publish goes to the backend and not into the log. From a topic's first use, the adapter tails it
//! into a *mirror*, whose events are appended in one batch with the backend's offsets after them, so
//! a crash neither loses nor repeats any. Everything downstream then works as it does without a backend.
//!
//! A subscription that starts further back than the mirror gets a *private* one, which only it reads
//! and which is filled no faster than that. Dead letters are written here, and forwarded.

use std::collections::BTreeMap;

use millrace_wal::record::{self, Record};
use millrace_wal::{NoRoom, Position};
use rand_chacha::rand_core::RngCore;

use super::catalog::{Catalog, TopicId, Tracked};
use super::publish::stored_bytes_max;
use super::subscribe::check_limit;
use super::waypoints::Waypoints;
use super::{AfterSync, Setback, Store};
use crate::backend::MirrorBatch;
use crate::message::{Command, Context, LiteCommand, ReturnTo, Subscriber, Write};
use crate::message::{Deferred, Publisher};
use crate::{
    Answer, ApiError, BackendOffset, BackendRequest, Check, EventBuf, MirrorStep, Mirroring, Mode,
    Name, PartitionOffsets, Start, Subscription, TailFrom, Topics,
};

const PRIVATE_PER_LOG_MAX: usize = 64;
/// So that there is room for the groups of instances that have gone.
const PRIVATE_AFTER_TAKEOVER_MAX: usize = 4 * PRIVATE_PER_LOG_MAX;

/// A private mirror waits while its subscription has this much to do.
const PRIVATE_BACKLOG_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub(super) struct Mirror {
    /// The time from which it has the backend's records. 0 if it has them all.
    pub(super) since_ms: u64,
    pub(super) next: PartitionOffsets,
    pub(super) checks: BTreeMap<u32, Check>,
    pub(super) is_rebuilding: bool,
    /// Where the log was when it began, unless it left out some of the backend's records.
    whole_after: Option<Position>,
    /// The end of a record of it, unless it has only just begun.
    stored_at: Option<Position>,
    /// The backend has said in this run which partitions there are.
    pub(super) is_surveyed: bool,
    pub(super) waypoints: Waypoints,
    /// How many records the backend has beyond it.
    pub(super) lag: u64,
}

impl Mirror {
    /// Whether its snapshots stand for all of the backend's topic, once it has caught up.
    pub(super) fn is_whole(&self) -> bool {
        self.since_ms == 0 || self.whole_after.is_some()
    }

    fn tail_from(&self) -> TailFrom {
        let origin = |(&partition, &offset)| BackendOffset { partition, offset };
        match self.next.0.is_empty() {
            true => TailFrom::Time(self.since_ms),
            false => TailFrom::Records(
                self.next.0.iter().map(origin).collect(),
                self.checks.values().copied().collect(),
            ),
        }
    }
}

impl Catalog {
    pub(super) fn apply_mirrored(&mut self, record: &record::Mirrored) {
        let topic = self.topic(&record.topic);
        let mirror = self.mirror(topic);
        (mirror.since_ms, mirror.whole_after) = (record.since_ms, record.whole_after.map(Position));
        mirror.next.0.extend(record.next.iter().map(|next| (next.partition, next.offset)));
        mirror.stored_at.get_or_insert_default();
    }

    /// Finds a topic's mirror, or begins one.
    fn mirror(&mut self, topic: TopicId) -> &mut Mirror {
        if !self.mirrors.contains_key(&topic) {
            self.mirror_news.push(topic);
            self.private_streams.extend(self.name_of(topic).is_private().then_some(topic));
        }
        self.mirrors.entry(topic).or_default()
    }

    /// Ends a private mirror whose subscription is gone.
    pub(super) fn review_mirror(&mut self, topic: TopicId) {
        if self.topics[topic].groups.is_none() && self.private_streams.remove(&topic) {
            self.mirrors.remove(&topic);
            self.mirror_news.push(topic);
        }
    }

    pub(super) fn mirror_record(&self, topic: TopicId) -> record::Mirrored {
        let Mirror { since_ms, ref next, whole_after, .. } = self.mirrors[&topic];
        record::Mirrored {
            topic: self.name_of(topic).key().to_string(),
            since_ms,
            whole_after: whole_after.map(|position| position.0),
            next: next
                .0
                .iter()
                .map(|(&partition, &offset)| record::Next { partition, offset })
                .collect(),
        }
    }

    /// The groups that read a topic, from its mirror or from a private one.
    pub(super) fn readers_of(&self, topic: &Name) -> impl Iterator<Item = &Tracked> {
        let private = self
            .private_streams
            .iter()
            .copied()
            .filter(|id| *self.name_of(*id).shared() == **topic.key());
        let streams = self.topics.get_index_of(topic).into_iter().chain(private);
        let groups = streams.flat_map(|id| self.topics[id].all_groups());
        groups.map(|id| &*self.groups[id]).filter(|tracked| tracked.seat.is_direct())
    }

    /// The stream through which a client subscribes to a topic, if it does.
    pub(super) fn stream_of(&self, client: &Name, topic: &Name) -> Option<Topics> {
        let seats = &self.clients.get(client)?.memberships;
        let tracked = self.readers_of(topic).find(|tracked| seats.contains_key(&tracked.seat))?;
        Some(tracked.group.topic.clone().into())
    }
}

impl Store {
    pub(super) fn is_mirrored(&self, topic: &Name) -> bool {
        self.broker.config.mirroring.is_some() && !topic.is_dead_letters()
    }

    /// Has the adapter start and end the tails of mirrors that have begun and ended.
    pub(super) fn announce_mirrors(&mut self, cx: &mut Context) {
        for topic in std::mem::take(&mut self.catalog.mirror_news) {
            let stream = self.catalog.name_of(topic).clone();
            let coverage = self.coverage_of(topic, cx.now);
            cx.backend_request(match self.catalog.mirrors.get(&topic) {
                Some(mirror) => BackendRequest::Tail { stream, from: mirror.tail_from(), coverage },
                None => BackendRequest::Untail { stream },
            });
        }
    }

    /// Begins a topic's mirror, unless it has one.
    pub(super) fn follow_backend(
        &mut self,
        name: &Name,
        cx: &mut Context,
    ) -> Result<TopicId, ApiError> {
        if !self.catalog.topics.contains_key(name) {
            self.check_new_topic(name)?;
        }
        let topic = self.catalog.topic(name.key());
        if !self.catalog.mirrors.contains_key(&topic) {
            let look_back_ms = self.look_back_ms();
            let mirror = self.catalog.mirror(topic);
            // A lite topic is read from its oldest entry.
            mirror.since_ms =
                if name.is_lite() { 0 } else { cx.now.unix_ms.saturating_sub(look_back_ms) };
            mirror.whole_after = Some(self.log.tail().position);
            self.announce_mirrors(cx);
        }
        Ok(topic)
    }

    /// As [`Self::follow_backend`], and sees to it that a restart goes on with it.
    fn follow_for_good(
        &mut self,
        name: &Name,
        cx: &mut Context,
    ) -> Result<(TopicId, Position), Setback> {
        let topic = self.follow_backend(name, cx)?;
        if self.catalog.mirrors[&topic].stored_at.is_none() {
            self.log.append_records(&[Record::Mirrored(self.catalog.mirror_record(topic))])?;
        }
        Ok((topic, *self.catalog.mirror(topic).stored_at.get_or_insert(self.log.tail().position)))
    }

    /// Sends what starts or ends a reader by way of the adapter. Returns any other command.
    pub(super) fn defer(&mut self, command: Command, cx: &mut Context) -> Option<Command> {
        let (topics, is_start) = match &command {
            _ if self.broker.config.mirroring.is_none() => return Some(command),
            Command::Watch { topics, .. } => (topics.clone(), true),
            Command::Write(Write::Subscribe(wanted, _), _) => (wanted.topics.clone(), true),
            Command::Write(Write::TakeOwnership(adoption), _) => {
                (adoption.group_config.topics.clone(), true)
            }
            Command::Lite(it) if matches!(**it, LiteCommand::Open(..) | LiteCommand::Fetch(_)) => {
                (it.stream().to_shared().into(), true)
            }
            Command::Unwatch { topics, .. }
            | Command::Write(Write::Unsubscribe { topics: Some(topics), .. }, _) => {
                (topics.clone(), false)
            }
            _ => return Some(command),
        };
        if let Some(topic) = topics.single().filter(|topic| is_start && self.is_mirrored(topic))
            && let Err(refusal) = self.follow_backend(topic, cx)
        {
            // A subscribe is refused by name. A feed waits for the topic, as it would without a backend.
            tracing::warn!(?topic, %refusal, "cannot follow a topic of the backend");
        }
        cx.backend_request(BackendRequest::CatchUp {
            topics,
            deferred: Deferred(self.id, Box::new(command)),
        });
        None
    }

    /// Hands a publish to the adapter, which answers it.
    pub(super) fn relay(
        &mut self,
        topic: Name,
        events: Vec<EventBuf>,
        to: ReturnTo,
        cx: &mut Context,
    ) {
        let mut admit = || {
            if topic.is_dead_letters() {
                return Err(ApiError::parameter(
                    "with a backend, topic must not end in _DLQ: those are the broker's own",
                )
                .into());
            }
            let (id, stored_at) = self.follow_for_good(&topic, cx)?;
            let bytes = events.iter().map(|event| event.json_len as u64).sum();
            self.check_backlogs(id, bytes).inspect_err(|_| cx.stats.backlog_refusals.add(1))?;
            self.catalog.check_rate(id, events.len(), cx)?;
            self.catalog.spend_rate(id, events.len());
            Ok(stored_at)
        };
        match admit() {
            Ok(stored_at) => {
                let backend_request =
                    BackendRequest::Produce { topic, events, publisher: Publisher(to) };
                if stored_at <= self.log.synced() {
                    return cx.backend_request(backend_request);
                }
                // All that wait for the record go the moment it is synced, so no later one passes them.
                let place =
                    self.awaiting_sync.partition_point(|(position, _)| *position <= stored_at);
                self.awaiting_sync.insert(
                    place,
                    (stored_at, AfterSync::BackendRequest(Box::new(backend_request))),
                );
                self.release_synced(cx);
            }
            Err(setback) => self.set_back(Write::Publish { topic, events }, to, setback, cx),
        }
    }

    /// Appends what a tail has brought. It is never refused: while it cannot be stored, the tail waits.
    pub(super) fn append_mirrored(
        &mut self,
        MirrorBatch { stream, step, events, next, checks, skips, before, lag }: &MirrorBatch,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let Some(topic) = self
            .catalog
            .topics
            .get_index_of(stream)
            .filter(|id| self.catalog.mirrors.contains_key(id))
        else {
            return Ok(Answer::Count(0));
        };
        let backlog =
            |id| self.catalog.groups[id].group.backlog_bytes(self.catalog.topics[topic].extent);
        if stream.is_private()
            && self.catalog.topics[topic]
                .all_groups()
                .any(|id| backlog(id) >= PRIVATE_BACKLOG_BYTES)
        {
            return Err(Setback::AwaitUpkeep);
        }
        let mut record = self.catalog.mirror_record(topic);
        record.whole_after.take_if(|_| *skips && record.next.is_empty());
        let is_by_ack = self.broker.config.mirroring == Some(Mirroring::ByAck) && !stream.is_lite();
        let is_empty = !stream.is_private() && self.catalog.topics[topic].extent.head.0 == 0;
        let (is_whole, is_rebuilding) = match *step {
            // A consumer group that has read nothing into this log is already past some records.
            MirrorStep::Advance { is_whole: false } if is_by_ack && is_empty && next.is_empty() => {
                (record.since_ms, record.whole_after) = (cx.now.unix_ms, None);
                (false, false)
            }
            MirrorStep::Advance { is_whole } => (is_whole && !next.is_empty(), false),
            MirrorStep::BeginRebuild { since_ms } => {
                (record.since_ms, record.whole_after) = (since_ms, None);
                (false, true)
            }
            MirrorStep::Rebuild { is_whole, is_last } => (is_whole, !is_last),
        };
        record.since_ms = if is_whole { 0 } else { record.since_ms };
        let has_news =
            !checks.is_empty() || is_rebuilding != self.catalog.mirrors[&topic].is_rebuilding;
        let checked =
            record::Checked { topic: record.topic.clone(), is_rebuilding, checks: checks.clone() };
        record.next = next
            .iter()
            .map(|&BackendOffset { partition, offset }| record::Next { partition, offset })
            .collect();
        let is_carrier = stream.is_lite();
        let bytes_of = |event: &EventBuf| match is_carrier {
            true => stored_bytes_max(&stream.lite(event.subject()), event),
            false => stored_bytes_max(stream, event),
        };
        let bytes = events.iter().map(bytes_of).sum::<usize>();
        let wait = |no_room: NoRoom| match no_room.into() {
            Setback::Refused(_) => Setback::AwaitUpkeep,
            setback => setback,
        };
        let bytes = bytes + record.stored_bytes_max() + checked.stored_bytes_max();
        let mut records = vec![Record::Mirrored(record)];
        records.extend(has_news.then_some(Record::Checked(checked)));
        self.drops.suspect(topic, stream);
        if let MirrorStep::BeginRebuild { .. } = step {
            self.begin_rebuild(topic, records, cx).map_err(wait)?;
            return Ok(Answer::Count(0));
        }
        self.log.reserve(bytes).map_err(wait)?;

        if let Some(before) = before.as_ref().filter(|_| !is_carrier) {
            self.begin_courses(topic, before);
            let (place, whole_from) = (self.head_of(&stream.clone().into()), self.log.whole_from());
            self.catalog.mirror(topic).waypoints.note(place, before, cx.now.steady, whole_from);
        }
        let (entries, events) = events.split_at(if is_carrier { events.len() } else { 0 });
        let lites = self.deal_entries(stream, entries, cx);
        let stored: Vec<_> =
            events.iter().map(|event| self.append(topic, event, None, true, cx)).collect();
        self.log.append_records(&records).expect("the batch reserved room for them");
        let mirror = self.catalog.mirror(topic);
        mirror.stored_at.get_or_insert(self.log.tail().position);
        (mirror.is_surveyed, mirror.lag) = (true, *lag);
        records.into_iter().for_each(|record| self.catalog.apply(record));
        self.announce(topic, stored.iter(), cx);
        lites.into_iter().for_each(|lite| self.announce_lite(lite, cx));
        cx.stats.published.add(if stream.is_private() { 0 } else { stored.len() });
        Ok(Answer::Count(stored.len()))
    }

    /// Subscribes to one topic of the backend, through the stream that its `start` calls for.
    pub(super) fn subscribe_to_backend(
        &mut self,
        topic: &Name,
        wanted: &Subscription,
        subscriber: &Subscriber,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let through = |topics, start| Subscription { topics, start, ..wanted.clone() };
        if let Some(stream) = self.catalog.stream_of(&wanted.client, topic) {
            return self.subscribe(&through(stream, None), subscriber, Vec::new(), cx);
        }
        let mirror = self.follow_for_good(topic, cx)?.0;
        let is_wanted_pool = |it: &&Tracked| {
            wanted.mode == Mode::LoadBalance
                && it.group.is_pool()
                && it.group.definition.name == wanted.group
        };
        let pool = self.catalog.readers_of(topic).find(is_wanted_pool);
        if let Some(pool) = pool.filter(|it| it.group.members().len() > 0 || wanted.start.is_none())
        {
            return self.subscribe(
                &through(pool.group.topic.clone().into(), None),
                subscriber,
                Vec::new(),
                cx,
            );
        }
        let start = self.private_start(&self.catalog.mirrors[&mirror], wanted.start)?;
        // Only within the shared mirror does a subscribe move an empty pool by itself.
        let left = pool.filter(|pool| start.is_some() || pool.group.topic.is_private());
        let mut records = left.map(|pool| self.disbanding(pool)).unwrap_or_default();
        let Some((since_ms, next)) = start else {
            return self.subscribe(wanted, subscriber, records, cx);
        };
        self.check_room_for_private_mirrors(1, false)?;
        let (stream, record) = private_mirror(topic, since_ms, next, cx);
        records.push(record);
        self.subscribe(&through(stream.into(), Some(Start::Earliest)), subscriber, records, cx)
    }

    pub(super) fn check_room_for_private_mirrors(
        &self,
        more: usize,
        is_takeover: bool,
    ) -> Result<(), ApiError> {
        let what =
            "subscriptions in one log that start further back than it holds a backend's topic";
        let max = if is_takeover { PRIVATE_AFTER_TAKEOVER_MAX } else { PRIVATE_PER_LOG_MAX };
        if more == 0 {
            Ok(())
        } else {
            check_limit(self.catalog.private_streams.len() + more, max, what)
        }
    }

    /// Where a private mirror starts, if the shared one will not do.
    fn private_start(
        &self,
        shared: &Mirror,
        start: Option<Start>,
    ) -> Result<Option<(u64, Vec<record::Next>)>, ApiError> {
        let is_known =
            shared.is_surveyed && self.broker.config.mirroring == Some(Mirroring::ByPosition);
        let is_whole =
            is_known && shared.whole_after.is_some_and(|after| after >= self.log.whole_from());
        match start {
            None | Some(Start::Latest) => Ok(None),
            Some(Start::Earliest) => Ok((!is_whole).then_some((0, Vec::new()))),
            Some(Start::Time(unix_ms)) => Ok(Some((unix_ms, Vec::new()))),
            Some(Start::Offset(offset)) if is_known && shared.next.0.len() <= 1 => {
                let partition = shared.next.0.keys().next().copied().unwrap_or(0);
                Ok(Some((0, vec![record::Next { partition, offset: offset.0 }])))
            }
            Some(Start::Offset(_)) => Err(offset_needs_one_partition()),
        }
    }
}

pub(super) fn offset_needs_one_partition() -> ApiError {
    ApiError::parameter(
        "start may be an offset only on a topic that is known to have one partition",
    )
}

/// The name of a new private mirror, and the record that begins it.
pub(super) fn private_mirror(
    topic: &Name,
    since_ms: u64,
    next: Vec<record::Next>,
    cx: &mut Context,
) -> (Name, Record) {
    let stream = topic.private(cx.rng.next_u64());
    let record =
        record::Mirrored { topic: stream.key().to_string(), since_ms, whole_after: None, next };
    (stream, Record::Mirrored(record))
}
