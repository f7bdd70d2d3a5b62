//! How a feed that is behind asks a store for its next events.

use std::sync::Arc;

use millrace_wal::{Position, StoredEvent};

use super::Watcher;
use crate::access::View;
use crate::cursor::FeedPosition;
use crate::event::subject_of;
use crate::feed::UnsyncedEpoch;
use crate::partition_offsets::TopicOffsets;
use crate::{
    ApiError, ConnectionId, EventBatch, FeedId, InitialKind, InitialState, LogId, Resync,
    Selection, StateOptions, Stats, Topics,
};

/// The events that a feed is about.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Interest {
    pub(crate) topics: Topics,
    pub(crate) selection: Selection,
    /// Absent if its reader may see all of that.
    pub(crate) view: Option<View>,
}

impl Interest {
    pub(crate) fn is_everything(&self) -> bool {
        self.selection.is_everything() && self.view.is_none()
    }

    /// Whether it wants an event of its topics whose subject is known to match.
    pub(crate) fn passes(&self, event: &StoredEvent, stats: &Stats) -> bool {
        self.selection.passes_filter(event, stats)
            && self.view.as_ref().is_none_or(|it| it.admits(event))
    }

    /// Whether it wants an event of its topics.
    pub(crate) fn matches(&self, event: &StoredEvent, stats: &Stats) -> bool {
        (self.selection.subject.is_none() || self.selection.matches_subject(subject_of(event)))
            && self.passes(event, stats)
    }

    pub(crate) fn run<'a>(
        &self,
        events: &'a [StoredEvent],
        kind: Option<InitialKind>,
    ) -> EventBatch<'a> {
        EventBatch {
            events,
            kind,
            is_under_pattern: self.topics.single().is_none(),
            is_in_snapshot: false,
            unsynced: None,
            had: None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct PageRequest {
    pub(crate) watcher: Watcher,
    pub(crate) feed: FeedId,
    pub(crate) conn: ConnectionId,
    pub(crate) generation: u32,
    pub(crate) interest: Arc<Interest>,
    pub(crate) conflates: bool,
    pub(crate) state: StateOptions,
    pub(crate) page_cursor: PageCursor,
    pub(crate) bytes_max: usize,
}

/// A feed's way through one log, and how far along it has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PageCursor {
    /// Absent on the way to the head.
    pub(crate) initial: Option<InitialState>,
    /// The last event that it has passed.
    pub(crate) at: FeedPosition,
    /// How far a walk over the cache has come, which may be beyond `at`.
    pub(crate) walked: Position,
    /// Where that walk ends: the head, as its first step found it.
    pub(crate) end: Option<FeedPosition>,
}

impl PageCursor {
    pub(crate) fn of_initial_state(initial: InitialState) -> Self {
        Self { initial: Some(initial), ..Self::default() }
    }

    pub(crate) fn after(at: FeedPosition) -> Self {
        Self { at, walked: at.position(), ..Self::default() }
    }

    pub(crate) fn walk_to(&mut self, position: Position) -> PageEnd {
        self.walked = position;
        let Some(end) = self.end.filter(|end| position >= end.position()) else {
            return PageEnd::Partway;
        };
        self.at = end;
        PageEnd::End
    }
}

#[derive(Debug)]
pub(crate) struct Page {
    /// With its leg moved on.
    pub(crate) request: PageRequest,
    pub(crate) log: LogId,
    pub(crate) found: Result<(Vec<StoredEvent>, PageEnd), PageError>,
    pub(crate) unsynced: Option<UnsyncedEpoch>,
    /// In a cluster, with a page that reaches the head: where that is in the backend.
    pub(crate) head: Option<TopicOffsets>,
}

/// Where a page leaves its feed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageEnd {
    Partway,
    /// At the end of its preface, or of one pass over the newest events.
    End,
    /// Live events follow on from it.
    Head,
}

#[derive(Debug)]
pub(crate) enum PageError {
    Resync(Resync),
    Refused(ApiError),
}
