//! What a feed requests, and the events and notices that it is sent.

mod cursor;
mod options;

use std::sync::Arc;

use millrace_wal::{Epoch, Offset, StoredEvent};

pub(crate) use self::cursor::FeedPosition;
pub use self::cursor::{Cursor, FeedCursor};
pub use self::options::{EventOptions, FeedUpdate, FieldNames, ListChange};
use crate::backend::TopicOffsets;
use crate::{Account, ApiError, Name, PartitionOffsets, Selection, SubjectList, Topics};

/// The parameters of a feed.
#[derive(Clone, Debug)]
pub struct FeedRequest {
    /// The topic or pattern to follow.
    pub topics: Topics,
    /// Which of those topics' events to send.
    pub selection: Selection,
    /// What to send from the caches before new events.
    pub initial: InitialState,
    /// How exact the reader's copy of the state must be.
    pub state: StateOptions,
    /// The cursor to resume from. Everything after it is sent first, in place of the initial state.
    pub after: Option<FeedCursor>,
    /// While the reader is behind, it gets only the newest event of each subject.
    pub conflate: bool,
    /// The feed sends at most one event of each subject in this time. Zero turns that off.
    pub interval_ms: u32,
    /// The feed sends a heartbeat after this long with nothing else to send. Zero turns that off.
    pub heartbeat_ms: u32,
    /// The feed ends after its initial state, with a [`FeedNotice::Live`].
    pub initial_only: bool,
    /// How its events are rewritten.
    pub options: EventOptions,
    /// Pays for remembering what a feed with such options was sent. Without it, that has no limit.
    pub account: Option<Account>,
}

impl FeedRequest {
    /// An estimate of the feed's memory, if it shares nothing with another, and reads so many logs.
    pub(crate) fn memory_bytes(&self, logs: usize) -> usize {
        const FEED_BYTES: usize = 500;
        const READER_BYTES: usize = 700;
        let Selection { subject, subjects, filter } = &self.selection;
        let selection_bytes = subject.as_ref().map_or(0, |it| it.memory_bytes())
            + subjects.as_ref().map_or(0, SubjectList::memory_bytes)
            + self.options.fields.as_ref().map_or(0, FieldNames::memory_bytes)
            + filter.as_ref().map_or(0, |it| it.memory_bytes());
        FEED_BYTES + logs * (READER_BYTES + selection_bytes)
    }

    /// Requests every new event of these topics.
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
            options: EventOptions::default(),
            account: None,
        }
    }

    /// Whether the feed may skip events in favour of newer ones.
    pub fn conflates(&self) -> bool {
        self.conflate || self.interval_ms > 0
    }
}

/// How a feed handles subjects that leave the snapshots without an event.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateOptions {
    /// The feed accepts a snapshot from which subjects were evicted.
    pub is_partial: bool,
    /// The feed resyncs when a subject expires.
    pub resyncs_on_expiry: bool,
}

/// What a feed is sent for each matching subject before new events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InitialState {
    /// Whether to send the subject's snapshot.
    pub snapshot: bool,
    /// The most cached events to send.
    pub history: u32,
}

impl InitialState {
    /// Only the snapshots.
    pub const SNAPSHOT: Self = Self { snapshot: true, history: 0 };
}

/// Why an event comes before the `live` notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitialKind {
    /// The event is its subject's snapshot.
    Snapshot,
    /// The event is from its subject's cached history.
    History,
    /// The event was published after the cursor, or while the initial state was being sent.
    Recovered,
}

/// Events that a feed is sent together, in the order of their log.
#[derive(Clone, Copy, Debug)]
pub struct EventBatch<'a> {
    /// The events, of which there is at least one.
    pub events: &'a [StoredEvent],
    /// Why the events come before the `live` notice, or `None` once the feed is live.
    pub kind: Option<InitialKind>,
    /// True for a feed on a pattern, which cannot resume from the cursor of a single event.
    pub is_under_pattern: bool,
    pub(crate) is_in_snapshot: bool,
    pub(crate) unsynced: Option<UnsyncedEpoch>,
    /// What the reader has received from another instance, while that is ahead of these events.
    pub(crate) received: Option<&'a TopicOffsets>,
}

/// Marks events that were conflated while their log was not synced.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnsyncedEpoch {
    /// Cursors get this epoch in place of their own, so that they are void after a restart.
    pub(crate) epoch: Epoch,
    /// The offset of the topic's newest event, whose cursor depends on no later event. It is zero
    /// under a pattern.
    pub(crate) head: Offset,
}

impl EventBatch<'_> {
    /// Replaces `text` with the cursor to send with one of the batch's events.
    pub fn write_cursor(&self, event: &StoredEvent, text: &mut String) {
        text.clear();
        let stored = PartitionOffsets::text_of(&event.view()).filter(|_| !self.is_in_snapshot);
        if let Some(received) = self.received.and_then(|received| received.of(event.topic())) {
            let mut partition_offsets =
                stored.and_then(PartitionOffsets::parse).unwrap_or_default();
            partition_offsets.advance_to(received);
            *text = format!("{}.", FeedCursor::without_position(event.topic()));
            return partition_offsets.write(text);
        }
        text.push_str(&self.cursor(event).encode());
        text.extend(stored.into_iter().flat_map(|partition_offsets| [".", partition_offsets]));
    }

    /// Whether the cursor of one of the batch's events has more than [`Self::cursor`].
    pub fn has_backend_offsets(&self, event: &millrace_wal::Event<'_>) -> bool {
        self.received.is_some() || PartitionOffsets::text_of(event).is_some()
    }

    /// The event's cursor in this broker's log, without any backend offsets.
    pub fn cursor(&self, event: &StoredEvent) -> Cursor {
        let mut position = FeedPosition::after(event);
        if let Some(unsynced) = self.unsynced.filter(|unsynced| position.offset < unsynced.head) {
            position.mark.epoch = unsynced.epoch;
        }
        let cursor = Cursor::new(event.topic(), position);
        if self.is_in_snapshot { cursor.in_snapshot() } else { cursor }
    }
}

/// A message to a feed's reader that is not an event.
#[derive(Clone, Debug)]
pub enum FeedNotice {
    /// New events follow from this cursor on.
    Live(FeedCursor),
    /// The cursor from which a feed on a pattern could resume.
    Position(FeedCursor),
    /// Nothing has been sent for a while.
    Heartbeat(FeedCursor),
    /// The backend is unreachable, or the mirror is behind it. Nothing is current until the next
    /// `Live`.
    Stale,
    /// The reader must discard its state. A snapshot follows.
    Resync(Resync),
    /// On a [demand](crate::Shard::open_demand): a subject or a pattern has its first reader, or has lost its last.
    Demand {
        /// The demand's topic.
        topic: Name,
        /// The subject, written as a pattern.
        subject: Arc<str>,
        /// Whether it has readers now.
        is_wanted: bool,
    },
    /// The feed has failed, and is closed.
    Ended(ApiError),
}

/// Why a feed cannot continue from its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resync {
    /// Retention has removed events after that position.
    Retention,
    /// The cursor is from another topic or data directory, or depends on events that a crash may
    /// have lost.
    OtherHistory,
    /// The cursor is from the middle of a snapshot.
    MidSnapshot,
    /// The reader may now see other events than before.
    RightsChanged,
    /// A topic that the feed follows was deleted.
    TopicDeleted,
    /// The snapshot of a subject that the reader may hold has expired.
    SubjectExpired,
}

impl Resync {
    /// The name of the reason, as it is sent to clients.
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
