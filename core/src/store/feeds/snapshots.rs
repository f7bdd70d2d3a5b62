//! The subject cache of one log, and the record of the snapshots that were dropped from it.
//!
//! Each drop is a record in the log, so it has a position. A reader that is behind a deletion or an
//! expiry which concerns it must start over, whether it is open or comes back with a cursor. An
//! eviction leaves readers right in what they hold, but new snapshots of the topic are incomplete.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wal::record::{self, Record, SnapshotsDropped};
use millrace_wal::{Log, Merge, Offset, Position, StoredEvent};

use crate::cache::{Cache, DropCause};
use crate::feed::FeedPosition;
use crate::message::{Context, Interest, PageCursor, PageRequest};
use crate::store::mirrors::Mirrors;
use crate::store::topics::{TopicCatalog, TopicId, with_prefix_of};
use crate::{ApiError, ErrorCode, LogSet, Name, Resync, Slice, Stats, Step};

/// A reader under a pattern that is behind more drops than this starts over, whatever their topics. Its
/// snapshot counts as incomplete if more incomplete topics than this begin as the pattern does.
const SEARCH_MAX: usize = 4096;
/// The work of matching one topic in such a search.
const MATCH_WORK: usize = 40;

/// A longer watch list counts as incomplete if its topic lacks any subject.
const NAMED_SUBJECTS_MAX: usize = 512;

const CAUSES: [DropCause; 4] =
    [DropCause::Deleted, DropCause::Rebuilt, DropCause::Expired, DropCause::Evicted];

const NO_ROOM: &str = "subjects were dropped from the snapshot for lack of millrace.snapshot.size or \
    of memory, while the topic's policy had snapshot = \"none\", or for a backend's patch that could not be merged";
const NOT_KEPT: &str = "the topic's policy has snapshot = \"none\"";
const TOO_MANY: &str = "too many topics that begin like this pattern have incomplete snapshots";
const BEYOND_LOOK_BACK: &str = "the backend has records from before millrace.backend.lookback";

pub(crate) struct Snapshots {
    cache: Cache,
    /// Each topic's last drop for each cause: its position, and the offset up to which it went.
    last_drops: BTreeMap<(TopicId, DropCause), (Position, Offset)>,
    /// The same drops without the evictions, in the order of the log.
    drops_by_position: BTreeSet<(Position, TopicId, DropCause)>,
    /// Every topic that lacks snapshots, and perhaps others, in the order of their names.
    maybe_incomplete: BTreeMap<Name, TopicId>,
    /// The deleted or rebuilt topics whose snapshots still take room.
    removals: BTreeSet<TopicId>,
}

impl Snapshots {
    pub(crate) fn new(set: &LogSet) -> Self {
        let (last_drops, drops_by_position, maybe_incomplete, removals) = Default::default();
        let cache = Cache::new(set);
        Self { cache, last_drops, drops_by_position, maybe_incomplete, removals }
    }

    pub(crate) fn cache(&self) -> &Cache {
        &self.cache
    }

    pub(crate) fn cache_mut(&mut self) -> &mut Cache {
        &mut self.cache
    }

    /// Takes in a record that was just appended or is being replayed.
    pub(crate) fn apply_dropped(&mut self, topic: TopicId, record: &SnapshotsDropped) {
        let (cause, position) = (DropCause::from_stored(record.cause), Position(record.position));
        let last = self.last_drops.entry((topic, cause)).or_default();
        if cause != DropCause::Evicted {
            self.drops_by_position.remove(&(last.0, topic, cause));
            self.drops_by_position.insert((position, topic, cause));
            self.cache.evicted_mut().remove_topic(topic, Offset(record.through));
        }
        *last = (position, last.1.max(Offset(record.through)));
    }

    /// Makes a replayed drop at once if it can, so that a start holds no more than the run before it.
    pub(crate) fn replay_dropped(
        &mut self,
        topic: TopicId,
        record: &SnapshotsDropped,
        stats: &Stats,
    ) {
        self.apply_dropped(topic, record);
        if self.cache.try_sort() {
            self.drop_again(topic, stats);
        }
    }

    pub(crate) fn restore(&mut self, topic: TopicId, slice: &record::Snapshots) {
        let dropped = CAUSES.map(|cause| self.dropped_through(topic, cause)).into_iter().max();
        let kept = slice.events.iter().filter(|event| Some(Offset(event.offset)) > dropped);
        kept.for_each(|event| self.cache.restore(topic, event));
    }

    fn dropped_through(&self, topic: TopicId, cause: DropCause) -> Offset {
        self.last_drops.get(&(topic, cause)).map_or(Offset(0), |(_, through)| *through)
    }

    fn drop_again(&mut self, topic: TopicId, stats: &Stats) {
        for cause in CAUSES {
            self.drop_all_through(topic, cause, self.dropped_through(topic, cause), stats);
        }
    }

    fn drop_all_through(
        &mut self,
        topic: TopicId,
        cause: DropCause,
        through: Offset,
        stats: &Stats,
    ) {
        while through > Offset(0)
            && self.cache.drop_through(topic, cause, through, Slice::new(stats), stats)
                == Step::More
        {}
    }

    /// Drops again what a replay has brought back.
    pub(crate) fn finish_replay(
        &mut self,
        topics: &TopicCatalog,
        mirrors: &Mirrors,
        wal: &Log,
        stats: &Stats,
    ) {
        self.cache.finish_replay(wal.replayed_from(), wal.corrections());
        for topic in 0..topics.len() {
            self.drop_all_through(topic, DropCause::Deleted, topics.deleted_through(topic), stats);
        }
        for ((topic, cause), (position, through)) in std::mem::take(&mut self.last_drops) {
            // A salvage shortens the log, and no reader could ever pass a position beyond its end.
            let reachable = position.min(wal.tail().position);
            self.last_drops.insert((topic, cause), (reachable, through));
            if self.drops_by_position.remove(&(position, topic, cause)) {
                self.drops_by_position.insert((reachable, topic, cause));
            }
        }
        for topic in Vec::from_iter(self.last_drops.keys().map(|(topic, _)| *topic)) {
            self.drop_again(topic, stats);
        }
        while self.cache.evicted_mut().pop_whole().is_some() {}
        let partial = mirrors.iter_from(0).filter(|(_, mirror)| mirror.is_partial()).map(|it| it.0);
        let ids = self.cache.evicted().topics().chain(partial);
        self.maybe_incomplete = ids.map(|id| (topics.name(id).clone(), id)).collect();
    }

    /// The position of a topic's last deletion.
    pub(crate) fn deleted_at(&self, topic: TopicId) -> Option<Position> {
        self.last_drops.get(&(topic, DropCause::Deleted)).map(|(position, _)| *position)
    }

    /// Forgets all of a topic but what the cache holds. Its tombstone now tells readers of its deletion.
    pub(crate) fn on_topic_removed(&mut self, topic: TopicId, name: &Name) {
        for cause in CAUSES {
            if let Some((position, _)) = self.last_drops.remove(&(topic, cause)) {
                self.drops_by_position.remove(&(position, topic, cause));
            }
        }
        self.cache.evicted_mut().remove_topic(topic, Offset(u64::MAX));
        self.maybe_incomplete.remove(name);
        self.removals.remove(&topic);
    }

    /// A topic's drops, except evictions, whose subjects a checkpoint lists by themselves.
    pub(crate) fn checkpoint_records(
        &self,
        id: TopicId,
        name: &Name,
    ) -> impl Iterator<Item = Record> {
        let all = self.last_drops.range((id, DropCause::Deleted)..=(id, DropCause::Rebuilt));
        all.filter(|((_, cause), _)| *cause != DropCause::Evicted).map(|((_, cause), last)| {
            Record::SnapshotsDropped(drop_record(name, *cause, last.0, last.1))
        })
    }

    /// The offset up to which a topic's events are in no snapshot and no history.
    pub(crate) fn discarded_through(&self, topic: TopicId, topics: &TopicCatalog) -> Offset {
        topics.deleted_through(topic).max(self.dropped_through(topic, DropCause::Rebuilt))
    }

    pub(super) fn begin_removal(&mut self, topic: TopicId) {
        self.removals.insert(topic);
    }

    /// Removes a slice of the deleted and rebuilt topics' snapshots.
    pub(super) fn step_removals(
        &mut self,
        topics: &TopicCatalog,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        while let Some(&topic) = self.removals.first() {
            let through = self.discarded_through(topic, topics);
            if self.cache.drop_through(topic, DropCause::Deleted, through, slice, stats)
                == Step::More
            {
                return Step::More;
            }
            self.removals.pop_first();
        }
        Step::Done
    }

    pub(super) fn mark_maybe_incomplete(&mut self, topic: TopicId, name: &Name) {
        if !self.maybe_incomplete.contains_key(name) {
            self.maybe_incomplete.insert(name.clone(), topic);
        }
    }

    /// Follows a change in what a topic's snapshot lacks, so that a search meets only incomplete topics.
    pub(crate) fn update_mark(&mut self, topic: TopicId, name: &Name, mirrors: &Mirrors) {
        let is_partial = mirrors.get(topic).is_some_and(|mirror| mirror.is_partial());
        match is_partial || self.cache.evicted().lacks(topic, None) {
            true => self.mark_maybe_incomplete(topic, name),
            false => _ = self.maybe_incomplete.remove(name),
        }
    }

    /// Refuses a snapshot that may lack subjects.
    pub(super) fn check_complete(
        &mut self,
        interest: &Interest,
        topics: &TopicCatalog,
        mirrors: &Mirrors,
        cx: &Context,
    ) -> Result<(), ApiError> {
        let (cache, mut complete) = (&self.cache, Vec::new());
        let no_room = if cache.keeps_snapshots() { NO_ROOM } else { NOT_KEPT };
        let why_incomplete =
            |topic, subject| match mirrors.lacks_records(topic, topics, cx.now.unix_ms) {
                true => Some(BEYOND_LOOK_BACK),
                false => cache.evicted().lacks(topic, subject).then_some(no_room),
            };
        let why_refused = |topic| match interest.selection.literal_subjects(NAMED_SUBJECTS_MAX) {
            Some(subjects) => subjects.inspect(|_| cx.stats.charge(MATCH_WORK)).find_map(|it| {
                why_incomplete(topic, Some(it)).filter(|_| !cache.has_snapshot(topic, it))
            }),
            None => why_incomplete(topic, None),
        };
        let reason = match interest.topics.single() {
            Some(_) if !cache.keeps_snapshots() => Some(NOT_KEPT),
            Some(name) => self.maybe_incomplete.get(name).and_then(|id| why_refused(*id)),
            None => {
                let mut candidates = with_prefix_of(&self.maybe_incomplete, &interest.topics);
                let mut searched = 0;
                candidates.find_map(|(name, id)| {
                    cx.stats.charge(2 * MATCH_WORK);
                    if why_incomplete(*id, None).is_none() {
                        complete.push(name.clone());
                        return None;
                    }
                    searched += 1;
                    let reason = why_refused(*id).filter(|_| interest.topics.matches(name.key()));
                    reason.or((searched > SEARCH_MAX).then_some(TOO_MANY))
                })
            }
        };
        complete.iter().for_each(|name| _ = self.maybe_incomplete.remove(name));
        let Some(reason) = reason else { return Ok(()) };
        let message = format!("{reason}; pass partial=true to take what there is");
        Err(ApiError::new(ErrorCode::SnapshotIncomplete, message))
    }

    /// Puts the merged state into a patch, for a page that wants that. Returns whether the event is to be sent.
    pub(super) fn resolve_patch(
        &mut self,
        event: &mut StoredEvent,
        request: &PageRequest,
        topics: &TopicCatalog,
        stats: &Stats,
    ) -> Result<bool, Resync> {
        let PageRequest { interest, page_cursor: PageCursor { initial, .. }, state, .. } = request;
        let wants_state = interest.wants_states() || initial.is_some_and(|it| it.snapshot);
        let is_patch = event.flags().merge != Merge::None;
        if !wants_state || !(is_patch || self.cache.merges()) {
            return Ok(true);
        }
        let Some(topic) = topics.find(event.topic()) else { return Ok(false) };
        if !is_patch {
            let may_hide_deletion = interest.conflates && initial.is_none();
            if let Some(deletion) =
                may_hide_deletion.then(|| self.cache.with_deletion(topic, event)).flatten()
            {
                *event = deletion;
            }
            return Ok(true);
        }
        if let Some(with_state) = self.cache.with_state(topic, event, usize::MAX, stats) {
            *event = with_state;
            return Ok(true);
        }
        match initial {
            Some(initial) => Ok(initial.history > 0),
            None if !interest.conflates => Ok(true),
            // No later event will bring the state that this one has changed.
            None if self.cache.evicted().lacks(topic, Some(event.subject()))
                && !self.cache.has_snapshot(topic, event.subject())
                && !state.is_partial =>
            {
                Err(Resync::Retention)
            }
            None => Ok(false),
        }
    }

    /// Why a reader must start over, if a drop after its position concerns it.
    pub(super) fn find_drop_after(
        &self,
        at: FeedPosition,
        interest: &Interest,
        resyncs_on_expiry: bool,
        topics: &TopicCatalog,
        stats: &Stats,
    ) -> Option<Resync> {
        let position = at.position();
        if let Some(reason) = find_removal_after(at, interest, topics, stats) {
            return Some(reason);
        }
        let first = (Position(position.0 + 1), 0, DropCause::Deleted);
        let mut later = self.drops_by_position.range(first..).inspect(|_| stats.charge(MATCH_WORK));
        later.clone().next()?;
        let subject = literal_subject(interest);
        let reason = |topic, cause| match cause {
            DropCause::Deleted => Some(Resync::TopicDeleted),
            DropCause::Rebuilt => Some(Resync::OtherHistory),
            // A subject that has a snapshot did not expire, or has had an event since.
            _ if subject.is_some_and(|it| self.cache.has_snapshot(topic, it)) => None,
            _ => resyncs_on_expiry.then_some(Resync::SubjectExpired),
        };
        if let Some(name) = interest.topics.single() {
            let topic = topics.find(name.key())?;
            let is_later = |cause: &DropCause| {
                self.last_drops.get(&(topic, *cause)).is_some_and(|(at, _)| *at > position)
            };
            let causes = [DropCause::Deleted, DropCause::Rebuilt, DropCause::Expired].into_iter();
            return causes.filter(is_later).find_map(|cause| reason(topic, cause));
        }
        let is_selected = |topic| interest.topics.matches(topics.name(topic).key());
        let mut searched =
            later.by_ref().take(SEARCH_MAX).filter(|(_, topic, _)| is_selected(*topic));
        let found = searched.find_map(|(_, topic, cause)| reason(*topic, *cause));
        found.or_else(|| later.next().map(|_| Resync::Retention))
    }
}

/// Why a reader must start over, if a topic that it follows may have been removed after its position.
fn find_removal_after(
    at: FeedPosition,
    interest: &Interest,
    topics: &TopicCatalog,
    stats: &Stats,
) -> Option<Resync> {
    let (tombstones, position) = (topics.tombstones(), at.position());
    let is_behind_forgotten = position < tombstones.forgotten().position;
    let (is_deleted, may_be_deleted) = match interest.topics.single() {
        Some(name) => (
            tombstones.get(name).is_some_and(|it| position < it.position),
            is_behind_forgotten
                && (Offset(1)..=topics.deleted_through_of(name)).contains(&at.offset),
        ),
        None => {
            let mut later = tombstones.after(position).inspect(|_| stats.charge(MATCH_WORK));
            (later.any(|name| interest.topics.covers(name)), is_behind_forgotten)
        }
    };
    is_deleted.then_some(Resync::TopicDeleted).or(may_be_deleted.then_some(Resync::Retention))
}

/// The one subject that a feed wants, if it names one.
pub(super) fn literal_subject(interest: &Interest) -> Option<&str> {
    interest.selection.subject.as_ref()?.literal()
}

pub(super) fn drop_record(
    topic: &Name,
    cause: DropCause,
    position: Position,
    through: Offset,
) -> SnapshotsDropped {
    let topic = topic.key().to_string();
    SnapshotsDropped { topic, cause: cause as u8, through: through.0, position: position.0 }
}
