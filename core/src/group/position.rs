//! How far a topic reaches, and how far a group has read it.

use millrace_wal::Offset;
use millrace_wal::record::Progress;

use crate::ids::GroupId;

/// All that there is to a group with no unsettled events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReadPosition {
    /// The first event that the group has not read.
    pub(crate) next: Offset,
    /// The JSON bytes of the topic below `next`.
    pub(crate) taken_bytes: u64,
    pub(crate) lookahead: Lookahead,
}

/// What a group knows of its next event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Lookahead {
    /// It has not looked at the event.
    #[default]
    None,
    /// It has to look at the event, since `taken_bytes` may be too high until it does.
    Due,
    /// It wants the event, which waits in the log for a fetch.
    Wanted,
}

impl ReadPosition {
    /// The position that a progress record gives, without its unsettled events.
    pub(crate) fn of(progress: &Progress, topic: Extent) -> Self {
        let (next, taken_bytes) = (Offset(progress.next), progress.taken_bytes);
        let is_estimate = next <= topic.head && taken_bytes >= topic.bytes;
        Self {
            next,
            taken_bytes,
            lookahead: if is_estimate { Lookahead::Due } else { Lookahead::None },
        }
    }

    /// The position before an event. Unless that is the topic's next, it is not known
    /// how many bytes lie before it.
    pub(crate) fn before(first: Offset, topic: Extent) -> Self {
        let next = first.min(topic.head.next());
        let lookahead = if next <= topic.head { Lookahead::Due } else { Lookahead::None };
        Self { next, taken_bytes: topic.bytes, lookahead }
    }

    /// The start of a topic.
    pub(crate) const START: Self =
        Self { next: Offset(1), taken_bytes: 0, lookahead: Lookahead::None };

    pub(crate) fn progress(self, group: GroupId) -> Progress {
        Progress {
            group: group.0,
            next: self.next.0,
            taken_bytes: self.taken_bytes,
            unsettled: Vec::new(),
        }
    }
}

/// The end of a topic, in offsets and in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    /// The newest event.
    pub(crate) head: Offset,
    /// The newest event that subscribers may see: one that is synced, unless nothing waits for syncs.
    pub(crate) deliverable: Offset,
    /// The JSON bytes up to `head`.
    pub(crate) bytes: u64,
}
