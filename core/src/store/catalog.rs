//! The topics, groups and clients of one log.
//!
//! What is stored changes only through [`Catalog::apply`], whether a record was appended a moment
//! ago or is being replayed, so a restart cannot arrive at a different state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use millrace_wal::Offset;
use millrace_wal::record::{self, Record};
use rangemap::RangeInclusiveSet;

use super::buckets::Bucket;
use super::doze::Groups;
use super::mirror::Mirror;

use crate::access::View;
use crate::group::{Extent, Group, GroupId, MemberId};
use crate::leases::{Leases, Sequence};
use crate::message::{Consumer, Fetch};
use crate::topics::Followers;
use crate::{ApiError, Broker, Caller, Filter, LogId, Millis, Name, Tenant};

/// A topic's place in `Catalog::topics`. Topics are never removed, since offsets never restart.
pub(super) type TopicId = usize;
pub(super) type TopicTable = IndexMap<Name, Topic, RandomState>;

#[derive(Default)]
pub(super) struct Topic {
    pub(super) extent: Extent,
    /// The highest ack floor of the groups that it has had.
    pub(super) floor: Offset,
    /// Most topics have none.
    pub(super) groups: Option<Box<Groups>>,
}

impl Topic {
    pub(super) fn groups_mut(&mut self) -> &mut Groups {
        self.groups.get_or_insert_default()
    }

    pub(super) fn all_groups(&self) -> impl Iterator<Item = &GroupId> {
        self.groups.iter().flat_map(|groups| &groups.all)
    }

    pub(super) fn awake_groups(&self) -> impl Iterator<Item = &GroupId> {
        self.groups.iter().flat_map(|groups| &groups.awake)
    }
}

/// Tells apart the memberships of one client, which may follow a topic through several patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat {
    pub(super) topic: TopicId,
    /// What was subscribed to: the topic itself, or a pattern.
    pub(super) via: TopicId,
}

impl Seat {
    pub(super) fn direct(topic: TopicId) -> Self {
        Self { topic, via: topic }
    }

    pub(super) fn is_direct(self) -> bool {
        self.topic == self.via
    }
}

/// A group, and what the store has in hand for it.
pub(super) struct Tracked {
    pub(super) group: Group,
    pub(super) seat: Seat,
    pub(super) children: Vec<GroupId>,
    pub(super) is_dozing: bool,
    /// It is in `Catalog::dirty`.
    pub(super) dirty: bool,
    /// It is among the groups whose progress is to be saved.
    pub(super) unsaved: bool,
    /// Likewise, to be reported to the cluster.
    pub(super) unreported: bool,
    pub(super) reading: Reading,
    /// Its entry in the store's timers.
    pub(super) timer: Option<Millis>,
    /// When to look again at which members are live, and which are idle.
    pub(super) review_at: Millis,
    /// When its last member unsubscribed.
    pub(super) emptied_at: Millis,
    /// What it has added to the gauge of pending deliveries, or to that of forwarding.
    pub(super) reported_pending: usize,
    /// Its tenant, unless that is the default one, and what it has added to that one's backlog.
    pub(super) tenant: Option<(Arc<Tenant>, u64)>,
}

impl Tracked {
    /// Counts subscriptions as clients made them: a pattern is in every log, and counts in the first.
    fn count_subscription(&self, log: LogId, total: &mut usize, change: isize) {
        if self.seat.is_direct() && (log.0 == 0 || !self.group.topic.is_pattern()) {
            *total = total.wrapping_add_signed(change);
            if let Some((tenant, _)) = &self.tenant {
                tenant.subscriptions.add(change as u64);
            }
        }
    }
}

pub(super) enum Reading {
    No,
    /// With the fetches that would otherwise report that there is nothing.
    FromDisk(Vec<Fetch>),
    Failed {
        refusal: ApiError,
        retry_at: Millis,
    },
}

/// A `clientId` with subscriptions in this log.
#[derive(Default)]
pub(super) struct Client {
    pub(super) memberships: BTreeMap<Seat, Membership>,
    /// Its memberships that are not live.
    pub(super) dormant: Vec<Seat>,
    /// Its memberships that may have something to fetch.
    pub(super) ready: VecDeque<Seat>,
    /// Its polls and streams, and whether each waits to hear that there is something.
    pub(super) consumers: Vec<(Consumer, bool)>,
    /// Its last subscribe, poll or ack. That keeps it live for an ack timeout, unless it hangs up.
    pub(super) active_at: Millis,
    pub(super) leases: Leases,
    /// It is among the clients whose answers are to be reported to the other logs.
    pub(super) is_reporting: bool,
    /// The user who first came with it, on a broker with access rules.
    pub(super) owner: Option<Name>,
    /// Who last came with it in this run.
    pub(super) caller: Option<Caller>,
    /// Its groups have the views that this caller's rights make.
    pub(super) is_cleared: bool,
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
    pub(super) broker: Arc<Broker>,
    pub(super) topics: TopicTable,
    /// Those that a pattern can select, in the order of their keys.
    pub(super) selectable: BTreeMap<Name, TopicId>,
    /// The pools that were subscribed to directly, by their topics and names.
    pools: BTreeSet<(TopicId, String, GroupId)>,
    /// For each dead-letter topic, the letters that were replayed.
    pub(super) replayed: BTreeMap<TopicId, RangeInclusiveSet<u64>>,
    pub(super) groups: BTreeMap<GroupId, Box<Tracked>>,
    /// The groups that follow a pattern.
    pub(super) parents: Followers<BTreeSet<GroupId>>,
    pub(super) clients: HashMap<Name, Client>,
    pub(super) subscriptions: usize,
    /// With one for each topic that a pattern covers.
    pub(super) memberships: usize,
    /// Groups to dispatch.
    pub(super) dirty: VecDeque<GroupId>,
    /// Attempts that have ended, of which their clients' leases have not been told.
    pub(super) ended: Vec<(Name, Sequence)>,
    /// Clients that have come or gone, of which the edges have not been told.
    pub(super) presence: Vec<(Name, bool)>,
    /// The topics that are copies of a backend's.
    pub(super) mirrors: BTreeMap<TopicId, Mirror>,
    pub(super) private_streams: BTreeSet<TopicId>,
    /// Mirrors that have begun or ended, of which the adapter has not been told.
    pub(super) mirror_news: Vec<TopicId>,
    pub(super) buckets: BTreeMap<TopicId, Bucket>,
    /// The last event of each topic when it was last deleted.
    pub(super) deleted: BTreeMap<TopicId, Offset>,
}

impl Catalog {
    pub(super) fn new(log: LogId, broker: Arc<Broker>) -> Self {
        Self {
            log,
            broker,
            topics: IndexMap::default(),
            selectable: BTreeMap::new(),
            pools: BTreeSet::new(),
            replayed: BTreeMap::new(),
            groups: BTreeMap::new(),
            parents: Followers::default(),
            clients: HashMap::default(),
            subscriptions: 0,
            memberships: 0,
            dirty: VecDeque::new(),
            ended: Vec::new(),
            presence: Vec::new(),
            mirrors: BTreeMap::new(),
            private_streams: BTreeSet::new(),
            mirror_news: Vec::new(),
            buckets: BTreeMap::new(),
            deleted: BTreeMap::new(),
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
            self.broker.count_topic(&name);
            let parents = self.parents_for(&name);
            if !name.is_internal() {
                self.selectable.insert(name.clone(), self.topics.len());
            }
            let id = self.topics.insert_full(name, Topic::default()).0;
            parents.into_iter().for_each(|parent| self.add_child(parent, id));
            self.forward(id);
            id
        })
    }

    pub(super) fn make_deliverable(&mut self, topic: TopicId, offset: Offset) {
        let topic = &mut self.topics[topic];
        topic.extent.deliverable = offset;
        for id in topic.awake_groups() {
            let tracked = self.groups.get_mut(id).expect("a topic's group exists");
            if !std::mem::replace(&mut tracked.dirty, true) {
                self.dirty.push_back(*id);
            }
        }
    }

    /// Finds a group, and has it dispatched once the caller has changed it.
    pub(super) fn mark_dirty(&mut self, id: GroupId) -> Option<&mut Tracked> {
        let tracked = self.groups.get_mut(&id)?;
        tracked.rouse(&mut self.topics);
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
            Record::Filtered(filtered) => {
                // Every build reads the filters of earlier ones. Were one not to, too much is better than nothing.
                let filter = Filter::parse(&filtered.source).ok();
                let family = self.family(GroupId(filtered.group));
                family.into_iter().for_each(|id| self.set_filter(id, filter.clone()));
            }
            Record::Joined(joined) => {
                let client = Name::from_key(&joined.client);
                let family = self.family(GroupId(joined.group));
                family
                    .into_iter()
                    .for_each(|id| self.join(id, client.clone(), joined.subscription));
            }
            Record::Left(left) => {
                self.family(GroupId(left.group))
                    .into_iter()
                    .for_each(|id| self.leave(id, &left.client));
            }
            Record::Disbanded(disbanded) => {
                self.family(GroupId(disbanded.group)).into_iter().for_each(|id| self.disband(id));
            }
            Record::Progress(progress) => {
                if let Some(tracked) = self.mark_dirty(GroupId(progress.group)) {
                    tracked.group.restore(&progress);
                }
            }
            Record::Mirrored(mirrored) => self.apply_mirrored(&mirrored),
            Record::Checked(checked) => self.apply_checked(&checked),
            Record::Owned(owned) => self.apply_owned(&owned),
            Record::Viewed(viewed) => {
                let (family, view) =
                    (self.family(GroupId(viewed.group)), View::from_record(&viewed.rules));
                family.into_iter().for_each(|id| self.set_view(id, view.clone()));
            }
            Record::Limited(limited) => self.apply_limited(&limited),
            Record::Deleted(deleted) => {
                let topic = self.topic(&deleted.topic);
                self.deleted.insert(topic, Offset(deleted.through));
            }
            Record::Seen(_) | Record::Snapshots(_) | Record::Dropped(_) | Record::Evicted(_) => {}
        }
    }

    fn define(&mut self, definition: record::Group) {
        let (id, topic) = (GroupId(definition.id), self.topic(&definition.topic));
        match self.groups.get(&id) {
            Some(tracked) if tracked.group.definition == definition => {}
            Some(_) => {
                let broker = Arc::clone(&self.broker);
                for id in self.family(id) {
                    let tracked = self.mark_dirty(id).expect("a family's groups exist");
                    tracked
                        .group
                        .redefine(record::Group { id: id.0, ..definition.clone() }, &broker.config);
                    tracked.review_at = Millis(0);
                }
            }
            None => {
                self.add_group(definition, Seat::direct(topic));
                self.found_family(id);
            }
        }
    }

    pub(super) fn add_group(&mut self, definition: record::Group, seat: Seat) {
        let (id, topic) = (GroupId(definition.id), self.name_of(seat.topic).clone());
        let tenant = topic.tenant().map(|name| (self.broker.tenant(name), 0));
        let tracked = Tracked {
            group: Group::new(self.log, topic, definition, &self.broker.config),
            seat,
            children: Vec::new(),
            is_dozing: false,
            dirty: false,
            unsaved: false,
            unreported: false,
            reading: Reading::No,
            timer: None,
            review_at: Millis(0),
            emptied_at: Millis(0),
            reported_pending: 0,
            tenant,
        };
        if seat.is_direct() && tracked.group.is_pool() {
            self.pools.insert((seat.topic, tracked.group.definition.name.clone(), id));
        }
        self.groups.insert(id, Box::new(tracked));
        let groups = self.topics[seat.topic].groups_mut();
        groups.all.insert(id);
        groups.awake.insert(id);
        self.mark_dirty(id);
    }

    pub(super) fn pool(&self, topic: TopicId, name: &str) -> Option<&Tracked> {
        let bound = |id| (topic, name.to_owned(), GroupId(id));
        self.pools.range(bound(0)..=bound(u64::MAX)).next().map(|(.., id)| &*self.groups[id])
    }

    pub(super) fn join(&mut self, group: GroupId, name: Name, subscription: [u8; 16]) {
        let tracked = self.groups.get_mut(&group).expect("only a known group is joined");
        let client = self.clients.entry(name.clone()).or_insert_with(|| {
            self.presence.push((name.clone(), true));
            Client::default()
        });
        client.memberships.entry(tracked.seat).or_insert_with(|| {
            self.memberships += usize::from(!tracked.seat.is_forwarding());
            tracked.count_subscription(self.log, &mut self.subscriptions, 1);
            client.dormant.push(tracked.seat);
            Membership { group, member: tracked.group.join(name, subscription), ready: false }
        });
    }

    /// Makes a new member live. A client that is waiting for deliveries shows no further sign of life.
    pub(super) fn enliven(&mut self, client: &Name, seat: Seat) {
        let Membership { group, member, .. } = self.clients[client].memberships[&seat];
        self.groups
            .get_mut(&group)
            .expect("a membership's group exists")
            .group
            .set_live(member, true);
    }

    fn leave(&mut self, group: GroupId, client_key: &str) {
        let (Some(tracked), Some(client)) =
            (self.groups.get_mut(&group), self.clients.get_mut(client_key))
        else {
            return;
        };
        let seat = tracked.seat;
        let Some(Membership { member, .. }) =
            client.memberships.get(&seat).filter(|it| it.group == group)
        else {
            return;
        };
        tracked.group.leave(*member);
        self.ended.extend(tracked.group.take_ended());
        client.memberships.remove(&seat);
        self.memberships -= 1;
        tracked.count_subscription(self.log, &mut self.subscriptions, -1);
        if client.memberships.is_empty() {
            self.presence
                .extend(self.clients.remove_entry(client_key).map(|(name, _)| (name, false)));
        }
        self.mark_dirty(group);
    }

    pub(super) fn disband(&mut self, id: GroupId) {
        let Some(tracked) = self.groups.get(&id) else { return };
        let topic = tracked.seat.topic;
        self.pools.remove(&(topic, tracked.group.definition.name.clone(), id));
        for client in
            tracked.group.members().map(|(_, member)| member.client.clone()).collect::<Vec<_>>()
        {
            self.leave(id, client.key());
        }
        self.set_filter(id, None);
        if let Some(pattern) = self.pattern_of(id) {
            self.parents.update(&pattern, |crowd| _ = crowd.remove(&id));
        }
        if let Some((tenant, reported)) = self.groups.remove(&id).and_then(|it| it.tenant) {
            tenant.backlog_bytes.add(reported.wrapping_neg());
        }
        let groups = self.topics[topic].groups_mut();
        groups.all.remove(&id);
        groups.awake.remove(&id);
        self.topics[topic].groups.take_if(|groups| groups.all.is_empty());
        self.review_mirror(topic);
    }
}
