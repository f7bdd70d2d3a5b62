//! The unsettled events of one group, and who holds each.
//!
//! An entry's [`State`] is the truth. Every queue, timer and count here is an index of it, kept by
//! [`Window::set_state`] alone.

use std::collections::BTreeSet;

use foldhash::HashMap;
use millrace_wal::{Epoch, Offset, StoredEvent};

use super::members::{MemberId, Members};
use crate::message::Consumer;
use crate::{Millis, Name, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// For a member with room.
    Waiting,
    /// Assigned, and not yet fetched.
    Queued(MemberId),
    /// With a client.
    Leased { member: MemberId, consumer: Consumer, until: Millis },
    /// Given back with a delay.
    Delayed { member: Option<MemberId>, until: Millis },
    /// For its dead letter to be written.
    Doomed(Reason),
}

impl State {
    pub(super) fn member(self) -> Option<MemberId> {
        match self {
            Self::Queued(member) | Self::Leased { member, .. } => Some(member),
            Self::Delayed { member, .. } => member,
            Self::Waiting | Self::Doomed(_) => None,
        }
    }

    pub(super) fn consumer(self) -> Option<Consumer> {
        match self {
            Self::Leased { consumer, .. } => Some(consumer),
            _ => None,
        }
    }
}

/// Why an event is dead-lettered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Exhausted,
    Rejected,
}

pub(crate) struct Entry {
    pub(super) state: State,
    pub(crate) attempts: u32,
    pub(super) epoch: Epoch,
    /// The dead letter that stands in for the event, if this is a replay.
    pub(super) letter: Option<Offset>,
    /// Absent after a restart, and after retention has moved it.
    pub(super) event: Option<StoredEvent>,
    /// Events with the same key go to one member at a time, in order.
    pub(super) key: Option<u64>,
    pub(super) expiry_ms: Option<u64>,
    /// Only in a cluster.
    pub(super) origin: Option<Origin>,
    /// What it adds to the backlog. After a restart that is an estimate, until it is loaded.
    pub(super) bytes: u32,
    pub(crate) last_client: Option<Name>,
}

impl Entry {
    pub(super) fn new(attempts: u32, epoch: Epoch, letter: Option<Offset>) -> Self {
        let state = State::Waiting;
        Self {
            state,
            attempts,
            epoch,
            letter,
            event: None,
            key: None,
            expiry_ms: None,
            origin: None,
            bytes: 0,
            last_client: None,
        }
    }
}

/// A key that has events with a member.
struct Pin {
    member: MemberId,
    held: usize,
    delayed: usize,
}

pub(super) struct Window {
    /// An event is looked up a dozen times on its way through, and its order is seldom asked for.
    entries: HashMap<Offset, Entry>,
    order: BTreeSet<Offset>,
    bytes: u64,
    pub(super) members: Members,
    waiting: BTreeSet<Offset>,
    doomed: BTreeSet<Offset>,
    timers: BTreeSet<(Millis, Offset)>,
    pins: HashMap<u64, Pin>,
}

impl Window {
    pub(super) fn new(members: Members) -> Self {
        let (entries, order, bytes, waiting, doomed, timers, pins) = Default::default();
        Self { entries, order, bytes, members, waiting, doomed, timers, pins }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&self, offset: Offset) -> Option<&Entry> {
        self.entries.get(&offset)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (Offset, &Entry)> {
        self.order.iter().map(|offset| (*offset, &self.entries[offset]))
    }

    pub(super) fn first_waiting(&self) -> Option<(Offset, &Entry)> {
        self.waiting.first().map(|offset| (*offset, &self.entries[offset]))
    }

    pub(super) fn doomed(&self) -> impl Iterator<Item = (Offset, &Entry)> {
        self.doomed.iter().map(|offset| (*offset, &self.entries[offset]))
    }

    pub(super) fn first_timer(&self) -> Option<(Millis, Offset)> {
        self.timers.first().copied()
    }

    pub(super) fn pinned_to(&self, key: u64) -> Option<MemberId> {
        self.pins.get(&key).map(|pin| pin.member)
    }

    /// Adds a waiting entry.
    pub(super) fn insert(&mut self, offset: Offset, entry: Entry) {
        self.bytes += u64::from(entry.bytes);
        self.entries.insert(offset, entry);
        self.order.insert(offset);
        self.waiting.insert(offset);
    }

    /// Removes a waiting entry.
    pub(super) fn remove(&mut self, offset: Offset) -> Entry {
        assert!(self.waiting.remove(&offset), "an entry is unlinked before it is removed");
        let entry = self.entries.remove(&offset).expect("a waiting entry is in the window");
        self.bytes -= u64::from(entry.bytes);
        self.order.remove(&offset);
        if self.entries.is_empty() {
            self.entries.shrink_to(1);
        }
        entry
    }

    /// Gives an entry that no member holds its event.
    pub(super) fn load(
        &mut self,
        offset: Offset,
        event: StoredEvent,
        key: Option<u64>,
        expiry_ms: Option<u64>,
    ) {
        let entry = self.entries.get_mut(&offset).expect("only an unsettled event is loaded");
        assert!(entry.state.member().is_none(), "a held entry's key must not change");
        let bytes = if entry.letter.is_some() { 0 } else { event.json().len() as u32 };
        self.bytes = self.bytes - u64::from(entry.bytes) + u64::from(bytes);
        (entry.bytes, entry.epoch, entry.key, entry.expiry_ms) =
            (bytes, event.epoch(), key, expiry_ms);
        entry.event = Some(event);
    }

    pub(super) fn unload_retired(&mut self) {
        for entry in self.entries.values_mut() {
            entry.event.take_if(|event| event.is_retired());
        }
    }

    pub(super) fn count_attempt(&mut self, offset: Offset, client: Name) -> &Entry {
        let entry = self.entries.get_mut(&offset).expect("only an unsettled event is delivered");
        entry.attempts = entry.attempts.saturating_add(1);
        entry.last_client = Some(client);
        entry
    }

    pub(super) fn refund_attempt(&mut self, offset: Offset) {
        self.entries.get_mut(&offset).expect("only an unsettled event is refunded").attempts -= 1;
    }

    /// Returns the state that it had.
    pub(super) fn set_state(&mut self, offset: Offset, state: State) -> State {
        let entry = self.entries.get_mut(&offset).expect("only an unsettled event has a state");
        let (old, key) = (std::mem::replace(&mut entry.state, state), entry.key);
        if old != state {
            self.index(offset, key, old, false);
            self.index(offset, key, state, true);
        }
        if old.member() != state.member() {
            old.member()
                .into_iter()
                .chain(state.member())
                .for_each(|id| self.members.review_room(id));
        }
        old
    }

    /// Adds an entry in `state` to the indexes, or takes it out of them.
    fn index(&mut self, offset: Offset, key: Option<u64>, state: State, add: bool) {
        fn mark<T: Ord>(set: &mut BTreeSet<T>, item: T, add: bool) {
            let changed = if add { set.insert(item) } else { set.remove(&item) };
            assert!(changed, "an index disagrees with an entry's state");
        }
        let count = |number: &mut usize| *number = if add { *number + 1 } else { *number - 1 };

        match state {
            State::Waiting => mark(&mut self.waiting, offset, add),
            State::Doomed(_) => mark(&mut self.doomed, offset, add),
            State::Queued(member) => mark(&mut self.members.get_mut(member).queue, offset, add),
            State::Leased { until, .. } | State::Delayed { until, .. } => {
                mark(&mut self.timers, (until, offset), add)
            }
        }
        let Some(id) = state.member() else { return };
        let is_queued = matches!(state, State::Queued(_));
        if !is_queued {
            mark(&mut self.members.get_mut(id).out, offset, add);
        }
        // It has something new to fetch, or room to fetch what it had.
        if is_queued == add {
            self.members.wake(id);
        }
        let Some(key) = key else { return };
        let pin = self.pins.entry(key).or_insert(Pin { member: id, held: 0, delayed: 0 });
        assert_eq!(pin.member, id, "a key is with one member at a time");
        count(&mut pin.held);
        if matches!(state, State::Delayed { .. }) {
            count(&mut pin.delayed);
        }
        if pin.held == 0 {
            self.pins.remove(&key);
        }
    }

    /// The member's first queued event from `from` on that may go out now.
    pub(super) fn fetchable(
        &self,
        member: MemberId,
        from: Offset,
        inflight_max: usize,
    ) -> Option<Offset> {
        let member =
            Some(&self.members[member]).filter(|member| member.out.len() < inflight_max)?;
        let is_held_up =
            |offset| self.entries[offset].key.is_some_and(|key| self.pins[&key].delayed > 0);
        member
            .queue
            .range(from..)
            .find(|offset| self.pins.is_empty() || !is_held_up(*offset))
            .copied()
    }
}
