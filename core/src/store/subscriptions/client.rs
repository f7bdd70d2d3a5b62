//! One `clientId` in one log: its memberships, its polls and streams, and who may use it.

use std::collections::{BTreeMap, VecDeque};

use super::entry::MembershipKey;
use crate::group::{GroupId, MemberId};
use crate::leases::Leases;
use crate::message::{Consumer, Context, Notice};
use crate::{ApiError, Caller, ErrorCode, LogId, Millis, Name};

/// The most polls and streams of one `clientId` at a time. Each of them is woken for every event.
const CONSUMERS_MAX: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Membership {
    pub(crate) group: GroupId,
    pub(crate) member: MemberId,
    /// The membership is in `Client::ready`.
    is_ready: bool,
}

#[derive(Default)]
pub(crate) struct Client {
    memberships: BTreeMap<MembershipKey, Membership>,
    /// The memberships that are not live.
    inactive: Vec<MembershipKey>,
    /// The memberships that may have something to fetch.
    ready: VecDeque<MembershipKey>,
    /// The polls and streams, and whether each waits for a `Ready` notice.
    consumers: Vec<(Consumer, bool)>,
    /// The last subscribe, poll or ack. It keeps the client live for an ack timeout, unless it hangs up.
    active_at: Millis,
    leases: Leases,
    /// The client's responses are queued to be reported to its other logs.
    is_reporting: bool,
    /// The user who first used this `clientId`, on a broker with access rules.
    owner: Option<Name>,
    /// Who last used it in this run.
    caller: Option<Caller>,
    /// The client's groups are known to have the views that this caller's rights give.
    is_authorized: bool,
}

impl Client {
    pub(crate) fn memberships(&self) -> &BTreeMap<MembershipKey, Membership> {
        &self.memberships
    }

    /// The groups that the client subscribed to itself.
    pub(crate) fn direct_groups(&self) -> impl Iterator<Item = GroupId> {
        self.memberships.iter().filter(|(key, _)| key.is_direct()).map(|(_, it)| it.group)
    }

    /// Adds a membership, which is not live until the client's next sign of life.
    pub(super) fn add_membership(&mut self, key: MembershipKey, group: GroupId, member: MemberId) {
        self.inactive.push(key);
        self.memberships.insert(key, Membership { group, member, is_ready: false });
    }

    pub(super) fn remove_membership(&mut self, key: MembershipKey) {
        self.memberships.remove(&key);
    }

    /// When the client last showed a sign of life. An open poll or stream is one.
    pub(super) fn active_at(&self, now: Millis) -> Millis {
        if self.has_consumers() { now } else { self.active_at }
    }

    pub(super) fn set_active_at(&mut self, now: Millis) {
        self.active_at = now;
    }

    pub(super) fn mark_inactive(&mut self, key: MembershipKey) {
        self.inactive.push(key);
    }

    pub(super) fn mark_all_inactive(&mut self) {
        self.inactive = self.memberships.keys().copied().collect();
    }

    /// Takes the inactive memberships, which the caller must make live.
    pub(super) fn drain_inactive(&mut self) -> impl Iterator<Item = Membership> {
        self.inactive.drain(..).filter_map(|key| self.memberships.get(&key).copied())
    }

    pub(super) fn has_consumers(&self) -> bool {
        !self.consumers.is_empty()
    }

    /// Adds a poll or a stream, unless it is known.
    pub(super) fn attach(&mut self, consumer: Consumer) -> Result<(), ApiError> {
        if self.consumers.iter().all(|(other, _)| *other != consumer) {
            if self.consumers.len() == CONSUMERS_MAX {
                let message =
                    format!("a clientId may have {CONSUMERS_MAX} polls and streams at a time");
                return Err(ApiError::new(ErrorCode::LimitReached, message));
            }
            self.consumers.push((consumer, false));
        }
        Ok(())
    }

    /// Removes a poll or a stream. Returns whether it was attached.
    pub(super) fn detach(&mut self, consumer: Consumer) -> bool {
        self.consumers.extract_if(.., |(other, _)| *other == consumer).count() > 0
    }

    pub(super) fn set_waiting(&mut self, consumer: Consumer, is_waiting: bool) {
        if let Some(found) = self.consumers.iter_mut().find(|(other, _)| *other == consumer) {
            found.1 = is_waiting;
        }
    }

    /// Sends `Ready` to the waiting polls and streams, unless an isolated attempt must end first.
    pub(super) fn wake(&mut self, log: LogId, cx: &mut Context) {
        if self.leases.has_suspect() {
            return;
        }
        for (consumer, is_waiting) in &mut self.consumers {
            if std::mem::take(is_waiting) {
                cx.notify(consumer.shard, Notice::Ready(consumer.id, log));
            }
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn mark_ready(&mut self, key: MembershipKey) {
        let membership = self.memberships.get_mut(&key).expect("a member has its membership");
        if !std::mem::replace(&mut membership.is_ready, true) {
            self.ready.push_back(key);
        }
    }

    /// Calls `fetch` for each ready membership, until it returns that it left events behind.
    pub(super) fn fetch_ready(&mut self, mut fetch: impl FnMut(Membership, &mut Leases) -> bool) {
        while !self.leases.has_suspect()
            && let Some(key) = self.ready.pop_front()
        {
            let Some(membership) = self.memberships.get_mut(&key) else { continue };
            membership.is_ready = fetch(*membership, &mut self.leases);
            if membership.is_ready {
                // It goes to the back, so that a busy topic does not starve the client's others.
                return self.ready.push_back(key);
            }
        }
    }

    pub(super) fn leases_mut(&mut self) -> &mut Leases {
        &mut self.leases
    }

    /// Returns whether the client was reporting before.
    pub(super) fn set_reporting(&mut self, is_reporting: bool) -> bool {
        std::mem::replace(&mut self.is_reporting, is_reporting)
    }

    pub(crate) fn owner(&self) -> Option<&Name> {
        self.owner.as_ref()
    }

    pub(super) fn set_owner(&mut self, user: Name) {
        self.owner = Some(user);
    }

    pub(super) fn caller(&self) -> Option<&Caller> {
        self.caller.as_ref()
    }

    pub(super) fn set_caller(&mut self, caller: &Caller) {
        (self.caller, self.is_authorized) = (Some(caller.clone()), false);
    }

    pub(crate) fn is_authorized_for(&self, caller: &Caller) -> bool {
        self.is_authorized && self.caller() == Some(caller)
    }

    pub(super) fn set_authorized(&mut self, is_authorized: bool) {
        self.is_authorized = is_authorized;
    }
}
