//! The partition keys that have events in flight in one group, and the events that wait behind those.

use std::collections::BTreeSet;

use foldhash::HashMap;
use millrace_wal::Offset;

use super::members::MemberId;

pub(super) struct Keys {
    /// At most one event of a key is with a member at a time.
    is_ordered: bool,
    all: HashMap<u64, Key>,
}

#[derive(Default)]
struct Key {
    /// The member that has the events which `held` counts.
    member: Option<MemberId>,
    held: usize,
    delayed: usize,
    blocked: BTreeSet<Offset>,
}

/// How one event occupies its key.
#[derive(Clone, Copy)]
pub(super) enum KeyUse {
    Held(MemberId),
    Delayed,
    Blocked(Offset),
}

impl Keys {
    pub(super) fn new(is_ordered: bool) -> Self {
        Self { is_ordered, all: HashMap::default() }
    }

    pub(super) fn set_ordered(&mut self, is_ordered: bool) {
        self.is_ordered = is_ordered;
    }

    pub(super) fn member_of(&self, key: u64) -> Option<MemberId> {
        self.all.get(&key)?.member
    }

    pub(super) fn is_delayed(&self, key: u64) -> bool {
        self.all.get(&key).is_some_and(|key| key.delayed > 0)
    }

    /// Whether a further event of the key has to wait before it goes to a member.
    pub(super) fn blocks(&self, key: u64) -> bool {
        self.all.get(&key).is_some_and(|key| key.delayed > 0 || (self.is_ordered && key.held > 0))
    }

    pub(super) fn has_blocked(&self, key: u64) -> bool {
        self.all.get(&key).is_some_and(|key| !key.blocked.is_empty())
    }

    /// The blocked events of a key that need wait no longer.
    pub(super) fn unblocked(&self, key: u64) -> Vec<Offset> {
        let open = self.all.get(&key).filter(|it| !it.blocked.is_empty() && !self.blocks(key));
        let count = if self.is_ordered { 1 } else { usize::MAX };
        open.map_or(Vec::new(), |key| key.blocked.iter().copied().take(count).collect())
    }

    pub(super) fn add(&mut self, key: u64, event: KeyUse) {
        let key = self.all.entry(key).or_default();
        match event {
            KeyUse::Held(member) => {
                let holder = *key.member.get_or_insert(member);
                assert_eq!(holder, member, "a key is with one member at a time");
                key.held += 1;
            }
            KeyUse::Delayed => key.delayed += 1,
            KeyUse::Blocked(offset) => _ = key.blocked.insert(offset),
        }
    }

    pub(super) fn remove(&mut self, id: u64, event: KeyUse) {
        let key = self.all.get_mut(&id).expect("an event's key was added");
        match event {
            KeyUse::Held(_) => key.held -= 1,
            KeyUse::Delayed => key.delayed -= 1,
            KeyUse::Blocked(offset) => _ = key.blocked.remove(&offset),
        }
        key.member.take_if(|_| key.held == 0);
        if key.held + key.delayed + key.blocked.len() == 0 {
            self.all.remove(&id);
        }
    }
}
