//! The topics, groups and clients of one log.
//!
//! What is stored changes only through [`Catalog::apply`], whether a record was appended a moment
//! ago or is being replayed, so a restart cannot arrive at a different state.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use millrace_wal::record::{self, Record};
use millrace_wal::{Offset, Replayed};
use rangemap::RangeInclusiveSet;

use crate::group::{Extent, Group, GroupId, MemberId};
use crate::message::{Consumer, Fetch};
use crate::{Broker, LogId, Millis, Name, Refusal};

/// A topic's place in `Catalog::topics`. Topics are never removed, since offsets never restart.
pub(super) type TopicId = usize;

#[derive(Default)]
pub(super) struct Topic {
    pub(super) extent: Extent,
    /// The highest ack floor of the groups that it has had.
    pub(super) floor: Offset,
    pub(super) groups: Vec<GroupId>,
}

/// A group, and what the store has in hand for it.
pub(super) struct Tracked {
    pub(super) group: Group,
    pub(super) topic: TopicId,
    /// It is in `Catalog::dirty`.
    pub(super) dirty: bool,
    /// It is among the groups whose progress is to be saved.
    pub(super) unsaved: bool,
    pub(super) reading: Reading,
    /// Its entry in the store's timers.
    pub(super) timer: Option<Millis>,
    /// When to look again at which members are live, and which are idle.
    pub(super) review_at: Millis,
    /// When its last member unsubscribed.
    pub(super) emptied_at: Millis,
    /// What it has added to the gauge of pending deliveries.
    pub(super) reported_pending: usize,
}

pub(super) enum Reading {
    No,
    /// With the fetches that would otherwise report that there is nothing.
    FromDisk(Vec<Fetch>),
    Failed {
        refusal: Refusal,
        retry_at: Millis,
    },
}

/// A `clientId` with subscriptions in this log.
#[derive(Default)]
pub(super) struct Client {
    pub(super) memberships: BTreeMap<TopicId, Membership>,
    /// Its memberships that are not live.
    pub(super) dormant: Vec<TopicId>,
    /// Its memberships that may have something to fetch.
    pub(super) ready: VecDeque<TopicId>,
    /// Its polls and streams, and whether each waits to hear that there is something.
    pub(super) consumers: Vec<(Consumer, bool)>,
    /// Its last subscribe, poll or ack.
    pub(super) active_at: Millis,
    /// Whether that keeps it live for an ack timeout. It does not once the client has hung up.
    pub(super) is_present: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Membership {
    pub(super) group: GroupId,
    pub(super) member: MemberId,
    /// It is in `Client::ready`.
    pub(super) ready: bool,
}

pub(super) struct Catalog {
    log: LogId,
    broker: Arc<Broker>,
    pub(super) topics: IndexMap<Name, Topic, RandomState>,
    /// For each dead-letter topic, the letters that were replayed.
    pub(super) replayed: BTreeMap<TopicId, RangeInclusiveSet<u64>>,
    pub(super) groups: BTreeMap<GroupId, Box<Tracked>>,
    pub(super) clients: HashMap<Name, Client>,
    pub(super) subscriptions: usize,
    /// Groups to dispatch.
    pub(super) dirty: VecDeque<GroupId>,
    /// Clients that have come or gone, of which the edges have not been told.
    pub(super) presence: Vec<(Name, bool)>,
}

impl Catalog {
    pub(super) fn new(log: LogId, broker: Arc<Broker>) -> Self {
        Self {
            log,
            broker,
            topics: IndexMap::default(),
            replayed: BTreeMap::new(),
            groups: BTreeMap::new(),
            clients: HashMap::default(),
            subscriptions: 0,
            dirty: VecDeque::new(),
            presence: Vec::new(),
        }
    }

    pub(super) fn extent_of(&self, topic: &Name) -> Extent {
        self.topics.get(topic).map_or_else(Extent::default, |topic| topic.extent)
    }

    pub(super) fn name_of(&self, topic: TopicId) -> &Name {
        self.topics.get_index(topic).expect("topics are never removed").0
    }

    /// Finds a topic, or creates it.
    pub(super) fn topic(&mut self, key: &str) -> TopicId {
        self.topics.get_index_of(key).unwrap_or_else(|| {
            let name = Name::from_key(key);
            if name.is_dead_letters() {
                self.replayed.insert(self.topics.len(), RangeInclusiveSet::new());
            }
            self.broker.count_topic();
            self.topics.insert_full(name, Topic::default()).0
        })
    }

    pub(super) fn make_deliverable(&mut self, topic: TopicId, offset: Offset) {
        self.topics[topic].extent.deliverable = offset;
        for index in 0..self.topics[topic].groups.len() {
            self.mark_dirty(self.topics[topic].groups[index]);
        }
    }

    /// Finds a group, and has it dispatched once the caller has changed it.
    pub(super) fn mark_dirty(&mut self, id: GroupId) -> Option<&mut Tracked> {
        let tracked = self.groups.get_mut(&id)?;
        if !std::mem::replace(&mut tracked.dirty, true) {
            self.dirty.push_back(id);
        }
        Some(tracked)
    }

    /// The record of a topic, without the letters that were replayed.
    pub(super) fn topic_record(&self, id: TopicId) -> record::Topic {
        let Topic { extent, floor, .. } = self.topics[id];
        let key = self.name_of(id).key().to_string();
        record::Topic {
            key,
            head: extent.head.0,
            bytes: extent.bytes,
            floor: floor.0,
            replayed: Vec::new(),
        }
    }

    /// A record about a group that is not known is ignored: the checkpoint under way has it later on.
    pub(super) fn apply(&mut self, record: Record) {
        match record {
            Record::Topic(record) => {
                let id = self.topic(&record.key);
                let topic = &mut self.topics[id];
                topic.extent.head = topic.extent.head.max(Offset(record.head));
                topic.extent.bytes = topic.extent.bytes.max(record.bytes);
                topic.floor = topic.floor.max(Offset(record.floor));
                if let Some(replayed) = self.replayed.get_mut(&id) {
                    replayed.extend(
                        record.replayed.iter().map(|span| span.first..=span.last.max(span.first)),
                    );
                }
            }
            Record::Group(definition) => self.define(definition),
            Record::Joined(joined) => self.join(joined),
            Record::Left(left) => self.leave(GroupId(left.group), &left.client),
            Record::Disbanded(disbanded) => self.disband(GroupId(disbanded.group)),
            Record::Progress(progress) => {
                if let Some(tracked) = self.mark_dirty(GroupId(progress.group)) {
                    tracked.group.restore(&progress);
                }
            }
            Record::Seen(_) => {}
        }
    }

    fn define(&mut self, definition: record::Group) {
        let (id, topic) = (GroupId(definition.id), self.topic(&definition.topic));
        if let Some(tracked) = self.groups.get_mut(&id) {
            if tracked.group.definition != definition {
                tracked.group.redefine(definition, &self.broker.config);
                tracked.review_at = Millis(0);
            }
        } else {
            let tracked = Tracked {
                group: Group::new(
                    self.log,
                    self.name_of(topic).clone(),
                    definition,
                    &self.broker.config,
                ),
                topic,
                dirty: false,
                unsaved: false,
                reading: Reading::No,
                timer: None,
                review_at: Millis(0),
                emptied_at: Millis(0),
                reported_pending: 0,
            };
            self.groups.insert(id, Box::new(tracked));
            self.topics[topic].groups.push(id);
        }
        self.mark_dirty(id);
    }

    fn join(&mut self, joined: record::Joined) {
        let (group, name) = (GroupId(joined.group), Name::from_key(&joined.client));
        let Some(tracked) = self.groups.get_mut(&group) else { return };
        let client = self.clients.entry(name.clone()).or_insert_with(|| {
            self.presence.push((name.clone(), true));
            Client::default()
        });
        client.memberships.entry(tracked.topic).or_insert_with(|| {
            self.subscriptions += 1;
            client.dormant.push(tracked.topic);
            Membership {
                group,
                member: tracked.group.join(name, joined.subscription),
                ready: false,
            }
        });
    }

    fn leave(&mut self, group: GroupId, client_key: &str) {
        let (Some(tracked), Some(client)) =
            (self.groups.get_mut(&group), self.clients.get_mut(client_key))
        else {
            return;
        };
        let topic = tracked.topic;
        let Some(Membership { member, .. }) =
            client.memberships.get(&topic).filter(|it| it.group == group)
        else {
            return;
        };
        tracked.group.leave(*member);
        client.memberships.remove(&topic);
        self.subscriptions -= 1;
        if client.memberships.is_empty() {
            self.presence
                .extend(self.clients.remove_entry(client_key).map(|(name, _)| (name, false)));
        }
        self.mark_dirty(group);
    }

    fn disband(&mut self, id: GroupId) {
        let Some(tracked) = self.groups.get(&id) else { return };
        let topic = tracked.topic;
        for client in
            tracked.group.members().map(|(_, member)| member.client.clone()).collect::<Vec<_>>()
        {
            self.leave(id, client.key());
        }
        self.groups.remove(&id);
        self.topics[topic].groups.retain(|other| *other != id);
    }
}

/// Builds a catalog from what a log replays.
pub(super) struct Recovery {
    catalog: Catalog,
    /// Only each group's last one counts, and only under its last options.
    progress: BTreeMap<u64, record::Progress>,
}

impl Recovery {
    pub(super) fn new(catalog: Catalog) -> Self {
        Self { catalog, progress: BTreeMap::new() }
    }

    pub(super) fn replay(&mut self, replayed: Replayed<'_>) {
        match replayed {
            Replayed::Event(event, _) => {
                let topic = self.catalog.topic(event.topic());
                let extent = &mut self.catalog.topics[topic].extent;
                extent.head = extent.head.max(event.offset());
                extent.bytes = extent.bytes.max(event.bytes_through());
            }
            Replayed::Record(Record::Progress(progress)) => {
                drop(self.progress.insert(progress.group, progress))
            }
            Replayed::Record(record) => self.catalog.apply(record),
        }
    }

    pub(super) fn finish(self) -> Catalog {
        let Self { mut catalog, progress } = self;
        progress.into_values().for_each(|progress| catalog.apply(Record::Progress(progress)));
        for topic in catalog.topics.values_mut() {
            // After a salvage, a group may have seen events that are gone. Their offsets stay used.
            let taken = topic.groups.iter().map(|id| catalog.groups[id].group.next().previous());
            topic.extent.head = taken.fold(topic.extent.head, Offset::max);
            topic.extent.deliverable = topic.extent.head;
        }
        catalog
    }
}
