//! Made-up instruments whose prices take a random walk.

use std::time::SystemTime;

use fastrand::Rng;
use serde_json::{Value, json};

const SYMBOL_LETTERS: u32 = 4;
pub(super) const INSTRUMENTS_MAX: u32 = 26_u32.pow(SYMBOL_LETTERS);
/// Shares no factor with 26, so that its multiples visit every symbol once.
const SYMBOL_STRIDE: u64 = 282_427;
const PRICE_CENTS_MIN: i64 = 100;

pub(super) struct Market {
    instruments: Vec<Instrument>,
    rng: Rng,
}

/// Prices are in cents, so that they print without rounding noise.
struct Instrument {
    symbol: String,
    open: i64,
    price: i64,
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

    /// Moves one price, and returns its event.
    pub(super) fn trade(&mut self) -> Value {
        let index = self.rng.usize(..self.instruments.len());
        let instrument = &mut self.instruments[index];
        let step_max = instrument.open / 500;
        // The pull towards the open keeps a ticker that runs for days believable.
        let step = self.rng.i64(-step_max..=step_max) + (instrument.open - instrument.price) / 200;
        instrument.price = (instrument.price + step).max(PRICE_CENTS_MIN);
        instrument.event()
    }

    /// An event with the current price of each instrument.
    pub(super) fn events(&self) -> impl Iterator<Item = Value> {
        self.instruments.iter().map(Instrument::event)
    }

    pub(super) fn prices(&self) -> impl Iterator<Item = (String, f64)> {
        self.instruments.iter().map(|each| (each.symbol.clone(), units(each.price)))
    }
}

impl Instrument {
    /// The event holds the whole state, so that a reader may skip any event but the last.
    fn event(&self) -> Value {
        let half_spread = 1 + self.price / 5000;
        json!({
            "specversion": "1.0",
            "id": format!("{:032x}", fastrand::u128(..)),
            "source": "/ticker",
            "type": "price.changed",
            "subject": self.symbol,
            "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            "data": {
                "price": units(self.price),
                "bid": units(self.price - half_spread),
                "ask": units(self.price + half_spread),
                "open": units(self.open),
            },
        })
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
    use std::collections::{BTreeMap, HashSet};

    use super::*;

    #[test]
    fn no_two_instruments_share_a_symbol() {
        let symbols: HashSet<_> = (0..INSTRUMENTS_MAX).map(symbol).collect();
        assert_eq!(symbols.len(), INSTRUMENTS_MAX as usize);
    }

    #[test]
    fn the_last_event_of_each_subject_has_its_closing_price() {
        let mut market = Market::new(20, Rng::with_seed(1));
        let mut events: Vec<_> = market.events().collect();
        events.extend((0..500).map(|_| market.trade()));
        let price = |event: &Value| {
            (
                event["subject"].as_str().unwrap().to_owned(),
                event["data"]["price"].as_f64().unwrap(),
            )
        };
        let newest: BTreeMap<_, _> = events.iter().map(price).collect();
        assert_eq!(newest, market.prices().collect());
    }
}
