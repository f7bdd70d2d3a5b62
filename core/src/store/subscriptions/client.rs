//! One `clientId` in one log: its memberships, its polls and streams, and who may use it.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::MEMBER_BYTES;
use super::rotation::{Rotation, after};
use super::tasks::Lane;
use crate::group::{GroupId, MemberId};
use crate::leases::Leases;
use crate::message::{Consumer, Context, Notice};
use crate::store::topics::TopicId;
use crate::{Account, ApiError, Caller, Charge, ErrorCode, LogId, Millis, Name, Resource};

/// The most polls and streams of one `clientId` at a time. Each of them is woken for every event.
const CONSUMERS_MAX: usize = 1024;
/// About what a client takes in its log and in the client routers.
pub(super) const CLIENT_BYTES: usize = 1536;

/// A group that a client is a member of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MembershipKey {
    pub(super) topic: TopicId,
    pub(super) group: GroupId,
}

/// Each membership is either in `ready`, or its group knows that it wants events. A fetch therefore has
/// to visit only the first kind.
pub(crate) struct Client {
    memberships: BTreeMap<MembershipKey, MemberId>,
    /// The groups that the client subscribed to itself, by their topic or pattern.
    subscriptions: BTreeMap<TopicId, GroupId>,
    /// The memberships that are not live.
    inactive: BTreeSet<MembershipKey>,
    /// The memberships that may have something to fetch.
    ready: Rotation<MembershipKey>,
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
    authorization: Authorization,
    memory: Charge,
    /// The subscriptions that this log counts.
    counted: Charge,
}

/// Which of the client's groups are known to have the views that its caller's rights give.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Authorization {
    /// Those up to this topic, or none.
    Through(Option<TopicId>),
    All,
}

impl Client {
    pub(super) fn new(account: &Account) -> Self {
        let (memberships, subscriptions, inactive, ready, consumers) = Default::default();
        let (active_at, leases, is_reporting, owner, caller) = Default::default();
        Self {
            memberships,
            subscriptions,
            inactive,
            ready,
            consumers,
            active_at,
            leases,
            is_reporting,
            owner,
            caller,
            authorization: Authorization::Through(None),
            memory: account.charge(Resource::Memory, CLIENT_BYTES as u64),
            counted: account.charge(Resource::Subscriptions, 0),
        }
    }

    pub(crate) fn account(&self) -> &Account {
        self.memory.account()
    }

    pub(super) fn lane(&self) -> Lane {
        Lane::of(self.account(), self.subscriptions.keys().next().copied().unwrap_or(TopicId::MAX))
    }

    pub(super) fn has_memberships(&self) -> bool {
        !self.memberships.is_empty()
    }

    pub(super) fn member_in(&self, key: MembershipKey) -> Option<MemberId> {
        self.memberships.get(&key).copied()
    }

    /// The first membership after `last`.
    pub(super) fn next_membership(
        &self,
        last: Option<MembershipKey>,
    ) -> Option<(MembershipKey, MemberId)> {
        self.memberships.range(after(last)).next().map(|(key, member)| (*key, *member))
    }

    /// The group through which the client subscribes to this topic or pattern.
    pub(crate) fn subscription_to(&self, topic: TopicId) -> Option<GroupId> {
        self.subscriptions.get(&topic).copied()
    }

    /// The topics and patterns after `last` that the client subscribes to, with their groups.
    pub(crate) fn subscriptions(
        &self,
        last: Option<TopicId>,
    ) -> impl Iterator<Item = (TopicId, GroupId)> {
        self.subscriptions.range(after(last)).map(|(topic, id)| (*topic, *id))
    }

    pub(super) fn subscription_count(&self) -> usize {
        self.subscriptions.len()
    }

    /// Adds a membership. One that is not live becomes so at the client's next sign of life.
    pub(super) fn add_membership(&mut self, key: MembershipKey, member: MemberId, is_live: bool) {
        self.memberships.insert(key, member);
        self.ready.insert(key);
        self.inactive.extend((!is_live).then_some(key));
    }

    pub(super) fn remove_membership(&mut self, key: MembershipKey) {
        self.memberships.remove(&key);
        self.inactive.remove(&key);
        self.ready.remove(key);
    }

    /// Notes that a membership is, or is no longer, one that the client subscribed to itself.
    pub(super) fn set_subscribed(
        &mut self,
        key: MembershipKey,
        is_subscribed: bool,
        is_counted: bool,
    ) {
        match is_subscribed {
            true => self.subscriptions.insert(key.topic, key.group),
            false => self.subscriptions.remove(&key.topic),
        };
        let change = if is_subscribed { 1 } else { -1 } * i64::from(is_counted);
        self.counted.set(self.counted.amount().wrapping_add_signed(change));
        self.memory.set((CLIENT_BYTES + self.subscriptions.len() * MEMBER_BYTES) as u64);
    }

    /// When the client last showed a sign of life. An open poll or stream is one.
    pub(super) fn active_at(&self, now: Millis) -> Millis {
        if self.has_consumers() { now } else { self.active_at }
    }

    pub(super) fn set_active_at(&mut self, now: Millis) {
        self.active_at = now;
    }

    pub(super) fn mark_inactive(&mut self, key: MembershipKey) {
        self.inactive.insert(key);
    }

    pub(super) fn has_inactive(&self) -> bool {
        !self.inactive.is_empty()
    }

    /// Takes an inactive membership, which the caller must make live.
    pub(super) fn pop_inactive(&mut self) -> Option<(MembershipKey, MemberId)> {
        self.inactive.pop_first().map(|key| (key, self.memberships[&key]))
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
        self.ready.insert(key);
    }

    pub(super) fn mark_drained(&mut self, key: MembershipKey) {
        self.ready.remove(key);
    }

    /// The next ready membership. They take turns, so that a busy topic does not starve the others.
    pub(super) fn next_ready(&mut self) -> Option<MembershipKey> {
        self.ready.advance()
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

    /// Makes the client the user's whose account this is.
    pub(super) fn set_owner(&mut self, account: &Account) {
        self.owner = account.user().cloned();
        self.memory = account.charge(Resource::Memory, self.memory.amount());
        self.counted = account.charge(Resource::Subscriptions, self.counted.amount());
    }

    pub(super) fn caller(&self) -> Option<&Caller> {
        self.caller.as_ref()
    }

    pub(super) fn set_caller(&mut self, caller: &Caller) {
        if self.caller() != Some(caller) {
            (self.caller, self.authorization) =
                (Some(caller.clone()), Authorization::Through(None));
        }
    }

    pub(crate) fn authorization_for(&self, caller: &Caller) -> Authorization {
        if self.caller() == Some(caller) {
            self.authorization
        } else {
            Authorization::Through(None)
        }
    }

    pub(super) fn set_authorization(&mut self, authorization: Authorization) {
        self.authorization = authorization;
    }
}
