//! A shard's connections by slot, each with its session.
//!
//! Connections are always looked up by id, so an answer for one that has closed finds nothing, and
//! never the next connection in that slot.

use std::sync::Arc;

use millrace_core::{Accounts, Caller, ConnectionId, RequestId};

use super::{AnySession, Context, Push, Session, ShardState};
use crate::api::RouteTable;
use crate::config::Config;
use crate::connection::Connection;
use crate::forward::ResponsePart;
use crate::observer::{Actor, Observer};
use crate::requests::PendingRequest;
use crate::transport::Transport;

pub(crate) struct SessionTable {
    pub(crate) config: Arc<Config>,
    routes: Arc<RouteTable>,
    pub(crate) shard: ShardState,
    slots: Vec<Option<Entry>>,
    /// Stands in for the caller of a connection that has closed.
    nobody: Caller,
}

pub(crate) struct Entry {
    pub(crate) conn: Connection,
    /// `None` once the last output has been written. Input is then discarded until the client closes,
    /// because closing a socket with unread input resets it, and the client would lose its last answer.
    pub(crate) session: Option<AnySession>,
}

fn slot_of(id: ConnectionId) -> usize {
    id.0 as u32 as usize
}

fn find(slots: &mut [Option<Entry>], id: ConnectionId) -> Option<&mut Entry> {
    slots.get_mut(slot_of(id))?.as_mut().filter(|entry| entry.conn.id == id)
}

impl SessionTable {
    pub(crate) fn new(config: Arc<Config>, routes: Arc<RouteTable>, shard: ShardState) -> Self {
        Self { config, routes, shard, slots: Vec::new(), nobody: Caller::default() }
    }

    pub(crate) fn insert(&mut self, conn: Connection, session: AnySession) {
        let slot = slot_of(conn.id);
        self.slots.resize_with(self.slots.len().max(slot + 1), || None);
        self.slots[slot] = Some(Entry { conn, session: Some(session) });
    }

    pub(crate) fn remove(&mut self, id: ConnectionId) -> Option<Connection> {
        let entry = self.slots.get_mut(slot_of(id))?.take_if(|entry| entry.conn.id == id)?;
        Some(entry.conn)
    }

    pub(crate) fn get(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        find(&mut self.slots, id)
    }

    /// A connection's entry, with the parts that all connections share.
    pub(crate) fn get_with_shared(
        &mut self,
        id: ConnectionId,
    ) -> Option<(&mut Entry, &mut ShardState, &Accounts)> {
        Some((find(&mut self.slots, id)?, &mut self.shard, &self.config.broker.accounts))
    }

    pub(crate) fn slots(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn entry_in(&self, slot: usize) -> Option<&Entry> {
        self.slots.get(slot)?.as_ref()
    }

    pub(crate) fn id_in(&self, slot: usize) -> Option<ConnectionId> {
        self.entry_in(slot).map(|entry| entry.conn.id)
    }

    /// Calls a connection's session, unless that has ended, and installs the one that it upgrades to.
    pub(crate) fn call<T: Transport, R>(
        &mut self,
        id: ConnectionId,
        transport: &mut T,
        call: impl FnOnce(&mut AnySession, &mut Context<'_, T>) -> R,
    ) -> Option<R> {
        let Entry { conn, session } = find(&mut self.slots, id)?;
        let session = session.as_mut().filter(|_| conn.ending.is_none())?;
        let (config, routes, shard) = (&*self.config, &*self.routes, &mut self.shard);
        let mut cx = Context { config, routes, shard, conn, transport, next_session: None };
        let result = call(session, &mut cx);
        if let Some(next) = cx.next_session {
            *session = next;
        }
        Some(result)
    }

    /// The observer, and whom it should name for a connection that may have closed.
    pub(crate) fn observe(&self, id: ConnectionId) -> (&Observer, Actor<'_>) {
        let actor = match self.entry_in(slot_of(id)).filter(|entry| entry.conn.id == id) {
            Some(entry) => entry.conn.login.principal().into(),
            None => Actor { caller: &self.nobody, peer: None },
        };
        (&self.shard.observer, actor)
    }

    /// Removes the first connection from the list of those to resume, and returns it if it is open.
    pub(crate) fn take_scheduled(&mut self) -> Option<ConnectionId> {
        let id = self.shard.scheduled.pop_front()?;
        self.get(id)?.conn.is_scheduled = false;
        Some(id)
    }

    /// Gives a request's credit back to its connection.
    pub(crate) fn release_credit(&mut self, request_id: RequestId) {
        if let Some((id, weight)) = self.shard.requests.take_credit(request_id)
            && let Some(entry) = find(&mut self.slots, id)
        {
            entry.conn.credit.release(weight);
            entry.conn.update_memory(&self.config.broker.accounts);
            self.shard.unblock(&mut entry.conn);
        }
    }

    pub(crate) fn remove_request(&mut self, request_id: RequestId) -> PendingRequest {
        self.release_credit(request_id);
        self.shard.requests.remove(request_id)
    }

    /// Answers a request with a response that another thread has made, or with its head.
    pub(crate) fn respond(
        &mut self,
        request_id: RequestId,
        part: ResponsePart,
        transport: &mut impl Transport,
    ) {
        let request = self.remove_request(request_id);
        if let ResponsePart::Whole(response) = &part
            && let Some(error) = &response.error
        {
            let (observer, actor) = self.observe(request.conn);
            observer.on_error(actor, error, request.is_publish);
        }
        let push = Push::Response(request.tag, part);
        self.call(request.conn, transport, |session, cx| session.on_push(push, cx));
    }
}
