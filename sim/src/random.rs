//! Extra ways to draw from the seeded generator.

use fastrand::Rng;

pub(crate) trait RngExt {
    /// Returns true with a probability of `chance` percent.
    fn percent(&mut self, chance: u8) -> bool;

    /// Picks one of `choices` uniformly.
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T;
}

impl RngExt for Rng {
    fn percent(&mut self, chance: u8) -> bool {
        self.u8(..100) < chance
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())].clone()
    }
}
