//! Reports the broker's metrics and health: to scrapers, to operators, and in the log.

mod export;
mod periodic;
mod refusals;
pub(crate) mod status;

#[cfg(feature = "otlp")]
pub(crate) use self::export::collect;
pub(crate) use self::periodic::report_periodically;
