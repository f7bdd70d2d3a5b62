//! The tables in which each direction of a connection names what repeats: topics, subjects, the starts
//! of ids, and lists of attributes.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::attributes::AttributeList;
use super::wire::{Malformed, to_text};
use super::{Frame, NAME_BYTES_MAX, NAMES_BYTES_MAX};

/// The number by which events refer to a name.
pub type Slot = u16;

/// The most names that one event adds: its topic, its attributes, the start of its id and its subject.
const NAMES_PER_EVENT: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum NameKind {
    #[default]
    Undefined,
    Text,
    Attributes,
}

/// Where a name is in its table's memory.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    start: u32,
    len: u16,
    kind: NameKind,
}

impl Entry {
    #[inline]
    fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }
}

/// The sender's table, which gives out slots from zero on.
#[derive(Debug, Default)]
pub(super) struct SentNames {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    slots: HashTable<Slot>,
    hasher: RandomState,
}

impl SentNames {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn has_room_for(&self, events: usize, bytes: usize) -> bool {
        let names = events * NAMES_PER_EVENT;
        self.entries.len() + names <= usize::from(Slot::MAX) + 1
            && self.bytes.len() + bytes.min(names * NAME_BYTES_MAX) <= NAMES_BYTES_MAX
    }

    /// The slot of a name, which is added if it is new. `likely` is tried first.
    #[inline]
    pub(super) fn slot_of(&mut self, kind: NameKind, name: &[u8], likely: Option<Slot>) -> Slot {
        let Self { bytes, entries, slots, hasher } = self;
        let is_it = |slot: &Slot| {
            entries
                .get(usize::from(*slot))
                .is_some_and(|it| it.kind == kind && bytes[it.range()] == *name)
        };
        if let Some(slot) = likely.filter(is_it) {
            return slot;
        }
        let hash = hasher.hash_one(name);
        if let Some(slot) = slots.find(hash, is_it) {
            return *slot;
        }
        let slot = entries.len().try_into().expect("the caller has checked for room");
        let len = name.len().try_into().expect("the caller has checked NAME_BYTES_MAX");
        entries.push(Entry { start: bytes.len() as u32, len, kind });
        bytes.extend_from_slice(name);
        slots.insert_unique(hash, slot, |it| {
            hasher.hash_one(&bytes[entries[usize::from(*it)].range()])
        });
        slot
    }

    pub(super) fn definition(&self, slot: Slot) -> Frame<'_> {
        let entry = self.entries[usize::from(slot)];
        let name = &self.bytes[entry.range()];
        match entry.kind {
            NameKind::Attributes => {
                Frame::DefineAttributes { slot, attributes: AttributeList(name) }
            }
            _ => Frame::DefineText { slot, text: to_text(name).expect("it was added as text") },
        }
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.entries.clear();
        self.slots.clear();
    }
}

/// The receiver's table.
#[derive(Debug, Default)]
pub(super) struct ReceivedNames {
    texts: String,
    lists: Vec<u8>,
    by_slot: Vec<Entry>,
}

impl ReceivedNames {
    pub(super) fn define_text(&mut self, slot: Slot, text: &str) -> Result<(), Malformed> {
        self.define(slot, NameKind::Text, self.texts.len(), text.len())?;
        self.texts.push_str(text);
        Ok(())
    }

    pub(super) fn define_attributes(
        &mut self,
        slot: Slot,
        list: AttributeList<'_>,
    ) -> Result<(), Malformed> {
        self.define(slot, NameKind::Attributes, self.lists.len(), list.bytes())?;
        self.lists.extend_from_slice(list.0);
        Ok(())
    }

    fn define(
        &mut self,
        slot: Slot,
        kind: NameKind,
        start: usize,
        len: usize,
    ) -> Result<(), Malformed> {
        if self.texts.len() + self.lists.len() + len > NAMES_BYTES_MAX {
            return Err(Malformed("the names come to more than 2 MiB; send FORGET first"));
        }
        let len = len.try_into().map_err(|_| Malformed("a name has more than 65,535 bytes"))?;
        let slot = usize::from(slot);
        self.by_slot.resize(self.by_slot.len().max(slot + 1), Entry::default());
        if self.by_slot[slot].kind != NameKind::Undefined {
            return Err(Malformed("a slot is defined twice; send FORGET first"));
        }
        self.by_slot[slot] = Entry { start: start as u32, len, kind };
        Ok(())
    }

    #[inline]
    pub(super) fn text(&self, slot: Slot) -> Result<&str, Malformed> {
        let entry = self.by_slot.get(usize::from(slot)).filter(|it| it.kind == NameKind::Text);
        Ok(&self.texts
            [entry.ok_or(Malformed("an event refers to a slot that holds no text"))?.range()])
    }

    #[inline]
    pub(super) fn attributes(&self, slot: Slot) -> Result<AttributeList<'_>, Malformed> {
        let entry =
            self.by_slot.get(usize::from(slot)).filter(|it| it.kind == NameKind::Attributes);
        let entry = entry.ok_or(Malformed("an event refers to a slot that holds no attributes"))?;
        Ok(AttributeList(&self.lists[entry.range()]))
    }

    pub(super) fn clear(&mut self) {
        self.texts.clear();
        self.lists.clear();
        self.by_slot.clear();
    }

    /// How many slots [`Self::clear`] empties, counting the undefined ones among them.
    pub(super) fn slots(&self) -> usize {
        self.by_slot.len()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.texts.capacity() + self.lists.capacity() + self.by_slot.capacity() * size_of::<Entry>()
    }
}
