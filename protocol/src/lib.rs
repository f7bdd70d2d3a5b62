//! What Millrace and its clients agree on, whatever the transport.

#![forbid(unsafe_code)]

mod error;
pub mod mold;
pub mod native;
pub mod patch;
mod value;

pub use error::{ApiError, ErrorCode};
pub use value::{Data, Encoding, Value};
