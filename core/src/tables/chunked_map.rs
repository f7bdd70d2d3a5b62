//! A hash map that is stored as many small ones.
//!
//! This is linear hashing: as the parts fill up, they are split in two, one after the other.
//! A map that has never been large is a single part, and costs no more than that.

use std::borrow::Borrow;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};
use std::ops::Index;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashMapExt};

/// A part of this length is full. It grows by up to half of that before its turn to be split comes.
const PART_LEN: usize = 256;

/// All parts fill up at about the same time, so their splits are kept this many insertions apart.
const SPLIT_INTERVAL: usize = PART_LEN / 4;

pub(crate) struct ChunkedMap<K, V> {
    first: HashMap<K, V>,
    rest: Option<Box<Rest<K, V>>>,
}

struct Rest<K, V> {
    /// It chooses the part, independently of the parts' own hashes.
    hasher: RandomState,
    parts: Vec<HashMap<K, V>>,
    insertions_since_split: usize,
}

impl<K, V> Default for ChunkedMap<K, V> {
    fn default() -> Self {
        Self { first: HashMap::default(), rest: None }
    }
}

impl<K, V> ChunkedMap<K, V> {
    pub(crate) fn is_empty(&self) -> bool {
        self.parts().all(HashMap::is_empty)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.parts().flat_map(HashMap::keys)
    }

    /// Takes a part out of a map that is being dropped, which makes it useless for all else.
    pub(crate) fn pop_part(&mut self) -> Option<HashMap<K, V>> {
        self.rest.as_mut()?.parts.pop()
    }

    fn parts(&self) -> impl Iterator<Item = &HashMap<K, V>> {
        [&self.first].into_iter().chain(self.rest.iter().flat_map(|rest| &rest.parts))
    }

    fn part_number(&self, key: &(impl Hash + ?Sized)) -> usize {
        let Some(rest) = &self.rest else { return 0 };
        let bound = (rest.parts.len() + 1).next_power_of_two();
        let number = rest.hasher.hash_one(key) as usize & (bound - 1);
        if number <= rest.parts.len() { number } else { number - bound / 2 }
    }

    fn part_at(&mut self, number: usize) -> &mut HashMap<K, V> {
        match &mut self.rest {
            Some(rest) if number > 0 => &mut rest.parts[number - 1],
            _ => &mut self.first,
        }
    }

    fn part_mut(&mut self, key: &(impl Hash + ?Sized)) -> &mut HashMap<K, V> {
        self.part_at(self.part_number(key))
    }
}

impl<K: Hash + Eq, V> ChunkedMap<K, V> {
    pub(crate) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        match (&self.rest, self.part_number(key)) {
            (Some(rest), number @ 1..) => rest.parts[number - 1].get(key),
            _ => self.first.get(key),
        }
    }

    pub(crate) fn get_mut<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.part_mut(key).get_mut(key)
    }

    pub(crate) fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn insert(&mut self, key: K, value: V) -> Option<V> {
        self.part_with_room(&key).insert(key, value)
    }

    pub(crate) fn entry(&mut self, key: K) -> Entry<'_, K, V> {
        self.part_with_room(&key).entry(key)
    }

    pub(crate) fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let part = self.part_mut(key);
        let value = part.remove(key);
        // A map that was large gives its memory back, a part at a time.
        if part.capacity() > 8 * part.len().max(4) {
            part.shrink_to(2 * part.len());
        }
        value
    }

    fn part_with_room(&mut self, key: &K) -> &mut HashMap<K, V> {
        let is_due = self.rest.as_mut().is_none_or(|rest| {
            rest.insertions_since_split += 1;
            rest.insertions_since_split >= SPLIT_INTERVAL
        });
        if is_due && self.part_mut(key).len() >= PART_LEN {
            self.split();
        }
        self.part_mut(key)
    }

    fn split(&mut self) {
        let new_part = || HashMap::with_capacity(PART_LEN / 2);
        let rest = self.rest.get_or_insert_with(|| {
            Box::new(Rest {
                hasher: RandomState::default(),
                parts: Vec::new(),
                insertions_since_split: 0,
            })
        });
        rest.insertions_since_split = 0;
        rest.parts.push(new_part());
        let added = rest.parts.len();
        for (key, value) in
            std::mem::replace(self.part_at(added - (1 << added.ilog2())), new_part())
        {
            self.part_mut(&key).insert(key, value);
        }
    }
}

impl<K: Hash + Eq, V> Index<&K> for ChunkedMap<K, V> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        self.get(key).expect("the key is in the map")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map_while_no_part_grows_large() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut plain) = (ChunkedMap::default(), HashMap::default());
        for step in 0..100_000 {
            let key = rng.u32(..40_000);
            match rng.u8(..4) {
                0 => assert_eq!(map.remove(&key), plain.remove(&key)),
                1 => assert_eq!(map.entry(key).or_insert(step), plain.entry(key).or_insert(step)),
                _ => assert_eq!(map.insert(key, step), plain.insert(key, step)),
            }
        }
        assert!((0..40_000).all(|key| map.get(&key) == plain.get(&key)));
        assert_eq!(map.keys().count(), plain.len());
        assert!(map.parts().all(|part| part.len() < 2 * PART_LEN));
        assert!(map.parts().count() < 4 * plain.len() / PART_LEN);
        plain.keys().for_each(|key| _ = map.remove(key));
        assert!(map.is_empty() && map.parts().all(|part| part.capacity() <= 32));
    }
}
