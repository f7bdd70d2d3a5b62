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
//! Options become a `Plan`. A `Schedule` says when each event is due, and the `ConnectionSet` moves
//! bytes between sockets and clients. The clients use the peer's `driver`, and report what they see
//! to the `Recorder`. The [`Ticker`] is separate: it publishes prices for the example page.

#![forbid(unsafe_code)]

mod backlog;
mod barrier;
mod batcher;
mod client;
mod clock;
mod codec;
mod connection;
mod connection_set;
mod driver;
mod endpoint;
mod event;
mod flows;
mod jetstream;
mod options;
mod order;
mod plan;
mod process;
mod progress;
mod recorder;
mod replay;
mod report;
mod run;
mod runner;
mod scenario;
mod schedule;
mod stream;
mod table;
mod ticker;
mod timeline;
mod timings;
mod tracker;
mod workload;

pub use endpoint::Credentials;
pub use options::{Options, Peer, Scenario, Selector, Transport};
pub use process::Memory;
pub use recorder::{Counts, Faults, Stages};
pub use report::{Figure, Generator, Rates, Report, ServerUsage};
pub use run::run;
pub use ticker::Ticker;
pub use timeline::Interval;
pub use timings::{Percentiles, Timings};
pub use workload::Workload;
