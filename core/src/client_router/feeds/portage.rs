//! What lets a feed go on at another instance of a cluster: its place in the backend.
//!
//! Instances put a topic's partitions into their logs in different orders, so another's cursor is no
//! place in ours. The feed starts early instead, and reads by pages, from which it drops what the
//! cursor has passed, until our log has passed that too.

use millrace_wal::StoredEvent;

use crate::partition_offsets::TopicOffsets;
use crate::{LogId, Millis};

/// A cursor that the log has not reached by then is not one of this backend.
const OVERTAKE_MS: u64 = 30_000;

pub(super) struct Portage {
    /// The reader needs nothing before these. They may lag, which would only repeat events.
    pub(super) had: TopicOffsets,
    /// The logs that may still bring what it has had.
    trailing: Vec<LogId>,
    /// When such a log was first found to have nothing more.
    waits_since: Option<Millis>,
}

impl Portage {
    pub(super) fn new(had: TopicOffsets) -> Self {
        Self { had, trailing: Vec::new(), waits_since: None }
    }

    pub(super) fn start_early(&mut self, log: LogId) {
        self.trailing.push(log);
    }

    pub(super) fn is_ahead(&self) -> bool {
        !self.trailing.is_empty()
    }

    pub(super) fn is_ahead_of(&self, log: LogId) -> bool {
        self.trailing.contains(&log)
    }

    pub(super) fn sift(&self, log: LogId, events: &mut Vec<StoredEvent>) {
        if self.is_ahead_of(log) {
            events.retain(|event| !self.had.has_passed(event));
        }
    }

    /// Notes that the reader has had all that a log holds. Returns false if it is time to give up.
    pub(super) fn page_end(&mut self, log: LogId, head: &TopicOffsets, now: Millis) -> bool {
        let is_overtaken = |(topic, head): (&crate::Name, &crate::PartitionOffsets)| {
            self.had.of(topic.key()).is_none_or(|had| head.has_reached(had))
        };
        if head.iter().all(is_overtaken) {
            self.trailing.retain(|other| *other != log);
        }
        self.had.advance_to(head);
        !self.is_ahead_of(log) || now < self.waits_since.get_or_insert(now).after(OVERTAKE_MS)
    }
}
