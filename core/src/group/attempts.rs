//! One attempt at an event: it is handed to a member, and ends with an answer, a timeout or a hang-up.

use millrace_wal::Offset;

use super::window::{Lease, State};
use super::{Entry, Group, MemberId, Reason};
use crate::delivery::DeliveredEvent;
use crate::leases::{Isolation, Leases, Sequence};
use crate::message::{Consumer, Fetch};
use crate::{ApiError, Delivery, DeliveryId, DeliveryUpdate, ErrorCode, Millis, Name, Now, Stats};

/// What one fetch has taken so far, from all the groups of its client.
pub(crate) struct Batch {
    consumer: Consumer,
    events_left: usize,
    bytes_left: usize,
    /// The answer that these deliveries go into has an event.
    has_company: bool,
    is_for_stream: bool,
    pub(crate) deliveries: Vec<Delivery>,
    /// Anything but `None` says that the answer must end here.
    pub(crate) isolation: Isolation,
}

impl Batch {
    pub(crate) fn new(fetch: &Fetch) -> Self {
        Self {
            consumer: fetch.consumer,
            events_left: fetch.events_max,
            bytes_left: fetch.bytes_max,
            has_company: fetch.has_company,
            is_for_stream: fetch.is_for_stream(),
            deliveries: Vec::new(),
            isolation: Isolation::None,
        }
    }

    /// Whether an event with this isolation may be added. If not, no other may be either.
    fn admits(&mut self, isolation: Isolation) -> bool {
        if self.isolation == Isolation::None && isolation != Isolation::None && self.has_company {
            self.isolation = Isolation::Separate;
        }
        self.isolation == Isolation::None && self.events_left > 0 && self.bytes_left > 0
    }

    fn push(&mut self, delivery: Delivery, isolation: Isolation) {
        self.events_left -= 1;
        self.bytes_left = self.bytes_left.saturating_sub(delivery.event().json().len());
        (self.has_company, self.isolation) = (true, isolation);
        self.deliveries.push(delivery);
    }
}

/// Who last had an event that was answered. Nobody is known to after a restart.
pub(crate) type Recipient = Option<(Name, Sequence)>;

impl Group {
    /// Hands a member its queued events, oldest first. Returns whether the batch is what ended it.
    pub(crate) fn fetch(
        &mut self,
        member: MemberId,
        batch: &mut Batch,
        leases: &mut Leases,
        (now, stats): (Now, &Stats),
    ) -> bool {
        self.apply_new_filter(stats);
        let timeout_ms = self.limits.ack_timeout_ms;
        let client = self.member(member).client.clone();
        while let Some(offset) = self.window.fetchable(member, self.limits.inflight_max) {
            if self.skip_if_expired(offset, now, stats) {
                continue;
            }
            let entry = self.window.get(offset).expect("a queued event is unsettled");
            let event = entry.event.as_ref().expect("only loaded events are queued");
            // It may have been taken up, or dead-lettered, under a wider view.
            if !self.may_see(event) {
                self.settle(offset);
                stats.withheld.add(1);
                continue;
            }
            let isolation = entry.isolation;
            if !batch.admits(isolation) {
                return true;
            }
            let (instance_id, log, group) = (self.instance_id, self.log, self.id());
            let (epoch, letter) = (entry.epoch, entry.letter);
            let id = DeliveryId { instance_id, log, group, epoch, offset, letter };
            let (topic, event) = (self.topic.clone(), DeliveredEvent::Stored(event.clone()));
            let sequence = leases.begin(isolation, timeout_ms, now.steady);
            let attempt = self.window.count_attempt(offset, (client.clone(), sequence));
            let (consumer, until) = (batch.consumer, now.steady.after(timeout_ms));
            let is_on_stream = batch.is_for_stream;
            let lease = Lease { member, consumer, until, is_extended: false, is_on_stream };
            self.window.set_state(offset, State::Leased(lease));
            stats.delivered.add(1);
            stats.redelivered.add(usize::from(attempt > 1));
            batch.push(Delivery { id, topic, attempt, event }, isolation);
            self.changed = true;
        }
        false
    }

    /// Who had a delivery last, if that is known.
    pub(crate) fn last_client(&self, id: DeliveryId) -> Option<&Name> {
        self.delivered(id)?.last_client()
    }

    /// Settles a delivery, whichever attempt has done the work. Returns `None` if it is unknown.
    pub(crate) fn ack(&mut self, id: DeliveryId) -> Option<Recipient> {
        self.delivered(id)?;
        Some(self.settle(id.offset).recipient)
    }

    /// Carries out a nack or an extend. Returns `None` if the delivery is unknown.
    pub(crate) fn amend(
        &mut self,
        id: DeliveryId,
        attempt: Option<u32>,
        update: DeliveryUpdate,
        now: Millis,
    ) -> Option<Result<Recipient, ApiError>> {
        let entry = self.delivered(id)?;
        if let Some(attempt) = attempt.filter(|attempt| *attempt != entry.attempts) {
            let message = format!("this is attempt {}, not {attempt}", entry.attempts);
            return Some(Err(ApiError::new(ErrorCode::StaleAttempt, message)));
        }
        let (recipient, offset) = (entry.recipient.clone(), id.offset);
        match (update, entry.state) {
            (DeliveryUpdate::Reject, _) => self.put(offset, State::Doomed(Reason::Rejected)),
            (DeliveryUpdate::Retry { delay_ms: delay_ms @ 1.. }, State::Leased(_))
                if !self.is_exhausted(entry) =>
            {
                self.put(offset, State::Delayed { until: now.after(delay_ms) });
                self.window.isolate(offset, Isolation::None);
            }
            (DeliveryUpdate::Retry { .. }, State::Leased(_)) => self.retry(offset, Isolation::None),
            // It timed out, and is on its way again already.
            (DeliveryUpdate::Retry { .. }, _) => {}
            (DeliveryUpdate::Extend { timeout_ms }, State::Leased(lease)) => {
                let until = now.after(timeout_ms.unwrap_or(self.limits.ack_timeout_ms));
                let lease = Lease { until, is_extended: true, ..lease };
                self.window.set_state(offset, State::Leased(lease));
            }
            (DeliveryUpdate::Extend { .. }, _) => {
                let message = "the attempt has ended, and the event is to be delivered again";
                return Some(Err(ApiError::new(ErrorCode::StaleAttempt, message)));
            }
        }
        Some(Ok(recipient))
    }

    /// Until when a delivery's attempt has been extended.
    pub(crate) fn extended_until(&self, id: DeliveryId) -> Option<Millis> {
        self.delivered(id)?.state.lease().filter(|it| it.is_extended).map(|lease| lease.until)
    }

    /// Undoes the fetch of a delivery that never reached its client.
    pub(crate) fn unfetch(&mut self, id: DeliveryId, by: Consumer) {
        if self.delivered(id).is_some_and(|entry| entry.state.consumer() == Some(by)) {
            self.window.refund_attempt(id.offset);
            self.changed = true;
            self.requeue(id.offset);
        }
    }

    /// Takes back what a stream had not acknowledged when it closed. Any of it may be the cause.
    pub(crate) fn hang_up(&mut self, member: MemberId, consumer: Consumer) {
        for offset in self.member(member).held() {
            if self.window.get(offset).is_some_and(|it| it.state.consumer() == Some(consumer)) {
                self.retry(offset, Isolation::Alone);
            }
        }
    }

    /// Whether an event's attempt is excused if an unsubscribe or a restart
    /// cuts it short: it waits behind an earlier one at its member, and so may never have been started.
    /// With one attempt, the subscriber wants no event twice.
    pub(super) fn is_unstarted(&self, offset: Offset) -> bool {
        let lease = self.window.get(offset).and_then(|entry| entry.state.lease());
        self.limits.attempts_max > 1
            && lease.is_some_and(|it| {
                !it.is_extended && self.member(it.member).out.first() != Some(&offset)
            })
    }

    /// When the next lease or delay ends.
    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.window.timers().deadline()
    }

    /// The client whose lease or delay is the next to end, if that is due: `None` for a delay.
    pub(crate) fn due(&self, now: Millis) -> Option<Option<&Name>> {
        let offset = *self.window.timers().peek_due(now)?;
        let lease = self.window.get(offset)?.state.lease();
        Some(lease.map(|lease| &self.member(lease.member).client))
    }

    /// Ends what is [due](Self::due), with the leases of the client that it named.
    pub(crate) fn handle_timeout(&mut self, leases: Option<&mut Leases>, now: Millis) {
        let offset = *self.window.timers().peek_due(now).expect("the caller found it due");
        let entry = self.window.get(offset).expect("a timer goes with its event");
        let (Some(leases), Some(lease), Some((_, sequence))) =
            (leases, entry.state.lease(), &entry.recipient)
        else {
            return self.requeue(offset);
        };
        let timeout_ms = self.limits.ack_timeout_ms;
        // Sent again, it would only queue up behind itself, since no other member can take it.
        let is_behind = lease.is_on_stream
            && self.members().len() == 1
            && self.has_earlier(offset, leases.timed_out_at.after(timeout_ms) > now);
        let postponed = || {
            let waited = leases.postponed(*sequence, timeout_ms, now);
            waited.or_else(|| {
                (is_behind && leases.await_answer(*sequence)).then(|| now.after(timeout_ms))
            })
        };
        match (!lease.is_extended).then(postponed).flatten() {
            Some(until) => {
                _ = self.window.set_state(offset, State::Leased(Lease { until, ..lease }))
            }
            None => self.retry(offset, leases.time_out(*sequence, now)),
        }
    }

    /// Whether one of its oldest events comes before this one, and is being tried. One that is to be
    /// tried counts only just after a timeout, since it may be waiting for this one's place.
    fn has_earlier(&self, offset: Offset, is_after_timeout: bool) -> bool {
        let mut oldest = self.window.entries().take(16).take_while(|(other, _)| *other < offset);
        oldest.any(|(_, it)| match it.state {
            State::Leased(_) => true,
            State::Waiting | State::Queued(_) => is_after_timeout,
            _ => false,
        })
    }

    /// The attempts that have ended since the last call, of those that [`Leases::end`] must hear of.
    pub(crate) fn take_ended(&mut self) -> Vec<(Name, Sequence)> {
        std::mem::take(&mut self.window.ended)
    }

    fn retry(&mut self, offset: Offset, isolation: Isolation) {
        self.requeue(offset);
        self.window.isolate(offset, isolation);
    }

    fn delivered(&self, id: DeliveryId) -> Option<&Entry> {
        let is_same = |entry: &&Entry| {
            entry.attempts > 0 && (entry.epoch, entry.letter) == (id.epoch, id.letter)
        };
        self.window.get(id.offset).filter(is_same)
    }
}
