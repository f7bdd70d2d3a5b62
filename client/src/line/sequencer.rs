//! Puts the packets of a line in order, whichever way they come, and says what to request.
//!
//! Every number from `next` to `end` is either in a gap or in a packet that is held.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use millrace_protocol::mold::{HEADER_BYTES, HEARTBEAT_MS, Header, Packet, Session};

use super::gaps::Gaps;
use crate::Error;

/// A line that misses three heartbeats is stale.
const SILENCE_MAX: Duration = Duration::from_millis(3 * HEARTBEAT_MS + 100);
/// A shorter silence is no sign that the broker has been away.
const PAUSE_MAX: Duration = Duration::from_millis(HEARTBEAT_MS * 3 / 2);
/// The most that is held behind gaps. Further packets count as lost, and are requested in their turn.
const HELD_BYTES_MAX: usize = 64 << 20;

/// What a [`Sequencer`] has to tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sequenced<'a> {
    /// The next message, with its sequence number.
    Message(u64, &'a [u8]),
    /// All that the line is known to have sent has been passed on.
    Live,
    /// The line has fallen silent.
    Stale,
    /// These messages did not come, although the line is up. Those after them follow.
    Lost(Range<u64>),
    /// The line is in this session from now on, where earlier sequence numbers mean nothing.
    Session(Session),
}

/// The logic of a line's receiver, with no socket and no clock.
pub struct Sequencer {
    topic: String,
    /// How long a gap may keep all else waiting.
    gap_timeout: Duration,
    session: Option<Session>,
    /// The session before, of which a slower line may still bring packets.
    previous: Option<Session>,
    next: u64,
    end: u64,
    gaps: Gaps,
    /// The packets that wait behind a gap, by their first number and their end.
    held: BTreeMap<(u64, u64), Box<[u8]>>,
    held_bytes: usize,
    is_paused: bool,
    /// `None` until the program has been told one or the other.
    is_live: Option<bool>,
    heard_at: Instant,
    /// Since when the first gap has been as it is, while the line was heard.
    stuck_since: Instant,
}

impl Sequencer {
    /// Creates a sequencer that starts with the first packet that it is given.
    pub fn new(topic: &str, gap_timeout: Duration, now: Instant) -> Self {
        Self {
            topic: topic.into(),
            gap_timeout,
            session: None,
            previous: None,
            next: 0,
            end: 0,
            gaps: Gaps::default(),
            held: BTreeMap::new(),
            held_bytes: 0,
            is_paused: false,
            is_live: None,
            heard_at: now,
            stuck_since: now,
        }
    }

    /// The line's session, once a packet has come.
    pub fn session(&self) -> Option<Session> {
        self.session
    }

    /// Holds all packets, and requests none, until [`Self::resume_at`].
    pub fn pause(&mut self) {
        (self.is_paused, self.is_live) = (true, self.is_live.filter(|is_live| !is_live));
    }

    /// Goes on with this sequence number of the present session.
    pub fn resume_at(&mut self, next: u64, now: Instant) {
        let next = next.max(1);
        self.gaps.add(next..self.next, now);
        self.gaps.fill(0..next, now);
        (self.next, self.end) = (next, self.end.max(next));
        (self.is_paused, self.stuck_since) = (false, now);
    }

    /// Takes in a packet from any line, or an answer. If it has the next messages, they are passed to
    /// `handler` without a copy. Call [`Self::poll`] afterwards.
    ///
    /// A packet that begins a session is only held, so that the caller can decide where to go on.
    pub fn on_packet(
        &mut self,
        bytes: &[u8],
        now: Instant,
        mut handler: impl FnMut(Sequenced<'_>),
    ) -> Result<(), Error> {
        let packet = Packet::read(bytes).map_err(Error::unreadable)?;
        let (session, sequences) = (packet.session(), packet.sequences());
        let (silence, is_new) = (now - self.heard_at, Some(session) != self.session);
        if is_new {
            if !session.fits(&self.topic) {
                return Err(Error::Invalid(format!(
                    "the line has packets that are not of {:?}",
                    self.topic
                )));
            }
            if Some(session) == self.previous && silence < SILENCE_MAX {
                return Ok(());
            }
            let (topic, next) = (std::mem::take(&mut self.topic), sequences.start);
            let fresh = Self { topic, next, end: next, ..Self::new("", self.gap_timeout, now) };
            *self = Self { session: Some(session), previous: self.session, ..fresh };
            handler(Sequenced::Session(session));
        }
        if silence > PAUSE_MAX || self.next == self.end {
            self.stuck_since = now;
        }
        self.heard_at = now;

        let is_next = sequences.start <= self.next && !self.is_paused && !is_new;
        if !is_next && self.held_bytes >= HELD_BYTES_MAX {
            self.extend_to(sequences.end, now);
            return Ok(());
        }
        self.extend_to(sequences.start, now);
        let has_news = self.gaps.fill(sequences.clone(), now) || sequences.end > self.end;
        self.end = self.end.max(sequences.end);
        if has_news && is_next {
            self.pass_on(packet, now, &mut handler);
        } else if has_news {
            let replaced = self.held.insert((sequences.start, sequences.end), bytes.into());
            self.held_bytes = self.held_bytes + bytes.len() - replaced.map_or(0, |it| it.len());
        }
        Ok(())
    }

    fn extend_to(&mut self, end: u64, now: Instant) {
        self.gaps.add(self.end..end, now);
        self.end = self.end.max(end);
    }

    fn pass_on(
        &mut self,
        packet: Packet<'_>,
        now: Instant,
        handler: &mut impl FnMut(Sequenced<'_>),
    ) {
        for (sequence, message) in packet.messages() {
            if sequence == self.next {
                self.next += 1;
                handler(Sequenced::Message(sequence, message));
            }
        }
        self.stuck_since = now;
    }

    /// Passes on the messages that were held and are now next, and what time has brought. After
    /// [`Sequenced::Lost`] it returns, so that the caller can decide where to go on.
    pub fn poll(&mut self, now: Instant, mut handler: impl FnMut(Sequenced<'_>)) {
        while !self.is_paused
            && let Some(entry) = self.held.first_entry().filter(|it| it.key().0 <= self.next)
        {
            let bytes = entry.remove();
            self.held_bytes -= bytes.len();
            self.pass_on(Packet::read(&bytes).expect("it was read before"), now, &mut handler);
        }
        if now - self.heard_at >= SILENCE_MAX {
            if self.is_live.replace(false) != Some(false) {
                handler(Sequenced::Stale);
            }
        } else if self.is_paused || self.session.is_none() {
        } else if let Some(gap) = self.gaps.first() {
            // Only a packet that has come since shows that the broker was there to be asked.
            if self.heard_at.saturating_duration_since(self.stuck_since) >= self.gap_timeout {
                self.resume_at(gap.end, now);
                handler(Sequenced::Lost(gap));
            }
        } else if self.is_live.replace(true) != Some(true) {
            handler(Sequenced::Live);
        }
    }

    /// The next request to send to the broker's `request_port`.
    pub fn poll_request(&mut self, now: Instant) -> Option<[u8; HEADER_BYTES]> {
        let session = self.session.filter(|_| !self.is_paused)?;
        let gap = self.gaps.poll_request(now)?;
        let count = (gap.end - gap.start).min(u64::from(u16::MAX - 1)) as u16;
        Some(Header { session, sequence: gap.start, count }.to_bytes())
    }

    /// When to poll again, unless a packet comes before then.
    pub fn deadline(&self) -> Option<Instant> {
        let stale_at = (self.is_live != Some(false)).then(|| self.heard_at + SILENCE_MAX);
        let has_next =
            self.held.first_key_value().is_some_and(|((first, _), _)| *first <= self.next);
        let work_at = if has_next { Some(self.heard_at) } else { self.gaps.next_request_at() };
        stale_at.into_iter().chain(work_at.filter(|_| !self.is_paused)).min()
    }
}
