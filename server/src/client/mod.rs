//! `millrace pub` and `millrace sub`, which publish and read events from the command line.

mod connect;
mod publish;
mod subscribe;

pub(crate) use publish::{PubArgs, publish};
pub(crate) use subscribe::{SubArgs, subscribe};
