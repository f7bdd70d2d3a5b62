//! The header of a frame, in both directions (RFC 6455, section 5.2).
//!
//! ```text
//! | fin 1 | compressed 1 | reserved 2 | opcode 4 | masked 1 | length 7 | longer length 0, 16, 64 | mask 0, 32 |
//! ```

use crate::{Error, mask};

pub(crate) const HEADER_BYTES_MAX: usize = 2 + 8 + 4;
pub(crate) const CONTROL_BYTES_MAX: usize = 125;

const FIN: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const RESERVED: u8 = 0x30;
const OPCODE: u8 = 0x0f;
const MASKED: u8 = 0x80;
const LENGTH_IN_16_BITS: u8 = 126;
const LENGTH_IN_64_BITS: u8 = 127;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opcode {
    Continuation = 0x0,
    Text = 0x1,
    Binary = 0x2,
    Close = 0x8,
    Ping = 0x9,
    Pong = 0xa,
}

impl Opcode {
    fn from_bits(bits: u8) -> Result<Self, Error> {
        match bits {
            0x0 => Ok(Self::Continuation),
            0x1 => Ok(Self::Text),
            0x2 => Ok(Self::Binary),
            0x8 => Ok(Self::Close),
            0x9 => Ok(Self::Ping),
            0xa => Ok(Self::Pong),
            _ => Err(Error::ReservedOpcode(bits)),
        }
    }

    pub(crate) fn is_control(self) -> bool {
        matches!(self, Self::Close | Self::Ping | Self::Pong)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    /// This frame is the last of its message.
    pub(crate) fin: bool,
    /// This frame is the first of a compressed message.
    pub(crate) is_compressed: bool,
    pub(crate) opcode: Opcode,
    pub(crate) mask: Option<[u8; 4]>,
    pub(crate) payload_bytes: usize,
}

impl Header {
    /// The header of a message that is sent as a single frame.
    pub(crate) fn single_frame(
        opcode: Opcode,
        mask: Option<[u8; 4]>,
        payload_bytes: usize,
    ) -> Self {
        Self { fin: true, is_compressed: false, opcode, mask, payload_bytes }
    }

    /// The header at the start of `bytes` and its size, or `None` while it is incomplete.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Error> {
        let mut rest = bytes;
        let Some([first, second]) = take(&mut rest) else { return Ok(None) };
        if first & RESERVED != 0 {
            return Err(Error::ReservedBits);
        }
        let opcode = Opcode::from_bits(first & OPCODE)?;

        let (length, least) = match second & !MASKED {
            LENGTH_IN_64_BITS => (take(&mut rest).map(u64::from_be_bytes), 0x1_0000),
            LENGTH_IN_16_BITS => (take(&mut rest).map(u16::from_be_bytes).map(u64::from), 126),
            short => (Some(u64::from(short)), 0),
        };
        let Some(length) = length else { return Ok(None) };
        if !(least..1 << 63).contains(&length) {
            return Err(Error::Length);
        }

        let mut mask = None;
        if second & MASKED != 0 {
            let Some(key) = take(&mut rest) else { return Ok(None) };
            mask = Some(key);
        }
        let payload_bytes = usize::try_from(length).unwrap_or(usize::MAX);
        let (fin, is_compressed) = (first & FIN != 0, first & COMPRESSED != 0);
        let header = Self { fin, is_compressed, opcode, mask, payload_bytes };
        Ok(Some((header, bytes.len() - rest.len())))
    }

    /// Writes the header, with the shortest length encoding, and returns the part it used.
    #[inline]
    pub(crate) fn encode(self, buffer: &mut [u8; HEADER_BYTES_MAX]) -> &[u8] {
        let (length, longer_bytes) = match self.payload_bytes {
            short @ ..=125 => (short as u8, 0),
            126..=0xffff => (LENGTH_IN_16_BITS, 2),
            _ => (LENGTH_IN_64_BITS, 8),
        };
        let longer = (self.payload_bytes as u64).to_be_bytes();
        let mut size = 2 + longer_bytes;
        buffer[0] = self.opcode as u8 | if self.fin { FIN } else { 0 };
        buffer[0] |= if self.is_compressed { COMPRESSED } else { 0 };
        buffer[1] = length;
        buffer[2..size].copy_from_slice(&longer[8 - longer_bytes..]);
        if let Some(mask) = self.mask {
            buffer[1] |= MASKED;
            buffer[size..size + 4].copy_from_slice(&mask);
            size += 4;
        }
        &buffer[..size]
    }

    /// Masks or unmasks `bytes`, which start `offset` bytes into this frame's payload.
    pub(crate) fn apply_mask(self, offset: usize, bytes: &mut [u8]) {
        if let Some(mask) = self.mask {
            mask::apply(mask, offset, bytes);
        }
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (taken, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*taken)
}
