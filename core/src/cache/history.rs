//! Events that leave the history, for their age or for lack of room. None of that is recorded.

use millrace_wal::Position;

use super::drops::DROP_WORK;
use super::event_list::Entry;
use super::subjects::SubjectId;
use super::{Cache, HISTORY_EVENT_BYTES};
use crate::{Slice, Stats, Step};

impl Cache {
    /// Drops a slice of the history that is over its size or, if `now_ms` is given, older than
    /// `expiry_ms`. History before `retention_floor` goes too, since retention may have removed it.
    pub(crate) fn expire(
        &mut self,
        now_ms: Option<u64>,
        expiry_ms: u64,
        retention_floor: Position,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        let is_old = |position, arrival_ms: u64| {
            position <= retention_floor || now_ms.is_some_and(|now| arrival_ms + expiry_ms <= now)
        };
        while now_ms.is_some() && self.expire_oldest(is_old) {
            stats.charge(DROP_WORK);
            if slice.is_over(stats) {
                return Step::More;
            }
        }
        while let Some(excess) = self.history_usage.excess() {
            let bytes_max = self.history_usage.of(excess.topic) - excess.bytes;
            let (evicted, step) = self.shrink_history(excess.topic, bytes_max, slice, stats);
            stats.history_evicted.add(evicted);
            if step == Step::More {
                return step;
            }
        }
        let own_bytes = self.side_table_bytes();
        while let Some(event) = self.superseded.pop_expired(
            || own_bytes + self.subject_usage.share_of_unused(),
            now_ms.unwrap_or(0),
            &self.corrections,
        ) {
            self.release(event.subject, event.topic, event.location);
            stats.charge(DROP_WORK);
            if slice.is_over(stats) {
                return Step::More;
            }
        }
        self.evicted.free_discarded(slice, stats)
    }

    /// Moves past the oldest entry of `history`, unless it is alive and not due. Returns whether it did.
    fn expire_oldest(&mut self, is_due: impl FnOnce(Position, u64) -> bool) -> bool {
        let Some(Entry { position, subject }) = self.history.after(None, self.history_from).next()
        else {
            return false;
        };
        if self.subjects.is_in_history(subject, position) {
            let time_ms = self.subjects[subject].history(0).time_ms;
            if !is_due(position, self.corrections.arrival_ms(position, time_ms)) {
                return false;
            }
            self.drop_oldest_of(subject);
        }
        self.history_from = position;
        true
    }

    /// Drops a slice of a topic's oldest history, until that takes `bytes_max`. Also returns how many
    /// events went.
    pub(super) fn shrink_history(
        &mut self,
        topic: usize,
        bytes_max: u64,
        slice: Slice,
        stats: &Stats,
    ) -> (usize, Step) {
        let mut dropped = 0;
        while self.history_usage.of(topic) > bytes_max {
            if slice.is_over(stats) {
                return (dropped, Step::More);
            }
            stats.charge(DROP_WORK);
            let from = self.topics[topic].history_from.max(self.history_from);
            let oldest = self.history.after(Some(topic), from).next();
            let Entry { position, subject } = oldest.expect("what is counted is listed");
            self.topics[topic].history_from = position;
            if self.subjects.is_in_history(subject, position) {
                self.drop_oldest_of(subject);
                dropped += 1;
            }
        }
        (dropped, Step::Done)
    }

    fn drop_oldest_of(&mut self, id: SubjectId) {
        self.shorten_history(id);
        self.history_usage.change(self.subjects[id].topic(), HISTORY_EVENT_BYTES, 0);
        self.remove_if_empty(id);
    }
}
