//! Takes events up from the log, and deals them out to the members.

use millrace_wal::{Offset, StoredEvent};
use xxhash_rust::xxh3::xxh3_64;

use super::window::State;
use super::{Entry, Extent, Group, MemberId, WINDOW_MAX, Want};
use crate::backend::is_for_snapshot;
use crate::{BackendOffset, Now, Stats, event};

/// How many events may wait for their key, or sit out a delay, while others go ahead.
const WINDOW_SLACK: usize = 10_000;

/// One key for everything is what keeps an exclusive group in order.
const EXCLUSIVE_KEY: u64 = 0;

/// How many events to read at a time.
pub(crate) const READ_EVENTS_MAX: usize = 256;

impl Group {
    /// Deals out what is waiting, oldest first, until something has to go on waiting.
    pub(crate) fn assign(&mut self, topic: Extent, now: Now, stats: &Stats) {
        self.apply_new_filter(stats);
        self.advance_to(Offset(self.definition.first).min(topic.deliverable.next()));
        if self.next > topic.head {
            self.taken_bytes = topic.bytes;
        }
        self.shed(topic, stats);
        for member in std::mem::take(&mut self.to_release) {
            for offset in self.member(member).queue.clone() {
                self.window.set_state(offset, State::Waiting);
            }
        }
        while let Some((offset, entry)) =
            self.window.first_waiting().filter(|(_, entry)| entry.event.is_some())
        {
            let is_blocked = entry.key.is_some_and(|key| self.window.keys.blocks(key));
            if self.skip_if_expired(offset, now, stats) {
                continue;
            }
            if is_blocked {
                self.window.set_state(offset, State::Blocked);
                continue;
            }
            let Some(member) = self.choose(offset) else { return };
            self.window.set_state(offset, State::Queued(member));
        }
    }

    fn choose(&mut self, offset: Offset) -> Option<MemberId> {
        let (senior, entry) = (self.window.members.live().next()?, self.window.get(offset)?);
        let pinned = entry.key.and_then(|key| self.window.keys.member_of(key));
        if pinned.is_some() || self.limits.exclusive {
            return Some(pinned.unwrap_or(senior));
        }
        let avoided = entry.last_client().cloned();
        match entry.key {
            Some(key) => self.window.members.for_key(key, avoided.as_ref()),
            None => self.window.members.take_turn(avoided.as_ref()),
        }
    }

    /// Under `drop-oldest`, skips what no client holds until the backlog fits.
    fn shed(&mut self, topic: Extent, stats: &Stats) {
        while self.is_overflowing(topic) {
            let can_go = |entry: &Entry| {
                entry.letter.is_none()
                    && !matches!(entry.state, State::Leased(_) | State::Doomed(_))
            };
            let oldest =
                self.window.entries().filter(|(_, entry)| can_go(entry)).take(READ_EVENTS_MAX);
            let oldest: Vec<_> = oldest.map(|(offset, _)| offset).collect();
            if oldest.is_empty() {
                return;
            }
            for offset in oldest {
                if self.is_overflowing(topic) {
                    self.settle(offset);
                    stats.dropped_oldest.add(1);
                }
            }
        }
    }

    /// The newest event stays even if it is larger than the cap.
    fn is_overflowing(&self, topic: Extent) -> bool {
        self.limits.drop_oldest
            && self.unsettled(topic) > 1
            && self.backlog_bytes(topic) > self.limits.backlog_bytes_max
    }

    /// What to read before more can be assigned or dead-lettered. Call it after `assign`.
    pub(crate) fn wants(&self, topic: Extent) -> Option<Want> {
        let waiting = self.window.first_waiting();
        let has_takers = self.window.members.live().len() > 0;
        let mut stuck = self.window.doomed().take(1).chain(waiting.filter(|_| has_takers));
        if let Some((offset, entry)) = stuck.find(|(_, entry)| entry.event.is_none()) {
            return Some(Want::Again { offset, letter: entry.letter });
        }
        let count = match waiting {
            _ if self.next > topic.deliverable => 0,
            _ if self.is_overflowing(topic) => READ_EVENTS_MAX,
            Some(_) => 0,
            // With nobody to take them, it still passes what its filter refuses, which is no backlog.
            None if self.is_selective() && self.window.len() == 0 => self.room(topic).max(1),
            None => self.room(topic),
        };
        (count > 0).then_some(Want::Next { from: self.next, count, hint: self.hint })
    }

    /// How many more events to take up now.
    fn room(&self, topic: Extent) -> usize {
        let members = &self.window.members;
        let takers = members.live().len().min(if self.limits.exclusive { 1 } else { usize::MAX });
        let window_max = (takers * self.limits.inflight_max + WINDOW_SLACK).min(WINDOW_MAX);
        let ready = (topic.deliverable.next().0 - self.next.0) as usize;
        let wanted = ready.min(READ_EVENTS_MAX).min(window_max.saturating_sub(self.window.len()));
        match members.live().next().filter(|_| self.limits.exclusive) {
            Some(_) if self.window.keys.has_blocked(EXCLUSIVE_KEY) => 0,
            Some(senior) => members.room_of(senior).min(wanted),
            None => members.room_for(wanted),
        }
    }

    /// Takes in what the log answered to `want`.
    pub(crate) fn supply(
        &mut self,
        want: Want,
        events: Vec<StoredEvent>,
        topic: Extent,
        stats: &Stats,
    ) {
        match want {
            Want::Next { count, .. } => self.take_up(events, count, topic, stats),
            Want::Again { offset, letter } => {
                for event in events {
                    let (offset, letter) = match (letter, event.letter()) {
                        (Some(_), Some(origin)) => (Offset(origin.offset), Some(event.offset())),
                        (Some(_), None) => continue,
                        (None, _) => (event.offset(), None),
                    };
                    if self.is_unloaded(offset, letter) {
                        self.load(offset, event);
                    }
                }
                if self.is_unloaded(offset, letter) {
                    self.settle(offset);
                    stats.gone.add(1);
                }
            }
        }
    }

    fn is_unloaded(&self, offset: Offset, letter: Option<Offset>) -> bool {
        let is_free = |entry: &Entry| entry.event.is_none() && entry.state.is_free();
        self.window.get(offset).is_some_and(|entry| is_free(entry) && entry.letter == letter)
    }

    fn take_up(
        &mut self,
        events: Vec<StoredEvent>,
        mut count: usize,
        topic: Extent,
        stats: &Stats,
    ) {
        if events.is_empty() {
            self.pass_over(topic.deliverable.next(), stats);
        }
        for event in events {
            let offset = event.offset();
            self.pass_over(offset.min(topic.deliverable.next()), stats);
            if offset != self.next || offset > topic.deliverable {
                continue;
            }
            (self.taken_bytes, self.hint) = (event.bytes_through(), event.mark().position);
            self.advance_to(offset.next());
            if is_for_snapshot(&event) {
                continue;
            }
            let origin = self.origin_of(&event);
            let attempts = self.course.as_mut().zip(origin).map_or(Some(0), |(it, at)| it.meet(at));
            let Some(attempts) = attempts.filter(|_| self.admits(&event, stats)) else { continue };
            // The last owner's excuses are not known, so all but the first event get the benefit.
            let is_behind = self.window.len() > 0 && self.limits.attempts_max > 1;
            let excused = if is_behind { attempts } else { 0 };
            let entry = Entry { origin, excused, ..Entry::new(attempts, event.epoch(), None) };
            self.window.insert(offset, entry);
            self.load(offset, event);
            if attempts > 0 {
                self.requeue(offset);
            }
            stats.dispatched.add(1);
            count -= 1;
            if count == 0 {
                return;
            }
        }
    }

    pub(super) fn origin_of(&self, event: &StoredEvent) -> Option<BackendOffset> {
        self.course.as_ref().and_then(|_| BackendOffset::behind(event))
    }

    /// The log has nothing for the group below `offset`. Before its first event that is only where
    /// it starts; afterwards, events are missing.
    fn pass_over(&mut self, offset: Offset, stats: &Stats) {
        if self.next.0 > self.definition.first && self.definition.not_before_ms == 0 {
            stats.gone.add(offset.0.saturating_sub(self.next.0) as usize);
        }
        self.advance_to(offset);
    }

    pub(super) fn advance_to(&mut self, next: Offset) {
        self.changed |= next > self.next;
        self.next = self.next.max(next);
    }

    pub(super) fn load(&mut self, offset: Offset, event: StoredEvent) {
        let has_keys = self.is_pool() || self.limits.ordered;
        let key = match has_keys.then(|| event.attribute("partitionkey")).flatten() {
            _ if self.limits.exclusive => Some(EXCLUSIVE_KEY),
            key => key.map(|key| xxh3_64(key.to_text().as_bytes())),
        };
        let expiry_ms = event::expiry_ms(&event);
        self.window.load(offset, event, key, expiry_ms);
    }
}
