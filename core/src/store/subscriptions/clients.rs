//! The clients that have subscriptions in one log, and the notices that are due about them.
//!
//! A client exists exactly as long as it has a membership.

use std::ops::Index;

use foldhash::{HashMap, HashSet};
use millrace_wal::record::{ClientOwner, Record};

use super::client::Client;
use super::records::owner_record;
use crate::access::foreign_client;
use crate::leases::Sequence;
use crate::message::{Context, Notice};
use crate::{ApiError, Caller, LogId, Millis, Name};

/// How often a client's acks, nacks and extends are reported to its other logs.
const REPORT_INTERVAL_MS: u64 = 50;

#[derive(Default)]
pub(crate) struct ClientTable {
    log: LogId,
    clients: HashMap<Name, Client>,
    /// The clients that have come or gone since the client routers were last notified.
    presence_changes: Vec<(Name, bool)>,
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
        &self.clients[name]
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
        self.clients.get(name)
    }

    pub(super) fn get_mut(&mut self, name: &Name) -> Option<&mut Client> {
        self.clients.get_mut(name)
    }

    pub(super) fn of_member(&mut self, name: &Name) -> &mut Client {
        self.get_mut(name).expect("a member's client exists")
    }

    pub(super) fn get_or_insert(&mut self, name: &Name) -> &mut Client {
        self.clients.entry(name.clone()).or_insert_with(|| {
            self.presence_changes.push((name.clone(), true));
            Client::default()
        })
    }

    pub(super) fn remove_if_unused(&mut self, name: &Name) {
        if self[name].memberships().is_empty() {
            self.clients.remove(name);
            self.presence_changes.push((name.clone(), false));
        }
    }

    pub(crate) fn apply_client_owner(&mut self, record: &ClientOwner) {
        if let Some(client) = self.clients.get_mut(&*record.client) {
            client.set_owner(Name::from_key(&record.user));
            self.presence_changes.push((Name::from_key(&record.client), true));
        }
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
            has_owner = client.owner().is_some();
        }
        Ok(caller.name().filter(|_| !has_owner).map(|user| owner_record(name, user)))
    }

    pub(crate) fn mark_authorized(&mut self, name: &Name) {
        self.of_member(name).set_authorized(true);
    }

    /// Notifies every client router of the clients that have come or gone.
    pub(crate) fn announce_presence(&mut self, cx: &mut Context) {
        for (name, present) in self.presence_changes.drain(..) {
            let owner = self.clients.get(&name).and_then(Client::owner);
            for shard in cx.placement.shards() {
                let (client, owner) = (name.clone(), owner.cloned());
                cx.notify(shard, Notice::Presence { client, log: self.log, present, owner });
            }
        }
    }

    pub(super) fn add_ended_attempts(&mut self, ended: Vec<(Name, Sequence)>) {
        self.ended_attempts.extend(ended);
    }

    /// Passes the ended attempts to their clients' leases, and wakes the clients that had a suspect.
    pub(crate) fn end_attempts(&mut self, cx: &mut Context) {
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
    pub(crate) fn send_reports(&mut self, cx: &mut Context) {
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
