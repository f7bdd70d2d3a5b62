//! The phases of a feed, in the order in which it goes through them.

use crate::feed::FeedPosition;
use crate::{FeedRequest, InitialKind, InitialState, LogId, RequestId, Resync};

pub(super) enum Phase {
    /// The feed waits for each log to report where it starts.
    Opening(Box<Opening>),
    /// The feed sends snapshots and history. With `is_only`, it then ends.
    InitialState {
        initial: InitialState,
        is_only: bool,
    },
    /// The feed sends what followed its cursor or its initial state.
    Recovering,
    Live,
}

pub(super) struct Opening {
    pub(super) request_id: RequestId,
    /// The phase that follows, or why the feed must resync at once.
    pub(super) next: Result<Phase, Resync>,
}

impl Phase {
    /// The first phase of a feed over these logs, and its cursor's position in each, if it has
    /// such positions. With `has_offsets`, a cursor from another instance is usable without them.
    pub(super) fn opening(
        request_id: RequestId,
        request: &FeedRequest,
        logs: &[LogId],
        has_offsets: bool,
    ) -> (Self, Vec<FeedPosition>) {
        let (initial, is_only) = (request.initial, request.initial_only);
        let positions = request.after.as_ref().map(|it| it.positions(&request.topics, logs));
        let next = match positions {
            Some(Err(reason)) if !has_offsets => Err(reason),
            Some(_) => Ok(Self::Recovering),
            None if initial == InitialState::default() => Ok(Self::Live),
            None => Ok(Self::InitialState { initial, is_only }),
        };
        let opening = Self::Opening(Box::new(Opening { request_id, next }));
        (opening, positions.and_then(Result::ok).unwrap_or_default())
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self, Self::Live)
    }

    /// Whether the client asked only for a snapshot. Such a response has no way to start over.
    pub(super) fn is_snapshot_only(&self) -> bool {
        matches!(self, Self::InitialState { is_only: true, .. })
    }

    /// How the events of this phase are labelled, and whether they are part of a snapshot.
    pub(super) fn event_kind(&self) -> (Option<InitialKind>, bool) {
        match self {
            Self::InitialState { initial: InitialState { history: 0, .. }, .. } => {
                (Some(InitialKind::Snapshot), true)
            }
            Self::InitialState { initial, .. } => (Some(InitialKind::History), initial.snapshot),
            Self::Opening(_) | Self::Recovering => (Some(InitialKind::Recovered), false),
            Self::Live => (None, false),
        }
    }
}
