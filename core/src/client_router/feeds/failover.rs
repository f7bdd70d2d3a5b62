//! Lets a feed resume on another instance of a cluster, from its offsets in the backend.
//!
//! Instances append a topic's partitions to their logs in different orders, so another instance's
//! cursor is no position in our log. The feed starts early instead. It reads by pages, and drops the
//! events that the cursor covers, until our log has reached the cursor's offsets.

use millrace_wal::StoredEvent;

use crate::backend::TopicOffsets;
use crate::{FeedCursor, LogId, Millis, Topics};

/// A cursor that the log has not reached within this time is taken to be from another backend.
const CATCH_UP_TIMEOUT_MS: u64 = 30_000;

/// One feed's progress in backend offsets.
#[derive(Default)]
pub(super) struct FailoverResume {
    /// The reader needs nothing before these offsets. They may lag, which only repeats events.
    received: TopicOffsets,
    /// The logs that may still return events that the reader has received.
    trailing: Vec<LogId>,
    /// When the feed first reached the head of a trailing log.
    waiting_since: Option<Millis>,
}

impl FailoverResume {
    pub(super) fn new(received: TopicOffsets) -> Self {
        Self { received, ..Self::default() }
    }

    pub(super) fn received(&self) -> &TopicOffsets {
        &self.received
    }

    /// Records that the feed starts in `log` before its cursor.
    pub(super) fn start_early(&mut self, log: LogId) {
        self.trailing.push(log);
    }

    /// Records that a feed without a cursor starts at a log's head.
    pub(super) fn start_at(&mut self, head: &TopicOffsets) {
        self.received.advance_to(head);
    }

    /// Whether the reader is ahead of any of its logs.
    pub(super) fn is_ahead(&self) -> bool {
        !self.trailing.is_empty()
    }

    pub(super) fn is_ahead_of(&self, log: LogId) -> bool {
        self.trailing.contains(&log)
    }

    /// Removes from a page the events that the reader has received from another instance.
    pub(super) fn drop_received(&self, log: LogId, events: &mut Vec<StoredEvent>) {
        if self.is_ahead_of(log) {
            events.retain(|event| !self.received.has_passed(&event.view()));
        }
    }

    /// Completes a feed's cursor with its offsets. `live` has those of the feed's live readers.
    pub(super) fn add_offsets<'a>(
        &self,
        mut cursor: FeedCursor,
        topics: &Topics,
        live: impl Iterator<Item = &'a TopicOffsets>,
    ) -> FeedCursor {
        let mut received = self.received.clone();
        live.for_each(|offsets| received.advance_to(offsets));
        if self.is_ahead() {
            cursor = FeedCursor::without_position(topics.name().key());
        }
        cursor.with_offsets(received.to_text(topics))
    }

    pub(super) fn on_sent(&mut self, events: &[StoredEvent]) {
        events.iter().for_each(|event| self.received.pass(&event.view()));
    }

    /// Records that the reader has all that a log holds. Returns false if the log has trailed the
    /// cursor for too long.
    pub(super) fn on_head(&mut self, log: LogId, head: &TopicOffsets, now: Millis) -> bool {
        let has_caught_up = head.iter().all(|(topic, head)| {
            self.received.of(topic.key()).is_none_or(|received| head.has_reached(received))
        });
        if has_caught_up {
            self.trailing.retain(|other| *other != log);
        }
        self.received.advance_to(head);
        !self.is_ahead_of(log)
            || now < self.waiting_since.get_or_insert(now).after(CATCH_UP_TIMEOUT_MS)
    }
}
