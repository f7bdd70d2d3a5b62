//! The messages with which a feed that is behind reads its next page of events from a store.

use std::sync::Arc;

use millrace_wal::{Position, StoredEvent};

use super::Watcher;
use crate::access::View;
use crate::backend::TopicOffsets;
use crate::feed::{FeedPosition, UnsyncedEpoch};
use crate::filter::FilterCost;
use crate::{
    ApiError, ConnectionId, EventBatch, EventOptions, FeedId, Filter, InitialKind, InitialState,
    LogId, Resync, Selection, StateOptions, Stats, Topics,
};

/// The events that a feed wants and may see.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Interest {
    pub(crate) topics: Topics,
    pub(crate) selection: Selection,
    /// `None` if the reader may see everything that it selects.
    pub(crate) view: Option<View>,
    pub(crate) conflates: bool,
    pub(crate) options: EventOptions,
    /// Whether its channel is one that is sent merged states.
    pub(crate) wants_live_states: bool,
}

impl Interest {
    /// Whether it wants every event, just as it is.
    pub(crate) fn is_everything(&self) -> bool {
        self.selection.is_everything()
            && self.view.is_none()
            && !self.conflates
            && !self.options.rewrites()
    }

    /// Whether it wants merged states in place of patches.
    pub(crate) fn wants_states(&self) -> bool {
        self.conflates || self.options.delta
    }

    /// `None` without a filter.
    pub(crate) fn filter_cost(&self) -> Option<FilterCost> {
        self.selection.filter.as_ref().map(Filter::cost)
    }

    /// Applies the filter and the view to an event whose topic and subject are known to match.
    pub(crate) fn passes(&self, event: &StoredEvent, stats: &Stats) -> bool {
        self.selection.passes_filter(&event.view(), stats)
            && self.view.as_ref().is_none_or(|it| it.allows_event(&event.view()))
    }

    /// Applies the subject, the filter and the view to an event whose topic is known to match.
    pub(crate) fn matches(&self, event: &StoredEvent, stats: &Stats) -> bool {
        (!self.selection.names_subjects() || self.selection.matches_subject(event.subject()))
            && self.passes(event, stats)
    }

    pub(crate) fn batch<'a>(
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
            received: None,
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
    pub(crate) state: StateOptions,
    /// Otherwise only a resync brings a snapshot, and topics that keep none are simply left out of it.
    pub(crate) asks_for_snapshot: bool,
    pub(crate) page_cursor: PageCursor,
    pub(crate) bytes_max: usize,
}

/// A feed's progress while it reads one log by pages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PageCursor {
    /// The initial state that is being read, or `None` while the feed catches up to the head.
    pub(crate) initial: Option<InitialState>,
    /// The position of the last event that was read or skipped.
    pub(crate) at: FeedPosition,
    /// How far a walk over the cache has come, which may be beyond `at`.
    pub(crate) walked: Position,
    /// Where that walk ends, which is the head at the time of its first step.
    pub(crate) end: Option<FeedPosition>,
    /// Whether that walk may have left a subject for a later one, and so ends within a batch.
    pub(crate) is_uneven: bool,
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
    /// The request, with its page cursor advanced past this page.
    pub(crate) request: PageRequest,
    pub(crate) log: LogId,
    pub(crate) found: Result<(Vec<StoredEvent>, PageEnd), PageError>,
    /// For a feed that marks batches and gets every event, where the batches that the page went through end.
    pub(crate) batch_ends: Vec<Position>,
    pub(crate) unsynced: Option<UnsyncedEpoch>,
    /// In a cluster, for a page that reaches the head, the backend offsets of the head.
    pub(crate) head: Option<TopicOffsets>,
}

/// Where a page ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageEnd {
    /// More pages follow.
    Partway,
    /// At the end of the initial state, or of one conflating pass over the newest events.
    End,
    /// At the head of the log, from where live events follow.
    Head,
}

#[derive(Debug)]
pub(crate) enum PageError {
    Resync(Resync),
    Refused(ApiError),
}
