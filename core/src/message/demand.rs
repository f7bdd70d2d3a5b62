//! The messages by which a shard counts the demand for a topic.

use std::sync::Arc;

use super::Interest;
use crate::{FeedId, Name, ShardId};

/// A shard that counts the demand for a topic. It has another serial number each time that it begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DemandAddress {
    pub(crate) topic: Name,
    pub(crate) shard: ShardId,
    pub(crate) serial: u64,
}

#[derive(Debug)]
pub(crate) enum DemandNotice {
    /// The receiver reports its readers of the topic from now on. The relay reports those of other instances.
    Start(DemandAddress),
    Stop(DemandAddress),
    /// A feed has this interest now, or no longer.
    Reader {
        to: DemandAddress,
        feed: (ShardId, FeedId),
        interest: Arc<Interest>,
        is_open: bool,
    },
    /// These subjects have readers on one more of the other instances, or on one less.
    Remote {
        to: DemandAddress,
        subjects: Vec<Arc<str>>,
        is_wanted: bool,
    },
}
