//! Checks each delivery: that the group should get it, that it is what was stored, and that its id
//! is unique. Also checks the broker's answers to acks, nacks and extends.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash};

use millrace_core::{Delivery, DeliveryId, Offset};

use super::clock::{Clock, Moment};
use super::groups::GroupModel;
use super::ids::{GroupId, MemberId};
use super::leases::{Lease, Leases};
use super::tasks::{Response, Task, TaskId};
use super::topic_model::{CreatedBy, TopicModel};
use crate::coverage::{Case, Coverage};

#[derive(Default)]
pub(super) struct Deliveries {
    pub(super) count: u64,
    pub(super) last_at_ms: u64,
    /// The task that each delivery id has referred to, in any run of the broker.
    targets: HashMap<DeliveryId, DeliveryTarget>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct DeliveryTarget {
    group: GroupId,
    stored_as: Option<u64>,
    task: TaskId,
    serial: u64,
}

impl Deliveries {
    /// The task of a delivery, unless its event or its group was lost in a crash.
    fn task_of<'a>(
        &self,
        id: &DeliveryId,
        group_model: &'a mut GroupModel,
    ) -> Option<(&'a mut Leases, TaskId, &'a mut Task)> {
        let target = self.targets[id];
        let group = &mut group_model.groups[target.group.0];
        let task = group.tasks.get_mut(&target.task)?;
        let is_same = (group.stored_as, task.serial) == (target.stored_as, target.serial);
        is_same.then_some((&mut group.leases, target.task, task))
    }
}

/// Only the delivery id distinguishes a replayed dead letter from a late attempt at the original.
fn task_id(delivery: &Delivery) -> TaskId {
    let text = delivery.id.to_string();
    let dead_letter = text.split('-').nth(5).and_then(|hex| u64::from_str_radix(hex, 16).ok());
    TaskId { offset: delivery.offset(), dead_letter: dead_letter.map(Offset) }
}

/// The parts of the oracle that deliveries and responses are checked against.
pub(crate) struct DeliveryCheck<'a> {
    pub(super) deliveries: &'a mut Deliveries,
    pub(super) group_model: &'a mut GroupModel,
    pub(super) topic_model: &'a mut TopicModel,
    pub(super) clock: &'a mut Clock,
    pub(super) coverage: &'a mut Coverage,
    pub(super) digest: &'a mut DefaultHasher,
}

impl DeliveryCheck<'_> {
    /// The broker fetched `delivery` at some time after `requested`.
    pub(crate) fn on_delivery(&mut self, member: MemberId, delivery: &Delivery, requested: Moment) {
        let Delivery { id: delivery_id, topic, attempt, .. } = delivery;
        (self.clock.now.ms, member.0, delivery_id, attempt).hash(self.digest);
        self.deliveries.count += 1;
        self.deliveries.last_at_ms = self.clock.now.ms;
        let id = task_id(delivery);
        self.topic_model.on_confirmed(topic, id.offset, "delivered", self.clock.now.ms);

        let GroupModel { groups, members, .. } = &mut *self.group_model;
        let membership =
            members[member.0].memberships.iter().find(|it| groups[it.group.0].spec.topic == *topic);
        let membership =
            membership.unwrap_or_else(|| panic!("{member:?} does not subscribe to {topic:?}"));
        let what = format_args!("{id} of {topic:?}, for {member:?} of {:?},", membership.group);
        assert!(
            membership.left.is_none_or(|left| requested < left),
            "{what} comes after the unsubscribe"
        );

        let (group, event) =
            (&mut groups[membership.group.0], self.topic_model.entry(topic, id.offset));
        let mut json = Vec::new();
        delivery.write_event(&mut json);
        assert!(json == event.json.as_bytes(), "{what} is not what was stored");
        assert!(group.covers(id.offset, event), "{what} is not the group's to get");
        assert!(*attempt <= group.attempts_max(), "{what} comes more often than maxAttempts");

        let entry = match id.dead_letter {
            Some(dead_letter) => self.topic_model.entry(&topic.dead_letters(), dead_letter),
            None => event,
        };
        if id.dead_letter.is_some() {
            let is_replayed = matches!(entry.created_by, CreatedBy::DeadLetter { group, offset, replayed: Some(_) }
                if (group, offset) == (membership.group, id.offset));
            assert!(is_replayed, "{what} was not replayed to this group");
            self.coverage.record(Case::Replayed);
        }
        let is_fresh = group.expiry_of(entry).is_none_or(|expiry| requested.unix_ms <= expiry);
        assert!(is_fresh, "{what} is past its ttl");

        let target = DeliveryTarget {
            group: membership.group,
            stored_as: group.stored_as,
            task: id,
            serial: entry.serial,
        };
        let earlier = *self.deliveries.targets.entry(*delivery_id).or_insert(target);
        assert_eq!(earlier, target, "the id {delivery_id} names two deliveries");

        group.add_task(id, entry);
        let task = group.tasks.get_mut(&id).expect("just added");
        assert_eq!(*task.id.get_or_insert(*delivery_id), *delivery_id, "{what} has two ids");
        assert!(
            task.acked.is_none_or(|acked| requested < acked),
            "{what} comes again after its ack"
        );
        assert!(
            task.dead_letter.is_none_or(|(_, at)| requested < at),
            "{what} comes after its dead letter"
        );
        let is_counted = task.attempts.iter().all(|(earlier, _)| earlier != attempt);
        assert!(is_counted, "{what} comes twice as attempt {attempt}");
        task.attempts.push((*attempt, self.clock.now.ms));
        self.coverage.add(Case::Filtered, group.spec.filter.is_some().into());
        self.coverage.add(Case::UnderPattern, group.spec.is_under_pattern.into());
        self.coverage.add(Case::Redelivered, (*attempt > 1).into());
        self.coverage.add(Case::AckRepeated, std::mem::take(&mut task.is_ack_in_doubt).into());

        let is_held = task.is_untouched_since(requested) && !membership.is_leaving;
        let until_ms = if is_held { requested.ms + group.limits.ack_timeout_ms } else { 0 };
        let lease =
            Lease { member, task: id, attempt: *attempt, key: group.key_of(event), until_ms };
        if !members[member.0].reconnects_early {
            group.leases.check_order(lease, what, self.coverage);
        }
        let (is_ordered, inflight_max) = (group.spec.options.ordered, group.limits.inflight_max);
        group.leases.add(lease, self.clock.now.ms, is_ordered, inflight_max, what, self.coverage);
    }

    /// A response that names its attempt does not affect any other attempt.
    pub(crate) fn on_response_sent(
        &mut self,
        response: Response,
        ids: &[DeliveryId],
        attempt: Option<u32>,
    ) {
        for id in ids {
            let Some((leases, id, task)) = self.deliveries.task_of(id, self.group_model) else {
                continue;
            };
            let left_ms =
                if let Response::Extend { timeout_ms } = response { timeout_ms } else { 0 };
            for lease in leases.leases_of(id, attempt) {
                lease.until_ms = lease.until_ms.min(self.clock.now.ms + left_ms);
            }
            task.responses_in_flight += 1;
            task.acks_possible += u32::from(response == Response::Ack);
            task.is_rejected |= response == Response::Reject;
        }
    }

    /// The broker says how many of `ids` it knew, but not which.
    pub(crate) fn on_response_answered(
        &mut self,
        response: Response,
        ids: &[DeliveryId],
        (attempt, sent_ms): (Option<u32>, u64),
        count: usize,
    ) {
        let (now, mut known) = (self.clock.moment(), 0);
        for id in ids {
            let Some((leases, task_id, task)) = self.deliveries.task_of(id, self.group_model)
            else {
                continue;
            };
            known += 1;
            // Two responses that are in flight together may be applied in either order.
            let was_alone = task.responses_in_flight == 1 && task.last_response.ms < sent_ms;
            (task.responses_in_flight, task.last_response) = (task.responses_in_flight - 1, now);
            match response {
                Response::Ack if count == 0 => task.acks_possible -= 1,
                Response::Ack if count == ids.len() => {
                    assert!(task.acked.replace(now).is_none(), "{id} is settled by two acks");
                    assert!(task.dead_letter.is_none(), "{id} is both acked and a dead letter");
                    self.coverage.record(Case::Acked);
                }
                Response::Nack { delay_ms: 1.. } => self.coverage.add(Case::Delayed, count as u64),
                Response::Extend { timeout_ms } if count == 1 && was_alone => {
                    // The extension is known to apply only to a lease that was certainly still
                    // running.
                    for lease in
                        leases.leases_of(task_id, attempt).filter(|it| it.until_ms > now.ms)
                    {
                        lease.until_ms = sent_ms + timeout_ms;
                        self.coverage.record(Case::Extended);
                    }
                }
                _ => {}
            }
        }
        assert!(count <= known, "an id from a lost history settles another delivery: {ids:?}");
    }
}
