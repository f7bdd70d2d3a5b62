//! Decodes events. Whatever the bytes are, it returns an event or says what is wrong with them.

use super::attributes::AttributeList;
use super::encoder::{Id, Place};
use super::head::{Cursor, Head, NO_CURSOR, TEXT_CURSOR, flag};
use super::names::{ReceivedNames, Slot};
use super::time::{Time, TimeText};
use super::wire::{Malformed, Reader};
use crate::{Data, Encoding, Value};

/// An event with its names looked up. It has not been checked against the rules of CloudEvents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoded<'a> {
    /// Its topic.
    pub topic: &'a str,
    /// Its `id`.
    pub id: &'a str,
    /// Its `subject`, unless that is among the other attributes.
    pub subject: Option<&'a str>,
    /// Its `time`, unless that is among the other attributes.
    pub time: Option<&'a str>,
    /// The attributes that it has by a slot.
    pub shared: AttributeList<'a>,
    /// The remaining attributes.
    pub own: AttributeList<'a>,
    /// Its data.
    pub data: Data<'a>,
    /// Absent in a publish.
    pub place: Option<Place<'a>>,
    /// The slot of `topic`, under which a caller may keep what it makes of that.
    pub topic_slot: Slot,
    /// The same for `shared`.
    pub shared_slot: Slot,
}

impl<'a> Decoded<'a> {
    /// Every attribute that is not in `shared`.
    #[inline]
    pub fn unshared(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone + use<'a> {
        let texts = [("id", Some(self.id)), ("subject", self.subject), ("time", self.time)];
        let texts = texts.into_iter().filter_map(|(name, text)| Some((name, Value::Text(text?))));
        texts.chain(self.own.iter())
    }

    /// Every attribute, with its name.
    #[inline]
    pub fn attributes(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone + use<'a> {
        self.shared.iter().chain(self.unshared())
    }

    /// About how much it would take with its names written out.
    #[inline]
    pub fn expanded_bytes(&self) -> usize {
        let texts = self.topic.len() + self.id.len() + self.subject.map_or(0, str::len);
        texts + self.shared.bytes() + self.own.bytes() + self.data.bytes.len()
    }
}

/// Keeps the names that the other side has defined, and reads its events.
#[derive(Debug, Default)]
pub struct Decoder {
    names: ReceivedNames,
    id: String,
    times: TimeText,
}

impl Decoder {
    /// Takes in a [`Frame::DefineText`](super::Frame::DefineText).
    pub fn define_text(&mut self, slot: Slot, text: &str) -> Result<(), Malformed> {
        self.names.define_text(slot, text)
    }

    /// Takes in a [`Frame::DefineAttributes`](super::Frame::DefineAttributes).
    pub fn define_attributes(
        &mut self,
        slot: Slot,
        list: AttributeList<'_>,
    ) -> Result<(), Malformed> {
        self.names.define_attributes(slot, list)
    }

    /// Takes in a [`Frame::Forget`](super::Frame::Forget).
    pub fn forget(&mut self) {
        self.names.clear();
    }

    /// One more than the highest slot that is defined.
    pub fn slots(&self) -> usize {
        self.names.slots()
    }

    /// The memory that the names take.
    pub fn memory_bytes(&self) -> usize {
        self.names.memory_bytes() + self.id.capacity()
    }

    /// Takes the first event off `events`, which must not be empty. `head` is that of the event
    /// before, and becomes its own.
    #[inline]
    pub fn decode<'a, 'e: 'a>(
        &'a mut self,
        events: &mut &'e [u8],
        head: &mut Head,
    ) -> Result<Decoded<'a>, Malformed> {
        let (Self { names, id: id_text, times }, mut rest) = (self, Reader(events));
        head.read(&mut rest)?;
        let subject = head.has(flag::SUBJECT).then(|| names.text(rest.number()?)).transpose()?;
        let id = if head.has(flag::NUMBERED_ID) {
            id_text.clear();
            Id::Numbered(names.text(head.id_prefix)?, head.id_number).write(id_text);
            id_text
        } else {
            rest.text()?
        };
        let own =
            head.has(flag::ATTRIBUTES).then(|| AttributeList::read(rest.bytes()?)).transpose()?;
        let place = head.has(flag::PLACE).then(|| read_place(head, &mut rest)).transpose()?;
        let encoding = Encoding::from_bits(head.flags);
        let bytes = if encoding == Encoding::None { &[] } else { rest.bytes()? };
        *events = rest.0;
        let time = Time { ticks: head.time_ticks, digits: head.time_digits };
        Ok(Decoded {
            topic: names.text(head.topic)?,
            id,
            subject,
            time: head.has(flag::TIME).then(|| times.write(time)).transpose()?,
            shared: names.attributes(head.attributes)?,
            own: own.unwrap_or_default(),
            data: Data { encoding, bytes },
            place,
            topic_slot: head.topic,
            shared_slot: head.attributes,
        })
    }
}

#[inline]
fn read_place<'a>(head: &Head, rest: &mut Reader<'a>) -> Result<Place<'a>, Malformed> {
    let cursor = match head.cursor_form {
        NO_CURSOR => None,
        TEXT_CURSOR => Some(Cursor::Text(rest.text()?)),
        1..TEXT_CURSOR => Some(Cursor::of(head, rest.array()?)),
        _ => return Err(Malformed("a cursor is of no known form")),
    };
    Ok(Place {
        offset: head.offset,
        partition: head.partition.checked_sub(1),
        attempt: head.attempt,
        cursor,
    })
}
