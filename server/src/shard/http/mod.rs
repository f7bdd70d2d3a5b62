//! A connection while it speaks HTTP: requests in, and their responses out in the same order.

mod actions;
mod requests;
mod responses;
mod unpacking;

use std::collections::VecDeque;

use millrace_bridges::eventmesh::Dialect;
use millrace_io::SocketId;
use millrace_proto_http::{Body, Unpacker};

use super::connection::{Connections, Protocol};
use crate::api::Action;

pub(super) struct Http {
    incoming: Option<Box<Incoming>>,
    unpacking: Option<Box<Unpacking>>,
    /// The responses that are owed, in order. Those that are ready wait here for the ones before.
    owed: VecDeque<Option<Vec<u8>>>,
    /// The number of the first of them.
    first_owed: u64,
    flow: Flow,
    /// Part of a request has arrived, and `Connection::since` is when it began to.
    pub(super) is_mid_request: bool,
}

/// A request whose body is still arriving.
struct Incoming {
    head: Vec<u8>,
    body: Body,
    limit_name: &'static str,
    dialect: Dialect,
}

/// A request whose body has arrived compressed.
struct Unpacking {
    head: Vec<u8>,
    body: Unpacker,
}

/// Requests run side by side, except those that wait long or answer at length: such a one starts
/// when all before it are answered, and the next when it is.
enum Flow {
    Open,
    Queued(Box<(Action, Manner, usize)>),
    Alone,
    /// The last response that is owed ends the connection.
    Last,
}

/// What a request's head says about how to respond.
#[derive(Default)]
pub(super) struct Manner {
    /// The value of the `Connection` header, where one is needed.
    connection: Option<&'static str>,
    pub(super) is_head: bool,
    origin: Option<Box<str>>,
}

const CLOSE: Option<&str> = Some("close");

impl Http {
    pub(super) fn new() -> Self {
        Self {
            incoming: None,
            unpacking: None,
            owed: VecDeque::new(),
            first_owed: 0,
            flow: Flow::Open,
            is_mid_request: false,
        }
    }

    pub(super) fn buffered(&self) -> usize {
        self.incoming.as_ref().map_or(0, |incoming| incoming.head.len() + incoming.body.buffered())
            + self.unpacking.as_ref().map_or(0, |it| it.head.len() + it.body.buffered())
    }

    pub(super) fn owes_answers(&self) -> bool {
        !self.owed.is_empty() || matches!(self.flow, Flow::Queued(_)) || self.unpacking.is_some()
    }

    fn owe(&mut self) -> u64 {
        self.owed.push_back(None);
        self.first_owed + self.owed.len() as u64 - 1
    }
}

impl Connections {
    fn http(&mut self, id: SocketId) -> Option<&mut Http> {
        match &mut self.get(id)?.protocol {
            Protocol::Http(http) => Some(http),
            _ => None,
        }
    }
}
