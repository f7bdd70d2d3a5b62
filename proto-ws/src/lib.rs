//! WebSocket (RFC 6455) with the frames of `permessage-deflate` (RFC 7692), bytes in and bytes out.
//!
//! A [`Decoder`] turns bytes into messages, with the same result wherever the input was cut. The
//! `write_*` functions append a server's frames to a buffer, and those in [`client`] a client's.
//! Answering a ping or a close, and deflate itself, are left to the caller.
//!
//! ```
//! use millrace_proto_ws::{Decoder, Message, Role, client};
//!
//! let mut wire = Vec::new();
//! client::write_text(&mut wire, [1, 2, 3, 4], b"hello");
//!
//! let mut decoder = Decoder::new(Role::Server, 1024);
//! assert_eq!(decoder.decode(&mut &mut wire[..]), Ok(Some(Message::Text("hello".into()))));
//! ```

#![forbid(unsafe_code)]

pub mod client;
mod decoder;
mod error;
mod handshake;
mod header;
mod mask;
mod message;
mod partial;
mod server;
mod validator;

pub use decoder::Decoder;
pub use error::Error;
pub use handshake::{accept_deflate, accept_key};
pub use message::Message;
pub use server::{
    write_binary, write_close, write_compressed_text, write_ping, write_pong, write_text,
};
pub use validator::Role;
