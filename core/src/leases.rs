//! The ack timeouts of one client's deliveries in one log, and the isolation of their retries.
//!
//! A client is handed many events at once and works through them in turn, so the broker cannot see
//! when it starts one. It does see *responses*: acks, nacks and extends. An event's ack timeout therefore
//! restarts whenever the client responds to an earlier delivery, and does not end while an earlier one
//! is extended. Responses to later deliveries do not count, so an event that is stuck still times out.
//!
//! This is kept for the client and not for the group, because an event also waits behind those of the
//! client's other topics. Its other logs learn of the responses through [`Leases::take_report`].

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::Millis;

/// Response times are rounded to this many steps of the longest ack timeout, which bounds their number.
const STEPS: u64 = 256;

/// Two logs cannot tell which of them reached a client first within this time, so each takes the
/// other's deliveries for the earlier ones.
const SKEW_MS: u64 = 250;

/// Orders the deliveries to one client. Its high bits are the time, by which logs compare theirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sequence(u64);

impl Sequence {
    const COUNTER_BITS: u32 = 20;

    fn at(time: Millis) -> Self {
        Self(time.0 << Self::COUNTER_BITS)
    }

    fn age_ms(self, now: Millis) -> u64 {
        now.0.saturating_sub(self.0 >> Self::COUNTER_BITS)
    }
}

/// How far an event's next attempt is kept apart from others, so that if it kills its worker, it does
/// not use up their attempts too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Isolation {
    #[default]
    None,
    /// It is the only event that its poll returns.
    Separate,
    /// It is a *suspect*, which may have killed a worker. It is delivered separately, and its client
    /// is sent nothing more until the attempt has ended.
    Alone,
}

/// A client that has fallen silent may only be slow over one event, and then goes on with the rest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Overrun {
    #[default]
    None,
    /// The deliveries after this one wait for the client's next response, and then have their whole timeout.
    Awaited(Sequence),
    /// They have had that wait, and the client has not responded since.
    Spent,
}

#[derive(Default)]
pub(crate) struct Leases {
    last_sent: Sequence,
    last_responded: Sequence,
    /// When the client responded to each delivery. Both numbers rise, since a response makes those to
    /// later deliveries redundant.
    responses: VecDeque<(Sequence, Millis)>,
    /// The deliveries that the client has extended, and until when.
    extended: BTreeMap<Sequence, Millis>,
    /// The deliveries up to this one had no response when the client was last found silent.
    silent_through: Sequence,
    suspect: Option<Sequence>,
    overrun: Overrun,
    timed_out_at: Millis,
    timeout_ms_max: u64,
    /// The earliest delivery that has had a response since the last report.
    unreported: Option<Sequence>,
}

impl Leases {
    /// Numbers a new delivery.
    pub(crate) fn begin(&mut self, isolation: Isolation, timeout_ms: u64, now: Millis) -> Sequence {
        self.last_sent = Sequence(self.last_sent.0 + 1).max(Sequence::at(now));
        self.timeout_ms_max = self.timeout_ms_max.max(timeout_ms);
        if isolation == Isolation::Alone {
            self.suspect = Some(self.last_sent);
        }
        self.last_sent
    }

    /// Notes the end of an attempt that was extended or a suspect's. Returns whether the client may now
    /// be sent events again.
    pub(crate) fn end(&mut self, delivery: Sequence) -> bool {
        self.extended.remove(&delivery);
        self.suspect.take_if(|suspect| *suspect == delivery).is_some()
    }

    pub(crate) fn has_suspect(&self) -> bool {
        self.suspect.is_some()
    }

    /// When a delivery last timed out.
    pub(crate) fn timed_out_at(&self) -> Millis {
        self.timed_out_at
    }

    /// Notes an ack, a nack or an extend.
    pub(crate) fn on_response(&mut self, delivery: Sequence, now: Millis) {
        // An ack does not say which attempt it is for, so it is taken for the one that overran.
        let delivery = match std::mem::take(&mut self.overrun) {
            Overrun::Awaited(overran) => {
                self.overrun = Overrun::Spent;
                delivery.min(overran)
            }
            _ => delivery,
        };
        self.last_responded = self.last_responded.max(delivery);
        self.unreported = Some(self.unreported.map_or(delivery, |other| other.min(delivery)));
        self.restart_after(delivery, now);
    }

    pub(crate) fn extend(&mut self, delivery: Sequence, until: Millis) {
        self.extended.insert(delivery, until);
    }

    /// The report for the client's other logs: the age of the earliest delivery that has had a
    /// response since the last call, or that is still extended.
    pub(crate) fn take_report(&mut self, now: Millis) -> Option<u64> {
        let held = self.extended.keys().next().copied();
        Some(self.unreported.take().into_iter().chain(held).min()?.age_ms(now))
    }

    /// Takes in the report of another log.
    pub(crate) fn on_report(&mut self, age_ms: u64, now: Millis) {
        let sent_at = Millis(now.0.saturating_sub(age_ms.saturating_add(SKEW_MS)));
        self.restart_after(Sequence::at(sent_at), now);
    }

    fn restart_after(&mut self, delivery: Sequence, now: Millis) {
        let at = Millis(now.0.next_multiple_of((self.timeout_ms_max / STEPS).max(1)));
        while self.responses.pop_back_if(|(other, _)| *other >= delivery).is_some() {}
        if self.responses.back().is_none_or(|(_, time)| *time < at) {
            self.responses.push_back((delivery, at));
        }
        while self.responses.pop_front_if(|(_, at)| at.after(self.timeout_ms_max) < now).is_some() {
        }
    }

    /// When to look again at a delivery whose time is up, if it has been waiting behind others.
    pub(crate) fn postponed(
        &self,
        delivery: Sequence,
        timeout_ms: u64,
        now: Millis,
    ) -> Option<Millis> {
        let earlier = self.responses.partition_point(|(other, _)| *other < delivery);
        let restarted = earlier.checked_sub(1).map(|last| self.responses[last].1.after(timeout_ms));
        // An extended attempt may end long before its time, so the wait for it goes in steps.
        let mut held = self.extended.range(..delivery).map(|(_, until)| *until);
        let held = held.find(|until| *until > now).map(|until| until.min(now.after(timeout_ms)));
        restarted.max(held).filter(|until| *until > now)
    }

    /// Whether a delivery whose time is up may wait for the client's next response, because the client
    /// fell silent before it.
    pub(crate) fn await_response(&mut self, delivery: Sequence) -> bool {
        let before = Sequence(delivery.0 - 1);
        self.overrun = match self.overrun {
            _ if delivery < self.last_responded || delivery > self.silent_through => return false,
            Overrun::Spent => return false,
            Overrun::None => Overrun::Awaited(before),
            Overrun::Awaited(other) => Overrun::Awaited(before.min(other)),
        };
        true
    }

    /// Notes that a delivery has timed out, and returns the isolation of its retry.
    ///
    /// If the client fell silent with several events, any of them may be the cause. One that it
    /// skipped, or had alone, says nothing about the others and must not hold them up.
    pub(crate) fn time_out(&mut self, delivery: Sequence, now: Millis) -> Isolation {
        self.timed_out_at = now;
        self.extended.remove(&delivery);
        if self.suspect == Some(delivery) || delivery < self.last_responded {
            return Isolation::Separate;
        }
        if delivery < self.last_sent {
            self.silent_through = self.last_sent;
        }
        if delivery <= self.silent_through { Isolation::Alone } else { Isolation::Separate }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_starts_with_the_last_response_to_an_earlier_delivery() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let timeout_ms = rng.u64(1..2000);
            let (mut leases, mut now) = (Leases::default(), Millis(1));
            let (mut sent, mut responses) = (Vec::new(), Vec::new());
            for _ in 0..500 {
                now = Millis(now.0 + rng.u64(..20));
                sent.push(leases.begin(Isolation::None, timeout_ms, now));
                let delivery = *rng.choice(&sent).unwrap();
                if rng.bool() {
                    leases.on_response(delivery, now);
                    responses.push((delivery, now));
                    continue;
                }
                let earlier = responses.iter().filter(|(other, _)| *other < delivery);
                let exact = earlier.map(|(_, at)| at.after(timeout_ms)).max().unwrap_or_default();
                let found = leases.postponed(delivery, timeout_ms, now).unwrap_or(now);
                let latest = Millis(exact.0 + timeout_ms / STEPS).max(now);
                assert!((exact.max(now)..=latest).contains(&found), "seed {seed}");
                assert!(leases.responses.len() as u64 <= 2 * STEPS + 2, "seed {seed}");
            }
        }
    }

    #[test]
    fn only_events_that_were_lost_together_become_suspects() {
        let mut leases = Leases::default();
        let mut send = |isolation| leases.begin(isolation, 100, Millis(1));
        let [stuck, done, first, second] = [Isolation::None; 4].map(&mut send);
        leases.on_response(done, Millis(2));
        assert_eq!(leases.time_out(stuck, Millis(101)), Isolation::Separate);
        assert_eq!(
            [first, second].map(|it| leases.time_out(it, Millis(101))),
            [Isolation::Alone; 2]
        );

        let again = leases.begin(Isolation::Alone, 100, Millis(200));
        assert_eq!(leases.time_out(again, Millis(101)), Isolation::Separate);
        assert!(leases.end(again) && !leases.has_suspect());
        let only = leases.begin(Isolation::None, 100, Millis(400));
        assert_eq!(leases.time_out(only, Millis(101)), Isolation::Separate);
    }
}
