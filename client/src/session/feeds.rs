//! How far a feed has come, so that the next connection goes on with no gap and no repeat.
//!
//! On one topic, each event has a cursor. Under a pattern only notices do, so the broker repeats the
//! events since the last one, and those are known again by their offsets.

use foldhash::HashMap;
use millrace_protocol::native::{Cursor, Decoded, Head, Place};

use super::commands::Notice;
use super::states::States;
use crate::{FeedNotice, FeedOptions, FeedUpdate};

/// With more topics than this, their offsets are dropped whenever a cursor has made them needless.
const KEPT_TOPICS_MAX: usize = 100_000;

pub(super) struct Feed {
    /// `after` is the last cursor that came as text.
    options: FeedOptions,
    /// A later cursor than that.
    cursor_bytes: Option<[u8; 24]>,
    pub(super) head: Head,
    /// Whether the program holds events from before the first cursor.
    is_partial: bool,
    /// Whether the snapshots of added subjects are under way, which no cursor can resume.
    is_adding: bool,
    /// Whether events may come that an earlier connection has brought.
    is_resuming: bool,
    is_stale: bool,
    /// Under a pattern, the last offset in each partition of each topic.
    offsets: HashMap<Box<str>, Vec<(Option<u32>, u64)>>,
    pub(super) states: Option<Box<States>>,
    /// About how much the watch list adds to the command that opens the feed.
    list_bytes: usize,
}

/// The most that an entry of a watch list takes in JSON.
pub(super) fn entry_bytes(entry: &String) -> usize {
    serde_json::to_string(entry).map_or(0, |json| json.len() + 1)
}

impl Feed {
    pub(super) fn new(options: FeedOptions) -> Self {
        let (cursor_bytes, head, is_partial, is_resuming, is_stale, offsets) = Default::default();
        let (states, list_bytes) = (
            options.delta.then(Box::default),
            options.subjects.iter().flatten().map(entry_bytes).sum(),
        );
        Self {
            options,
            cursor_bytes,
            head,
            is_partial,
            is_adding: false,
            is_resuming,
            is_stale,
            offsets,
            states,
            list_bytes,
        }
    }

    /// What the watch list would take in JSON after an update.
    pub(super) fn list_bytes_after(&self, update: &FeedUpdate) -> usize {
        let bytes = |entries: &[String], is_listed| {
            let is_chosen = |entry: &&String| {
                self.options
                    .subjects
                    .as_ref()
                    .is_some_and(|list| list.contains(*entry) == is_listed)
            };
            entries.iter().filter(is_chosen).map(entry_bytes).sum::<usize>()
        };
        (self.list_bytes + bytes(&update.add, false)).saturating_sub(bytes(&update.remove, true))
    }

    /// Takes in an update that the broker has applied.
    pub(super) fn on_updated(&mut self, FeedUpdate { add, remove, interval_ms }: FeedUpdate) {
        let FeedOptions { subjects, snapshot, history, conflate, interval_ms: interval, .. } =
            &mut self.options;
        if let Some(interval_ms) = interval_ms {
            // A feed that has had an interval stays conflated.
            *conflate |= std::mem::replace(interval, interval_ms) > 0;
        }
        let Some(list) = subjects else { return };
        self.list_bytes -=
            remove.iter().filter(|entry| list.remove(*entry)).map(entry_bytes).sum::<usize>();
        for entry in add {
            let bytes = entry_bytes(&entry);
            if list.insert(entry) {
                self.list_bytes += bytes;
                self.is_adding |= *snapshot || *history > 0;
            }
        }
        // A pattern may still cover a subject that has been removed.
        if let Some(states) = self.states.as_mut().filter(|_| !remove.is_empty())
            && !list.iter().any(|entry| entry.contains(['*', '>']))
        {
            states.remove(&remove);
        }
    }

    fn start_over(&mut self) {
        (self.options.after, self.cursor_bytes) = (None, None);
        (self.is_partial, self.is_adding, self.is_resuming) = (false, false, false);
        self.offsets.clear();
        self.states.iter_mut().for_each(|states| states.clear());
    }

    /// The options with which a new connection goes on, and what the program must be told first.
    pub(super) fn reopen(&mut self) -> (&FeedOptions, Option<FeedNotice>) {
        if let Some(bytes) = self.cursor_bytes.take() {
            self.options.after = Some(Cursor::Bytes(bytes).to_string());
        }
        (self.head, self.is_resuming) = (Head::default(), true);
        // The snapshot starts again, and would not mention what has been deleted from it since.
        let resync = (self.is_partial || self.is_adding).then(|| {
            self.start_over();
            FeedNotice::Resync("interrupted".into())
        });
        (&self.options, resync)
    }

    /// Returns the notice, unless the program knows already.
    pub(super) fn mark_stale(&mut self) -> Option<FeedNotice> {
        (!std::mem::replace(&mut self.is_stale, true)).then_some(FeedNotice::Stale)
    }

    /// Returns whether the event is new to the program.
    #[inline]
    pub(super) fn on_event(&mut self, event: &Decoded<'_>) -> bool {
        let place = event.place.unwrap_or_default();
        match place.cursor {
            Some(Cursor::Bytes(bytes)) => self.cursor_bytes = Some(bytes),
            Some(Cursor::Text(text)) => self.set_cursor(text),
            None if self.options.after.is_none() => self.is_partial = true,
            None if self.is_adding => {}
            // Conflation sends events out of their order, and a repeat of one does no harm.
            None if self.options.conflate || self.options.interval_ms > 0 => {}
            None => return self.advance(event.topic, place) || !self.is_resuming,
        }
        true
    }

    /// Notes an event's offset. Returns whether it is the highest so far.
    fn advance(&mut self, topic: &str, Place { partition, offset, .. }: Place<'_>) -> bool {
        let Some(partitions) = self.offsets.get_mut(topic) else {
            self.offsets.insert(topic.into(), vec![(partition, offset)]);
            return true;
        };
        match partitions.iter_mut().find(|(known, _)| *known == partition) {
            Some((_, last)) if offset <= *last => return false,
            Some((_, last)) => *last = offset,
            None => partitions.push((partition, offset)),
        }
        true
    }

    fn set_cursor(&mut self, text: &str) {
        text.clone_into(self.options.after.get_or_insert_default());
        (self.cursor_bytes, self.is_partial) = (None, false);
    }

    pub(super) fn on_notice(&mut self, notice: &Notice<'_>) -> Option<FeedNotice> {
        match notice.op {
            "live" => {
                self.set_cursor(&notice.cursor);
                (self.is_adding, self.is_resuming, self.is_stale) = (false, false, false);
                Some(FeedNotice::Live(notice.cursor.to_string()))
            }
            "position" => {
                self.set_cursor(&notice.cursor);
                if !self.is_resuming && self.offsets.len() > KEPT_TOPICS_MAX {
                    self.offsets.clear();
                }
                None
            }
            "resync" => {
                (self.options.snapshot, self.options.history) = (true, 0);
                self.start_over();
                Some(FeedNotice::Resync(notice.reason.into()))
            }
            "stale" => self.mark_stale(),
            _ => None,
        }
    }
}
