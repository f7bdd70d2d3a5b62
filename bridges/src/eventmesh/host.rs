//! What the bridge needs of the broker around it.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use millrace_core::{Caller, ConnectionId, Delivery, EventBuf, Message, Name, Request, ShardId};
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};

use super::{Failure, Inquiry, ReturnAddress, Signal, Utterance};
use crate::web::Proxies;

/// The bridge's queues to and from the other threads. No call blocks.
pub trait Lines {
    /// Becomes readable anew with each arrival after [`Self::may_sleep`].
    fn waker(&self) -> io::Result<OwnedFd>;
    /// Begins a turn.
    fn collect(&mut self) -> Vec<Arrival>;
    /// Takes what it can, and returns false if a queue was full.
    fn dispatch(
        &mut self,
        messages: &mut [Vec<Message>],
        utterances: Vec<(ReturnAddress, Utterance)>,
    ) -> bool;
    /// Returns false if something has arrived since the turn began.
    fn may_sleep(&self) -> bool;
    /// Says that the bridge is ready for clients.
    fn report_started(&self);
    /// Says that it has finished what was under way at [`Arrival::Drain`].
    fn report_drained(&self);
}

/// Mail for the bridge.
pub enum Arrival {
    /// For its core.
    Messages(Vec<Message>),
    /// A request that has passed the gate.
    Visit(ReturnAddress, Box<(Visitor, Inquiry)>),
    /// News of the connection that a visit came on.
    Signal(ShardId, ConnectionId, Signal),
    /// A connection to the gRPC port, and what is to be dropped when it ends.
    Grpc(TcpStream, Box<dyn Send>),
    /// Finish what is under way, and take nothing new.
    Drain,
    /// Stop.
    Close,
}

/// The broker's access rules and its audit.
pub trait Gate {
    /// Judges a credential. The verdict may come later, and from another thread. It is dropped
    /// unsaid if too many are waiting.
    fn login(&self, proof: Proof, verdict: Box<dyn FnOnce(Result<Visitor, Failure>) + Send>);
    /// Changes with each reload of the rules.
    fn edition(&self) -> u64;
    /// The present rights of one who has long since gone, if they have any.
    fn recall(&self, badge: &Badge) -> Option<Caller>;
    /// Refuses a publish for where it comes from, or for the signatures of these events.
    fn check_publish(&self, peer: SocketAddr, events: &[EventBuf]) -> Result<(), Failure>;
    /// What writes the audit line of a request, once that has succeeded.
    fn witness_request(&self, visitor: &Visitor, request: &Request) -> Option<Box<dyn FnOnce()>>;
    /// Audits a delivery.
    fn witness_delivery(&self, caller: &Caller, delivery: &Delivery);
    /// Audits a refusal that no shard has seen.
    fn witness_refusal(&self, caller: &Caller, peer: SocketAddr, failure: &Failure);
    /// The proxies that are trusted to name their clients.
    fn proxies(&self) -> Proxies<'_>;
    /// The certificates in force.
    fn tls(&self) -> Option<Arc<ServerConfig>>;
}

/// What a gRPC call shows for itself. Not `Debug`.
#[derive(Clone)]
pub struct Proof {
    /// As HTTP's `Authorization` would have it.
    pub authorization: Option<Vec<u8>>,
    /// In DER.
    pub certificate: Option<Arc<[u8]>>,
    /// Where it comes from.
    pub peer: SocketAddr,
}

/// Someone whom the gate has let in.
#[derive(Clone)]
pub struct Visitor {
    /// Their rights.
    pub caller: Caller,
    /// Present if those come from a JWT.
    pub grant: Option<Arc<Grant>>,
    /// Where they come from.
    pub peer: SocketAddr,
}

/// What a JWT lets its bearer read, and for how long.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Topics and patterns.
    pub readable: Vec<String>,
    /// In Unix milliseconds.
    pub expires_at: Option<u64>,
}

/// Who a visitor is, fit to be stored: it holds no credential.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Badge {
    /// Absent on a broker without access rules.
    pub user: Option<String>,
    /// Absent for the default tenant.
    pub tenant: Option<String>,
    /// Absent for a user of the access file.
    pub grant: Option<Grant>,
}

impl Visitor {
    pub(super) fn user(&self) -> Option<String> {
        self.caller.name().map(Name::as_str).map(str::to_owned)
    }

    pub(super) fn tenant(&self) -> &str {
        self.caller.tenant().map_or("", |tenant| tenant.name())
    }

    pub(super) fn badge(&self) -> Badge {
        let tenant = self.caller.tenant().map(|tenant| tenant.name().to_owned());
        Badge { user: self.user(), tenant, grant: self.grant.as_deref().cloned() }
    }

    /// The key of a row in their tenant. No tenant's name has a slash.
    pub(super) fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.tenant())
    }

    /// What has no owner is anyone's.
    pub(super) fn may_act_for(&self, owner: &Option<String>) -> bool {
        self.caller.name().zip(owner.as_ref()).is_none_or(|(user, owner)| user.as_str() == owner)
    }

    /// Refuses what is another user's. `field` names it.
    pub(super) fn check_owner(&self, field: &str, owner: &Option<String>) -> Result<(), Failure> {
        let foreign = || Failure::forbidden(format!("{field} belongs to another user"));
        self.may_act_for(owner).then_some(()).ok_or_else(foreign)
    }

    /// For what the broker reads and writes on their behalf.
    pub(super) fn as_operator(&self) -> Caller {
        Caller::operator(self.caller.tenant().cloned())
    }
}

/// The tenant and the name in a [`Visitor::key`].
pub(super) fn split_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or(("", key))
}
