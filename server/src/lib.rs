//! A thread-per-core io_uring event broker.

pub mod client;
pub mod logging;
pub mod settings;
