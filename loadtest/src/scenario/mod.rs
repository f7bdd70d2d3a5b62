//! The scenarios that take a course of their own.

mod bandwidth;
mod endurance;
mod isolation;
mod reconnect;
mod subjects;

pub(crate) use bandwidth::bandwidth;
pub(crate) use endurance::{overload, soak};
pub(crate) use isolation::{Replay, isolation};
pub(crate) use reconnect::reconnect;
pub(crate) use subjects::subjects;
