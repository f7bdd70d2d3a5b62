//! The clients that have subscriptions in one log, and the notices that are due about them.
//!
//! A client exists exactly as long as it has a membership.

use std::collections::VecDeque;
use std::ops::Index;

use foldhash::HashSet;
use millrace_wal::record::{ClientOwner, Record};

use super::client::{Authorization, Client, MembershipKey};
use super::records::owner_record;
use crate::access::foreign_client;
use crate::group::MemberId;
use crate::leases::Sequence;
use crate::message::{Context, Notice};
use crate::tables::ChunkedMap;
use crate::{Account, Accounts, ApiError, Caller, LOOKUP_WORK, LogId, Millis, Name, Slice};

/// How often a client's acks, nacks and extends are reported to its other logs.
const REPORT_INTERVAL_MS: u64 = 50;

#[derive(Default)]
pub(crate) struct ClientTable {
    log: LogId,
    clients: ChunkedMap<Name, Box<Client>>,
    /// The clients that have come or gone since the client routers were last notified.
    presence_changes: VecDeque<(Name, bool)>,
    /// The clients that have a new membership to fetch from, and have yet to be woken for it.
    joined: Vec<Name>,
    /// The attempts that have ended, and that their clients' leases do not know of yet.
    ended_attempts: Vec<(Name, Sequence)>,
    /// The clients that have responses to report to their other logs.
    reporting: Vec<Name>,
    next_report_at: Millis,
    /// The clients that fetched while the instance had no delivery lease.
    awaiting_lease: HashSet<Name>,
}

impl Index<&Name> for ClientTable {
    type Output = Client;

    fn index(&self, name: &Name) -> &Client {
        self.get(name).expect("the caller has found the client")
    }
}

impl ClientTable {
    pub(super) fn new(log: LogId) -> Self {
        Self { log, ..Self::default() }
    }

    pub(super) fn log(&self) -> LogId {
        self.log
    }

    pub(crate) fn get(&self, name: &Name) -> Option<&Client> {
        self.clients.get(name).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, name: &Name) -> Option<&mut Client> {
        self.clients.get_mut(name).map(Box::as_mut)
    }

    pub(super) fn of_member(&mut self, name: &Name) -> &mut Client {
        self.get_mut(name).expect("a member's client exists")
    }

    /// Finds a client, or makes one that `account` pays for. A membership must follow.
    pub(super) fn get_or_insert(
        &mut self,
        name: &Name,
        account: impl FnOnce() -> Account,
    ) -> &mut Client {
        self.clients.entry(name.clone()).or_insert_with(|| {
            self.presence_changes.push_back((name.clone(), true));
            Box::new(Client::new(&account()))
        })
    }

    pub(super) fn add_membership(
        &mut self,
        name: &Name,
        key: MembershipKey,
        member: MemberId,
        is_live: bool,
    ) {
        let client = self.of_member(name);
        client.add_membership(key, member, is_live);
        if client.has_consumers() {
            self.joined.push(name.clone());
        }
    }

    /// Also removes the client, if that was its last membership.
    pub(super) fn remove_membership(&mut self, name: &Name, key: MembershipKey) {
        let client = self.of_member(name);
        client.remove_membership(key);
        if !client.has_memberships() {
            self.clients.remove(name);
            self.presence_changes.push_back((name.clone(), false));
        }
    }

    /// Returns the client, if this has changed its owner.
    pub(super) fn apply_client_owner(
        &mut self,
        record: &ClientOwner,
        accounts: &Accounts,
    ) -> Option<&Client> {
        let (client, user) = (self.clients.get_mut(&*record.client)?, Name::from_key(&record.user));
        if client.owner() == Some(&user) {
            return None;
        }
        client.set_owner(&accounts.of(Some(&user)));
        self.presence_changes.push_back((Name::from_key(&record.client), true));
        Some(client)
    }

    /// Refuses a `clientId` that belongs to another user.
    pub(crate) fn check_owner(&self, name: &Name, caller: &Caller) -> Result<(), ApiError> {
        let owner = self.get(name).and_then(Client::owner);
        if caller.may_act_for(owner) { Ok(()) } else { Err(foreign_client()) }
    }

    /// Notes who is using a `clientId`. Returns the record that makes it the caller's, if it has no
    /// owner yet.
    pub(crate) fn set_caller(
        &mut self,
        name: &Name,
        caller: &Caller,
    ) -> Result<Option<Record>, ApiError> {
        self.check_owner(name, caller)?;
        let mut has_owner = false;
        if let Some(client) = self.get_mut(name) {
            client.set_caller(caller);
            // A client without subscriptions is about to go, and a replay would not find it.
            has_owner = client.owner().is_some() && client.subscription_count() > 0;
        }
        Ok(caller.name().filter(|_| !has_owner).map(|user| owner_record(name, user)))
    }

    pub(crate) fn set_authorization(&mut self, name: &Name, authorization: Authorization) {
        self.of_member(name).set_authorization(authorization);
    }

    /// Notifies every client router of the clients that have come or gone. After a start those are all
    /// clients, and the shards are not ready until that is done.
    pub(crate) fn announce_presence(&mut self, cx: &mut Context) {
        let slice = Slice::new(&cx.stats);
        while !slice.is_over(&cx.stats)
            && let Some((name, present)) = self.presence_changes.pop_front()
        {
            cx.stats.charge(4 * LOOKUP_WORK);
            let owner = self.clients.get(&name).and_then(|client| client.owner());
            let multicast = cx.placement.multicast();
            for shard in cx.placement.shards().filter(|shard| Some(*shard) != multicast) {
                let (client, owner) = (name.clone(), owner.cloned());
                cx.notify(shard, Notice::Presence { client, log: self.log, present, owner });
            }
        }
    }

    pub(super) fn has_unannounced(&self) -> bool {
        !self.presence_changes.is_empty()
    }

    pub(super) fn add_ended_attempts(&mut self, ended: Vec<(Name, Sequence)>) {
        self.ended_attempts.extend(ended);
    }

    /// Passes the ended attempts to their clients' leases. Wakes the clients that had a suspect, and
    /// those with a new membership.
    pub(super) fn wake_unblocked(&mut self, cx: &mut Context) {
        for name in self.joined.drain(..) {
            self.clients.get_mut(&name).into_iter().for_each(|client| client.wake(self.log, cx));
        }
        for (name, sequence) in std::mem::take(&mut self.ended_attempts) {
            if let Some(client) = self.clients.get_mut(&name)
                && client.leases_mut().end(sequence)
            {
                client.wake(self.log, cx);
            }
        }
    }

    /// Notes an ack, a nack or an extend. Returns the client, if it still exists.
    pub(super) fn on_response(
        &mut self,
        name: &Name,
        delivery: Sequence,
        now: Millis,
    ) -> Option<&mut Client> {
        let client = self.clients.get_mut(name)?;
        client.leases_mut().on_response(delivery, now);
        if !client.set_reporting(true) {
            self.reporting.push(name.clone());
        }
        Some(client)
    }

    /// Reports responses to the shard's client router, which knows the clients' other logs.
    pub(super) fn send_reports(&mut self, cx: &mut Context) {
        let now = cx.now.steady;
        if self.reporting.is_empty() || now < self.next_report_at {
            return;
        }
        self.next_report_at = now.after(REPORT_INTERVAL_MS);
        self.reporting.retain(|name| {
            let Some(client) = self.clients.get_mut(name) else { return false };
            let report = client.leases_mut().take_report(now);
            if let Some(age_ms) = report {
                let notice =
                    Notice::ClientResponded { client: name.clone(), log: self.log, age_ms };
                cx.notify(cx.shard, notice);
            }
            client.set_reporting(report.is_some());
            report.is_some()
        });
    }

    /// Takes in the report of another log.
    pub(crate) fn on_report(&mut self, name: &Name, age_ms: u64, now: Millis) {
        if let Some(client) = self.get_mut(name) {
            client.leases_mut().on_report(age_ms, now);
        }
    }

    pub(super) fn await_lease(&mut self, name: &Name) {
        if self.clients.contains_key(name) {
            self.awaiting_lease.insert(name.clone());
        }
    }

    /// Wakes the clients that waited for the delivery lease. The caller has checked that it is back.
    pub(crate) fn wake_awaiting_lease(&mut self, cx: &mut Context) {
        if self.awaiting_lease.is_empty() {
            return;
        }
        for name in std::mem::take(&mut self.awaiting_lease) {
            if let Some(client) = self.clients.get_mut(&name) {
                client.wake(self.log, cx);
            }
        }
    }
}
