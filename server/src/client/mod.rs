//! `millrace pub` and `millrace sub`: a broker's events from the command line.

mod broker;
mod follow;
mod publish;
mod sse;

pub use follow::{SubArgs, follow};
pub use publish::{PubArgs, publish};
