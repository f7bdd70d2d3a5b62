//! Finds ids by hash, in many small hash tables.
//!
//! This is linear hashing: as the index grows, its parts are split in two, one after the other.

use hashbrown::HashTable;

/// How many ids a part holds on average before the next one is split.
const PART_LEN: usize = 512;

/// A part takes an id's slot from the bits of the hash below these, and the index its part from these.
const PART_SHIFT: u32 = 11;

/// Each id is stored with its hash, so that growing reads no keys.
type Part = HashTable<(u32, u32)>;

pub(crate) struct HashIndex {
    parts: Vec<Part>,
    len: usize,
}

impl Default for HashIndex {
    fn default() -> Self {
        Self { parts: vec![Part::new()], len: 0 }
    }
}

/// A part takes its tag from the high bits and its slot from the low ones.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

fn insert_into(part: &mut Part, (id, hash): (u32, u32)) {
    part.insert_unique(spread(hash), (id, hash), |(_, hash)| spread(*hash));
}

impl HashIndex {
    fn part_of(&self, hash: u32) -> usize {
        let bound = self.parts.len().next_power_of_two();
        let part = (hash >> PART_SHIFT) as usize & (bound - 1);
        if part < self.parts.len() { part } else { part - bound / 2 }
    }

    pub(crate) fn find(&self, hash: u32, is_match: impl Fn(u32) -> bool) -> Option<u32> {
        let part = &self.parts[self.part_of(hash)];
        part.find(spread(hash), |(id, other)| *other == hash && is_match(*id)).map(|(id, _)| *id)
    }

    pub(crate) fn insert(&mut self, hash: u32, id: u32) {
        let part = self.part_of(hash);
        insert_into(&mut self.parts[part], (id, hash));
        self.len += 1;
        if self.len > self.parts.len() * PART_LEN {
            self.split();
        }
    }

    fn split(&mut self) {
        let count = self.parts.len();
        let old = &mut self.parts[count - (1 << count.ilog2())];
        let half = old.len() / 2;
        let old = std::mem::replace(old, Part::with_capacity(half));
        self.parts.push(Part::with_capacity(half));
        for entry in old {
            let part = self.part_of(entry.1);
            insert_into(&mut self.parts[part], entry);
        }
    }

    pub(crate) fn remove(&mut self, hash: u32, id: u32) {
        let part = self.part_of(hash);
        let entry = self.parts[part].find_entry(spread(hash), |(other, _)| *other == id);
        entry.expect("only a listed id is removed").remove();
        self.len -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_is_found_while_no_part_grows_large() {
        let (mut rng, mut index) = (fastrand::Rng::with_seed(1), HashIndex::default());
        let hashes = Vec::from_iter((0..50_000).map(|_| rng.u32(..)));
        (0..).zip(&hashes).for_each(|(id, hash)| index.insert(*hash, id));
        assert!(index.parts.iter().all(|part| part.len() < 3 * PART_LEN));
        (0..).zip(&hashes).step_by(2).for_each(|(id, hash)| index.remove(*hash, id));
        for (id, hash) in (0..).zip(hashes) {
            assert_eq!(index.find(hash, |other| other == id), (id % 2 == 1).then_some(id));
        }
    }
}
