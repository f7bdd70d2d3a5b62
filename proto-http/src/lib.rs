//! HTTP/1.1 and server-sent events, bytes in and bytes out.
//!
//! A request is a [`Head`] and then a [`Body`]. Both borrow from the input where they can, and
//! give the same result wherever the input was cut. Answers are appended to the caller's buffer.
//!
//! ```
//! use millrace_proto_http::{Body, Head, HeaderSlots, Response};
//!
//! let mut input = &b"POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi"[..];
//! let mut slots = HeaderSlots::new();
//! let mut out = Vec::new();
//!
//! if let Some(head) = Head::parse(&mut input, &mut slots)?
//!     && let Some(body) = Body::new(head.framing, 1024)?.decode(&mut input)?
//! {
//!     Response::new(&mut out, 200).body("text/plain", &body);
//! }
//! assert!(out.ends_with(b"Content-Length: 2\r\n\r\nhi"));
//! # Ok::<(), millrace_proto_http::Error>(())
//! ```

#![forbid(unsafe_code)]

mod body;
pub mod chunked;
mod coding;
mod error;
mod fields;
mod framing;
mod head;
mod host;
mod limits;
mod line;
mod response;
pub mod sse;
mod target;

pub use body::Body;
pub use coding::{Coding, Decompressor};
pub use error::Error;
pub use framing::Framing;
pub use head::{Head, HeaderSlots};
pub use limits::{HEAD_BYTES_MAX, HEADERS_MAX};
pub use response::Response;
