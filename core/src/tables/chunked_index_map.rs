//! A map whose entries also have the indexes from zero up to its length, so that a walk can resume.

use std::hash::Hash;

use super::{ChunkedMap, ChunkedVec};

pub(crate) struct ChunkedIndexMap<K, V> {
    entries: ChunkedVec<(K, V)>,
    indexes: ChunkedMap<K, u32>,
}

impl<K, V> Default for ChunkedIndexMap<K, V> {
    fn default() -> Self {
        Self { entries: ChunkedVec::default(), indexes: ChunkedMap::default() }
    }
}

impl<K: Copy + Hash + Eq, V> ChunkedIndexMap<K, V> {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn index_of(&self, key: K) -> Option<usize> {
        self.indexes.get(&key).map(|index| *index as usize)
    }

    pub(crate) fn get(&self, key: K) -> Option<&V> {
        Some(&self.entries[self.index_of(key)?].1)
    }

    pub(crate) fn at_mut(&mut self, index: usize) -> Option<(K, &mut V)> {
        self.entries.get_mut(index).map(|(key, value)| (*key, value))
    }

    /// A new key gets the last index, and a known one keeps its own.
    pub(crate) fn insert(&mut self, key: K, value: V) {
        let index = *self.indexes.entry(key).or_insert(self.entries.len() as u32);
        match self.entries.get_mut(index as usize) {
            Some(entry) => entry.1 = value,
            None => self.entries.push((key, value)),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<(K, V)> {
        self.entries.pop().inspect(|(key, _)| _ = self.indexes.remove(key))
    }

    /// Puts `entry` in the place of the one at `index`, and returns that.
    fn replace(&mut self, index: usize, entry: (K, V)) -> (K, V) {
        self.indexes.insert(entry.0, index as u32);
        std::mem::replace(&mut self.entries[index], entry)
    }

    /// Removes the entry at `index`. The one at `via`, which is no earlier, takes its place, and the
    /// last takes the place of that.
    pub(crate) fn remove_via(&mut self, index: usize, via: usize) {
        let mut moved = self.entries.pop().expect("the indexes are within the map");
        if via < self.len() {
            moved = self.replace(via, moved);
        }
        if index < via {
            moved = self.replace(index, moved);
        }
        self.indexes.remove(&moved.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_vector() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut plain) = (ChunkedIndexMap::default(), Vec::from_iter(0..2500_u32));
        plain.iter().for_each(|key| map.insert(*key, !key));
        while !plain.is_empty() {
            let index = rng.usize(..plain.len());
            let via = rng.usize(index..plain.len());
            map.remove_via(index, via);
            plain.swap(index, via);
            assert_eq!(map.get(plain.swap_remove(via)), None);
            assert_eq!(map.len(), plain.len());
            for index in [index, via].into_iter().filter(|index| *index < plain.len()) {
                assert_eq!(map.index_of(plain[index]), Some(index));
                assert_eq!(map.at_mut(index), Some((plain[index], &mut !plain[index])));
            }
        }
        assert_eq!(map.pop(), None);
    }
}
