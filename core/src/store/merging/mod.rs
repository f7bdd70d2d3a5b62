//! Decides what each event of a batch does to its subject's merged state, before any is appended.
//!
//! Nearly always, the lengths alone show that no state gets too large. A batch for which that is not
//! so, or that needs a snapshot from the disk, first goes through [`preparation`].

mod preparation;

use foldhash::HashMap;
use millrace_protocol::patch::{self, Change};
use millrace_wal::{EventAddress, Merge, Offset};

pub(super) use self::preparation::Preparations;
use super::feeds::Snapshots;
use super::topics::{TopicCatalog, TopicId};
use super::write_queue::{WaitFor, WriteError};
use crate::cache::{Base, Cache, MergedState, PATCH_BYTE_WORK};
use crate::{ApiError, ErrorCode, EventBuf, EventRef, LOOKUP_WORK, Name, Parser, Stats};

pub(super) struct Merger<'a> {
    cache: &'a Cache,
    name: &'a Name,
    /// The topic, if it exists, and the offset up to which its events are in no snapshot.
    topic: Option<(TopicId, Offset)>,
    event_bytes_max: usize,
    parser: Parser,
    stats: &'a Stats,
}

/// Why an event cannot simply be merged.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    NoObject,
    UnknownState,
    UnreadState,
}

/// What the earlier events of a batch have made of a subject, where that differs from the cache.
#[derive(Clone, Copy)]
enum Earlier {
    Started,
    Deleted,
    Lost,
}

impl<'a> Merger<'a> {
    /// Returns `None` for a topic that does not merge.
    #[inline]
    pub(super) fn new(
        name: &'a Name,
        snapshots: &'a Snapshots,
        topics: &TopicCatalog,
        stats: &'a Stats,
    ) -> Option<Self> {
        let cache = snapshots.cache();
        (cache.merges() && !name.is_internal() && !name.is_dead_letters()).then(|| Self {
            cache,
            name,
            topic: topics.find(name.key()).map(|id| (id, snapshots.discarded_through(id, topics))),
            event_bytes_max: topics.event_bytes_max(),
            parser: Parser::default(),
            stats,
        })
    }

    fn base(&self, subject: &str) -> Base<'a> {
        self.topic.map_or(Base::Empty, |(id, discarded)| self.cache.base(id, subject, discarded))
    }

    /// Plans a publish. Unless it `is_prepared`, it may have to wait for that.
    pub(super) fn plan<'e>(
        &mut self,
        events: impl Iterator<Item = EventRef<'e>>,
        is_prepared: bool,
    ) -> Result<Vec<Merge>, WriteError> {
        let (mut earlier, mut state_bytes, mut batch_bytes) = (HashMap::default(), 0, 0);
        let mut merges = Vec::with_capacity(events.size_hint().1.unwrap_or(0));
        for event in events {
            batch_bytes += event.json_len;
            let merge = self.plan_one(event, &mut earlier, &mut state_bytes);
            merges.push(merge.map_err(|obstacle| refusal(obstacle, event.subject()))?);
        }
        match is_prepared || state_bytes + batch_bytes <= self.event_bytes_max {
            true => Ok(merges),
            false => Err(WriteError::Wait(WaitFor::Preparation)),
        }
    }

    /// Plans a mirror's batch, of which nothing can be refused. With `lacks_records`, the backend has had
    /// patches that the mirror has not. Returns `None` if some snapshots have to be read first.
    pub(super) fn plan_mirrored(
        &mut self,
        events: &[EventBuf],
        lacks_records: bool,
    ) -> Option<Vec<Merge>> {
        let (mut earlier, mut state_bytes, mut merges) = (HashMap::default(), 0, Vec::new());
        let batch_bytes: usize = events.iter().map(EventBuf::json_len).sum();
        let mut too_large = None;
        for (index, event) in events.iter().map(EventBuf::view).enumerate() {
            let is_first = lacks_records && !earlier.contains_key(event.subject());
            let merge = match self.plan_one(event, &mut earlier, &mut state_bytes) {
                Ok(Merge::Start) if is_first && change_of(event) == Change::Patch => Merge::Lost,
                Ok(merge) => merge,
                Err(Obstacle::NoObject) if event.attribute("emunreadable").is_none() => {
                    Merge::Patch
                }
                Err(Obstacle::NoObject | Obstacle::UnknownState) => Merge::Lost,
                Err(Obstacle::UnreadState) => return None,
            };
            let is_too_large = state_bytes + batch_bytes > self.event_bytes_max
                && too_large.get_or_insert_with(|| self.find_too_large(events)).contains(&index);
            let merge = if is_too_large { Merge::Lost } else { merge };
            if merge == Merge::Lost {
                earlier.insert(event.subject(), Earlier::Lost);
            }
            merges.push(merge);
        }
        Some(merges)
    }

    fn find_too_large(&mut self, events: &[EventBuf]) -> Vec<usize> {
        let subjects = patches_by_subject(events.iter().map(EventBuf::view)).into_iter();
        let too_large = subjects
            .filter(|all| self.check_size(all.iter().map(|index| events[*index].view())).is_err());
        too_large.filter_map(|all| all.last().copied()).collect()
    }

    /// `state_bytes` is raised to the most that the event's state may have.
    #[inline]
    fn plan_one<'e>(
        &mut self,
        event: EventRef<'e>,
        earlier: &mut HashMap<&'e str, Earlier>,
        state_bytes: &mut usize,
    ) -> Result<Merge, Obstacle> {
        self.stats.charge(LOOKUP_WORK);
        let (subject, change) = (event.subject(), change_of(event));
        match change {
            Change::Nothing => return Ok(Merge::None),
            Change::Delete => {
                earlier.insert(subject, Earlier::Deleted);
                return Ok(Merge::None);
            }
            Change::Patch | Change::Replace => {
                _ = event.object(&mut self.parser).ok_or(Obstacle::NoObject)?
            }
        }
        match (change, earlier.get(subject)) {
            (Change::Replace, _) | (_, Some(Earlier::Deleted)) => {}
            (_, Some(Earlier::Started)) => return Ok(Merge::Patch),
            (_, Some(Earlier::Lost)) => return Err(Obstacle::UnknownState),
            (_, None) => match self.base(subject) {
                Base::State(state) => {
                    *state_bytes = state.bytes_max().max(*state_bytes);
                    return Ok(Merge::Patch);
                }
                Base::Unread { .. } => return Err(Obstacle::UnreadState),
                Base::Unknown => return Err(Obstacle::UnknownState),
                Base::Empty => {}
            },
        }
        earlier.insert(subject, Earlier::Started);
        Ok(Merge::Start)
    }

    /// Where a subject's snapshot is, if it has to be read before a patch can be applied.
    fn unread_snapshot(&self, event: EventRef<'_>) -> Option<EventAddress> {
        let Base::Unread { offset, position } = self.base(event.subject()) else { return None };
        (change_of(event) == Change::Patch).then(|| EventAddress {
            topic: self.name.key().clone(),
            offset,
            position,
        })
    }

    /// Refuses some events of one subject if its state would end up larger than an event may be.
    fn check_size<'e>(
        &mut self,
        events: impl Iterator<Item = EventRef<'e>>,
    ) -> Result<(), ApiError> {
        let (mut patches, mut subject, mut attributes_bytes, mut is_anew) =
            (Vec::new(), "", 0, false);
        for event in events {
            self.stats.charge(LOOKUP_WORK + event.json_len / 8);
            if change_of(event) != Change::Patch {
                patches.clear();
                is_anew = true;
            }
            let data =
                event.object(&mut self.parser).filter(|_| change_of(event) != Change::Delete);
            patches.extend_from_slice(data.unwrap_or_default());
            (subject, attributes_bytes) =
                (event.subject(), event.json_len - data.map_or(0, <[u8]>::len));
        }
        let empty = MergedState::new(patch::EMPTY);
        let state = match self.base(subject) {
            Base::State(state) if !is_anew => state,
            _ => &empty,
        };
        let mut bytes = attributes_bytes + state.bytes_max() + patches.len();
        if bytes > self.event_bytes_max && !patches.is_empty() {
            self.stats.charge(PATCH_BYTE_WORK * bytes);
            let mut merged = Vec::new();
            state.write(&patches, &mut merged);
            bytes = attributes_bytes + merged.len();
        }
        if bytes <= self.event_bytes_max || patches.is_empty() {
            return Ok(());
        }
        let message = format!(
            "the merged state of the subject {subject:?} would make an event of {bytes} bytes, and \
             millrace.message.size.max is {}",
            self.event_bytes_max
        );
        Err(ApiError::new(ErrorCode::TooLarge, message))
    }
}

#[inline]
fn change_of(event: EventRef<'_>) -> Change {
    Change::of(|name| event.attribute(name))
}

/// For each subject, the indexes of the events that change its state.
fn patches_by_subject<'e>(events: impl Iterator<Item = EventRef<'e>>) -> Vec<Vec<usize>> {
    let (mut all, mut places) = (Vec::<Vec<_>>::new(), HashMap::default());
    for (index, event) in
        events.enumerate().filter(|(_, event)| change_of(*event) != Change::Nothing)
    {
        let place = *places.entry(event.subject()).or_insert(all.len());
        all.resize_with(all.len().max(place + 1), Vec::new);
        all[place].push(index);
    }
    all
}

fn refusal(obstacle: Obstacle, subject: &str) -> WriteError {
    match obstacle {
        Obstacle::NoObject => no_object().into(),
        Obstacle::UnknownState => {
            let message = format!(
                "the state of the subject {subject:?} has been dropped, so no patch can be applied to it; \
                 publish it whole, with \"emreplace\":true"
            );
            ApiError::new(ErrorCode::SnapshotIncomplete, message).into()
        }
        Obstacle::UnreadState => WriteError::Wait(WaitFor::Preparation),
    }
}

fn no_object() -> ApiError {
    let message = "data must be a JSON object, since the topic's policy has snapshot = \"merge\"";
    ApiError::new(ErrorCode::InvalidEvent, message)
}

/// Refuses an event that a topic which merges would never take.
pub(super) fn check_data(event: EventRef<'_>) -> Result<(), ApiError> {
    let is_patch = matches!(change_of(event), Change::Patch | Change::Replace);
    if is_patch && event.object(&mut Parser::default()).is_none() {
        Err(no_object())
    } else {
        Ok(())
    }
}
