//! Items with small ids, of which each is given out again once its item is removed.

use std::ops::{Index, IndexMut};

use super::ChunkedVec;

enum Slot<T> {
    Occupied(T),
    /// It holds the id of the next vacant slot.
    Vacant(Option<u32>),
}

pub(crate) struct ChunkedSlab<T> {
    slots: ChunkedVec<Slot<T>>,
    first_vacant: Option<u32>,
    len: usize,
}

impl<T> Default for ChunkedSlab<T> {
    fn default() -> Self {
        Self { slots: ChunkedVec::default(), first_vacant: None, len: 0 }
    }
}

impl<T> ChunkedSlab<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        match self.slots.get(id as usize)? {
            Slot::Occupied(item) => Some(item),
            Slot::Vacant(_) => None,
        }
    }

    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        match self.slots.get_mut(id as usize)? {
            Slot::Occupied(item) => Some(item),
            Slot::Vacant(_) => None,
        }
    }

    /// The id that the next item will get.
    pub(crate) fn next_id(&self) -> u32 {
        self.first_vacant.unwrap_or(self.len as u32)
    }

    pub(crate) fn insert(&mut self, item: T) -> u32 {
        self.len += 1;
        let Some(id) = self.first_vacant else {
            self.slots.push(Slot::Occupied(item));
            return self.len as u32 - 1;
        };
        match std::mem::replace(&mut self.slots[id as usize], Slot::Occupied(item)) {
            Slot::Vacant(next) => self.first_vacant = next,
            Slot::Occupied(_) => unreachable!("only vacant slots are listed"),
        }
        id
    }

    pub(crate) fn remove(&mut self, id: u32) -> T {
        let vacant = Slot::Vacant(self.first_vacant.replace(id));
        self.len -= 1;
        match std::mem::replace(&mut self.slots[id as usize], vacant) {
            Slot::Occupied(item) => item,
            Slot::Vacant(_) => panic!("an item is removed only once"),
        }
    }
}

impl<T> Index<u32> for ChunkedSlab<T> {
    type Output = T;

    fn index(&self, id: u32) -> &T {
        self.get(id).expect("the id is in use")
    }
}

impl<T> IndexMut<u32> for ChunkedSlab<T> {
    fn index_mut(&mut self, id: u32) -> &mut T {
        self.get_mut(id).expect("the id is in use")
    }
}
