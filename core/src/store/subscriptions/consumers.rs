//! Handles what polls and streams send: fetches, acks, nacks, extends and hang-ups.
//!
//! In a cluster, nothing is delivered or settled while the instance has no delivery lease. Forwarding
//! concerns only this instance, and needs none.

use super::client_tasks::{ClientTask, ClientTasks, PendingFetch};
use super::clients::ClientTable;
use super::entry::GroupEntry;
use super::groups::GroupTable;
use super::tasks::Lane;
use crate::group::{Batch, GroupId, Recipient, STATE_CHANGE_WORK};
use crate::leases::Isolation;
use crate::message::{Consumer, Context, Fetch, Fetched, Notice, ReturnTo};
use crate::store::topics::TopicCatalog;
use crate::{ApiError, Caller, DeliveryId, DeliveryUpdate, ErrorCode, Millis, Name};

pub(crate) struct ConsumerCommands<'a> {
    pub(super) groups: &'a mut GroupTable,
    pub(super) clients: &'a mut ClientTable,
    pub(super) client_tasks: &'a mut ClientTasks,
    pub(super) topics: &'a TopicCatalog,
}

impl ConsumerCommands<'_> {
    /// Notes a sign of life, which makes all of the client's memberships live.
    pub(crate) fn touch(&mut self, name: &Name, now: Millis) {
        let Some(client) = self.clients.get_mut(name) else { return };
        client.set_active_at(now);
        let is_needed = match self.client_tasks.last_of(name) {
            Some(task) => matches!(task, ClientTask::Deactivate { .. }),
            None => client.has_inactive(),
        };
        if is_needed {
            self.client_tasks.push(name, client.lane(), ClientTask::Activate);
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
        if let Some(client) = self.clients.get(name).filter(|it| !it.has_consumers())
            && !matches!(self.client_tasks.last_of(name), Some(ClientTask::Deactivate { .. }))
        {
            self.client_tasks.push(
                name,
                client.lane(),
                ClientTask::Deactivate { hung_up: None, after: None },
            );
        }
    }

    /// Registers the poll or stream that a fetch is for.
    pub(crate) fn attach(&mut self, fetch: &Fetch, now: Millis) -> Result<(), ApiError> {
        if let Some(client) = self.clients.get_mut(&fetch.client) {
            client.attach(fetch.consumer)?;
            client.set_active_at(now);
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
            let task = ClientTask::Deactivate { hung_up: Some(consumer), after: None };
            self.client_tasks.push(name, client.lane(), task);
        }
    }

    /// Queues a fetch that has waited for so many reads from the disk.
    pub(super) fn queue_fetch(&mut self, fetch: Fetch, waits: u8) {
        let name = fetch.client.clone();
        let lane = self.clients.get(&name).map_or(Lane::Background, |client| client.lane());
        self.client_tasks.push(&name, lane, ClientTask::Fetch(PendingFetch::new(fetch, waits)));
    }

    /// Answers a fetch. One that `is_cut_short` is told of further events only afterwards, so that a
    /// poll whose time is up does not fetch again.
    pub(crate) fn reply(
        &mut self,
        fetch: &Fetch,
        batch: Result<Batch, ApiError>,
        is_cut_short: bool,
        cx: &mut Context,
    ) {
        let lacks_lease = self.await_lease(&fetch.client, cx);
        let mut isolation = batch.as_ref().map_or(Isolation::None, Batch::isolation);
        let mut more = false;
        if let Some(client) = self.clients.get_mut(&fetch.client) {
            if client.leases_mut().has_suspect() {
                isolation = Isolation::Alone;
            }
            more = client.has_ready()
                && !is_cut_short
                && !lacks_lease
                && isolation != Isolation::Alone;
            client.set_waiting(fetch.consumer, !more);
        }
        let fetched = Fetched { deliveries: batch.map(Batch::into_deliveries), more, isolation };
        let Consumer { shard, id } = fetch.consumer;
        cx.notify(shard, Notice::Fetched(id, self.clients.log(), fetched));
        if let Some(client) = self.clients.get_mut(&fetch.client).filter(|_| is_cut_short) {
            client.wake(self.groups.log, cx);
        }
    }

    /// Returns whether a client has to wait for the delivery lease. It is woken when that is back.
    pub(super) fn await_lease(&mut self, client: &Name, cx: &Context) -> bool {
        let must_wait = !self.groups.set.broker.has_delivery_lease(cx.now.steady)
            && *client != Name::forwarder();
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
        cx.stats.charge(3 * STATE_CHANGE_WORK * count);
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
        // Nearly every ack comes from a client that is live already.
        if client.has_inactive() || !client.has_consumers() {
            self.touch(&name, now);
        }
    }

    fn check_lease(&self, from: ReturnTo, cx: &Context) -> Result<(), ApiError> {
        if self.groups.set.broker.has_delivery_lease(cx.now.steady) || is_adapter(from, cx) {
            return Ok(());
        }
        let message = "the instance that owns the subscription cannot record its progress";
        Err(ApiError::new(ErrorCode::ClusterUnavailable, message))
    }

    fn may_settle(&self, id: DeliveryId, caller: &Caller, from: ReturnTo, cx: &Context) -> bool {
        // The ids of forwarded deliveries can be guessed, so only the adapter may settle them.
        let is_reserved = cx.placement.adapter().is_some()
            && !is_adapter(from, cx)
            && self.groups.get(id.group).is_some_and(|entry| entry.source().is_forwarding());
        !is_reserved && caller.name().is_none_or(|user| self.was_delivered_to(id, user))
    }

    /// Whether a delivery last went to this user or, after a restart, whether they have any member.
    fn was_delivered_to(&self, id: DeliveryId, user: &Name) -> bool {
        let Some(group) = self.groups.get(id.group).map(GroupEntry::group) else { return false };
        let subscription = self.groups[self.groups.slots[id.group].subscription].group();
        let is_theirs = |client| self.clients.get(client).and_then(|it| it.owner()) == Some(user);
        match group.scheduler().last_client(id) {
            Some(client) => is_theirs(client),
            None => subscription.members().any(|(_, member)| is_theirs(member.client())),
        }
    }
}

fn is_adapter(from: ReturnTo, cx: &Context) -> bool {
    matches!(from, ReturnTo::ClientRouter(shard, _) if Some(shard) == cx.placement.adapter())
}
