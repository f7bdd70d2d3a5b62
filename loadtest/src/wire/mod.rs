//! The client's half of each protocol: bytes in, bytes out.

pub(crate) mod http;
pub(crate) mod multiplex;
pub(crate) mod websocket;
