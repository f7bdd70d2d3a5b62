//! The ids by which the parts of a broker refer to each other's state.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Numbers the logs of a data directory, from 0.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct LogId(pub u16);

impl LogId {
    /// Numbers from here on are aliases for the logs of other instances, and are routed to the
    /// relay.
    pub(crate) const FIRST_ALIAS: u16 = 0x8000;
    /// Stands for any log of another instance. The relay finds the log from the delivery id.
    pub(crate) const REMOTE: Self = Self(u16::MAX);
}

/// Numbers the shards of a running broker, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u16);

/// Identifies one run of one instance. It is chosen at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceId(pub u32);

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl FromStr for InstanceId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        u32::from_str_radix(text, 16).map(Self).map_err(drop)
    }
}

/// Identifies a request. The front end chooses the id, and may reuse it once the request is
/// answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub usize);

/// Identifies a connection. The front end chooses the id, and must never reuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub u64);

/// Identifies a poll or stream on its shard. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConsumerId(pub(crate) u64);

/// Identifies a feed on its shard. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FeedId(pub(crate) u64);

/// Identifies a shard's watch on one topic or pattern in one log. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChannelId(pub(crate) u64);

/// Identifies a group. The id is random, so that it also distinguishes the groups of two data
/// directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(pub(crate) u64);
