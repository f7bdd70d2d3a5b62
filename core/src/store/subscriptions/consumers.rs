//! Handles what polls and streams send: fetches, acks, nacks, extends and hang-ups.
//!
//! In a cluster, nothing is delivered or settled while the instance has no delivery lease. Forwarding
//! concerns only this instance, and needs none.

use super::client::{Client, Membership};
use super::clients::ClientTable;
use super::entry::{DiskRead, GroupEntry};
use super::groups::GroupTable;
use crate::group::{Batch, GroupId, Recipient};
use crate::leases::Isolation;
use crate::message::{Consumer, Context, Fetch, Fetched, Notice, ReturnTo};
use crate::store::topics::TopicCatalog;
use crate::{ApiError, Caller, DeliveryId, DeliveryUpdate, ErrorCode, LogSet, Millis, Name};

pub(crate) struct ConsumerCommands<'a> {
    pub(super) groups: &'a mut GroupTable,
    pub(super) clients: &'a mut ClientTable,
    pub(super) topics: &'a TopicCatalog,
    pub(super) set: &'a LogSet,
}

impl ConsumerCommands<'_> {
    /// Notes a sign of life, which makes all of the client's memberships live.
    pub(crate) fn touch(&mut self, name: &Name, now: Millis) {
        if let Some(client) = self.clients.get_mut(name) {
            activate(client, self.groups, self.topics, now);
        }
    }

    /// Starts the idle time of a new group's members, without making them live.
    pub(crate) fn reset_idle_time(&mut self, id: GroupId, now: Millis) {
        for (_, member) in self.groups[id].group().members() {
            self.clients.of_member(member.client()).set_active_at(now);
        }
    }

    /// Makes those members of a recreated group live that have a poll or a stream open. They wait for
    /// deliveries, and so would show no further sign of life.
    pub(crate) fn touch_attached(&mut self, id: GroupId, now: Millis) {
        let members = self.groups[id].group().members().map(|(_, member)| member.client());
        let attached = members.filter(|client| self.clients[*client].has_consumers());
        Vec::from_iter(attached.cloned()).iter().for_each(|client| self.touch(client, now));
    }

    /// Takes a client out of its groups' rotations, unless it has a poll or a stream open.
    pub(crate) fn deactivate(&mut self, name: &Name) {
        let Some(client) = self.clients.get_mut(name).filter(|it| !it.has_consumers()) else {
            return;
        };
        client.mark_all_inactive();
        for membership in client.memberships().values() {
            let entry = group_of(membership, self.groups, self.topics);
            entry.group_mut().scheduler_mut().set_live(membership.member, false);
        }
    }

    /// Registers the poll or stream that a fetch is for.
    pub(crate) fn attach(&mut self, fetch: &Fetch, now: Millis) -> Result<(), ApiError> {
        if let Some(client) = self.clients.get_mut(&fetch.client) {
            client.attach(fetch.consumer)?;
            activate(client, self.groups, self.topics, now);
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, name: &Name, consumer: Consumer, hung_up: bool, now: Millis) {
        let Some(client) = self.clients.get_mut(name) else { return };
        // A consumer that was refused says nothing about the client, which may be another user's.
        if !client.detach(consumer) && client.owner().is_some() {
            return;
        }
        client.set_active_at(now);
        if hung_up {
            for membership in client.memberships().values() {
                let entry = group_of(membership, self.groups, self.topics);
                entry.group_mut().scheduler_mut().hang_up(membership.member, consumer);
            }
            self.deactivate(name);
        }
    }

    /// Answers a fetch. If that finds nothing while one of the client's groups is reading from the
    /// disk, it waits for the read. `has_reads` saves the usual fetch a walk over those groups.
    pub(crate) fn fetch(&mut self, fetch: Fetch, has_reads: bool, cx: &mut Context) {
        let batch = self.collect(&fetch, cx);
        if batch.is_empty()
            && has_reads
            && let Some(client) = self.clients.get(&fetch.client)
        {
            for membership in client.memberships().values() {
                let entry = self.groups.get_mut(membership.group).expect("a member's group exists");
                if let DiskRead::InProgress(fetches) = entry.disk_read_mut() {
                    return fetches.push(fetch);
                }
            }
        }
        // Having nothing because a read failed is an error, never an empty answer.
        let may_have_failed = batch.is_empty() && cx.stats.damaged_reads.get() > 0;
        let error = may_have_failed.then(|| self.find_read_error(&fetch.client)).flatten();
        self.reply(&fetch, error.map_or(Ok(batch), Err), cx);
    }

    fn collect(&mut self, fetch: &Fetch, cx: &Context) -> Batch {
        let mut batch = Batch::new(fetch);
        if !self.await_lease(&fetch.client, cx)
            && let Some(client) = self.clients.get_mut(&fetch.client)
        {
            client.fetch_ready(|membership, leases| {
                let group = group_of(&membership, self.groups, self.topics).group_mut();
                group.fetch(membership.member, &mut batch, leases, cx.now, &cx.stats)
            });
        }
        batch
    }

    fn find_read_error(&self, client: &Name) -> Option<ApiError> {
        let mut memberships = self.clients.get(client)?.memberships().values();
        memberships.find_map(|membership| match self.groups[membership.group].disk_read() {
            DiskRead::Failed { error, .. } => Some(error.clone()),
            DiskRead::Idle | DiskRead::InProgress(_) => None,
        })
    }

    pub(crate) fn reply(
        &mut self,
        fetch: &Fetch,
        batch: Result<Batch, ApiError>,
        cx: &mut Context,
    ) {
        let lacks_lease = self.await_lease(&fetch.client, cx);
        let mut isolation = batch.as_ref().map_or(Isolation::None, Batch::isolation);
        let mut more = false;
        if let Some(client) = self.clients.get_mut(&fetch.client) {
            if client.leases_mut().has_suspect() {
                isolation = Isolation::Alone;
            }
            more = client.has_ready() && !lacks_lease && isolation != Isolation::Alone;
            client.set_waiting(fetch.consumer, !more);
        }
        let fetched = Fetched { deliveries: batch.map(Batch::into_deliveries), more, isolation };
        let Consumer { shard, id } = fetch.consumer;
        cx.notify(shard, Notice::Fetched(id, self.clients.log(), fetched));
    }

    /// Returns whether a client has to wait for the delivery lease. It is woken when that is back.
    fn await_lease(&mut self, client: &Name, cx: &Context) -> bool {
        let must_wait =
            !self.set.broker.has_delivery_lease(cx.now.steady) && *client != Name::forwarder();
        if must_wait {
            self.clients.await_lease(client);
        }
        must_wait
    }

    pub(crate) fn unfetch(&mut self, consumer: Consumer, ids: &[DeliveryId]) {
        for id in ids {
            if let Some(entry) = self.groups.mark_dirty(id.group, self.topics) {
                entry.group_mut().scheduler_mut().unfetch(*id, consumer);
            }
        }
    }

    /// Returns how many of the deliveries were unsettled.
    pub(crate) fn ack(
        &mut self,
        mut ids: Vec<DeliveryId>,
        caller: &Caller,
        from: ReturnTo,
        cx: &Context,
    ) -> Result<usize, ApiError> {
        self.check_lease(from, cx)?;
        ids.retain(|id| self.may_settle(*id, caller, from, cx));
        let mut count = 0;
        for id in ids {
            if let Some(entry) = self.groups.mark_dirty(id.group, self.topics)
                && let Some(recipient) = entry.group_mut().scheduler_mut().ack(id)
            {
                count += 1;
                self.on_response(recipient, None, cx.now.steady);
            }
        }
        cx.stats.acked.add(count);
        Ok(count)
    }

    /// Applies a nack or an extend. Returns 1, or 0 if the delivery is unknown.
    pub(crate) fn update(
        &mut self,
        id: DeliveryId,
        attempt: Option<u32>,
        update: DeliveryUpdate,
        caller: &Caller,
        from: ReturnTo,
        cx: &Context,
    ) -> Result<usize, ApiError> {
        self.check_lease(from, cx)?;
        if !self.may_settle(id, caller, from, cx) {
            return Ok(0);
        }
        let Some(entry) = self.groups.mark_dirty(id.group, self.topics) else { return Ok(0) };
        let scheduler = entry.group_mut().scheduler_mut();
        let Some(result) = scheduler.update(id, attempt, update, cx.now.steady) else {
            return Ok(0);
        };
        let recipient = result.inspect_err(|_| cx.stats.stale_answers.add(1))?;
        let extended_until = scheduler.extended_until(id);
        self.on_response(recipient, extended_until, cx.now.steady);
        Ok(1)
    }

    fn on_response(&mut self, recipient: Recipient, extended_until: Option<Millis>, now: Millis) {
        let Some((name, sequence)) = recipient else { return };
        let Some(client) = self.clients.on_response(&name, sequence, now) else { return };
        if let Some(until) = extended_until {
            client.leases_mut().extend(sequence, until);
        }
        activate(client, self.groups, self.topics, now);
    }

    fn check_lease(&self, from: ReturnTo, cx: &Context) -> Result<(), ApiError> {
        if self.set.broker.has_delivery_lease(cx.now.steady) || is_adapter(from, cx) {
            return Ok(());
        }
        let message = "the instance that owns the subscription cannot record its progress";
        Err(ApiError::new(ErrorCode::ClusterUnavailable, message))
    }

    fn may_settle(&self, id: DeliveryId, caller: &Caller, from: ReturnTo, cx: &Context) -> bool {
        // The ids of forwarded deliveries can be guessed, so only the adapter may settle them.
        let is_reserved = cx.placement.adapter().is_some()
            && !is_adapter(from, cx)
            && self.groups.get(id.group).is_some_and(|entry| entry.key().is_forwarding());
        !is_reserved && caller.name().is_none_or(|user| self.was_delivered_to(id, user))
    }

    /// Whether a delivery last went to this user or, after a restart, whether they have any member.
    fn was_delivered_to(&self, id: DeliveryId, user: &Name) -> bool {
        let Some(group) = self.groups.get(id.group).map(GroupEntry::group) else { return false };
        let is_theirs = |client| self.clients.get(client).and_then(Client::owner) == Some(user);
        match group.scheduler().last_client(id) {
            Some(client) => is_theirs(client),
            None => group.members().any(|(_, member)| is_theirs(member.client())),
        }
    }
}

fn is_adapter(from: ReturnTo, cx: &Context) -> bool {
    matches!(from, ReturnTo::ClientRouter(shard, _) if Some(shard) == cx.placement.adapter())
}

/// The group of a membership, which is queued for a step.
fn group_of<'a>(
    membership: &Membership,
    groups: &'a mut GroupTable,
    topics: &TopicCatalog,
) -> &'a mut GroupEntry {
    groups.mark_dirty(membership.group, topics).expect("a member's group exists")
}

fn activate(client: &mut Client, groups: &mut GroupTable, topics: &TopicCatalog, now: Millis) {
    client.set_active_at(now);
    for membership in client.drain_inactive() {
        let entry = group_of(&membership, groups, topics);
        entry.group_mut().scheduler_mut().set_live(membership.member, true);
        let silent_at = now.after(entry.group().limits().ack_timeout_ms);
        entry.set_check_members_at(entry.check_members_at().min(silent_at));
    }
}
