//! One side of a made-up order book, and the patches that keep a reader's copy of it current.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::market::Cents;

const DEPTH: i64 = 8;

/// The size at each price.
#[derive(Default)]
pub(super) struct Side(BTreeMap<i64, u32>);

impl Side {
    /// Moves the side to a new best price, from which its levels go on by `step`. Returns a JSON merge patch
    /// with the levels that have changed. Only the first has `depth`, so a state without that was not merged.
    pub(super) fn move_to(&mut self, best: i64, step: i64, rng: &mut Rng) -> String {
        let mut size = |price| {
            self.0
                .get(&price)
                .copied()
                .filter(|_| rng.u8(..6) > 0)
                .unwrap_or_else(|| 100 * rng.u32(1..40))
        };
        let best = best.div_euclid(step.abs()) * step.abs() + step.max(0);
        let new: BTreeMap<_, _> =
            (0..DEPTH).map(|level| best + level * step).map(|price| (price, size(price))).collect();
        let gone = self
            .0
            .keys()
            .filter(|price| !new.contains_key(price))
            .map(|price| format!(r#""{}":null"#, Cents(*price)));
        let changed = new.iter().filter(|(price, size)| self.0.get(price) != Some(size));
        let levels: Vec<_> = gone
            .chain(changed.map(|(price, size)| format!(r#""{}":{size}"#, Cents(*price))))
            .collect();
        let depth = if self.0.is_empty() { format!(r#""depth":{DEPTH},"#) } else { String::new() };
        self.0 = new;
        format!(r#"{{{depth}"levels":{{{}}}}}"#, levels.join(","))
    }
}
