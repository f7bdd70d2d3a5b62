//! The start of an encoded event, which says how it differs from the event before it.
//!
//! ```text
//! | flags | changes? | each changed field | id? | time? | offset?, position? |
//! ```
//!
//! The fields that seldom change are sent only when they do. Those that count up are sent as
//! differences.

use std::fmt;

use base64::Engine;
use base64::display::Base64Display;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::names::Slot;
use super::wire::{Malformed, Reader, put_number, put_signed};

/// The bits of an event's first byte. The lowest two are the encoding of its data.
pub(super) mod flag {
    pub(in super::super) const SUBJECT: u8 = 1 << 2;
    pub(in super::super) const NUMBERED_ID: u8 = 1 << 3;
    pub(in super::super) const TIME: u8 = 1 << 4;
    pub(in super::super) const ATTRIBUTES: u8 = 1 << 5;
    pub(in super::super) const PLACE: u8 = 1 << 6;
    pub(super) const CHANGES: u8 = 1 << 7;
}

/// The forms of a cursor, other than those that are its own first byte.
pub(super) const NO_CURSOR: u32 = 0;
pub(super) const TEXT_CURSOR: u32 = 127;

/// The fields of an event that are encoded against those of the one before. What an event lacks is
/// zero, so the head after an event does not depend on any earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub(super) flags: u8,
    pub(super) topic: Slot,
    pub(super) attributes: Slot,
    pub(super) id_prefix: Slot,
    pub(super) time_digits: u32,
    pub(super) cursor_form: u32,
    pub(super) epoch: u32,
    /// One more than a backend's partition, or zero.
    pub(super) partition: u32,
    pub(super) attempt: u32,
    pub(super) id_number: u64,
    pub(super) time_ticks: u64,
    pub(super) offset: u64,
    pub(super) position: u64,
}

impl Head {
    #[inline]
    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// In the order of their bits in the byte of changes.
    #[inline]
    fn steady_fields(&self) -> [u32; 8] {
        let [topic, attributes, id_prefix] =
            [self.topic, self.attributes, self.id_prefix].map(u32::from);
        [
            topic,
            attributes,
            id_prefix,
            self.time_digits,
            self.cursor_form,
            self.epoch,
            self.partition,
            self.attempt,
        ]
    }

    #[inline]
    pub(super) fn write(&self, previous: &Self, out: &mut Vec<u8>) {
        let (new, old) = (self.steady_fields(), previous.steady_fields());
        if new == old {
            out.push(self.flags);
        } else {
            let changed = || (0..new.len()).filter(|field| new[*field] != old[*field]);
            out.extend([self.flags | flag::CHANGES, changed().map(|field| 1 << field).sum()]);
            changed().for_each(|field| put_number(out, new[field]));
        }
        let mut put = |flag, new: u64, old| {
            if self.has(flag) {
                put_signed(out, new.wrapping_sub(old).cast_signed());
            }
        };
        put(flag::NUMBERED_ID, self.id_number, previous.id_number);
        put(flag::TIME, self.time_ticks, previous.time_ticks);
        put(flag::PLACE, self.offset, previous.offset);
        put(flag::PLACE, self.position, previous.position);
    }

    /// Becomes the head of the next event.
    #[inline]
    pub(super) fn read(&mut self, rest: &mut Reader<'_>) -> Result<(), Malformed> {
        let flags = rest.byte()?;
        self.flags = flags & !flag::CHANGES;
        if flags & flag::CHANGES != 0 {
            self.read_changes(rest)?;
        }
        let mut next = |flag: u8, old: u64| match flags & flag {
            0 => Ok(0),
            _ => rest.signed().map(|difference| old.wrapping_add_signed(difference)),
        };
        self.id_number = next(flag::NUMBERED_ID, self.id_number)?;
        self.time_ticks = next(flag::TIME, self.time_ticks)?;
        self.offset = next(flag::PLACE, self.offset)?;
        self.position = next(flag::PLACE, self.position)?;
        Ok(())
    }

    fn read_changes(&mut self, rest: &mut Reader<'_>) -> Result<(), Malformed> {
        let changes = rest.byte()?;
        let mut is_changed = (0..8).map(|field| changes & 1 << field != 0);
        for slot in [&mut self.topic, &mut self.attributes, &mut self.id_prefix] {
            if is_changed.next() == Some(true) {
                *slot = rest.number()?;
            }
        }
        let Self { time_digits, cursor_form, epoch, partition, attempt, .. } = self;
        for field in [time_digits, cursor_form, epoch, partition, attempt] {
            if is_changed.next() == Some(true) {
                *field = rest.number()?;
            }
        }
        Ok(())
    }
}

/// The cursor from which a feed resumes after an event. Its text is the same as on every transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cursor<'a> {
    /// The bytes of which the text is the base64. Most are sent as differences.
    ///
    /// ```text
    /// | form | check, 3 bytes | epoch u32 | position u64 | offset u64 |
    /// ```
    Bytes([u8; 24]),
    /// The text itself.
    Text(&'a str),
}

impl Cursor<'_> {
    /// The offset of the last event that the cursor covers, if it is that of one topic in a broker's log.
    pub fn offset(&self) -> Option<u64> {
        let bytes: [u8; 24] = match self {
            Self::Bytes(bytes) => *bytes,
            Self::Text(text) => URL_SAFE_NO_PAD.decode(text).ok()?.try_into().ok()?,
        };
        bytes.last_chunk().copied().map(u64::from_be_bytes)
    }

    #[inline]
    pub(super) fn of(head: &Head, check: [u8; 3]) -> Self {
        let mut bytes = [head.cursor_form as u8; 24];
        bytes[1..4].copy_from_slice(&check);
        bytes[4..8].copy_from_slice(&head.epoch.to_be_bytes());
        bytes[8..16].copy_from_slice(&head.position.to_be_bytes());
        bytes[16..].copy_from_slice(&head.offset.to_be_bytes());
        Self::Bytes(bytes)
    }

    /// Fills in the head's part of the cursor.
    #[inline]
    pub(super) fn add_to(&self, head: &mut Head) {
        let Self::Bytes(bytes) = self else { return head.cursor_form = TEXT_CURSOR };
        let (words, _) = bytes.as_chunks::<8>();
        let [start, position, offset] = [0, 1, 2].map(|index| u64::from_be_bytes(words[index]));
        (head.cursor_form, head.epoch) = (bytes[0].into(), start as u32);
        (head.position, head.offset) = (position, offset);
    }
}

impl fmt::Display for Cursor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => Base64Display::new(bytes, &URL_SAFE_NO_PAD).fmt(f),
            Self::Text(text) => f.write_str(text),
        }
    }
}
