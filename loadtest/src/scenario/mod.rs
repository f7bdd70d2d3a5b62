//! The scenarios about feeds, each of which takes its own course.

mod bandwidth;
mod isolation;
mod reconnect;
mod subjects;

pub(crate) use bandwidth::bandwidth;
pub(crate) use isolation::{Replay, isolation};
pub(crate) use reconnect::reconnect;
pub(crate) use subjects::subjects;
