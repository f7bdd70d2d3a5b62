//! EventMesh's gRPC services.
//!
//! `connection` and `http2` speak HTTP/2, and `call` reads and authenticates one call. `unary` and
//! `stream` implement the methods, and `proto` and `java` build their messages. `window` and
//! `unread` work out what a client that never acks has read.

mod call;
mod connection;
mod http2;
mod java;
mod proto;
mod stream;
mod unary;
mod unread;
mod window;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use millrace_core::Account;
use millrace_gateway::Context;

use crate::subscribers::Subscribers;

pub(super) struct Server {
    cx: Rc<Context>,
    subscribers: Rc<Subscribers>,
    /// The keys of the clients that have a stream on this instance.
    streaming: RefCell<HashSet<String>>,
    /// The account of all connections that need a credential, and have not yet sent one.
    strangers: Account,
}

impl Server {
    /// Takes over the connections of the gRPC port.
    pub(super) fn start(cx: &Rc<Context>, subscribers: &Rc<Subscribers>) {
        let this = Rc::new(Self {
            cx: Rc::clone(cx),
            subscribers: Rc::clone(subscribers),
            streaming: RefCell::default(),
            strangers: cx.broker.accounts.of(None),
        });
        cx.accept_grpc(move |stream, guard| this.accept(stream, guard));
    }
}
