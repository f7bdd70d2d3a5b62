//! The load generator for Millrace and its peers.
//!
//! Each thread publishes, receives, and checks every delivery.
//!
//! ```no_run
//! use millrace_load::{Options, Scenario};
//!
//! let options = Options { events: Some(100), quiet: true, ..Options::new(Scenario::Burst) };
//! let report = millrace_load::run(&options)?;
//! assert!(!report.faults.any(), "{report}");
//! assert_eq!(report.counts.delivered, 100 * 1000);
//! # anyhow::Ok(())
//! ```
//!
//! Options become a `Plan`. A `Schedule` says when each event is due, the `Fleet` moves bytes
//! between sockets and clients, the clients speak a peer's `dialect`, and they tell the `Tally`
//! what they saw. A [`Ticker`] stands apart: it publishes prices for the example page.

#![forbid(unsafe_code)]

mod backlog;
mod batcher;
mod client;
mod clock;
mod connection;
mod crew;
mod dialect;
mod endpoint;
mod event;
mod fleet;
mod jetstream;
mod lanes;
mod ledger;
mod options;
mod order;
mod plan;
mod process;
mod progress;
mod report;
mod run;
mod scenario;
mod schedule;
mod table;
mod tally;
mod ticker;
mod timeline;
mod timings;
mod wire;
mod workload;

pub use endpoint::Credentials;
pub use options::{Options, Peer, Scenario, Selector, Transport};
pub use process::Memory;
pub use report::{Figure, Generator, Rates, Report, ServerUsage};
pub use run::run;
pub use tally::{Counts, Faults, Stages};
pub use ticker::Ticker;
pub use timeline::Moment;
pub use timings::{Percentiles, Timings};
pub use workload::Workload;
