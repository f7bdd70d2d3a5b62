//! `millrace pub` and `millrace sub`: a broker's events from the command line.

mod broker;
mod follow;
mod publish;
mod sse;

pub(crate) use follow::{SubArgs, follow};
pub(crate) use publish::{PubArgs, publish};
