//! Checks each delivery: that it was due, that it is what was stored, and that its id is its own.

use std::collections::HashMap;
use std::hash::Hash;

use millrace_core::{Delivery, DeliveryId, Offset};

use super::groups::Roster;
use super::ledger::Origin;
use super::tasks::{Task, TaskId};
use super::turns::{Turn, Turns};
use super::{GroupId, MemberId, Moment, Oracle};
use crate::coverage::Seen;

/// What each id has named, in any run.
#[derive(Default)]
pub(super) struct Ids(HashMap<DeliveryId, Named>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Named {
    group: GroupId,
    stored_as: Option<u64>,
    task: TaskId,
    serial: u64,
}

impl Ids {
    /// The task of a delivery, unless a crash has taken back its event or its group.
    pub(super) fn task_of<'a>(
        &self,
        id: &DeliveryId,
        roster: &'a mut Roster,
    ) -> Option<(&'a mut Turns, TaskId, &'a mut Task)> {
        let named = self.0[id];
        let group = &mut roster.groups[named.group.0];
        let task = group.tasks.get_mut(&named.task)?;
        let is_same = (group.stored_as, task.serial) == (named.stored_as, named.serial);
        is_same.then_some((&mut group.turns, named.task, task))
    }
}

/// Only its id tells a replay from a late attempt at the original.
fn task_id(delivery: &Delivery) -> TaskId {
    let text = delivery.id.to_string();
    let letter = text.split('-').nth(5).and_then(|hex| u64::from_str_radix(hex, 16).ok());
    TaskId { offset: delivery.offset(), letter: letter.map(Offset) }
}

impl Oracle {
    /// The broker fetched `delivery` at some time after `asked`.
    pub(crate) fn on_delivery(&mut self, member: MemberId, delivery: &Delivery, asked: Moment) {
        let Delivery { id: delivery_id, topic, attempt, .. } = delivery;
        (self.now.ms, member.0, delivery_id, attempt).hash(&mut self.digest);
        (self.deliveries, self.delivered_at_ms) = (self.deliveries + 1, self.now.ms);
        let id = task_id(delivery);
        self.promise(topic, id.offset, "delivered");

        let Roster { groups, members } = &mut self.roster;
        let seat =
            members[member.0].seats.iter().find(|it| groups[it.group.0].terms.topic == *topic);
        let seat = seat.unwrap_or_else(|| panic!("{member:?} does not subscribe to {topic:?}"));
        let what = format_args!("{id} of {topic:?}, for {member:?} of {:?},", seat.group);
        assert!(seat.left.is_none_or(|left| asked < left), "{what} comes after the unsubscribe");

        let (group, event) = (&mut groups[seat.group.0], self.ledger.entry(topic, id.offset));
        let mut json = Vec::new();
        delivery.write_event(&mut json);
        assert!(json == event.json.as_bytes(), "{what} is not what was stored");
        assert!(group.covers(id.offset, event), "{what} is not the group's to get");
        assert!(*attempt <= group.attempts_max(), "{what} comes more often than maxAttempts");

        let entry = match id.letter {
            Some(letter) => self.ledger.entry(&topic.dead_letters(), letter),
            None => event,
        };
        if id.letter.is_some() {
            let is_replayed = matches!(entry.origin, Origin::DeadLetter { group, offset, replayed: Some(_) }
                if (group, offset) == (seat.group, id.offset));
            assert!(is_replayed, "{what} was not replayed to this group");
            self.coverage.note(Seen::Replayed);
        }
        let is_fresh = group.expiry_of(entry).is_none_or(|expiry| asked.unix_ms <= expiry);
        assert!(is_fresh, "{what} is past its ttl");

        let named =
            Named { group: seat.group, stored_as: group.stored_as, task: id, serial: entry.serial };
        let earlier = *self.ids.0.entry(*delivery_id).or_insert(named);
        assert_eq!(earlier, named, "the id {delivery_id} names two deliveries");

        group.owe(id, entry);
        let task = group.tasks.get_mut(&id).expect("just added");
        assert_eq!(*task.id.get_or_insert(*delivery_id), *delivery_id, "{what} has two ids");
        assert!(task.acked.is_none_or(|acked| asked < acked), "{what} comes again after its ack");
        assert!(task.letter.is_none_or(|(_, at)| asked < at), "{what} comes after its dead letter");
        let is_counted = task.attempts.iter().all(|(earlier, _)| earlier != attempt);
        assert!(is_counted, "{what} comes twice as attempt {attempt}");
        task.attempts.push((*attempt, self.now.ms));
        self.coverage.add(Seen::Filtered, group.terms.sieve.is_some().into());
        self.coverage.add(Seen::UnderPattern, group.terms.is_under_pattern.into());
        self.coverage.add(Seen::Redelivered, (*attempt > 1).into());
        self.coverage.add(Seen::AckRepeated, std::mem::take(&mut task.is_ack_in_doubt).into());

        let is_held = task.is_untouched_since(asked) && !seat.is_leaving;
        let until_ms = if is_held { asked.ms + group.limits.ack_timeout_ms } else { 0 };
        let turn = Turn { member, task: id, attempt: *attempt, key: group.key_of(event), until_ms };
        if !members[member.0].is_hasty {
            group.check_order(turn, what, &mut self.coverage);
        }
        group.check_leases(turn, self.now.ms, what, &mut self.coverage);
    }
}
