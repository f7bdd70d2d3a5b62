//! Paged listings of topics, rate limits and subscriptions, for operators.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use millrace_wal::Offset;
use uuid::Uuid;

use crate::{LogId, LogSet, Mode, Name, RateLimit, ShardId, Topics};

/// A request for one page of a listing, within the caller's tenant.
#[derive(Debug)]
pub struct Listing {
    /// What to list.
    pub of: ListKind,
    /// Restricts the listing to these topics.
    pub topics: Option<Topics>,
    /// Where the page starts.
    pub from: PageToken,
    /// A page ends with the topic or group that brings it to this many rows.
    pub max: usize,
}

/// The kinds of listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListKind {
    /// Topics, in the order in which each log created them.
    Topics,
    /// The topics that have a rate limit.
    RateLimits,
    /// One row for each member of each group, on each topic.
    Subscriptions,
    /// One row for each group as it was subscribed, with its member unless it is a queue group.
    Groups,
}

/// A position in a listing. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageToken {
    pub(crate) log: u16,
    pub(crate) key: u64,
}

/// One page of a listing. Only the rows of the requested kind are filled in.
#[derive(Debug, Default)]
pub struct Rows {
    /// The rows of a listing of topics or rate limits.
    pub topics: Vec<TopicRow>,
    /// The rows of a listing of subscriptions or groups.
    pub subscriptions: Vec<SubscriptionRow>,
    /// The set of the last log that was listed. For a listing of one topic, it has that topic's policy.
    pub set: Option<Arc<LogSet>>,
    /// Where the next page starts, if there may be one.
    pub next: Option<PageToken>,
}

/// One topic in a listing.
#[derive(Debug)]
#[expect(missing_docs, reason = "docs/operations.md explains each field")]
pub struct TopicRow {
    pub topic: Name,
    pub log: LogId,
    pub shard: ShardId,
    pub head: Offset,
    pub bytes: u64,
    pub subscriptions: usize,
    pub limit: Option<RateLimit>,
}

/// One member of a group on one topic, or a group that has no members.
#[derive(Debug)]
#[expect(missing_docs, reason = "docs/operations.md explains each field")]
pub struct SubscriptionRow {
    pub member: Option<(Name, Uuid)>,
    pub user: Option<Name>,
    pub topic: Name,
    pub pattern: Option<Name>,
    pub mode: Mode,
    pub group: String,
    pub filter: Option<String>,
    pub members: usize,
    pub backlog_bytes_max: Option<u64>,
    pub is_live: bool,
    pub floor: Offset,
    pub lag: u64,
    pub backlog_bytes: u64,
    pub pending: u64,
    pub in_flight: usize,
}

impl fmt::Display for PageToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:x}", self.log, self.key)
    }
}

impl FromStr for PageToken {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (log, key) = text.split_once('-').ok_or(())?;
        Ok(Self {
            log: log.parse().map_err(drop)?,
            key: u64::from_str_radix(key, 16).map_err(drop)?,
        })
    }
}
