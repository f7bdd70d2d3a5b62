//! MoldUDP64, the framing of multicast lines. All numbers are big-endian.
//!
//! ```text
//! packet   | session, 10 bytes | sequence u64 | count u16 | length u16 | message | length u16 | ...
//! request  | session, 10 bytes | sequence u64 | count u16 |
//! ```
//!
//! A packet's sequence number is that of its first message. A heartbeat has no message, and the number of
//! the next.

use std::fmt;
use std::ops::Range;

use crate::native::Malformed;

/// The size of a packet's header, and of a request.
pub const HEADER_BYTES: usize = 20;
/// The size of the length before each message.
pub const LENGTH_BYTES: usize = 2;
/// The most that UDP carries over IPv4.
pub const PACKET_BYTES_MAX: usize = 65_507;
/// How long a line stays silent before it sends a heartbeat.
pub const HEARTBEAT_MS: u64 = 1000;

/// The count of a heartbeat with which a session ends. Millrace never sends one.
const END_OF_SESSION: u16 = u16::MAX;

/// What a message has of its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// Its data alone.
    Data,
    /// All of it, as a [`WholeEvent`](crate::native::WholeEvent).
    Event,
}

/// Names a run of sequence numbers in which none is used twice.
///
/// ```text
/// | hash of the topic, 2 | history of its log, 7 | D or E, for the payload |
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Session(pub [u8; 10]);

impl Session {
    /// The session of a topic whose log has this history.
    pub fn new(topic: &str, history: u32, payload: Payload) -> Self {
        let mut text = [if payload == Payload::Event { b'E' } else { b'D' }; 10];
        let hash =
            topic.bytes().fold(0_u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        write_base36(hash, &mut text[..2]);
        write_base36(history, &mut text[2..9]);
        Self(text)
    }

    /// What the session's messages have.
    pub fn payload(self) -> Payload {
        if self.0[9] == b'E' { Payload::Event } else { Payload::Data }
    }

    /// Whether the session can be one of this topic. About one other topic in a thousand passes too.
    pub fn fits(self, topic: &str) -> bool {
        self.0[..2] == Self::new(topic, 0, Payload::Data).0[..2]
    }
}

/// Writes the lowest digits of a number.
fn write_base36(mut number: u32, digits: &mut [u8]) {
    for digit in digits.iter_mut().rev() {
        *digit = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[number as usize % 36];
        number /= 36;
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// The start of a packet, or a whole request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The session of the messages.
    pub session: Session,
    /// The sequence number of the first, which is its offset in its topic.
    pub sequence: u64,
    /// How many the packet has, or the request asks for.
    pub count: u16,
}

impl Header {
    fn sequences(self) -> Range<u64> {
        self.sequence..self.sequence + u64::from(self.count)
    }

    /// Reads a header.
    pub fn from_bytes(bytes: &[u8; HEADER_BYTES]) -> Self {
        Self {
            session: Session(std::array::from_fn(|index| bytes[index])),
            sequence: u64::from_be_bytes(std::array::from_fn(|index| bytes[10 + index])),
            count: u16::from_be_bytes([bytes[18], bytes[19]]),
        }
    }

    /// Writes a header.
    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..10].copy_from_slice(&self.session.0);
        bytes[10..18].copy_from_slice(&self.sequence.to_be_bytes());
        bytes[18..].copy_from_slice(&self.count.to_be_bytes());
        bytes
    }
}

/// A packet that is known to be well formed.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    header: Header,
    blocks: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Reads a packet that takes all of `bytes`.
    pub fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (header, blocks) =
            bytes.split_first_chunk().ok_or(Malformed("a packet is shorter than its header"))?;
        let mut header = Header::from_bytes(header);
        if header.count == END_OF_SESSION {
            header.count = 0;
        }
        if header.sequence == 0 || header.sequence >= 1 << 63 {
            return Err(Malformed("a packet's sequence number is out of range"));
        }
        let mut rest = blocks;
        if !(0..header.count).all(|_| take_message(&mut rest).is_some()) || !rest.is_empty() {
            return Err(Malformed("a packet's messages do not add up to its length"));
        }
        Ok(Self { header, blocks })
    }

    /// Its session.
    pub fn session(&self) -> Session {
        self.header.session
    }

    /// The sequence numbers of its messages. For a heartbeat, the range is empty.
    pub fn sequences(&self) -> Range<u64> {
        self.header.sequences()
    }

    /// Its messages, each with its sequence number.
    pub fn messages(&self) -> impl Iterator<Item = (u64, &'a [u8])> + use<'a> {
        let mut rest = self.blocks;
        self.sequences().zip(std::iter::from_fn(move || take_message(&mut rest)))
    }
}

#[inline]
fn take_message<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, after) = rest.split_first_chunk()?;
    let (message, after) = after.split_at_checked(u16::from_be_bytes(*length).into())?;
    *rest = after;
    Some(message)
}

/// A packet that is being filled. Until it has a message, it is a heartbeat.
#[derive(Debug)]
pub struct PacketBuf {
    header: Header,
    bytes: Vec<u8>,
}

impl PacketBuf {
    /// Begins a packet whose first message will have this sequence number.
    pub fn new(session: Session, sequence: u64, capacity: usize) -> Self {
        let (header, mut bytes) =
            (Header { session, sequence, count: 0 }, Vec::with_capacity(capacity));
        bytes.extend_from_slice(&header.to_bytes());
        Self { header, bytes }
    }

    /// Adds a message if it is the next in sequence, and the packet then has at most `bytes_max`.
    #[must_use]
    pub fn push(&mut self, sequence: u64, message: &[u8], bytes_max: usize) -> bool {
        let bytes = self.bytes.len() + LENGTH_BYTES + message.len();
        if sequence != self.sequences().end || bytes > bytes_max.min(PACKET_BYTES_MAX) {
            return false;
        }
        self.header.count += 1;
        self.bytes[18..HEADER_BYTES].copy_from_slice(&self.header.count.to_be_bytes());
        self.bytes.extend_from_slice(&(message.len() as u16).to_be_bytes());
        self.bytes.extend_from_slice(message);
        true
    }

    /// The sequence numbers of its messages.
    pub fn sequences(&self) -> Range<u64> {
        self.header.sequences()
    }

    /// The packet as it is sent.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> PacketBuf {
        let mut packet = PacketBuf::new(Session::new("itch", 1_000_000, Payload::Data), 258, 0);
        assert!(packet.push(258, b"hi", 26) && packet.push(259, b"", 26));
        packet
    }

    #[test]
    fn a_packet_has_the_layout_of_the_specification() {
        assert_eq!(example().as_bytes(), b"34000LFLSD\0\0\0\0\0\0\x01\x02\0\x02\0\x02hi\0\0");
        let written = example();
        let packet = Packet::read(written.as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(packet.messages()), [(258, &b"hi"[..]), (259, b"")]);
        assert!(packet.session().fits("itch") && !packet.session().fits("ouch"));
    }

    #[test]
    fn a_packet_takes_no_message_out_of_sequence_or_beyond_its_size() {
        assert!(!example().push(261, b"", 100) && !example().push(260, b"", 27));
        assert!(!example().push(260, &vec![0; 70_000], usize::MAX));
    }

    #[test]
    fn a_packet_that_is_cut_or_padded_is_refused() {
        let bytes = example().bytes;
        assert!((0..bytes.len()).all(|cut| Packet::read(&bytes[..cut]).is_err()));
        assert!(Packet::read(&[&bytes[..], &[0]].concat()).is_err());
    }
}
