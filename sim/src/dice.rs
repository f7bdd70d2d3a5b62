//! Two more ways to draw from a seed.

use fastrand::Rng;

pub(crate) trait Dice {
    /// True so many times in a hundred.
    fn percent(&mut self, chance: u8) -> bool;

    /// One of `choices`, each as likely as the next.
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T;
}

impl Dice for Rng {
    fn percent(&mut self, chance: u8) -> bool {
        self.u8(..100) < chance
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())].clone()
    }
}
