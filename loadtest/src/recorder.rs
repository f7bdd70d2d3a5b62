//! Records what one thread's clients saw: counts, latencies and faults.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::event::{Stamp, SubjectName, Template};
use crate::order::{Arrival, OrderCheck};
use crate::timings::Timings;
use crate::tracker::{Counted, DeliveryTracker};

/// How much was done.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Counts {
    /// Events sent.
    pub published: u64,
    /// Events that the server accepted.
    pub accepted: u64,
    /// Events received, summed over readers, without repeats.
    pub delivered: u64,
    /// Deliveries whose ack the server confirmed.
    pub acked: u64,
}

/// What went wrong, warm-up included. A correct run has only zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Faults {
    /// Events that a reader skipped.
    pub gaps: u64,
    /// Events that came again, or after a later one.
    pub repeats: u64,
    /// Deliveries that had still not come at the timeout.
    pub missing: u64,
    /// Messages that were altered, never published, or from another topic.
    pub corrupt: u64,
    /// Publishes that were answered with an error.
    pub refused: u64,
    /// Publishes and acks that were never confirmed.
    pub unanswered: u64,
    /// Events given up because the server had fallen too far behind.
    pub unsent: u64,
    /// What the server said when it first refused a publish.
    pub first_refusal: Option<String>,
}

impl Counts {
    pub(crate) fn merge_from(&mut self, other: Self) {
        self.published += other.published;
        self.accepted += other.accepted;
        self.delivered += other.delivered;
        self.acked += other.acked;
    }
}

impl Faults {
    /// Whether the run failed.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }

    pub(crate) fn merge_from(&mut self, other: Self) {
        self.gaps += other.gaps;
        self.repeats += other.repeats;
        self.missing += other.missing;
        self.corrupt += other.corrupt;
        self.refused += other.refused;
        self.unanswered += other.unanswered;
        self.unsent += other.unsent;
        self.first_refusal = self.first_refusal.take().or(other.first_refusal);
    }
}

/// How long events took to reach each stage, from when they were due.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Stages<T> {
    /// Until the event was handed to a connection: the pacing error, plus any wait for a free
    /// publisher.
    pub send: T,
    /// Until the server accepted it.
    pub answer: T,
    /// Until a reader had it.
    pub delivery: T,
}

impl Stages<Timings> {
    pub(crate) fn merge_from(&mut self, other: &Self) {
        self.send.merge_from(&other.send);
        self.answer.merge_from(&other.answer);
        self.delivery.merge_from(&other.delivery);
    }
}

/// The measurements of one phase.
#[derive(Default)]
pub(crate) struct Window {
    pub counts: Counts,
    pub timings: Stages<Timings>,
}

/// Checks and counts the events of one thread.
pub(crate) struct Recorder {
    pub window: Window,
    /// The other threads to wake, because one of their events had its last delivery here.
    pub to_wake: BTreeSet<usize>,
    thread: usize,
    template: Template,
    tracker: Arc<DeliveryTracker>,
    faults: Faults,
    unanswered: u64,
    unacked: u64,
}

impl Recorder {
    pub(crate) fn new(thread: usize, template: Template, tracker: Arc<DeliveryTracker>) -> Self {
        let (window, to_wake, faults) = Default::default();
        Self { window, to_wake, thread, template, tracker, faults, unanswered: 0, unacked: 0 }
    }

    /// Writes the next event of `flow` to `event`, and from now on expects its deliveries.
    pub(crate) fn on_publish(
        &mut self,
        flow: u32,
        due: Duration,
        now: Duration,
        event: &mut Vec<u8>,
    ) -> Stamp {
        let stamp = Stamp { flow, sequence: self.tracker.add_event(flow), due };
        self.template.write(stamp, event);
        self.unanswered += 1;
        self.window.counts.published += 1;
        self.window.timings.send.record(now.saturating_sub(due));
        stamp
    }

    pub(crate) fn subject_of(&self, stamp: Stamp) -> Option<SubjectName> {
        self.template.subject(stamp)
    }

    pub(crate) fn on_accepted(&mut self, stamp: Stamp, now: Duration) {
        self.assume_accepted();
        self.window.timings.answer.record(now.saturating_sub(stamp.due));
    }

    /// Counts a publish to a server that never answers. Only the deliveries show whether it was
    /// really accepted.
    pub(crate) fn assume_accepted(&mut self) {
        self.unanswered -= 1;
        self.window.counts.accepted += 1;
    }

    pub(crate) fn on_refused(&mut self, stamp: Stamp, reason: String) {
        self.unanswered -= 1;
        self.tracker.count_deliveries(stamp.flow, stamp.sequence, u32::MAX);
        self.faults.refused += 1;
        self.faults.first_refusal.get_or_insert(reason);
    }

    /// A reader received `event`. It must get every event of its topic, in order.
    pub(crate) fn on_reader_event(&mut self, event: &[u8], order: &mut OrderCheck, now: Duration) {
        let Some(stamp) = self.identify(event) else { return };
        match order.observe(stamp.flow, stamp.sequence) {
            Arrival::New { skipped } => {
                for sequence in skipped {
                    // No delivery of a refused event is expected, so it leaves no gap.
                    self.faults.gaps += u64::from(self.count_delivery(stamp.flow, sequence));
                }
                self.count_delivery(stamp.flow, stamp.sequence);
                self.on_delivered(stamp, now);
            }
            Arrival::Repeat => self.faults.repeats += 1,
            Arrival::Stray => self.faults.corrupt += 1,
        }
    }

    /// A worker received `event`. One worker of the group must get it, in any order.
    pub(crate) fn on_worker_event(&mut self, event: &[u8], now: Duration) {
        let Some(stamp) = self.identify(event) else { return };
        if self.count_delivery(stamp.flow, stamp.sequence) {
            self.unacked += 1;
            self.on_delivered(stamp, now);
        } else {
            self.faults.repeats += 1;
        }
    }

    /// A follower that expects the sequence number `next` received `event`.
    pub(crate) fn on_follower_event(&mut self, event: &[u8], next: &mut u64) {
        match self.template.read(event) {
            None => self.faults.corrupt += 1,
            Some(stamp) if stamp.sequence < *next => self.faults.repeats += 1,
            Some(stamp) => {
                self.faults.gaps += stamp.sequence - *next;
                self.window.counts.delivered += 1;
                *next = stamp.sequence + 1;
            }
        }
    }

    pub(crate) fn on_acked(&mut self, deliveries: u64) {
        // Repeats are acked too, but must not add to the rate.
        let deliveries = deliveries.min(self.unacked);
        self.unacked -= deliveries;
        self.window.counts.acked += deliveries;
    }

    pub(crate) fn on_unsent(&mut self, unsent: u64) {
        self.faults.unsent += unsent;
    }

    pub(crate) fn in_flight(&self) -> u64 {
        self.tracker.in_flight(self.thread)
    }

    pub(crate) fn awaits_acks(&self) -> bool {
        self.unacked > 0
    }

    /// Whether no answer, delivery or ack is outstanding.
    pub(crate) fn is_settled(&self) -> bool {
        self.in_flight() + self.unanswered + self.unacked == 0
    }

    /// The faults, if the run were to end here.
    pub(crate) fn faults(&self) -> Faults {
        Faults {
            missing: self.tracker.missing_deliveries(self.thread),
            unanswered: self.unanswered + self.unacked,
            ..self.faults.clone()
        }
    }

    fn identify(&mut self, event: &[u8]) -> Option<Stamp> {
        let stamp = self.template.read(event);
        let stamp = stamp.filter(|stamp| self.tracker.was_published(stamp.flow, stamp.sequence));
        self.faults.corrupt += u64::from(stamp.is_none());
        stamp
    }

    /// Counts one delivery of an event. Returns whether one was still expected.
    fn count_delivery(&mut self, flow: u32, sequence: u64) -> bool {
        let counted = self.tracker.count_deliveries(flow, sequence, 1);
        if let Counted::Last { thread } = counted
            && thread != self.thread
        {
            self.to_wake.insert(thread);
        }
        counted != Counted::NotExpected
    }

    fn on_delivered(&mut self, stamp: Stamp, now: Duration) {
        self.window.counts.delivered += 1;
        self.window.timings.delivery.record(now.saturating_sub(stamp.due));
    }
}

#[cfg(test)]
mod tests;
