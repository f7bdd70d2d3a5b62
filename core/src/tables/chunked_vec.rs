//! A vector that is stored in chunks of a fixed length.

use std::ops::{Index, IndexMut, Range};

const CHUNK_LEN: usize = 1024;

/// Every chunk but the last is full.
pub(crate) struct ChunkedVec<T> {
    first: Vec<T>,
    #[expect(clippy::box_collection, reason = "a short vector pays for a pointer only")]
    rest: Option<Box<Vec<Vec<T>>>>,
}

impl<T> Default for ChunkedVec<T> {
    fn default() -> Self {
        Self { first: Vec::new(), rest: None }
    }
}

impl<T> ChunkedVec<T> {
    pub(crate) fn len(&self) -> usize {
        match self.rest.as_deref().map(Vec::as_slice) {
            Some(rest @ [.., last]) => rest.len() * CHUNK_LEN + last.len(),
            _ => self.first.len(),
        }
    }

    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        match index.checked_sub(CHUNK_LEN) {
            None => self.first.get(index),
            Some(index) => self.rest.as_ref()?.get(index / CHUNK_LEN)?.get(index % CHUNK_LEN),
        }
    }

    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        match index.checked_sub(CHUNK_LEN) {
            None => self.first.get_mut(index),
            Some(index) => {
                self.rest.as_mut()?.get_mut(index / CHUNK_LEN)?.get_mut(index % CHUNK_LEN)
            }
        }
    }

    /// The item at `index`, after the vector has been filled with defaults up to there.
    pub(crate) fn get_or_default(&mut self, index: usize) -> &mut T
    where
        T: Default,
    {
        while self.len() <= index {
            self.push(T::default());
        }
        &mut self[index]
    }

    pub(crate) fn push(&mut self, item: T) {
        if self.first.len() < CHUNK_LEN {
            // Where there is a vector for each of a million topics, most have a single item.
            self.first.reserve_exact(self.first.is_empty().into());
            return self.first.push(item);
        }
        let rest = self.rest.get_or_insert_default();
        if rest.last().is_none_or(|last| last.len() == CHUNK_LEN) {
            rest.push(Vec::with_capacity(CHUNK_LEN));
        }
        rest.last_mut().expect("there is a chunk with room").push(item);
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let Some(rest) = &mut self.rest else { return self.first.pop() };
        let item = rest.last_mut().and_then(Vec::pop);
        rest.pop_if(|last| last.is_empty());
        self.rest.take_if(|rest| rest.is_empty());
        item
    }

    /// Keeps the first `len` items, and frees most of the room that they do not need.
    pub(crate) fn truncate(&mut self, len: usize) {
        if len <= CHUNK_LEN {
            self.rest = None;
            self.first.truncate(len);
            self.first.shrink_to(4 * len);
        } else if let Some(rest) = &mut self.rest {
            let last = (len - 1) / CHUNK_LEN - 1;
            rest.truncate(last + 1);
            if let Some(chunk) = rest.get_mut(last) {
                chunk.truncate((len - 1) % CHUNK_LEN + 1);
            }
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.first.iter().chain(self.rest.iter().flat_map(|rest| rest.iter().flatten()))
    }

    /// The first index in `range` whose item is not `is_before`, or the end of the range.
    pub(crate) fn partition_point(
        &self,
        Range { mut start, mut end }: Range<usize>,
        is_before: impl Fn(&T) -> bool,
    ) -> usize {
        while start < end {
            let middle = start.midpoint(end);
            (start, end) =
                if is_before(&self[middle]) { (middle + 1, end) } else { (start, middle) };
        }
        start
    }
}

impl<T> Index<usize> for ChunkedVec<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.get(index).expect("the index is within the vector")
    }
}

impl<T> IndexMut<usize> for ChunkedVec<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.get_mut(index).expect("the index is within the vector")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_behaves_like_a_vec() {
        let (mut rng, mut chunked, mut plain) =
            (fastrand::Rng::with_seed(1), ChunkedVec::default(), Vec::new());
        for _ in 0..200 {
            for _ in 0..rng.usize(..3 * CHUNK_LEN) {
                chunked.push(plain.len());
                plain.push(plain.len());
            }
            let len = (rng.usize(..5) * CHUNK_LEN + rng.usize(..3)).saturating_sub(1);
            chunked.truncate(len);
            plain.truncate(len);
            assert!(chunked.iter().eq(&plain));
            assert_eq!((chunked.len(), chunked.get(plain.len())), (plain.len(), None));
            let bound = rng.usize(..=plain.len());
            assert_eq!(chunked.partition_point(0..plain.len(), |item| *item < bound), bound);
        }
    }
}
