//! The messages between the relays of two instances. The client side of a link sends requests, and
//! the server side responses. Messages arrive in order, until the link breaks.
//!
//! The serialized names of fields and variants are part of the protocol.

use serde::{Deserialize, Serialize};

use crate::access::ForwardedIdentity;
use crate::leases::Isolation;
use crate::message::Consumer;
use crate::{ApiError, DeliveryId, LogId, Name};

/// The protocol version of this build's server side. A cluster is upgraded one instance at a time,
/// and a message of an unknown kind would break the link. Version 1 added `LinkRequest::ClientResponded` and
/// `Operation::Extend`, and version 2 `LinkRequest::Demand` and `Operation::FindWill`.
pub(super) const VERSION: u8 = 2;

/// An opaque message from the client side of a link.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerRequest(pub(super) LinkRequest);

/// An opaque message from the server side of a link.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerResponse(pub(super) LinkResponse);

/// Identifies a caller on one link, so that its rules are sent once and not with every fetch.
pub(super) type CallerId = u8;

/// Most variants mean the same as the `Command` of that name.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum LinkRequest {
    #[serde(rename = "Introduce")]
    RegisterCaller(CallerId, ForwardedIdentity),
    Fetch {
        consumer: Consumer,
        log: LogId,
        client: Name,
        caller: CallerId,
        events_max: usize,
        bytes_max: usize,
        #[serde(default, rename = "has_company")]
        has_other_deliveries: bool,
    },
    #[serde(rename = "Answered")]
    ClientResponded {
        log: LogId,
        client: Name,
        age_ms: u64,
    },
    Unfetch(Consumer, Vec<DeliveryId>),
    Detach {
        consumer: Consumer,
        log: LogId,
        hung_up: bool,
    },
    /// With a serial number, the server side sends `Wanted` for a topic from now on. Without one, it stops.
    Demand {
        topic: Name,
        serial: Option<u64>,
    },
    /// The server side answers with `Counted`.
    Count {
        serial: u64,
        caller: CallerId,
        #[serde(rename = "deed")]
        operation: Operation,
    },
}

/// An operation whose result is a count of the deliveries or requests that it affected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Operation {
    /// All the ids belong to one log.
    Ack(Vec<DeliveryId>),
    Nack {
        id: DeliveryId,
        delay_ms: u64,
        requeue: bool,
        attempt: Option<u32>,
    },
    Extend {
        id: DeliveryId,
        timeout_ms: Option<u64>,
        attempt: Option<u32>,
    },
    Reply {
        correlation: Name,
        json: String,
    },
    /// Counts the connections that have a will of the publisher with this hash.
    FindWill {
        topic: Name,
        publisher: [u64; 2],
    },
}

/// Most variants mean the same as the `Notice` of that name.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum LinkResponse {
    Presence {
        client: Name,
        log: LogId,
        present: bool,
        owner: Option<Name>,
        #[serde(default)]
        version: u8,
    },
    Fetched {
        consumer: Consumer,
        log: LogId,
        deliveries: Result<Vec<EncodedDelivery>, ApiError>,
        more: bool,
        #[serde(default)]
        isolation: Isolation,
    },
    Ready(Consumer, LogId),
    Counted(u64, Result<usize, ApiError>),
    Wanted {
        topic: Name,
        serial: u64,
        subjects: Vec<String>,
        is_wanted: bool,
    },
}

/// A delivery's id, topic and attempt, and the stored bytes of its event.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct EncodedDelivery(
    pub(super) DeliveryId,
    pub(super) Name,
    pub(super) u32,
    #[serde(with = "serde_bytes")] pub(super) Vec<u8>,
);
