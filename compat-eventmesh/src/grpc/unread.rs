//! Tracks the events sent to a client that never acks, until they count as read.
//!
//! A client reports what it has read with window updates, in steps of up to half its window. A
//! client with more than that unreported is behind, and its events stay unacked. For smaller
//! amounts the protocol gives no signal, so those events count as read once the client has had them
//! for an ack timeout.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::window::Progress;

/// The length of the prefix that gRPC puts before each message.
pub(super) const PREFIX_BYTES: u64 = 5;
/// A window with more than this many bytes per in-flight event would take too much padding to fill.
const EVENT_SHARE_BYTES_MAX: u64 = 16 << 10;
const PADDING_BYTES_MAX: u64 = 1 << 20;

pub(super) struct Unread<T> {
    events: VecDeque<Sent<T>>,
    /// The core delivers no more than this many events until some are acked.
    inflight_max: u64,
    ack_timeout: Duration,
}

struct Sent<T> {
    event: T,
    /// The stream offset at which the event's message ends.
    end: u64,
    /// When the event was sent, or `None` if it need not wait for the ack timeout.
    sent_at: Option<Instant>,
}

impl<T> Unread<T> {
    pub(super) fn new(inflight_max: u32, ack_timeout: Duration) -> Self {
        Self { events: VecDeque::new(), inflight_max: inflight_max.into(), ack_timeout }
    }

    /// Returns how much padding the next message needs. Small events would reach the in-flight
    /// limit long before the client sends a window update, so the second half of them is padded to
    /// fill its window.
    pub(super) fn padding_bytes(&self, progress: Progress, message_bytes: usize) -> usize {
        if !self.can_fill(progress) {
            return 0;
        }
        let half = self.inflight_max.div_ceil(2);
        let beyond_half = (self.events.len() as u64 + 1).saturating_sub(self.inflight_max / 2);
        let wanted = progress.window_bytes * beyond_half.min(half) / half;
        let unreported = progress.sent_bytes - progress.read_bytes + message_bytes as u64;
        wanted.saturating_sub(unreported).min(PADDING_BYTES_MAX) as usize
    }

    fn can_fill(&self, progress: Progress) -> bool {
        progress.window_bytes <= self.inflight_max * EVENT_SHARE_BYTES_MAX
    }

    /// Adds a sent event. If `sent_at` is `None`, the event counts as read as soon as the earlier
    /// ones do, unless the client is behind.
    pub(super) fn push(&mut self, event: T, end: u64, sent_at: Option<Instant>) {
        self.events.push_back(Sent { event, end, sent_at });
    }

    pub(super) fn oldest(&self) -> Option<&T> {
        self.events.front().map(|sent| &sent.event)
    }

    /// Removes the oldest event, if it counts as read.
    pub(super) fn pop_read(&mut self, progress: Progress) -> Option<T> {
        let (count, oldest) = (self.events.len() as u64, self.events.front()?);
        // A client that has begun the next message is done with this one.
        let is_reported = progress.confirmed_bytes > oldest.end + PREFIX_BYTES;
        let is_behind = progress.sent_bytes - progress.read_bytes > progress.window_bytes / 2;
        let is_due =
            oldest.sent_at.is_none_or(|at| progress.alive_at >= Some(at + self.ack_timeout));
        // No window update will come, so the stream would stall.
        let is_stuck = match self.can_fill(progress) {
            true => count >= self.inflight_max,
            false => count > self.inflight_max / 2,
        };
        let is_read = is_reported || (!is_behind && (is_due || is_stuck));
        self.events.pop_front_if(|_| is_read).map(|sent| sent.event)
    }

    /// Removes and returns the event that the client has responded to, and all events before it.
    pub(super) fn take_through(&mut self, is_match: impl Fn(&T) -> bool) -> Vec<T> {
        let found = self.events.iter().position(|sent| is_match(&sent.event));
        self.events.drain(..found.map_or(0, |index| index + 1)).map(|sent| sent.event).collect()
    }

    pub(super) fn take_all(&mut self) -> Vec<T> {
        self.events.drain(..).map(|sent| sent.event).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// Sends events of 100 bytes, and returns how many counted as read meanwhile.
    fn send(
        unread: &mut Unread<()>,
        progress: &mut Progress,
        count: usize,
        sent_at: Instant,
    ) -> usize {
        let send_one = |_| {
            progress.sent_bytes += 100 + unread.padding_bytes(*progress, 100) as u64;
            unread.push((), progress.sent_bytes, Some(sent_at));
            read(unread, *progress)
        };
        (0..count).map(send_one).sum()
    }

    fn read(unread: &mut Unread<()>, progress: Progress) -> usize {
        std::iter::from_fn(|| unread.pop_read(progress)).count()
    }

    fn start(window_bytes: u64) -> (Unread<()>, Progress, Instant) {
        let progress = Progress { window_bytes, ..Progress::default() };
        (Unread::new(1000, TIMEOUT), progress, Instant::now())
    }

    #[test]
    fn events_stay_unread_until_a_slow_client_sends_window_updates() {
        let (mut unread, mut progress, now) = start(1 << 20);
        assert_eq!(send(&mut unread, &mut progress, 1000, now), 0);
        assert_eq!(progress.sent_bytes, progress.window_bytes);
        progress.alive_at = Some(now + TIMEOUT * 100);
        assert_eq!(read(&mut unread, progress), 0);
        progress.read_bytes = 1000;
        assert_eq!(read(&mut unread, progress), 0);
        (progress.confirmed_bytes, progress.read_bytes) = (1000, 2000);
        assert_eq!(read(&mut unread, progress), 9);
    }

    #[test]
    fn a_few_events_are_not_padded_and_are_read_after_a_ping_past_the_ack_timeout() {
        let (mut unread, mut progress, now) = start(1 << 20);
        assert_eq!((send(&mut unread, &mut progress, 500, now), progress.sent_bytes), (0, 50_000));
        progress.alive_at = Some(now + TIMEOUT / 2);
        assert_eq!(read(&mut unread, progress), 0);
        progress.alive_at = Some(now + TIMEOUT);
        assert_eq!(read(&mut unread, progress), 500);
    }

    #[test]
    fn a_window_that_is_too_wide_to_fill_does_not_stop_the_stream() {
        let (mut unread, mut progress, now) = start(1 << 30);
        assert_eq!(send(&mut unread, &mut progress, 2000, now), 1500);
        assert_eq!(progress.sent_bytes, 200_000);
    }
}
