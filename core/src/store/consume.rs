//! How subscribers come and go, and fetch their deliveries.

use super::Store;
use super::catalog::{Membership, Reading};
use crate::group::{Batch, GroupId};
use crate::leases::Isolation;
use crate::message::{Consumer, Context, Fetch, Fetched, Notice};
use crate::{ApiError, DeliveryId, ErrorCode, Name};

/// Polls and streams of one `clientId` at a time. Each of them is woken for every event.
const CONSUMERS_MAX: usize = 1024;

impl Store {
    /// Notes a sign of life, which brings the client's memberships back into their rotations.
    pub(super) fn touch(&mut self, name: &Name, cx: &Context) {
        let Some(client) = self.catalog.clients.get_mut(name) else { return };
        client.active_at = cx.now.steady;
        let dormant =
            client.dormant.drain(..).filter_map(|seat| client.memberships.get(&seat).copied());
        for Membership { group, member, .. } in dormant.collect::<Vec<_>>() {
            let tracked = self.catalog.mark_dirty(group).expect("a membership's group exists");
            tracked.group.set_live(member, true);
            tracked.review_at =
                tracked.review_at.min(cx.now.steady.after(tracked.group.limits.ack_timeout_ms));
        }
    }

    /// After a group was founded anew. A member that waits for deliveries shows no further sign of life.
    pub(super) fn enliven_attached(&mut self, id: GroupId, cx: &Context) {
        let members = self.catalog.groups[&id].group.members().map(|(_, member)| &member.client);
        let attached = members.filter(|client| !self.catalog.clients[*client].consumers.is_empty());
        attached.cloned().collect::<Vec<_>>().iter().for_each(|client| self.touch(client, cx));
    }

    /// Has a client leave its rotations now, unless it has a poll or a stream open.
    pub(super) fn absent(&mut self, name: &Name) {
        let Some(client) = self.catalog.clients.get_mut(name).filter(|it| it.consumers.is_empty())
        else {
            return;
        };
        client.dormant = client.memberships.keys().copied().collect();
        for Membership { group, member, .. } in Vec::from_iter(client.memberships.values().copied())
        {
            let tracked = self.catalog.mark_dirty(group).expect("a membership's group exists");
            tracked.group.set_live(member, false);
        }
    }

    pub(super) fn fetch(&mut self, fetch: Fetch, cx: &mut Context) {
        if let Err(refusal) = self.clear(&fetch.client, &fetch.caller, cx) {
            return self.reply(&fetch, Err(refusal), cx);
        }
        if let Some(client) = self.catalog.clients.get_mut(&fetch.client)
            && client.consumers.iter().all(|(consumer, _)| *consumer != fetch.consumer)
        {
            if client.consumers.len() == CONSUMERS_MAX {
                let message =
                    format!("a clientId may have {CONSUMERS_MAX} polls and streams at a time");
                return self.reply(
                    &fetch,
                    Err(ApiError::new(ErrorCode::LimitReached, message)),
                    cx,
                );
            }
            client.consumers.push((fetch.consumer, false));
        }
        self.touch(&fetch.client, cx);
        // Whatever came before this fetch, an ack that made room for one, must count.
        self.dispatch(cx);

        let batch = self.take(&fetch, cx);
        let reading =
            self.groups_of(&fetch.client, batch.deliveries.is_empty() && !self.reads.is_empty());
        for id in reading {
            if let Reading::FromDisk(fetches) =
                &mut self.catalog.groups.get_mut(&id).expect("just found").reading
            {
                return fetches.push(fetch);
            }
        }
        self.answer_fetch(&fetch, batch, cx);
    }

    /// Answers a fetch that has waited for a read.
    pub(super) fn resume_fetch(&mut self, fetch: &Fetch, cx: &mut Context) {
        let batch = self.take(fetch, cx);
        self.answer_fetch(fetch, batch, cx);
    }

    /// Having nothing because a read failed is an error, never an empty answer.
    fn answer_fetch(&mut self, fetch: &Fetch, batch: Batch, cx: &mut Context) {
        let may_have_failed = batch.deliveries.is_empty() && cx.stats.damaged_reads.get() > 0;
        let groups = self.groups_of(&fetch.client, may_have_failed);
        let failure = groups.iter().find_map(|id| match &self.catalog.groups[id].reading {
            Reading::Failed { refusal, .. } => Some(refusal.clone()),
            Reading::No | Reading::FromDisk(_) => None,
        });
        self.reply(fetch, failure.map_or(Ok(batch), Err), cx);
    }

    /// A client's groups, or none unless `wanted`, which spares the usual fetch a walk over them.
    fn groups_of(&self, client: &Name, wanted: bool) -> Vec<GroupId> {
        let client = self.catalog.clients.get(client).filter(|_| wanted);
        client
            .iter()
            .flat_map(|client| client.memberships.values())
            .map(|membership| membership.group)
            .collect()
    }

    fn take(&mut self, fetch: &Fetch, cx: &Context) -> Batch {
        let mut batch = Batch::new(fetch);
        if self.must_wait_for_mandate(&fetch.client, cx) {
            return batch;
        }
        while let Some(client) = self.catalog.clients.get_mut(&fetch.client)
            && !client.leases.has_suspect()
            && let Some(seat) = client.ready.pop_front()
        {
            let Some(membership) = client.memberships.get_mut(&seat) else { continue };
            let id = membership.group;
            let group =
                &mut self.catalog.groups.get_mut(&id).expect("a membership's group exists").group;
            let has_more =
                group.fetch(membership.member, &mut batch, &mut client.leases, (cx.now, &cx.stats));
            membership.ready = has_more;
            // To the back, so that a busy topic does not starve the client's others.
            client.ready.extend(has_more.then_some(seat));
            self.catalog.mark_dirty(id);
            if has_more {
                break;
            }
        }
        batch
    }

    fn reply(&mut self, fetch: &Fetch, batch: Result<Batch, ApiError>, cx: &mut Context) {
        let must_wait = self.must_wait_for_mandate(&fetch.client, cx);
        let mut isolation = batch.as_ref().map_or(Isolation::None, |batch| batch.isolation);
        let client = self.catalog.clients.get_mut(&fetch.client);
        let more = client.is_some_and(|client| {
            if client.leases.has_suspect() {
                isolation = Isolation::Alone;
            }
            let more = !client.ready.is_empty() && !must_wait && isolation != Isolation::Alone;
            let mut consumers = client.consumers.iter_mut();
            if let Some((_, is_waiting)) =
                consumers.find(|(consumer, _)| *consumer == fetch.consumer)
            {
                *is_waiting = !more;
            }
            more
        });
        let fetched = Fetched { deliveries: batch.map(|it| it.deliveries), more, isolation };
        cx.notify(fetch.consumer.shard, Notice::Fetched(fetch.consumer.id, self.id, fetched));
    }

    pub(super) fn unfetch(&mut self, consumer: Consumer, ids: &[DeliveryId]) {
        for id in ids {
            if let Some(tracked) = self.catalog.mark_dirty(id.group) {
                tracked.group.unfetch(*id, consumer);
            }
        }
    }

    pub(super) fn detach(&mut self, name: &Name, consumer: Consumer, hung_up: bool, cx: &Context) {
        let Some(client) = self.catalog.clients.get_mut(name) else { return };
        // One that was refused says nothing about the client, which may be another user's.
        if client.consumers.extract_if(.., |(other, _)| *other == consumer).count() == 0
            && client.owner.is_some()
        {
            return;
        }
        client.active_at = cx.now.steady;
        if !hung_up {
            return;
        }
        for Membership { group, member, .. } in Vec::from_iter(client.memberships.values().copied())
        {
            let tracked = self.catalog.mark_dirty(group).expect("a membership's group exists");
            tracked.group.hang_up(member, consumer);
        }
        self.absent(name);
    }
}
