//! The load generator for Millrace and its peers.
//!
//! One thread publishes, receives, and checks every delivery.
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
//! between sockets and clients, and the clients tell the `Tally` what they saw. A [`Ticker`] stands
//! apart: it publishes prices for the example page.

#![forbid(unsafe_code)]

mod backlog;
mod batcher;
mod client;
mod clock;
mod connection;
mod endpoint;
mod event;
mod fleet;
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
mod wire;

pub use endpoint::Credentials;
pub use options::{Options, Peer, Scenario, Selector};
pub use plan::Workload;
pub use process::Memory;
pub use report::{Figure, Latencies, Percentiles, Rates, Report, ServerUsage};
pub use run::run;
pub use tally::{Counts, Faults};
pub use ticker::Ticker;
