//! What a feed asks for, and what it is sent.

use millrace_wal::{Epoch, Offset, StoredEvent};

use crate::cursor::FeedPosition;
use crate::partition_offsets::TopicOffsets;
use crate::{ApiError, Cursor, FeedCursor, PartitionOffsets, Selection, Topics};

/// What a reader wants.
#[derive(Clone, Debug)]
pub struct FeedRequest {
    /// What to follow.
    pub topics: Topics,
    /// Which of their events.
    pub selection: Selection,
    /// What comes from the caches first.
    pub initial: InitialState,
    /// How exact its copy of the state must be.
    pub state: StateOptions,
    /// Everything after this comes first, instead of the preface.
    pub after: Option<FeedCursor>,
    /// While the reader is behind, it gets only the newest event of each subject.
    pub conflate: bool,
    /// At most one event of each subject in this time. Zero is off.
    pub interval_ms: u32,
    /// A notice after this long with nothing else sent. Zero is off.
    pub heartbeat_ms: u32,
    /// The feed ends after its preface, with a [`FeedNotice::Live`].
    pub initial_only: bool,
}

impl FeedRequest {
    /// Every new event.
    pub fn new(topics: Topics) -> Self {
        Self {
            topics,
            selection: Selection::default(),
            initial: InitialState::default(),
            state: StateOptions::default(),
            after: None,
            conflate: false,
            interval_ms: 0,
            heartbeat_ms: 0,
            initial_only: false,
        }
    }

    /// Whether it may skip events for newer ones.
    pub fn conflates(&self) -> bool {
        self.conflate || self.interval_ms > 0
    }
}

/// What a feed does about subjects that leave the snapshots without an event.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateOptions {
    /// It takes a snapshot from which subjects were evicted.
    pub is_partial: bool,
    /// It starts over when a subject expires.
    pub hears_expiry: bool,
}

/// What a feed gets of each matching subject before new events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InitialState {
    /// Its snapshot.
    pub snapshot: bool,
    /// Up to so many cached events.
    pub history: u32,
}

impl InitialState {
    /// The snapshots alone.
    pub const SNAPSHOT: Self = Self { snapshot: true, history: 0 };
}

/// Why an event comes before the `live` notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitialKind {
    /// It stands for its subject.
    Snapshot,
    /// It is from the cache.
    History,
    /// It came after the cursor, or while the preface was being sent.
    Recovered,
}

/// Events that a feed is sent together, in the order of their log.
#[derive(Clone, Copy, Debug)]
pub struct EventBatch<'a> {
    /// At least one.
    pub events: &'a [StoredEvent],
    /// `None` once the feed is live.
    pub kind: Option<InitialKind>,
    /// Their cursors are then no places in the feed.
    pub is_under_pattern: bool,
    pub(crate) is_in_snapshot: bool,
    pub(crate) unsynced: Option<UnsyncedEpoch>,
    /// What its reader has had from another instance, while that is beyond these events.
    pub(crate) had: Option<&'a TopicOffsets>,
}

/// Says that events were conflated while their log was not synced.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnsyncedEpoch {
    /// Cursors get this instead of their own, so that they do not outlive the run.
    pub(crate) epoch: Epoch,
    /// The topic's newest event, whose cursor needs nothing after it. Zero under a pattern.
    pub(crate) head: Offset,
}

impl EventBatch<'_> {
    /// Replaces `text` with the cursor to send with one of its events.
    pub fn write_cursor(&self, event: &StoredEvent, text: &mut String) {
        text.clear();
        let stored = PartitionOffsets::text_of(event).filter(|_| !self.is_in_snapshot);
        if let Some(had) = self.had.and_then(|had| had.of(event.topic())) {
            let mut partition_offsets =
                stored.and_then(PartitionOffsets::parse).unwrap_or_default();
            partition_offsets.advance_to(had);
            *text = format!("{}.", FeedCursor::placeless(event.topic()));
            return partition_offsets.write(text);
        }
        text.push_str(&self.cursor(event).encode());
        text.extend(stored.into_iter().flat_map(|partition_offsets| [".", partition_offsets]));
    }

    /// The place in this broker's log that that cursor stands for.
    pub fn cursor(&self, event: &StoredEvent) -> Cursor {
        let mut place = FeedPosition::after(event);
        if let Some(unsynced) = self.unsynced.filter(|unsynced| place.offset < unsynced.head) {
            place.mark.epoch = unsynced.epoch;
        }
        let cursor = Cursor::new(event.topic(), place);
        if self.is_in_snapshot { cursor.in_snapshot() } else { cursor }
    }
}

/// Something that a feed is told beside its events.
#[derive(Clone, Debug)]
pub enum FeedNotice {
    /// New events follow, from this place on.
    Live(FeedCursor),
    /// Where a feed under a pattern could resume.
    Position(FeedCursor),
    /// Nothing has been sent for a while.
    Heartbeat(FeedCursor),
    /// The backend is away, or the mirror is behind it. Nothing is current until the next `Live`.
    Stale,
    /// What the reader holds is void. A snapshot follows.
    Resync(Resync),
    /// The feed cannot go on, and is closed.
    Ended(ApiError),
}

/// Why a feed cannot go on from its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resync {
    /// Events after it are no longer held.
    Retention,
    /// The cursor is from another topic or data directory, or relies on events that a crash
    /// may have taken back.
    OtherHistory,
    /// The cursor is from the middle of a snapshot.
    MidSnapshot,
    /// The reader may now see other events than before.
    RightsChanged,
    /// A topic that it follows was deleted.
    TopicDeleted,
    /// The snapshot of a subject that it may hold has expired.
    SubjectExpired,
}

impl Resync {
    /// As clients are told it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Retention => "retention",
            Self::OtherHistory => "other_history",
            Self::MidSnapshot => "mid_snapshot",
            Self::RightsChanged => "rights_changed",
            Self::TopicDeleted => "topic_deleted",
            Self::SubjectExpired => "subject_expired",
        }
    }
}
