//! What one reader holds of each subject, as far as the broker remembers.
//!
//! Forgetting is always safe, since the reader is then sent a whole state. So this takes only memory that
//! its user has to spare.

use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::tables::ChunkedMap;
use crate::{Account, Charge, FeedRequest, LOOKUP_WORK, Resource, Slice, Stats, Step};

/// What an entry takes in the table, with its slack.
const ENTRY_BYTES: u64 = 64;
/// The table's memory is charged in steps of this size.
const STEP_BYTES: u64 = 4096;

/// A hash of a topic and a subject.
pub(super) type SubjectKey = u128;

pub(super) fn key_of(topic: &str, subject: &str) -> SubjectKey {
    xxh3_128_with_seed(subject.as_bytes(), xxh3_64(topic.as_bytes()))
}

/// A subject's state as some readers were sent it. They share it.
pub(super) struct SentState {
    /// The object, unless there was no room for it, or the data was no object.
    pub(super) object: Option<Box<[u8]>>,
    pub(super) digest: u128,
    _charge: Option<Charge>,
}

pub(super) fn digest_of(object: Option<&[u8]>, is_stale: bool) -> u128 {
    xxh3_128_with_seed(object.unwrap_or_default(), is_stale.into())
}

/// What an event does to what its readers hold.
pub(super) enum HeldChange {
    Keep,
    Forget,
    Set(Arc<SentState>),
}

/// All that a reader's next event of a subject depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Holding {
    State {
        digest: u128,
    },
    /// Nothing is remembered. The flags are those of [`SentStates`].
    Nothing {
        has_forgotten: bool,
        holds_all: bool,
    },
}

impl Default for Holding {
    fn default() -> Self {
        Self::Nothing { has_forgotten: false, holds_all: false }
    }
}

pub(super) struct SentStates {
    states: ChunkedMap<SubjectKey, Arc<SentState>>,
    len: u64,
    charge: Option<Charge>,
    /// Whether the reader may hold subjects that are not listed here.
    pub(super) has_forgotten: bool,
    /// Whether it began with a snapshot, and so holds every subject, listed or not.
    pub(super) holds_all: bool,
}

impl SentStates {
    pub(super) fn new(request: &FeedRequest) -> Self {
        let holds_all = request.initial.snapshot && request.selection.filter.is_none();
        Self::empty(request.account.as_ref(), request.after.is_some(), holds_all)
    }

    fn empty(account: Option<&Account>, has_forgotten: bool, holds_all: bool) -> Self {
        let charge = account.map(|account| account.charge(Resource::Memory, 0));
        Self { states: ChunkedMap::default(), len: 0, charge, has_forgotten, holds_all }
    }

    /// Returns the old table, for the caller to [free](Self::free).
    pub(super) fn clear(&mut self, has_forgotten: bool) -> Self {
        let empty =
            Self::empty(self.charge.as_ref().map(Charge::account), has_forgotten, self.holds_all);
        std::mem::replace(self, empty)
    }

    pub(super) fn free(&mut self, slice: Slice, stats: &Stats) -> Step {
        while !slice.is_over(stats) {
            let Some(part) = self.states.pop_part() else {
                stats.charge(LOOKUP_WORK * (1 + self.len.min(256) as usize));
                return Step::Done;
            };
            stats.charge(LOOKUP_WORK * part.len());
        }
        Step::More
    }

    #[inline]
    pub(super) fn get(&self, key: SubjectKey) -> Option<&SentState> {
        self.states.get(&key).map(|state| &**state)
    }

    #[inline]
    pub(super) fn holding(&self, held: Option<&SentState>) -> Holding {
        let Self { has_forgotten, holds_all, .. } = *self;
        held.map_or(Holding::Nothing { has_forgotten, holds_all }, |state| Holding::State {
            digest: state.digest,
        })
    }

    /// Whether the reader has a state to apply a patch of this subject to.
    pub(super) fn takes_patch(&self, key: SubjectKey) -> bool {
        self.holds_all || self.states.contains_key(&key)
    }

    /// A state for this reader and for those that are sent the same. This one's user pays for it.
    pub(super) fn new_state(&self, object: Option<&[u8]>, is_stale: bool) -> Arc<SentState> {
        let (account, bytes) =
            (self.charge.as_ref().map(Charge::account), object.map_or(0, <[u8]>::len) as u64);
        let object =
            object.filter(|_| account.is_none_or(|account| account.has_spare_memory(bytes)));
        let bytes = (size_of::<SentState>() + 32 + object.map_or(0, <[u8]>::len)) as u64;
        let _charge = account.map(|account| account.charge(Resource::Memory, bytes));
        Arc::new(SentState {
            object: object.map(Box::from),
            digest: digest_of(object, is_stale),
            _charge,
        })
    }

    #[inline]
    pub(super) fn apply(&mut self, key: SubjectKey, change: &HeldChange) {
        match change {
            HeldChange::Keep => {}
            HeldChange::Forget => self.forget(key),
            HeldChange::Set(state) => match self.states.get_mut(&key) {
                Some(held) => *held = Arc::clone(state),
                None => self.insert(key, state),
            },
        }
    }

    fn insert(&mut self, key: SubjectKey, state: &Arc<SentState>) {
        if let Some(charge) =
            self.charge.as_mut().filter(|charge| charge.amount() <= self.len * ENTRY_BYTES)
        {
            if !charge.account().has_spare_memory(STEP_BYTES) {
                return self.has_forgotten = true;
            }
            charge.set(charge.amount() + STEP_BYTES);
        }
        self.states.insert(key, Arc::clone(state));
        self.len += 1;
    }

    pub(super) fn forget(&mut self, key: SubjectKey) {
        self.len -= u64::from(self.states.remove(&key).is_some());
    }
}
