//! One line: the packets that wait to be sent, its heartbeat, and the requests that it has been sent.

use std::collections::VecDeque;

use millrace_core::{Millis, PayloadWriter, StoredEvent};
use millrace_protocol::mold::{
    HEADER_BYTES, HEARTBEAT_MS, Header, PACKET_BYTES_MAX, PacketBuf, Session,
};

use crate::requests::{GapRequest, RequestQueue};
use crate::token_bucket::TokenBucket;
use crate::{LineConfig, Sockets, Stats};

/// With so many packets waiting, the line's feed falls behind, and goes on from the log.
const QUEUED_PACKETS_MAX: usize = 64;

/// The most packets that a line sends in one turn, and the most requests that it reads.
const TURN_PACKETS_MAX: usize = 64;

pub(crate) struct Line<S> {
    pub(crate) config: LineConfig,
    pub(crate) sockets: S,
    /// `None` until the log has said where the topic ends.
    session: Option<Session>,
    /// The sequence number after those of the packets that have been queued.
    next: u64,
    /// The last of these takes further events for as long as it waits.
    packets: VecDeque<PacketBuf>,
    heartbeat_at: Millis,
    packet_bucket: TokenBucket,
    requests: RequestQueue,
    request_bucket: TokenBucket,
}

impl<S: Sockets> Line<S> {
    pub(crate) fn new(config: LineConfig, sockets: S) -> Self {
        let (packets, heartbeat_at, packet_bucket, requests, request_bucket) = Default::default();
        let (session, next) = (None, 0);
        Self {
            config,
            sockets,
            session,
            next,
            packets,
            heartbeat_at,
            packet_bucket,
            requests,
            request_bucket,
        }
    }

    /// The session that the line has in a log of this history.
    pub(crate) fn session_in(&self, history: u32) -> Session {
        Session::new(self.config.topic.as_str(), history, self.config.payload)
    }

    pub(crate) fn session(&self) -> Option<Session> {
        self.session
    }

    /// Goes on with the event at `next`, and tells the receivers at once.
    pub(crate) fn start(&mut self, session: Session, next: u64, stats: &Stats) {
        if self.session.replace(session) == Some(session) {
            stats.events_skipped.add(next.saturating_sub(self.next) as usize);
        } else {
            self.packets.clear();
            self.requests = RequestQueue::default();
        }
        (self.next, self.heartbeat_at) = (next, Millis(0));
    }

    pub(crate) fn has_room(&self) -> bool {
        self.packets.len() < QUEUED_PACKETS_MAX
    }

    pub(crate) fn queue(&mut self, event: &StoredEvent, writer: &mut PayloadWriter, stats: &Stats) {
        let (sequence, bytes_max) = (event.offset().0, self.config.packet_bytes);
        let message = writer.write(self.config.payload, event.view().content);
        self.next = sequence + 1;
        if self.packets.back_mut().is_some_and(|last| last.push(sequence, message, bytes_max)) {
            return;
        }
        match self.begin_packet(sequence, message) {
            Some(packet) => self.packets.push_back(packet),
            None => stats.events_skipped.add(1),
        }
    }

    /// An event that was stored before the line had its present size may be larger than that. It gets a
    /// packet of its own, which IP has to fragment.
    fn begin_packet(&self, sequence: u64, message: &[u8]) -> Option<PacketBuf> {
        let mut packet = PacketBuf::new(self.session?, sequence, self.config.packet_bytes);
        packet.push(sequence, message, PACKET_BYTES_MAX).then_some(packet)
    }

    /// Sends what the rate allows, or a heartbeat if one is due. Returns when to call this again.
    pub(crate) fn send(&mut self, now: Millis, stats: &Stats) -> Option<Millis> {
        let session = self.session?;
        let mut due = None;
        for sent in 0.. {
            let Some(packet) = self.packets.front() else { break };
            let ready_at = self.config.rate.map_or(now, |it| self.packet_bucket.ready_at(it, now));
            if ready_at > now || sent == TURN_PACKETS_MAX {
                due = Some(ready_at);
                break;
            }
            if !self.sockets.send(packet.as_bytes()) {
                return Some(Millis(now.0 + 1));
            }
            if self.config.rate.is_some() {
                self.packet_bucket.take(packet.as_bytes().len());
            }
            stats.packets.add(1);
            stats.events.add(packet.sequences().count());
            self.heartbeat_at = Millis(now.0 + HEARTBEAT_MS);
            self.packets.pop_front();
        }
        if self.heartbeat_at <= now {
            let next = self.packets.front().map_or(self.next, |it| it.sequences().start);
            stats
                .packets
                .add(self.sockets.send(PacketBuf::new(session, next, 0).as_bytes()).into());
            self.heartbeat_at = Millis(now.0 + HEARTBEAT_MS);
        }
        due.into_iter().chain([self.heartbeat_at]).min()
    }

    /// Queues the requests that have come. Returns whether there may be more.
    pub(crate) fn receive_requests(&mut self, stats: &Stats) -> bool {
        // One byte more shows a datagram that is too long.
        let mut buffer = [0; HEADER_BYTES + 1];
        for _ in 0..TURN_PACKETS_MAX {
            let Some((len, from)) = self.sockets.receive_request(&mut buffer) else { return false };
            let wanted = buffer[..len].try_into().map(Header::from_bytes).ok();
            if !self.config.request_allow.iter().any(|block| block.contains(&from.ip())) {
                stats.requests_forbidden.add(1);
            } else if let Some(wanted) =
                wanted.filter(|it| Some(it.session) == self.session && it.count > 0)
            {
                stats
                    .requests_excess
                    .add(usize::from(!self.requests.push(GapRequest { from, wanted })));
            } else {
                stats.requests_invalid.add(1);
            }
        }
        true
    }

    /// When the next request may be answered, if one waits.
    pub(crate) fn request_due_at(&mut self, now: Millis) -> Option<Millis> {
        (!self.requests.is_empty())
            .then(|| self.request_bucket.ready_at(self.config.request_rate, now))
    }

    pub(crate) fn pop_request(&mut self, now: Millis) -> Option<GapRequest> {
        self.request_due_at(now).filter(|due| *due <= now)?;
        self.request_bucket.take(1);
        self.requests.pop()
    }

    /// Answers with one packet. The receiver asks again for what that does not hold.
    pub(crate) fn answer(
        &mut self,
        request: GapRequest,
        events: &[StoredEvent],
        writer: &mut PayloadWriter,
        stats: &Stats,
    ) {
        let LineConfig { payload, packet_bytes, .. } = self.config;
        let first = events.first().and_then(|event| {
            self.begin_packet(event.offset().0, writer.write(payload, event.view().content))
        });
        let Some(mut packet) = first else { return stats.requests_unavailable.add(1) };
        for event in &events[1..] {
            if !packet.push(
                event.offset().0,
                writer.write(payload, event.view().content),
                packet_bytes,
            ) {
                break;
            }
        }
        self.sockets.answer(request.from, packet.as_bytes());
        stats.requests_answered.add(1);
    }
}
