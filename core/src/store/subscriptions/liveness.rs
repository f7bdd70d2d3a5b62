//! Finds the members of a group that have fallen silent, and those that are idle for good.

use super::client::MembershipKey;
use super::dispatch::Dispatcher;
use super::entry::MemberCheck;
use crate::group::{GroupId, MemberId};
use crate::message::Context;
use crate::{LOOKUP_WORK, Millis, Name};

/// How many members one step looks at.
const STEP_MEMBERS: usize = 64;

/// After the shard's thread was paused, every client looks idle, so none expires for this long.
const RESUME_GRACE_MS: u64 = 60_000;

/// What has been idle for longer than `subscription.idle.expiry`.
pub(crate) struct IdleMembers {
    pub(crate) clients: Vec<Name>,
    /// The whole group is to be removed.
    pub(crate) is_group_idle: bool,
}

impl Dispatcher<'_> {
    /// While a check is due, takes some silent members out of the rotation and returns some idle ones.
    pub(crate) fn check_members(&mut self, id: GroupId, cx: &Context) -> Option<IdleMembers> {
        let (now, idle_expiry_ms) = (cx.now.steady, self.groups.set.config.idle_expiry_ms);
        let entry = self.groups.get_mut(id).filter(|entry| entry.check_members_at() <= now)?;
        // A per-topic group is removed only with its pattern group.
        let idle_ms = if entry.is_stored() { idle_expiry_ms } else { u64::MAX };
        let ack_timeout_ms = entry.group().limits().ack_timeout_ms;
        let grace_until = cx.resumed_at.after(idle_ms.min(RESUME_GRACE_MS));
        let idle_after = |active_at: Millis| active_at.after(idle_ms).max(grace_until);

        let first = MemberCheck {
            from: MemberId::FIRST,
            next_at: Millis(u64::MAX),
            all_idle_at: Millis(0),
        };
        let mut check = entry.member_check.take().map_or(first, |check| *check);
        let (mut silent, mut idle) = (Vec::new(), Vec::new());
        let mut members = entry.group().scheduler().members().iter_from(check.from);
        for (member_id, member) in members.by_ref().take(STEP_MEMBERS) {
            cx.stats.charge(2 * LOOKUP_WORK);
            let client = self.clients.of_member(member.client());
            let active_at = client.active_at(now);
            let (silent_at, idle_at) = (active_at.after(ack_timeout_ms), idle_after(active_at));
            if member.is_live() && silent_at <= now {
                client.mark_inactive(MembershipKey { topic: entry.source().topic, group: id });
                silent.push(member_id);
            } else if member.is_live() {
                check.next_at = check.next_at.min(silent_at);
            }
            if idle_at <= now {
                idle.push(member.client().clone());
            } else {
                check.next_at = check.next_at.min(idle_at);
            }
            check.all_idle_at = check.all_idle_at.max(idle_at);
        }
        let rest = { members }.next().map(|(from, _)| from);
        for member in silent {
            entry.group_mut().scheduler_mut().set_live(member, false);
        }
        if let Some(from) = rest {
            entry.member_check = Some(Box::new(MemberCheck { from, ..check }));
            return (!idle.is_empty())
                .then_some(IdleMembers { clients: idle, is_group_idle: false });
        }

        // Members fall silent one by one and each check walks over all of them, so checks are spaced.
        let soonest = now.after((ack_timeout_ms.min(idle_ms) / 16).max(1));
        let group_idle_at = check.all_idle_at.max(idle_after(entry.emptied_at()));
        // A member may have joined or woken where the check had been already.
        let missed_at =
            now.after(if check.from == MemberId::FIRST { u64::MAX } else { ack_timeout_ms });
        entry.set_check_members_at(check.next_at.min(group_idle_at).min(missed_at).max(soonest));
        let is_everyone = idle.len() == entry.group().member_count();
        let is_group_idle = is_everyone
            && (group_idle_at <= now || !entry.group().is_queue_group() && !idle.is_empty());
        (is_group_idle || !idle.is_empty()).then_some(IdleMembers { clients: idle, is_group_idle })
    }
}
