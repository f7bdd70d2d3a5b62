//! Multicast lines, with no socket, thread or clock.
//!
//! A *line* sends one topic as MoldUDP64, to one address or to several alike. To the core, all lines
//! together are one more shard without logs, and each is a feed: one that its rate holds back falls
//! behind and goes on from the log, like any slow reader. A request for a gap is a read by offset.
//!
//! The [`Multicaster`] is given the time and messages from the other shards, and sends through
//! [`Sockets`]. The broker puts UDP behind those, and the simulator a network that loses packets.

#![forbid(unsafe_code)]

mod line;
mod multicaster;
mod requests;
mod token_bucket;

use std::net::{SocketAddr, SocketAddrV4};

use ipnet::IpNet;
use millrace_core::{Name, PayloadLimit};
pub use millrace_protocol::mold::{HEADER_BYTES, LENGTH_BYTES, PACKET_BYTES_MAX, Payload};

pub use self::multicaster::{LineId, Multicaster};

/// What a line sends, and how. `docs/multicast.md` explains each field.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields repeat the keys of the policy file")]
pub struct LineConfig {
    pub topic: Name,
    pub addresses: Vec<SocketAddrV4>,
    pub payload: Payload,
    pub packet_bytes: usize,
    /// Bytes of packets in a second, to each address.
    pub rate: Option<u64>,
    /// Requests in a second.
    pub request_rate: u64,
    pub request_allow: Vec<IpNet>,
}

impl LineConfig {
    /// The limit that keeps each of the topic's events within a packet.
    pub fn payload_limit(&self) -> PayloadLimit {
        let bytes_max = self.packet_bytes - HEADER_BYTES - LENGTH_BYTES;
        PayloadLimit { topic: self.topic.clone(), payload: self.payload, bytes_max }
    }
}

/// The sockets of one line. No call blocks.
pub trait Sockets {
    /// Sends a packet to each address. Returns false if none has room for it now, and it is to be offered
    /// again. Any other failure counts as a loss on the way.
    fn send(&mut self, packet: &[u8]) -> bool;

    /// Reads the next request, if one waits. Returns its length and its sender.
    fn receive_request(&mut self, buffer: &mut [u8]) -> Option<(usize, SocketAddr)>;

    /// Sends a packet to the sender of a request.
    fn answer(&mut self, to: SocketAddr, packet: &[u8]);
}

millrace_core::metrics! {
    /// The metrics of all lines together.
    pub struct Stats {
        /// Multicast lines.
        lines: gauge "millrace_multicast_lines",
        /// Packets sent on multicast lines, with heartbeats. One for several addresses counts once.
        packets: counter "millrace_multicast_packets_total",
        /// Events in those packets.
        events: counter "millrace_multicast_events_total",
        /// Times that the kernel did not take a packet for an address, or an answer to a request.
        send_errors: counter "millrace_multicast_send_errors_total",
        /// Events that a line left out, because retention or a deletion took them first, or no packet holds them.
        events_skipped: counter "millrace_multicast_events_skipped_total",
        /// Requests for gaps that were answered.
        requests_answered: counter "millrace_multicast_requests_answered_total",
        /// Requests dropped because their sender is not in request_allow.
        requests_forbidden: counter "millrace_multicast_requests_forbidden_total",
        /// Requests dropped because they are malformed, or for another session.
        requests_invalid: counter "millrace_multicast_requests_invalid_total",
        /// Requests dropped because too many waited, or the same one did.
        requests_excess: counter "millrace_multicast_requests_excess_total",
        /// Requests for events that the log does not have.
        requests_unavailable: counter "millrace_multicast_requests_unavailable_total",
    }
}
