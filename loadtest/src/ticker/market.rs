//! Made-up instruments whose prices take a random walk.

use std::fmt;

use fastrand::Rng;

const SYMBOL_LETTERS: u32 = 4;
pub(super) const INSTRUMENTS_MAX: u32 = 26_u32.pow(SYMBOL_LETTERS);
/// Shares no factor with 26, so that its multiples visit every symbol once.
const SYMBOL_STRIDE: u64 = 282_427;
const PRICE_CENTS_MIN: i64 = 100;

pub(super) struct Market {
    pub(super) instruments: Vec<Instrument>,
    pub(super) rng: Rng,
}

/// Prices are in cents, so that they print without rounding noise.
pub(super) struct Instrument {
    pub(super) symbol: String,
    open: i64,
    pub(super) price: i64,
}

/// A price, which prints with two places.
pub(super) struct Cents(pub(super) i64);

impl fmt::Display for Cents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}", units(self.0))
    }
}

impl Market {
    /// The symbols are the same in every run, so that a new run replaces the last one's prices.
    pub(super) fn new(instruments: u32, mut rng: Rng) -> Self {
        let instrument = |index| {
            let open = rng.i64(1000..90_000);
            Instrument { symbol: symbol(index), open, price: open }
        };
        Self { instruments: (0..instruments).map(instrument).collect(), rng }
    }

    /// Moves one price, and returns the index of its instrument.
    pub(super) fn trade(&mut self) -> usize {
        let index = self.rng.usize(..self.instruments.len());
        let instrument = &mut self.instruments[index];
        let step_max = instrument.open / 500;
        // The pull towards the open keeps a ticker that runs for days believable.
        let step = self.rng.i64(-step_max..=step_max) + (instrument.open - instrument.price) / 200;
        instrument.price = (instrument.price + step).max(PRICE_CENTS_MIN);
        index
    }

    pub(super) fn prices(&self) -> impl Iterator<Item = (String, f64)> {
        self.instruments.iter().map(|each| (each.symbol.clone(), units(each.price)))
    }
}

impl Instrument {
    pub(super) fn half_spread(&self) -> i64 {
        1 + self.price / 5000
    }

    /// The distance between two levels of its order book.
    pub(super) fn tick(&self) -> i64 {
        1 + self.open / 2000
    }

    /// The whole state as JSON, so that a reader may skip any quote but the last.
    pub(super) fn quote(&self) -> String {
        let [price, bid, ask, open] = [
            self.price,
            self.price - self.half_spread(),
            self.price + self.half_spread(),
            self.open,
        ]
        .map(Cents);
        format!(r#"{{"price":{price},"bid":{bid},"ask":{ask},"open":{open}}}"#)
    }
}

fn symbol(index: u32) -> String {
    let number = (u64::from(index) + 1) * SYMBOL_STRIDE;
    let letter = |place| char::from(b'A' + (number / 26_u64.pow(place) % 26) as u8);
    (0..SYMBOL_LETTERS).rev().map(letter).collect()
}

fn units(cents: i64) -> f64 {
    cents as f64 / 100.0
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_instruments_share_a_symbol() {
        let symbols: HashSet<_> = (0..INSTRUMENTS_MAX).map(symbol).collect();
        assert_eq!(symbols.len(), INSTRUMENTS_MAX as usize);
    }
}
