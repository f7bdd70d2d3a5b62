//! Runs the production shards and logs in one thread, on a pretend clock and a faulty disk.
//!
//! A seed draws a `plan`. The `world` then ticks once a millisecond: `faults` strike, `clients` act,
//! and the broker's `process` takes its turns. The `oracle` sees all that clients send and hear and
//! all that reaches a log, and panics when a promise is broken. `docs/simulator.md` lists them.

#![forbid(unsafe_code)]

mod clients;
mod coverage;
mod dice;
mod faults;
mod interest;
mod oracle;
mod plan;
mod process;
mod restart;
mod wire;
mod world;

use std::panic;

pub use coverage::Coverage;

/// What a run that kept every promise leaves behind.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// A hash of every append, delivery and event of a feed, and of when each happened.
    pub digest: u64,
    /// How often each fault and each path occurred.
    pub coverage: Coverage,
}

/// Runs one seed. The error is the message of the check that failed, in the oracle or the product.
pub fn run(seed: u64) -> Result<Report, String> {
    panic::catch_unwind(|| world::World::new(seed).run()).map_err(|panic| {
        let fixed = panic.downcast_ref::<&str>().copied();
        let message = fixed.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        format!("seed {seed}: {}", message.unwrap_or("a panic with no message"))
    })
}
