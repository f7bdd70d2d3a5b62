//! When each event of a phase is due.
//!
//! At a fixed rate, event `n` is due at `start + n / rate`, whatever happened to those before it.
//! Latency is measured from that time, so a stall counts against every event that it delayed, which
//! avoids coordinated omission.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pace {
    /// An open loop: this many events a second.
    Rate(u32),
    /// A closed loop: this many events in flight to their readers.
    InFlight(u32),
}

impl Pace {
    pub(crate) fn events(self) -> u32 {
        let (Self::Rate(events) | Self::InFlight(events)) = self;
        events
    }

    /// The same kind of pace, with another number.
    pub(crate) fn of(self, events: u32) -> Self {
        match self {
            Self::Rate(_) => Self::Rate(events),
            Self::InFlight(_) => Self::InFlight(events),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Length {
    Time(Duration),
    Events(u64),
    /// Ends on time, and drops the events that the server's back-pressure has delayed.
    Cutoff(Duration),
}

impl Length {
    pub(crate) fn is_zero(self) -> bool {
        matches!(self, Self::Time(Duration::ZERO) | Self::Events(0))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// The next event is due at this time, which may have passed.
    At(Duration),
    AfterDelivery,
    Finished,
}

pub(crate) struct Schedule {
    pace: Pace,
    length: Length,
    start: Duration,
    sent: u64,
}

impl Schedule {
    pub(crate) fn new(pace: Pace, length: Length, start: Duration) -> Self {
        let length = match (pace, length) {
            // Every event of the period is sent, however slow the server is.
            (Pace::Rate(rate), Length::Time(time)) => {
                Length::Events((time.as_nanos() * u128::from(rate)).div_ceil(1_000_000_000) as u64)
            }
            // This thread only reads.
            _ if pace.events() == 0 => Length::Events(0),
            _ => length,
        };
        Self { pace, length, start, sent: 0 }
    }

    pub(crate) fn next(&self, now: Duration, in_flight: u64) -> Next {
        let finished = match self.length {
            Length::Time(time) | Length::Cutoff(time) => now - self.start >= time,
            Length::Events(events) => self.sent >= events,
        };
        match self.pace {
            _ if finished => Next::Finished,
            // Computed afresh each time: adding up a rounded period would drift.
            Pace::Rate(rate) => Next::At(self.start + Duration::from_secs(self.sent) / rate),
            Pace::InFlight(limit) if in_flight < u64::from(limit) => Next::At(now),
            Pace::InFlight(_) => Next::AfterDelivery,
        }
    }

    /// Whether every event has to be sent, however late.
    pub(crate) fn must_send_all(&self) -> bool {
        !matches!(self.length, Length::Cutoff(_))
    }

    pub(crate) fn advance(&mut self) {
        self.sent += 1;
    }

    /// Ends the schedule early, and returns how many events it had left.
    pub(crate) fn abandon(&mut self) -> u64 {
        match std::mem::replace(&mut self.length, Length::Events(self.sent)) {
            Length::Time(_) | Length::Cutoff(_) => 0,
            Length::Events(events) => events - self.sent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::from_secs(100);
    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_stall_neither_moves_nor_drops_an_event() {
        let mut schedule = Schedule::new(Pace::Rate(10_000), Length::Time(SECOND), START);
        let long_after = START + 60 * SECOND;
        for sent in 0..10_000 {
            let due = START + Duration::from_micros(100 * sent);
            assert_eq!(schedule.next(long_after, sent), Next::At(due));
            schedule.advance();
        }
        assert_eq!(schedule.next(long_after, 0), Next::Finished);
    }

    #[test]
    fn abandoning_returns_the_number_of_unsent_events() {
        let mut schedule = Schedule::new(Pace::Rate(10), Length::Time(SECOND), START);
        schedule.advance();
        assert_eq!([schedule.abandon(), schedule.abandon()], [9, 0]);
        assert_eq!(schedule.next(START, 0), Next::Finished);
    }

    #[test]
    fn an_uneven_period_does_not_drift() {
        let mut schedule = Schedule::new(Pace::Rate(3), Length::Events(u64::MAX), START);
        (0..3000).for_each(|_| schedule.advance());
        assert_eq!(schedule.next(START, 0), Next::At(START + 1000 * SECOND));
    }

    #[test]
    fn a_closed_loop_waits_for_deliveries_until_its_time_is_up() {
        let schedule = Schedule::new(Pace::InFlight(64), Length::Time(SECOND), START);
        let now = START + SECOND / 2;
        assert_eq!(schedule.next(now, 63), Next::At(now));
        assert_eq!(schedule.next(now, 64), Next::AfterDelivery);
        assert_eq!(schedule.next(START + SECOND, 64), Next::Finished);
    }

    #[test]
    fn a_count_ends_a_closed_loop() {
        let mut schedule = Schedule::new(Pace::InFlight(64), Length::Events(1), START);
        assert_eq!(schedule.next(START, 0), Next::At(START));
        schedule.advance();
        assert_eq!(schedule.next(START, 0), Next::Finished);
    }
}
