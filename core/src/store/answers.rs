//! What subscribers say of their deliveries, ack, nack and extend, and how a client's other logs hear of it.

use super::Store;
use crate::group::Recipient;
use crate::message::{Context, Notice};
use crate::{ApiError, DeliveryId, DeliveryUpdate, Millis, Name};

/// How often a client's answers are reported to its other logs.
const REPORT_INTERVAL_MS: u64 = 50;

#[derive(Default)]
pub(super) struct Reports {
    clients: Vec<Name>,
    next_at: Millis,
}

impl Store {
    /// Returns how many of them were unsettled.
    pub(super) fn ack(&mut self, ids: &[DeliveryId], cx: &Context) -> usize {
        let mut count = 0;
        for id in ids {
            let tracked = self.catalog.mark_dirty(id.group);
            if let Some(recipient) = tracked.and_then(|tracked| tracked.group.ack(*id)) {
                count += 1;
                self.note_answer(recipient, None, cx);
            }
        }
        cx.stats.acked.add(count);
        count
    }

    /// Returns 1, or 0 if the delivery is unknown.
    pub(super) fn amend(
        &mut self,
        id: DeliveryId,
        attempt: Option<u32>,
        update: DeliveryUpdate,
        cx: &Context,
    ) -> Result<usize, ApiError> {
        let Some(tracked) = self.catalog.mark_dirty(id.group) else { return Ok(0) };
        let Some(outcome) = tracked.group.amend(id, attempt, update, cx.now.steady) else {
            return Ok(0);
        };
        let recipient = outcome.inspect_err(|_| cx.stats.stale_answers.add(1))?;
        let extended_until = tracked.group.extended_until(id);
        self.note_answer(recipient, extended_until, cx);
        Ok(1)
    }

    fn note_answer(&mut self, recipient: Recipient, extended_until: Option<Millis>, cx: &Context) {
        let Some((name, sequence)) = recipient else { return };
        let Some(client) = self.catalog.clients.get_mut(&name) else { return };
        client.active_at = cx.now.steady;
        client.leases.answer(sequence, cx.now.steady);
        extended_until.into_iter().for_each(|until| client.leases.extend(sequence, until));
        if !std::mem::replace(&mut client.is_reporting, true) {
            self.reports.clients.push(name.clone());
        }
        if !client.dormant.is_empty() {
            self.touch(&name, cx);
        }
    }

    /// Tells clients' leases of the attempts that have ended, and wakes those that had a suspect.
    pub(super) fn end_attempts(&mut self, cx: &mut Context) {
        for (name, sequence) in std::mem::take(&mut self.catalog.ended) {
            if self.catalog.clients.get_mut(&name).is_some_and(|it| it.leases.end(sequence)) {
                self.wake(&name, cx);
            }
        }
    }

    /// The edge passes each report on, since it knows which logs have the client.
    pub(super) fn report_answers(&mut self, cx: &mut Context) {
        let now = cx.now.steady;
        if self.reports.clients.is_empty() || now < self.reports.next_at {
            return;
        }
        self.reports.next_at = now.after(REPORT_INTERVAL_MS);
        self.reports.clients.retain(|name| {
            let Some(client) = self.catalog.clients.get_mut(name) else { return false };
            let report = client.leases.take_report(now);
            if let Some(age_ms) = report {
                cx.notify(
                    cx.shard,
                    Notice::Answered { client: name.clone(), log: self.id, age_ms },
                );
            }
            client.is_reporting = report.is_some();
            client.is_reporting
        });
    }

    pub(super) fn on_report(&mut self, client: &Name, age_ms: u64, cx: &Context) {
        if let Some(client) = self.catalog.clients.get_mut(client) {
            client.leases.on_report(age_ms, cx.now.steady);
        }
    }
}
