//! What an operator can ask to see, a page at a time.

use std::fmt;
use std::str::FromStr;

use millrace_wal::Offset;
use uuid::Uuid;

use crate::{LogId, Mode, Name, RateLimit, ShardId, Topics};

/// Asks for one page about the caller's tenant.
#[derive(Debug)]
pub struct Listing {
    /// What its rows are.
    pub of: ListKind,
    /// Only those about these topics.
    pub topics: Option<Topics>,
    /// Where it starts.
    pub from: PageToken,
    /// A page ends with the topic or group that brings it to so many rows.
    pub max: usize,
}

/// The kinds of listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListKind {
    /// In the order in which each log came to have them.
    Topics,
    /// The topics that have one.
    RateLimits,
    /// One row for each member of each group, on each topic.
    Subscriptions,
}

/// A place in a listing. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageToken {
    pub(crate) log: u16,
    pub(crate) key: u64,
}

/// One page. Only the rows of the kind that was asked for are filled in.
#[derive(Debug, Default)]
pub struct Rows {
    /// Of topics, or of rate limits.
    pub topics: Vec<TopicRow>,
    /// Of subscriptions.
    pub subscriptions: Vec<SubscriptionRow>,
    /// Where the next page starts, if there may be one.
    pub next: Option<PageToken>,
}

/// A topic.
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

/// A member of a group on one topic, or a group that has none.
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
