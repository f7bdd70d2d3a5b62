//! Whose a `clientId` is, and what its subscriptions may be given.
//!
//! A group has one view, within which it reads as if by a filter. When a member comes with rights that
//! make another view, the group takes that on if all its members have come with the same. Otherwise the
//! member is refused and the group waits, so nobody's events are passed over for somebody else's rights.

use millrace_wal::record::{Joined, Owned, Record, Viewed};

use super::Store;
use super::catalog::Catalog;
use super::subscribe::filtered;
use crate::access::{View, forbidden, foreign_client};
use crate::group::{Group, GroupId};
use crate::message::Context;
use crate::{ApiError, Caller, DeliveryId, Name, Topics};

pub(super) fn viewed(group: GroupId, view: Option<&View>) -> Record {
    Record::Viewed(Viewed { group: group.0, rules: view.map(View::to_record).unwrap_or_default() })
}

pub(super) fn owned(client: &Name, user: &Name) -> Record {
    Record::Owned(Owned { client: client.key().to_string(), user: user.key().to_string() })
}

impl Catalog {
    pub(super) fn apply_owned(&mut self, record: &Owned) {
        if let Some(client) = self.clients.get_mut(&*record.client) {
            client.owner = Some(Name::from_key(&record.user));
            self.presence.push((Name::from_key(&record.client), true));
        }
    }

    pub(super) fn set_view(&mut self, id: GroupId, view: Option<View>) {
        let Some(tracked) = self.mark_dirty(id) else { return };
        tracked.group.set_view(view);
        for (_, member) in self.groups[&id].group.members() {
            self.clients.get_mut(&member.client).expect("a member's client exists").is_cleared =
                false;
        }
    }

    /// The records of a group's filter, view and members.
    pub(super) fn standing_of(&self, group: &Group) -> Vec<Record> {
        let id = group.id();
        let mut records = Vec::from_iter(group.filter().map(|filter| filtered(id, Some(filter))));
        records.extend(group.view().map(|view| viewed(id, Some(view))));
        for (_, member) in group.members() {
            let (client, subscription) = (member.client.key().to_string(), member.subscription);
            records.push(Record::Joined(Joined { group: id.0, client, subscription }));
            records.extend(
                self.clients[&member.client].owner.iter().map(|it| owned(&member.client, it)),
            );
        }
        records
    }

    pub(super) fn check_owner(&self, client: &Name, caller: &Caller) -> Result<(), ApiError> {
        let owner = self.clients.get(client).and_then(|client| client.owner.as_ref());
        if caller.may_act_for(owner) { Ok(()) } else { Err(foreign_client()) }
    }

    /// Notes with which rights a client has come. Returns the record that makes it the caller's, if it
    /// is nobody's yet.
    pub(super) fn present(
        &mut self,
        name: &Name,
        caller: &Caller,
    ) -> Result<Option<Record>, ApiError> {
        self.check_owner(name, caller)?;
        let mut is_owned = false;
        if let Some(client) = self.clients.get_mut(name) {
            (client.caller, client.is_cleared) = (Some(caller.clone()), false);
            is_owned = client.owner.is_some();
        }
        Ok(caller.name().filter(|_| !is_owned).map(|user| owned(name, user)))
    }

    /// The record that gives a group the view of one who is or will be its member, if it has another.
    pub(super) fn adopt_view(
        &self,
        group: &Group,
        client: &Name,
        view: Option<&View>,
    ) -> Result<Option<Record>, ApiError> {
        if group.view() == view {
            return Ok(None);
        }
        let topics = Topics::from_key(group.topic.shared());
        let agrees = |other: &Name| {
            let theirs = self.clients[other].caller.as_ref().map(|it| it.view(&topics, None));
            other == client || theirs.is_some_and(|it| it.is_ok_and(|it| it.as_ref() == view))
        };
        // An empty group's backlog is for those who come back with the rights that it has.
        if group.members().len() > 0 && group.members().all(|(_, member)| agrees(&member.client)) {
            return Ok(Some(viewed(group.id(), view)));
        }
        let (topic, group) = (&group.topic, &group.definition.name);
        Err(forbidden(format!(
            "your rights on {topic:?} differ from those that the members of group {group:?} last came with"
        )))
    }

    fn adopt_views(&self, name: &Name, caller: &Caller) -> Result<Vec<Record>, ApiError> {
        let mut records = Vec::new();
        for (_, membership) in
            self.clients[name].memberships.iter().filter(|(seat, _)| seat.is_direct())
        {
            let group = &self.groups[&membership.group].group;
            let view = caller.view(&Topics::from_key(group.topic.shared()), None)?;
            records.extend(self.adopt_view(group, name, view.as_ref())?);
        }
        Ok(records)
    }

    /// Whether a delivery was last given to this user, or after a restart to any client of theirs.
    pub(super) fn was_delivered_to(&self, id: &DeliveryId, user: &Name) -> bool {
        let Some(tracked) = self.groups.get(&id.group) else { return false };
        let is_theirs =
            |client| self.clients.get(client).is_some_and(|it| it.owner.as_ref() == Some(user));
        match tracked.group.last_client(*id) {
            Some(client) => is_theirs(client),
            None => tracked.group.members().any(|(_, member)| is_theirs(&member.client)),
        }
    }
}

impl Store {
    /// Refuses a fetch unless every subscription of the client has the view that the caller's rights make.
    pub(super) fn clear(
        &mut self,
        name: &Name,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<(), ApiError> {
        let known = self.catalog.clients.get(name);
        if known.is_none_or(|client| client.is_cleared && client.caller.as_ref() == Some(caller)) {
            return Ok(());
        }
        let mut records = Vec::from_iter(self.catalog.present(name, caller)?);
        match self.catalog.adopt_views(name, caller) {
            Ok(more) => records.extend(more),
            Err(refusal) => {
                // It takes nothing, so the other members of its groups must get its share.
                self.absent(name);
                return Err(refusal);
            }
        }
        if self.commit(records.clone(), cx).is_err() {
            // Rights hold on a full disk too. After a restart, the first fetch brings them again.
            records.into_iter().for_each(|record| self.catalog.apply(record));
        }
        self.catalog.clients.get_mut(name).expect("it was just presented").is_cleared = true;
        Ok(())
    }
}
