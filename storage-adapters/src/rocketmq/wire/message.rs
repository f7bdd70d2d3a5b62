//! Messages, as they are sent and as a broker has stored them.
//!
//! ```text
//! stored:     | size u32 | magic u32 | CRC u32 | queue u32 | flag u32 | offset u64 | position u64 |
//!             | system flags u32 | sent at u64 | sender | stored at u64 | broker | deliveries u32 |
//!             | transaction u64 | u32, body | u8 or u16, topic | u16, properties |
//! in a batch: | size u32 | 0 u32 | 0 u32 | flag u32 | u32, body | u16, properties |
//! properties: name 0x01 value 0x02, repeated
//! ```

use std::borrow::Cow;
use std::io::Read;

use bytes::{Buf, BufMut, Bytes};

use super::{DecodeError, take, take_counted};

const MAGIC_V1: u32 = 0xDAA3_20A7;
/// This format has two bytes for the length of the topic.
const MAGIC_V2: u32 = 0xDAA3_20AB;

const IS_COMPRESSED: u32 = 0x01;
const SENDER_IS_IPV6: u32 = 0x10;
const BROKER_IS_IPV6: u32 = 0x20;
const IS_BATCH: u32 = 0x40;

const END_OF_NAME: u8 = 1;
const END_OF_VALUE: u8 = 2;

/// A message to send.
#[derive(Debug)]
pub struct OutboundMessage<'a> {
    /// The body, which must not be empty.
    pub body: Cow<'a, [u8]>,
    /// The properties, as [`OutboundMessage::push_property`] encodes them.
    pub properties: String,
}

impl OutboundMessage<'_> {
    /// Adds a property, unless its value is empty or contains a separator, which cannot be escaped.
    pub fn push_property(&mut self, name: &str, value: &str) {
        let (end_of_name, end_of_value) = (char::from(END_OF_NAME), char::from(END_OF_VALUE));
        if !value.is_empty() && !value.contains([end_of_name, end_of_value]) {
            self.properties.push_str(name);
            self.properties.push(end_of_name);
            self.properties.push_str(value);
            self.properties.push(end_of_value);
        }
    }

    /// Appends the message to the body of a batch.
    pub fn append_to(&self, batch: &mut Vec<u8>) {
        batch.put_u32((22 + self.body.len() + self.properties.len()) as u32);
        batch.put_bytes(0, 12);
        batch.put_u32(self.body.len() as u32);
        batch.put_slice(&self.body);
        batch.put_u16(self.properties.len() as u16);
        batch.put_slice(self.properties.as_bytes());
    }
}

/// A stored message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The id of its queue.
    pub queue: u32,
    /// Its offset in that queue.
    pub offset: u64,
    /// When it was stored, in Unix milliseconds by the broker's clock.
    pub stored_at: u64,
    /// The topic in which it is stored.
    pub topic: Bytes,
    flags: u32,
    body: Result<Bytes, DecodeError>,
    properties: Bytes,
}

impl Message {
    /// Decodes the messages in the body of a response. An error stands for a message whose offset
    /// cannot be read, and is the last item if its size cannot be read either. A message with other
    /// damage is returned, but its [`Message::body`] fails.
    pub fn decode_all(mut bytes: Bytes) -> Vec<Result<Self, DecodeError>> {
        let mut messages = Vec::new();
        while !bytes.is_empty() {
            match take_sized(&mut bytes).inspect_err(|_| bytes.clear()).and_then(Self::decode) {
                Err(error) => messages.push(Err(error)),
                Ok(message) => match message.unpack() {
                    None => messages.push(Ok(message)),
                    Some(Ok(batch)) => messages.extend(batch.into_iter().map(Ok)),
                    Some(Err(error)) => messages.push(Ok(Self { body: Err(error), ..message })),
                },
            }
        }
        messages
    }

    fn decode(mut stored: Bytes) -> Result<Self, DecodeError> {
        let topic_width = match stored.try_get_u32()? {
            MAGIC_V1 => 1,
            MAGIC_V2 => 2,
            _ => return Err(DecodeError("a message has an unknown format")),
        };
        let checksum = stored.try_get_u32()?;
        let (queue, _flag) = (stored.try_get_u32()?, stored.try_get_u32()?);
        let offset = u64::try_from(stored.try_get_i64()?)
            .map_err(|_| DecodeError("a message has a negative offset"))?;
        let _position = stored.try_get_u64()?;
        let flags = stored.try_get_u32()?;
        let address_len = |is_ipv6| if flags & is_ipv6 == 0 { 8 } else { 20 };
        let _sent = take(&mut stored, 8 + address_len(SENDER_IS_IPV6))?;
        let stored_at = stored.try_get_u64()?;

        let (mut topic, mut properties) = (Bytes::new(), Bytes::new());
        let mut content = || {
            take(&mut stored, address_len(BROKER_IS_IPV6) + 12)?;
            let body = take_counted(&mut stored, 4)?;
            topic = take_counted(&mut stored, topic_width)?;
            properties = take_counted(&mut stored, 2)?;
            let is_intact = checksum == 0 || checksum == crc32fast::hash(&body) & 0x7FFF_FFFF;
            is_intact.then_some(body).ok_or(DecodeError("a body does not match its checksum"))
        };
        let body = content();
        Ok(Self { queue, offset, stored_at, topic, flags, body, properties })
    }

    /// The members of a batch that was stored as one message.
    fn unpack(&self) -> Option<Result<Vec<Self>, DecodeError>> {
        let mut batch = self.body.clone().ok().filter(|_| self.flags & IS_BATCH != 0)?;
        let member = |offset| {
            (!batch.is_empty()).then(|| {
                let mut member = take_sized(&mut batch)?;
                take(&mut member, 12)?;
                let body = Ok(take_counted(&mut member, 4)?);
                let properties = take_counted(&mut member, 2)?;
                Ok(Self { offset, flags: 0, body, properties, ..self.clone() })
            })
        };
        Some((self.offset..).map_while(member).collect())
    }

    /// Returns the decompressed body. Fails if that is longer than `bytes_max`.
    pub fn body(&self, bytes_max: usize) -> Result<Bytes, DecodeError> {
        const CORRUPT: DecodeError = DecodeError("a body cannot be decompressed");
        let mut body = self.body.clone()?;
        if self.flags & IS_COMPRESSED != 0 {
            let packed = &body[..];
            let reader: Box<dyn Read> = match self.flags >> 8 & 7 {
                0 | 3 => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
                1 => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
                2 => Box::new(ruzstd::decoding::StreamingDecoder::new(packed).or(Err(CORRUPT))?),
                _ => return Err(CORRUPT),
            };
            let mut plain = Vec::new();
            reader.take(bytes_max as u64 + 1).read_to_end(&mut plain).or(Err(CORRUPT))?;
            body = plain.into();
        }
        if body.len() <= bytes_max { Ok(body) } else { Err(DecodeError::TOO_LONG) }
    }

    /// The property of this name, if it is text.
    pub fn property(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.properties().find(|(known, _)| *known == name)?.1).ok()
    }

    /// Its producer's properties, and those that the broker added.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &[u8])> + Clone {
        self.properties.split(|byte| *byte == END_OF_VALUE).filter_map(|property| {
            let end = property.iter().position(|byte| *byte == END_OF_NAME)?;
            Some((str::from_utf8(&property[..end]).ok()?, &property[end + 1..]))
        })
    }
}

/// Takes a structure that begins with its size, those four bytes included, and returns the rest of it.
fn take_sized(bytes: &mut Bytes) -> Result<Bytes, DecodeError> {
    let size = bytes.try_get_u32()? as usize;
    take(bytes, size.checked_sub(4).ok_or(DecodeError("a size is too small"))?)
}
