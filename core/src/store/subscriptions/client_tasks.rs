//! The work that the clients of one log have asked for, and whose turn it is.
//!
//! A client may have 100,000 memberships, and a poll may take 10,000 events, so each of these can take
//! several turns. The tasks of one client are done in order.

use std::collections::VecDeque;

use super::client::MembershipKey;
use super::tasks::Lane;
use crate::fair_queue::FairQueue;
use crate::group::{Batch, GroupId};
use crate::message::{Consumer, Fetch};
use crate::store::topics::TopicId;
use crate::tables::ChunkedMap;
use crate::{ApiError, Name};

pub(super) enum ClientTask {
    /// Make all its memberships live.
    Activate,
    /// Retry what a consumer that hung up had not acked, and take the client out of its groups'
    /// rotations unless it has a poll or a stream open.
    Deactivate {
        hung_up: Option<Consumer>,
        after: Option<MembershipKey>,
    },
    Fetch(Box<PendingFetch>),
}

/// A fetch, and what it has found so far.
pub(super) struct PendingFetch {
    pub(super) fetch: Fetch,
    pub(super) batch: Batch,
    pub(super) recheck: Recheck,
    /// A group that would have had more for it, but for a read from the disk.
    pub(super) reading: Option<GroupId>,
    /// How many such reads it has waited for.
    pub(super) waits: u8,
    /// Why a group had nothing for it.
    pub(super) error: Option<ApiError>,
    pub(super) work: u64,
}

/// Groups learn of new events through tasks that may not have run yet. A fetch that finds nothing while
/// there are any therefore looks at each membership itself, or a poll could miss an accepted event.
#[derive(Clone, Copy)]
pub(super) enum Recheck {
    NotBegun,
    /// It goes on after this membership. Under a pattern, it first goes on from this topic.
    After(Option<MembershipKey>, TopicId),
    Done,
}

impl PendingFetch {
    pub(super) fn new(fetch: Fetch, waits: u8) -> Box<Self> {
        let (batch, recheck) = (Batch::new(&fetch), Recheck::NotBegun);
        Box::new(Self { fetch, batch, recheck, reading: None, waits, error: None, work: 0 })
    }
}

#[derive(Default)]
pub(super) struct ClientTasks {
    by_client: ChunkedMap<Name, VecDeque<ClientTask>>,
    turns: FairQueue<Lane, (Lane, Name)>,
}

impl ClientTasks {
    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub(super) fn last_of(&self, client: &Name) -> Option<&ClientTask> {
        self.by_client.get(client)?.back()
    }

    pub(super) fn push(&mut self, client: &Name, lane: Lane, task: ClientTask) {
        let tasks = self.by_client.entry(client.clone()).or_insert_with(|| {
            self.turns.push(lane, (lane, client.clone()));
            VecDeque::new()
        });
        tasks.push_back(task);
    }

    /// Takes the first task of the client whose turn it is. [`Self::end_turn`] must follow.
    pub(super) fn begin_turn(&mut self) -> Option<(Lane, Name, ClientTask)> {
        let (lane, client) = self.turns.pop()?;
        let task = self.by_client.get_mut(&client).and_then(VecDeque::pop_front);
        Some((lane, client, task.expect("a client that waits has a task")))
    }

    pub(super) fn end_turn(&mut self, lane: Lane, client: Name, unfinished: Option<ClientTask>) {
        let tasks = self.by_client.get_mut(&client).expect("the client's turn has begun");
        unfinished.into_iter().for_each(|task| tasks.push_front(task));
        if tasks.is_empty() {
            self.by_client.remove(&client);
        } else {
            self.turns.push(lane, (lane, client));
        }
    }
}
