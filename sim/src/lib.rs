//! Runs the production shards and logs in one thread, on a simulated clock and a faulty disk.
//!
//! A seed draws a `plan`. The `world` then ticks once a millisecond: it injects faults, the
//! `clients` send requests over the `network`, and the broker's `process` takes its turns. The
//! `oracle` sees all that clients send and receive and all that reaches a log, and panics when a
//! guarantee is broken. `docs/simulator.md` lists the guarantees.
//!
//! Dependencies point one way: `world`, `clients`, `oracle`, `process`, then `network` and `plan`.

#![forbid(unsafe_code)]

mod bounds;
mod clients;
mod coverage;
mod interest;
mod network;
mod oracle;
mod plan;
mod process;
mod random;
mod world;

use std::panic;

pub use bounds::TURN_COST_MAX;
pub use coverage::Coverage;
pub use oracle::Report;

/// Runs one seed. The error is the message of the check that failed, in the oracle or the product.
pub fn run(seed: u64) -> Result<Report, String> {
    panic::catch_unwind(|| world::World::new(seed).run()).map_err(|panic| {
        let fixed = panic.downcast_ref::<&str>().copied();
        let message = fixed.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        format!("seed {seed}: {}", message.unwrap_or("a panic with no message"))
    })
}
