//! The members of one group: what each holds, which are live, and whose turn it is.
//!
//! Nothing here searches the members, so an event costs the same among 10,000 as among ten.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Index;

use slab::Slab;

use super::offset_set::OffsetSet;
use crate::Name;

/// Identifies a member within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MemberId(usize);

impl MemberId {
    pub(crate) const FIRST: Self = Self(0);
}

/// Orders the live members, longest live first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    arrival: u64,
    member: MemberId,
}

pub(crate) struct Member {
    client: Name,
    subscription: [u8; 16],
    queued: OffsetSet,
    leased: OffsetSet,
    /// Present while the member is live.
    rank: Option<Rank>,
    /// The member is in `Members::with_room`.
    has_room: bool,
    /// The member is in `Members::woken`.
    is_woken: bool,
    /// The member has left, and is still giving back its events.
    is_leaving: bool,
}

impl Member {
    pub(crate) fn client(&self) -> &Name {
        &self.client
    }

    pub(crate) fn subscription(&self) -> [u8; 16] {
        self.subscription
    }

    /// The events that are assigned to the member, and that it has not fetched.
    pub(crate) fn queued(&self) -> &OffsetSet {
        &self.queued
    }

    /// The events that its client has.
    pub(crate) fn leased(&self) -> &OffsetSet {
        &self.leased
    }

    pub(crate) fn is_live(&self) -> bool {
        self.rank.is_some()
    }

    pub(super) fn load(&self) -> usize {
        self.queued.len() + self.leased.len()
    }
}

pub(crate) struct Members {
    /// They are boxed, so that a large group copies little when it grows.
    all: Slab<Box<Member>>,
    /// The live members, sorted by rank.
    live: VecDeque<Rank>,
    /// The live members that hold fewer events than `load_max`.
    with_room: BTreeSet<Rank>,
    load_max: usize,
    /// The index in `live` of the member whose turn it is.
    turn: usize,
    woken: Vec<MemberId>,
    /// The members whose last fetch wanted more than it got, and how many more events.
    wanting: BTreeMap<MemberId, usize>,
    leaving: usize,
}

impl Index<MemberId> for Members {
    type Output = Member;

    fn index(&self, id: MemberId) -> &Member {
        &self.all[id.0]
    }
}

impl Members {
    pub(super) fn new(load_max: usize) -> Self {
        let (live, with_room, turn, woken, wanting, leaving) = Default::default();
        Self {
            all: Slab::with_capacity(1),
            live,
            with_room,
            load_max,
            turn,
            woken,
            wanting,
            leaving,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (MemberId, &Member)> {
        self.all
            .iter()
            .filter(|(_, it)| !it.is_leaving)
            .map(|(id, member)| (MemberId(id), &**member))
    }

    pub(crate) fn iter_from(&self, first: MemberId) -> impl Iterator<Item = (MemberId, &Member)> {
        let all = (first.0..self.all.capacity())
            .filter_map(|id| Some((MemberId(id), &**self.all.get(id)?)));
        all.filter(|(_, member)| !member.is_leaving)
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len() - self.leaving
    }

    pub(super) fn get(&self, id: MemberId) -> Option<&Member> {
        self.all.get(id.0).map(|member| &**member)
    }

    /// The members that share the events, longest live first.
    pub(crate) fn live(&self) -> impl ExactSizeIterator<Item = MemberId> {
        self.live.iter().map(|rank| rank.member)
    }

    pub(super) fn add(&mut self, client: Name, subscription: [u8; 16]) -> MemberId {
        let (queued, leased, rank, has_room, is_woken, is_leaving) = Default::default();
        let member =
            Member { client, subscription, queued, leased, rank, has_room, is_woken, is_leaving };
        MemberId(self.all.insert(Box::new(member)))
    }

    /// From now on the member gets no events, and is not listed. [`Self::remove`] must follow.
    pub(super) fn begin_leaving(&mut self, id: MemberId) {
        self.set_live(id, false);
        self.wanting.remove(&id);
        self.all[id.0].is_leaving = true;
        self.leaving += 1;
    }

    pub(super) fn remove(&mut self, id: MemberId) {
        self.leaving -= 1;
        let load = self.all.remove(id.0).load();
        assert_eq!(load, 0, "a member gives everything back before it leaves");
    }

    /// Adds a member to the rotation, or takes it out. Returns whether that changed anything.
    pub(super) fn set_live(&mut self, id: MemberId, live: bool) -> bool {
        match (self[id].rank, live) {
            (None, true) => {
                let arrival = self.live.back().map_or(0, |last| last.arrival + 1);
                let rank = Rank { arrival, member: id };
                self.live.push_back(rank);
                self.all[id.0].rank = Some(rank);
                self.update_room(id);
            }
            (Some(rank), false) => {
                self.live.remove(self.index_of(rank));
                self.with_room.remove(&rank);
                (self.all[id.0].rank, self.all[id.0].has_room) = (None, false);
            }
            _ => return false,
        }
        true
    }

    fn index_of(&self, rank: Rank) -> usize {
        self.live.binary_search(&rank).expect("a member with a rank is live")
    }

    pub(super) fn set_load_max(&mut self, load_max: usize) {
        self.load_max = load_max;
        Vec::from_iter(self.live()).into_iter().for_each(|id| self.update_room(id));
    }

    /// [`Self::update_room`] must follow a change to this set.
    pub(super) fn queued_mut(&mut self, id: MemberId) -> &mut OffsetSet {
        &mut self.all[id.0].queued
    }

    /// [`Self::update_room`] must follow a change to this set.
    pub(super) fn leased_mut(&mut self, id: MemberId) -> &mut OffsetSet {
        &mut self.all[id.0].leased
    }

    pub(super) fn update_room(&mut self, id: MemberId) {
        let member = &mut self.all[id.0];
        let has_room = member.load() < self.load_max;
        if let Some(rank) = member.rank.filter(|_| has_room != member.has_room) {
            member.has_room = has_room;
            match has_room {
                true => self.with_room.insert(rank),
                false => self.with_room.remove(&rank),
            };
        }
    }

    pub(super) fn room_of(&self, id: MemberId) -> usize {
        self.load_max.saturating_sub(self[id].load())
    }

    /// How many more events the live members have room for, up to `max`.
    pub(super) fn room_for(&self, max: usize) -> usize {
        let mut rooms = self.with_room.iter().map(|rank| self.room_of(rank.member));
        let total = rooms.try_fold(0, |sum, room| Some(sum + room).filter(|sum| *sum < max));
        total.unwrap_or(max)
    }

    pub(super) fn start_rotation_at(&mut self, index: usize) {
        self.turn = index;
    }

    /// The next member in the rotation that has room. It is `avoided` only if no other has.
    pub(super) fn next_in_rotation(&mut self, avoided: Option<&Name>) -> Option<MemberId> {
        let first = self.live[self.turn.checked_rem(self.live.len())?];
        let candidates = self.with_room.range(first..).chain(&self.with_room);
        let rank = self.first_except(avoided, candidates)?;
        self.turn = self.index_of(rank) + 1;
        Some(rank.member)
    }

    /// The member that a key maps to, or the next if that is `avoided`. It need not have room:
    /// a key's events queue behind a busy member, where they keep their order.
    pub(super) fn for_key(&self, key: u64, avoided: Option<&Name>) -> Option<MemberId> {
        let index = (key as usize).checked_rem(self.live.len())?;
        Some(self.first_except(avoided, self.live.range(index..).chain(&self.live))?.member)
    }

    fn first_except<'a>(
        &self,
        avoided: Option<&Name>,
        mut candidates: impl Iterator<Item = &'a Rank>,
    ) -> Option<Rank> {
        let first = candidates.next()?;
        let is_avoided = avoided == Some(&self[first.member].client);
        Some(*is_avoided.then(|| candidates.next()).flatten().unwrap_or(first))
    }

    /// Notes that a member's fetch had room for `events` more. That lasts until it is woken.
    pub(crate) fn set_wanting(&mut self, id: MemberId, events: usize) {
        self.wanting.insert(id, events);
    }

    /// A member that wants events, and how many.
    pub(crate) fn first_wanting(&self) -> Option<(MemberId, usize)> {
        self.wanting.first_key_value().map(|(id, events)| (*id, *events))
    }

    /// Removes the member that [`Self::first_wanting`] returns. Its next fetch must come back to
    /// the group.
    pub(crate) fn pop_wanting(&mut self) -> Option<MemberId> {
        self.wanting.pop_first().map(|(id, _)| id)
    }

    /// Notes that a member may be able to fetch, if it has anything queued.
    pub(super) fn wake(&mut self, id: MemberId) {
        let member = &mut self.all[id.0];
        if !member.queued.is_empty() && !std::mem::replace(&mut member.is_woken, true) {
            self.woken.push(id);
        }
    }

    /// The members that were woken since the last call, and have not left.
    pub(super) fn take_woken(&mut self) -> Vec<MemberId> {
        let mut woken = std::mem::take(&mut self.woken);
        let clear = |it: &mut Box<Member>| std::mem::take(&mut it.is_woken) && !it.is_leaving;
        woken.retain(|id| self.all.get_mut(id.0).is_some_and(clear));
        woken.iter().for_each(|id| _ = self.wanting.remove(id));
        woken
    }
}

#[cfg(test)]
mod tests {
    use millrace_wal::Offset;

    use super::*;

    /// The same rules, by a walk over all members.
    #[derive(Default)]
    struct Model {
        live: Vec<MemberId>,
        turn: usize,
    }

    impl Model {
        fn choose(&mut self, of: &Members, key: Option<u64>, avoided: &Name) -> Option<MemberId> {
            let count = self.live.len();
            let first = key.map_or(self.turn, |key| key as usize).checked_rem(count)?;
            let may_take = |index: &usize| key.is_some() || of.room_of(self.live[*index]) > 0;
            let indexes = Vec::from_iter((first..count).chain(0..first).filter(may_take));
            let other = indexes.iter().find(|index| of[self.live[**index]].client != *avoided);
            let index = *other.or(indexes.first())?;
            self.turn = if key.is_some() { self.turn } else { index + 1 };
            Some(self.live[index])
        }
    }

    #[test]
    fn the_indexes_choose_as_a_walk_over_all_members_does() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut members, mut model) = (Members::new(2), Model::default());
            let add = |number: usize| members.add(Name::from_key(&number.to_string()), [0; 16]);
            let ids = Vec::from_iter((0..rng.usize(1..8)).map(add));
            for step in 0..300 {
                let id = *rng.choice(&ids).unwrap();
                match rng.u8(..10) {
                    0..2 if members.set_live(id, true) => model.live.push(id),
                    2 if members.set_live(id, false) => model.live.retain(|other| *other != id),
                    3 => members.set_load_max(rng.usize(1..4)),
                    4..7 => {
                        members[id]
                            .queued()
                            .first()
                            .map(|first| members.queued_mut(id).remove(first));
                        members.update_room(id);
                    }
                    _ => {
                        let (key, avoided) =
                            (rng.bool().then(|| rng.u64(..)), members[id].client.clone());
                        let chosen = match key {
                            Some(key) => members.for_key(key, Some(&avoided)),
                            None => members.next_in_rotation(Some(&avoided)),
                        };
                        assert_eq!(chosen, model.choose(&members, key, &avoided), "seed {seed}");
                        if let Some(id) = chosen {
                            members.queued_mut(id).insert(Offset(step));
                            members.update_room(id);
                        }
                    }
                }
                let (room, max) =
                    (model.live.iter().map(|id| members.room_of(*id)), rng.usize(..9));
                assert_eq!(members.room_for(max), room.sum::<usize>().min(max), "seed {seed}");
                assert!(members.live().eq(model.live.iter().copied()), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_member_that_reuses_an_id_is_not_woken_for_its_predecessor() {
        let mut members = Members::new(1);
        let gone = members.add(Name::from_key("gone"), [0; 16]);
        members.queued_mut(gone).insert(Offset(1));
        members.wake(gone);
        members.queued_mut(gone).remove(Offset(1));
        members.begin_leaving(gone);
        members.remove(gone);
        assert_eq!(members.add(Name::from_key("new"), [0; 16]), gone);
        assert_eq!(members.take_woken(), []);
    }
}
