//! The commands that outlive a connection. Each new connection is sent them again, in their order.

use std::collections::{BTreeMap, BTreeSet};

use millrace_protocol::native::{AttributeListBuf, WholeEvent};
use millrace_protocol::{Data, Encoding};

use super::commands::{Command, Notice};
use crate::{DemandChange, DemandId, FeedId, FeedUpdate, Incoming, WillOptions};

pub(super) enum Standing {
    /// It stays until it is answered.
    Update(FeedId, FeedUpdate),
    /// It stays until it is refused, replaced or withdrawn.
    Will(Box<Will>),
    /// It stays until it is answered, and the topic's wills with it: after a crash, the broker may still have those.
    Withdraw { topic: String },
    /// It stays until it is refused or cancelled.
    Demand { topic: String, wanted: BTreeSet<String> },
}

pub(super) struct Will {
    pub(super) topic: String,
    pub(super) options: WillOptions,
    pub(super) attributes: AttributeListBuf,
    pub(super) encoding: Encoding,
    pub(super) data: Vec<u8>,
}

impl Will {
    /// A will replaces an earlier one for which this is the same.
    fn identity(&self) -> impl PartialEq {
        (&self.topic, ["source", "subject"].map(|name| self.attributes.as_list().get(name)))
    }
}

impl Standing {
    pub(super) fn command(&self) -> (Command<'_>, Option<WholeEvent<'_>>) {
        match self {
            Self::Update(feed, update) => (Command::Update { feed: feed.0, update }, None),
            Self::Will(will) => {
                let Will { topic, options, attributes, encoding, data } = &**will;
                let data = Data { encoding: *encoding, bytes: data };
                (
                    Command::Will { topic, options },
                    Some(WholeEvent { attributes: attributes.as_list(), data }),
                )
            }
            Self::Withdraw { topic } => (Command::Withdraw { topic }, None),
            Self::Demand { topic, .. } => (Command::Demand { topic }, None),
        }
    }
}

/// The commands by their ids.
#[derive(Default)]
pub(super) struct StandingCommands(pub(super) BTreeMap<i64, Standing>);

impl StandingCommands {
    /// Takes in that the broker has carried a command out. Returns it, if that is the end of it.
    pub(super) fn on_done(&mut self, id: i64) -> Option<Standing> {
        let done = self.0.remove(&id)?;
        let ends = |earlier: &Standing| match (&done, earlier) {
            (Standing::Will(new), Standing::Will(old)) => new.identity() == old.identity(),
            (Standing::Withdraw { topic }, Standing::Will(old)) => *topic == old.topic,
            _ => false,
        };
        if let Standing::Will(_) | Standing::Withdraw { .. } = done {
            self.0.retain(|other, command| *other > id || !ends(command));
        }
        match done {
            Standing::Update(..) | Standing::Withdraw { .. } => Some(done),
            Standing::Will(_) | Standing::Demand { .. } => self.0.insert(id, done),
        }
    }

    pub(super) fn demand_for(&mut self, name: &str) -> Option<(DemandId, &mut BTreeSet<String>)> {
        self.0.iter_mut().find_map(|(id, command)| match command {
            Standing::Demand { topic, wanted } if topic == name => Some((DemandId(*id), wanted)),
            _ => None,
        })
    }

    /// Takes in a `wanted` or an `unwanted`.
    pub(super) fn on_demand(&mut self, notice: &Notice<'_>) -> Option<Incoming<'static>> {
        let ((id, wanted), subject) = (self.demand_for(&notice.topic)?, notice.subject.to_string());
        let change = match notice.op {
            "wanted" => wanted.insert(subject.clone()).then_some(DemandChange::Wanted(subject)),
            _ => wanted.remove(&subject).then_some(DemandChange::Unwanted(subject)),
        };
        change.map(|change| Incoming::Demand(id, Ok(change)))
    }

    /// Takes back what the chosen demands have reported, since the broker will report all anew.
    pub(super) fn reset_demands(
        &mut self,
        is_chosen: impl Fn(i64) -> bool,
    ) -> Vec<Incoming<'static>> {
        let mut news = Vec::new();
        for (id, command) in self.0.iter_mut().filter(|(id, _)| is_chosen(**id)) {
            if let Standing::Demand { wanted, .. } = command {
                let unwanted =
                    |subject| Incoming::Demand(DemandId(*id), Ok(DemandChange::Unwanted(subject)));
                news.extend(std::mem::take(wanted).into_iter().map(unwanted));
            }
        }
        news
    }
}
