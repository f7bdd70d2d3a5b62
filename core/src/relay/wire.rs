//! What the relays of two instances say to each other. On each link one is the *guest*, whose clients
//! consume, and the other the *host*, whose stores hold their groups. Messages arrive in order, until
//! the link breaks.

use serde::{Deserialize, Serialize};

use crate::access::ForwardedIdentity;
use crate::leases::Isolation;
use crate::message::Consumer;
use crate::{ApiError, DeliveryId, LogId, Name};

/// What a host understands. A cluster is upgraded one instance at a time, and a message of an unknown
/// kind would break the link. Version 1 has `Asked::Answered` and `Deed::Extend`.
pub(super) const VERSION: u8 = 1;

/// From a guest. The caller only carries it.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerRequest(pub(super) Asked);

/// From a host. The caller only carries it.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerResponse(pub(super) Told);

/// Stands for a caller on one link, so that its rules cross once and not with every fetch.
pub(super) type Badge = u8;

/// Most mean what the command of that name means.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Asked {
    Introduce(Badge, ForwardedIdentity),
    Fetch {
        consumer: Consumer,
        log: LogId,
        client: Name,
        caller: Badge,
        events_max: usize,
        bytes_max: usize,
        #[serde(default)]
        has_company: bool,
    },
    Answered {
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
    /// Answered by `Counted`.
    Count {
        serial: u64,
        caller: Badge,
        deed: Deed,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Deed {
    /// All of one log.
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
}

/// Most mean what the notice of that name means.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Told {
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
        deliveries: Result<Vec<Parcel>, ApiError>,
        more: bool,
        #[serde(default)]
        isolation: Isolation,
    },
    Ready(Consumer, LogId),
    Counted(u64, Result<usize, ApiError>),
}

/// A delivery's id, topic and attempt, and its event as that is stored.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Parcel(
    pub(super) DeliveryId,
    pub(super) Name,
    pub(super) u32,
    #[serde(with = "serde_bytes")] pub(super) Vec<u8>,
);
