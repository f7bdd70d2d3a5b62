//! The topics of one log that are copies of a backend's.
//!
//! With a backend, a publish goes there and not into the log. From a topic's first use, the adapter
//! tails it into a *mirror*, whose events are appended in one batch with the backend's offsets after
//! them, so a crash neither loses nor repeats any. Everything downstream then works as it does without
//! a backend. Dead letters are the exception: they are written here, and forwarded.
//!
//! A subscription that starts further back than the shared mirror gets a *private* one, which only it
//! reads and which is filled no faster than that. Either kind is stored under an *internal topic*.
//!
//! A shared mirror that has brought no event ends with its last reader, when its topic is removed.

mod coverage;
mod mirror;
mod waypoints;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_wal::Log;
use millrace_wal::record::{self, Record};
use rand_chacha::rand_core::RngCore;

use self::coverage::CoverageState;
use self::mirror::Mirror;
pub(super) use self::mirror::in_only_partition;
use super::subscriptions::{GroupEntry, GroupTable, Subscriptions, check_limit};
use super::topics::{TopicCatalog, TopicId};
use crate::backend::TopicOffsets;
use crate::feed::FeedPosition;
use crate::group::Group;
use crate::message::{Command, Context, Deferred, LiteCommand, Notice, Write};
use crate::{
    ApiError, BackendOffset, BackendRequest, LogId, LogSet, Mirroring, Name, PartitionOffsets,
    Resync, Topics,
};

const PRIVATE_PER_LOG_MAX: usize = 64;
/// The limit is higher for a takeover, so that there is room for the groups of failed instances.
const PRIVATE_AFTER_TAKEOVER_MAX: usize = 4 * PRIVATE_PER_LOG_MAX;

/// How long a carrier stays mirrored after a poll of one of its lite topics, for the next poll.
const POLL_KEEP_MS: u64 = 60_000;

pub(crate) struct Mirrors {
    log: LogId,
    set: Arc<LogSet>,
    mirrors: BTreeMap<TopicId, Mirror>,
    private: BTreeSet<TopicId>,
    /// The mirrors that have begun or ended since the adapter was last notified.
    changed: BTreeSet<Name>,
    /// The shared mirrors that have ended, and whose tails may still have a batch on its way.
    ending: BTreeSet<Name>,
}

impl Mirrors {
    pub(super) fn new(log: LogId, set: Arc<LogSet>) -> Self {
        let (mirrors, private, changed, ending) = Default::default();
        Self { log, set, mirrors, private, changed, ending }
    }

    pub(super) fn reconfigure(&mut self, set: &Arc<LogSet>) {
        self.set = Arc::clone(set);
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.set.config.mirroring.is_some()
    }

    /// Whether the backend holds this topic. Its mirror may not have begun yet.
    pub(super) fn is_mirrored(&self, topic: &Name) -> bool {
        self.is_enabled() && !topic.is_dead_letters()
    }

    pub(super) fn get(&self, topic: TopicId) -> Option<&Mirror> {
        self.mirrors.get(&topic)
    }

    pub(super) fn get_mut(&mut self, topic: TopicId) -> Option<&mut Mirror> {
        self.mirrors.get_mut(&topic)
    }

    pub(super) fn iter_from(&self, from: TopicId) -> impl Iterator<Item = (TopicId, &Mirror)> {
        self.mirrors.range(from..).map(|(id, mirror)| (*id, mirror))
    }

    fn get_or_begin(&mut self, topic: TopicId, topics: &TopicCatalog) -> &mut Mirror {
        self.mirrors.entry(topic).or_insert_with(|| {
            self.changed.insert(topics.name(topic).clone());
            self.private.extend(topics.name(topic).is_private().then_some(topic));
            Mirror::default()
        })
    }

    pub(super) fn apply_mirror_position(
        &mut self,
        topic: TopicId,
        record: &record::MirrorPosition,
        topics: &TopicCatalog,
    ) {
        self.get_or_begin(topic, topics).apply_mirror_position(record);
    }

    /// Ends a topic's mirror if that is private and its subscription is gone.
    pub(super) fn end_if_unused(
        &mut self,
        topic: TopicId,
        topics: &TopicCatalog,
        groups: &GroupTable,
    ) {
        if self.private.contains(&topic) && groups.ids_on(topic).next().is_none() {
            self.end(topic, topics);
        }
    }

    pub(super) fn end(&mut self, topic: TopicId, topics: &TopicCatalog) {
        self.private.remove(&topic);
        if self.mirrors.remove(&topic).is_some() {
            self.changed.insert(topics.name(topic).clone());
        }
    }

    /// Keeps a topic's mirror for the rest of this run, even if it stays empty.
    pub(super) fn pin(&mut self, topic: &Name, topics: &TopicCatalog) {
        if let Some(mirror) = topics.find(topic.key()).and_then(|id| self.get_mut(id)) {
            mirror.uses.is_pinned = true;
        }
    }

    /// Refuses a batch from the tail of a mirror that has ended. A new mirror of the topic reads the same
    /// records again, and a backend that keeps the position must not count them as read.
    pub(super) fn check_batch(&self, internal_topic: &Name) -> Result<(), ApiError> {
        match self.ending.contains(internal_topic) {
            true => Err(ApiError::parameter(format!("the mirror of {internal_topic:?} has ended"))),
            false => Ok(()),
        }
    }

    /// Begins a topic's mirror, unless it has one. A new topic counts against `user`.
    pub(super) fn follow_for(
        &mut self,
        name: &Name,
        user: Option<&Name>,
        topics: &mut TopicCatalog,
        subscriptions: &mut Subscriptions,
        wal: &Log,
        cx: &mut Context,
    ) -> Result<(TopicId, &mut Mirror), ApiError> {
        let topic = topics.admit(name, user, subscriptions)?;
        if !self.mirrors.contains_key(&topic) {
            let look_back_ms = coverage::look_back_ms(&self.set.config);
            // A lite topic is read from its oldest entry.
            let since_ms =
                if name.is_lite() { 0 } else { cx.now.unix_ms.saturating_sub(look_back_ms) };
            self.get_or_begin(topic, topics).begin(since_ms, wal.tail().position);
            self.announce_changes(topics, cx);
        }
        Ok((topic, self.get_or_begin(topic, topics)))
    }

    /// The same, where a new topic has no owner.
    pub(super) fn follow(
        &mut self,
        name: &Name,
        topics: &mut TopicCatalog,
        subscriptions: &mut Subscriptions,
        wal: &Log,
        cx: &mut Context,
    ) -> Result<(TopicId, &mut Mirror), ApiError> {
        self.follow_for(name, None, topics, subscriptions, wal, cx)
    }

    /// Has the adapter start and stop the tails of the mirrors that have begun and ended.
    pub(super) fn announce_changes(&mut self, topics: &TopicCatalog, cx: &mut Context) {
        let config = &self.set.config;
        let can_read_twice = config.mirroring == Some(Mirroring::ByPosition);
        for internal_topic in std::mem::take(&mut self.changed) {
            let topic = topics.find(internal_topic.key());
            let Some(mirror) = topic.and_then(|topic| self.mirrors.get(&topic)) else {
                cx.backend_request(BackendRequest::Untail {
                    internal_topic: internal_topic.clone(),
                });
                if !internal_topic.is_private() {
                    // This comes back after the tail's last batch, and ends the notice that it is stale.
                    let last = Command::Stale(Some(internal_topic.clone()), false);
                    let (topics, deferred) =
                        (internal_topic.clone().into(), Deferred(self.log, last.into()));
                    cx.backend_request(BackendRequest::CatchUp { topics, deferred });
                    self.ending.insert(internal_topic);
                }
                continue;
            };
            let coverage = (can_read_twice && has_snapshots(&internal_topic))
                .then(|| mirror.coverage().for_adapter(config, cx.now.unix_ms));
            cx.backend_request(BackendRequest::Tail {
                internal_topic,
                from: mirror.tail_from(),
                coverage,
            });
        }
    }

    /// Notifies every shard that a mirror, or without a topic every one, is stale or current again.
    pub(super) fn announce_staleness(
        &self,
        topic: Option<&Name>,
        is_stale: bool,
        cx: &mut Context,
    ) {
        if self.is_enabled() {
            for shard in cx.placement.client_shards() {
                cx.notify(shard, Notice::Stale { log: self.log, topic: topic.cloned(), is_stale });
            }
        }
    }

    /// Sends a command that starts or stops a reader by way of the adapter, which hands it back when
    /// the mirror has caught up. Returns any other command.
    pub(super) fn defer(
        &mut self,
        command: Command,
        topics: &mut TopicCatalog,
        subscriptions: &mut Subscriptions,
        wal: &Log,
        cx: &mut Context,
    ) -> Option<Command> {
        let Some((followed, is_start)) = followed_by(&command) else { return Some(command) };
        if let Some(topic) = followed.single().filter(|topic| is_start && self.is_mirrored(topic)) {
            let user = match &command {
                Command::Write(Write::Subscribe(_, subscriber), _) => subscriber.caller.name(),
                Command::Watch { caller, .. } => caller.name(),
                _ => None,
            };
            match self.follow_for(topic, user, topics, subscriptions, wal, cx) {
                Ok((_, mirror)) => {
                    mirror.uses.deferred += 1;
                    if let Command::Lite(lite) = &command {
                        let ends_at = match &**lite {
                            LiteCommand::Fetch(fetch) => fetch.deadline,
                            _ => cx.now.steady,
                        };
                        mirror.uses.polled_until =
                            ends_at.after(POLL_KEEP_MS).max(mirror.uses.polled_until);
                    }
                }
                // A subscribe gets this error when it comes back. A feed waits for the topic, as it
                // would without a backend.
                Err(error) => {
                    tracing::warn!(?topic, %error, "cannot follow a topic of the backend")
                }
            }
        }
        let deferred = Deferred(self.log, Box::new(command));
        cx.backend_request(BackendRequest::CatchUp { topics: followed, deferred });
        None
    }

    /// Notes how a command that the adapter has handed back changes the uses of its mirror.
    pub(super) fn on_resumed(&mut self, command: &Command, topics: &mut TopicCatalog) {
        if let Command::Stale(Some(ended), _) = command {
            self.ending.remove(ended);
        }
        let Some((followed, is_start)) = followed_by(command) else { return };
        let topic = followed.single().and_then(|topic| topics.find(topic.key()));
        let Some((topic, mirror)) = topic.and_then(|id| Some((id, self.get_mut(id)?))) else {
            return;
        };
        let uses = &mut mirror.uses;
        uses.deferred = uses.deferred.saturating_sub(is_start.into());
        if let Command::Watch { watcher, .. } | Command::Unwatch { watcher, .. } = command {
            uses.watchers.retain(|other| other != watcher);
            uses.watchers.extend(is_start.then_some(*watcher));
        }
        topics.mark_maybe_unused(topic);
    }

    pub(super) fn check_room_for_private(
        &self,
        more: usize,
        is_takeover: bool,
    ) -> Result<(), ApiError> {
        let what =
            "subscriptions in one log that start further back than it holds a backend's topic";
        let max = if is_takeover { PRIVATE_AFTER_TAKEOVER_MAX } else { PRIVATE_PER_LOG_MAX };
        if more == 0 { Ok(()) } else { check_limit(self.private.len() + more, max, what) }
    }

    /// The groups that subscribe to a topic directly, through its shared mirror or a private one.
    pub(super) fn readers_of<'a>(
        &self,
        topic: &Name,
        topics: &TopicCatalog,
        groups: &'a GroupTable,
    ) -> impl Iterator<Item = &'a GroupEntry> {
        let private = self.private.iter().copied();
        let private = private.filter(|id| *topics.name(*id).shared() == **topic.key());
        let internal_topics = topics.find(topic.key()).into_iter().chain(private);
        internal_topics.flat_map(|id| groups.direct_of(id)).filter(|entry| entry.is_stored())
    }

    pub(super) fn find_queue_group<'a>(
        &self,
        topic: &Name,
        name: &str,
        topics: &TopicCatalog,
        groups: &'a GroupTable,
    ) -> Option<&'a Group> {
        let mut readers = self.readers_of(topic, topics, groups).map(GroupEntry::group);
        readers.find(|group| group.is_queue_group() && group.definition().name == name)
    }

    /// The internal topic through which a client subscribes to a topic, if it does.
    pub(super) fn internal_topic_of(
        &self,
        client: &Name,
        topic: &Name,
        topics: &TopicCatalog,
        subscriptions: &Subscriptions,
    ) -> Option<Topics> {
        let client = subscriptions.clients().get(client)?;
        let mut readers = self.readers_of(topic, topics, subscriptions.groups());
        let entry = readers.find(|entry| {
            client.subscription_to(entry.source().topic) == Some(entry.group().id())
        })?;
        Some(entry.group().topic().clone().into())
    }

    /// Whether a topic's mirror has left out records that would still be in its snapshots.
    pub(super) fn lacks_records(&self, topic: TopicId, topics: &TopicCatalog, now_ms: u64) -> bool {
        self.get(topic).is_some_and(|it| it.coverage().lacks_records(&self.set.config, now_ms))
            && has_snapshots(topics.name(topic))
    }

    /// The shared mirrors of the topics that `selected` covers.
    pub(super) fn selected_by<'a>(
        &self,
        selected: &Topics,
        topics: &'a TopicCatalog,
    ) -> impl Iterator<Item = (TopicId, &'a Name)> {
        let ids = match selected.single() {
            Some(topic) => topics.find(topic.key()).map_or(0..0, |id| id..id + 1),
            None => 0..TopicId::MAX,
        };
        let mirrors = self.mirrors.range(ids).map(|(id, _)| (*id, topics.name(*id)));
        mirrors.filter(|(_, name)| !name.is_internal() && selected.covers(name))
    }

    /// The positions in a mirror whose backend offsets are known, from the oldest to its head.
    pub(super) fn waypoints<'a>(
        &'a self,
        topic: TopicId,
        topics: &TopicCatalog,
        wal: &Log,
    ) -> impl DoubleEndedIterator<Item = (FeedPosition, &'a PartitionOffsets)> + use<'a> {
        let head = FeedPosition { offset: topics.extent(topic).head, mark: wal.tail() };
        let retention_floor = wal.retention_floor();
        self.get(topic).into_iter().flat_map(move |mirror| mirror.waypoints(head, retention_floor))
    }

    /// The latest waypoint that is followed by every record beyond `offsets`.
    pub(super) fn waypoint_before(
        &self,
        topic: TopicId,
        offsets: &PartitionOffsets,
        topics: &TopicCatalog,
        wal: &Log,
    ) -> Option<(FeedPosition, &PartitionOffsets)> {
        self.waypoints(topic, topics, wal).rfind(|(_, there)| offsets.has_reached(there))
    }

    /// In a cluster, where the heads of some topics are in the backend.
    pub(super) fn head_offsets(
        &self,
        selected: &Topics,
        topics: &TopicCatalog,
    ) -> Option<TopicOffsets> {
        self.set.config.instance_id?;
        let mut offsets = TopicOffsets::default();
        for (id, name) in self.selected_by(selected, topics) {
            offsets.change(name.key(), |it| it.clone_from(self.mirrors[&id].next()));
        }
        Some(offsets)
    }

    /// A position from which a feed gets every record beyond `offsets`.
    pub(super) fn position_before(
        &self,
        selected: &Topics,
        offsets: &TopicOffsets,
        topics: &TopicCatalog,
        wal: &Log,
        cx: &Context,
    ) -> Result<FeedPosition, Resync> {
        let mut own = offsets.iter().filter(|(topic, _)| cx.placement.log_of(topic) == self.log);
        let is_known = |topic: &Name| {
            topics.find(topic.key()).and_then(|id| self.get(id)).is_some_and(Mirror::has_had_batch)
        };
        if selected.name().is_dead_letters() || !own.all(|(topic, _)| is_known(topic)) {
            return Err(Resync::OtherHistory);
        }
        let (mut earliest, unread) = (topics.feed_head(selected, wal), PartitionOffsets::default());
        for (id, name) in self.selected_by(selected, topics) {
            let read = offsets.of(name.key()).unwrap_or(&unread);
            let (found, _) =
                self.waypoint_before(id, read, topics, wal).ok_or(Resync::Retention)?;
            if found.position() < earliest.position() {
                earliest = match selected.single() {
                    Some(_) => found,
                    None => FeedPosition { mark: found.mark, ..earliest },
                };
            }
        }
        Ok(earliest)
    }
}

/// The topics of a command that starts or stops a reader, and whether it starts one.
fn followed_by(command: &Command) -> Option<(Topics, bool)> {
    Some(match command {
        Command::Watch { topics, .. } => (topics.clone(), true),
        Command::Write(Write::Subscribe(wanted, _), _) => (wanted.topics.clone(), true),
        Command::Write(Write::TakeOwnership(it), _) => (it.group_config.topics.clone(), true),
        Command::Lite(it) if matches!(**it, LiteCommand::Open(..) | LiteCommand::Fetch(_)) => {
            (it.internal_topic().to_shared().into(), true)
        }
        // The publisher's last events must be among the snapshots that are marked.
        Command::Write(Write::MarkStale(scan), _) if scan.cursor.is_none() => {
            (scan.topic.clone().into(), false)
        }
        Command::Unwatch { topics, .. }
        | Command::Write(Write::Unsubscribe { topics: Some(topics), .. }, _) => {
            (topics.clone(), false)
        }
        _ => return None,
    })
}

fn has_snapshots(internal_topic: &Name) -> bool {
    !internal_topic.is_private() && !internal_topic.is_lite()
}

/// The name of a new private mirror, and the record that begins it.
pub(super) fn new_private_mirror(
    topic: &Name,
    since_ms: u64,
    next: impl IntoIterator<Item = BackendOffset>,
    cx: &mut Context,
) -> (Name, Record) {
    let internal_topic = topic.private(cx.rng.next_u64());
    let coverage = CoverageState { since_ms, ..CoverageState::default() };
    let record = mirror::offsets_record(&internal_topic, coverage, next.into_iter());
    (internal_topic, Record::MirrorPosition(record))
}
