//! Divides room fairly between owners that are spread over several logs.
//!
//! The *fair share* of some room is the most that each owner can have while all together fit in it.
//! What the small ones leave goes to the large ones. Logs add up only how many owners there are of
//! each size, so the cost does not depend on their number.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Sizes that have the same highest bit are one class.
const CLASSES: usize = u64::BITS as usize;

/// The sizes of one log's owners.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes([Class; CLASSES]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Class {
    owners: u64,
    bytes: u64,
}

impl Default for Sizes {
    fn default() -> Self {
        Self([Class::default(); CLASSES])
    }
}

impl Sizes {
    /// Notes that one owner's size has changed. An owner of size zero is not counted.
    pub fn change(&mut self, old_bytes: u64, new_bytes: u64) {
        if let Some(index) = old_bytes.checked_ilog2() {
            let class = &mut self.0[index as usize];
            *class = Class { owners: class.owners - 1, bytes: class.bytes - old_bytes };
        }
        if let Some(index) = new_bytes.checked_ilog2() {
            let class = &mut self.0[index as usize];
            *class = Class { owners: class.owners + 1, bytes: class.bytes + new_bytes };
        }
    }

    /// The size of all owners together.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|class| class.bytes).sum()
    }

    /// The fair share of `room`, which is `u64::MAX` if all owners fit. Each class is taken at its
    /// mean size, which can only leave some of the room unused.
    pub fn fair_share(&self, mut room: u64) -> u64 {
        let mut owners: u64 = self.0.iter().map(|class| class.owners).sum();
        for class in self.0.iter().filter(|class| class.owners > 0) {
            if class.bytes.div_ceil(class.owners) > room / owners {
                return room / owners;
            }
            (room, owners) = (room - class.bytes, owners - class.owners);
        }
        u64::MAX
    }
}

impl FromIterator<u64> for Sizes {
    fn from_iter<I: IntoIterator<Item = u64>>(owners: I) -> Self {
        let mut sizes = Self::default();
        owners.into_iter().for_each(|bytes| sizes.change(0, bytes));
        sizes
    }
}

/// The sum of several logs' [`Sizes`]. A log that reads it while another writes may see a part of
/// that change.
#[derive(Debug)]
pub struct SharedSizes([[AtomicU64; 2]; CLASSES]);

impl Default for SharedSizes {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Default::default()))
    }
}

impl SharedSizes {
    /// Replaces what a log last `reported` with `own`. Returns the sum for all logs.
    pub fn update(&self, reported: &mut Sizes, own: &Sizes) -> Sizes {
        let add = |sum: &AtomicU64, old: u64, new: u64| match new.wrapping_sub(old) {
            0 => sum.load(Relaxed),
            change => sum.fetch_add(change, Relaxed).wrapping_add(change),
        };
        Sizes(std::array::from_fn(|index| {
            let ([owners, bytes], new) = (&self.0[index], own.0[index]);
            let old = std::mem::replace(&mut reported.0[index], new);
            Class {
                owners: add(owners, old.owners, new.owners),
                bytes: add(bytes, old.bytes, new.bytes),
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_small_owners_leave_goes_to_the_large_ones_of_every_log() {
        let shared = SharedSizes::default();
        let mut reported = Sizes::default();
        shared.update(&mut reported, &Sizes::from_iter([7000, 7000]));
        shared.update(&mut reported, &Sizes::from_iter([10, 30, 5000]));
        let all = shared.update(&mut Sizes::default(), &Sizes::from_iter([900]));
        assert_eq!([1040, 5940].map(|room| all.fair_share(room)), [500, u64::MAX]);
    }

    #[test]
    fn owners_who_keep_to_the_share_fit_in_the_room_and_use_most_of_it() {
        for seed in 0..1000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (count, bits) = (rng.usize(1..50), rng.u32(12..30));
            let owners = Vec::from_iter((0..count).map(|_| rng.u64(1000..1 << bits)));
            let total: u64 = owners.iter().sum();
            let room = rng.u64(total / 10..total);
            let share = Sizes::from_iter(owners.iter().copied()).fair_share(room);
            let used: u64 = owners.iter().map(|bytes| share.min(*bytes)).sum();
            assert!((room * 3 / 4..=room).contains(&used), "seed {seed}: {used} of {room}");
        }
    }
}
