//! Divides the checkpoints of the old logs among the new ones.
//!
//! A position in a record stays as it is, since readers compare it only with their own, and those of
//! the old logs stay valid. The exception is a snapshot's, by which its event is found.

use foldhash::HashMap;
use millrace_wal::StoredEvent;
use millrace_wal::record::{self, Record};

use super::Departures;
use crate::group::GroupId;
use crate::names::TopicsMap;
use crate::store::subscriptions::{forwarding_group_id, topic_group_id};
use crate::{Mode, Name, Topics};

/// The state of the logs of one index. Each is known by its store's index.
pub(super) struct State<'a> {
    records: Vec<Vec<Record>>,
    departures: &'a [Departures],
    /// The groups that leave each log, by their ids. `None` is for a group that ends.
    groups: Vec<HashMap<u64, Option<MovedGroup>>>,
    /// The copies of each log's snapshots, by their old positions.
    snapshots: Vec<HashMap<u64, Option<Copied>>>,
}

#[derive(Clone, Copy)]
struct MovedGroup {
    to: usize,
    id: u64,
}

#[derive(Clone, Copy)]
struct Copied {
    position: u64,
    time_ms: u64,
}

/// What the groups that one subscription to a pattern has in different logs have in common.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct GroupIdentity<'a> {
    pattern: &'a str,
    name: &'a str,
    /// The only member of a group that is not a queue group.
    client: Option<&'a str>,
}

/// The pattern groups that some records define, with their ids.
pub(super) fn pattern_groups(records: &[Record]) -> HashMap<GroupIdentity<'_>, u64> {
    let mut groups = HashMap::default();
    let mut definitions = HashMap::<u64, &record::Group>::default();
    for record in records {
        let (group, client) = match record {
            Record::Group(group) if !group.topic.contains(Name::WILDCARDS) => continue,
            Record::Group(group) if Mode::of(group.mode) == Mode::LoadBalance => (group, None),
            Record::Group(group) => {
                definitions.insert(group.id, group);
                continue;
            }
            Record::MemberJoined(member) => match definitions.get(&member.group) {
                Some(group) => (*group, Some(&*member.client)),
                None => continue,
            },
            _ => continue,
        };
        groups.insert(GroupIdentity { pattern: &group.topic, name: &group.name, client }, group.id);
    }
    groups
}

impl<'a> State<'a> {
    pub(super) fn new(records: Vec<Vec<Record>>, departures: &'a [Departures]) -> Self {
        let patterns = Vec::from_iter(records.iter().map(|records| pattern_groups(records)));
        let groups = (0..records.len())
            .map(|from| moved_groups(&records[from], &departures[from], &patterns[from], &patterns))
            .collect();
        let snapshots = records.iter().map(|records| snapshot_positions(records)).collect();
        Self { records, departures, groups, snapshots }
    }

    /// The id that a group of the log `from` has after the move.
    pub(super) fn new_id(&self, from: usize, id: u64) -> u64 {
        self.groups[from].get(&id).copied().flatten().map_or(id, |moved| moved.id)
    }

    pub(super) fn on_copied(&mut self, from: usize, event: &StoredEvent, copy: &StoredEvent) {
        if let Some(copied) = self.snapshots[from].get_mut(&event.mark().position.0) {
            *copied =
                Some(Copied { position: copy.mark().position.0, time_ms: copy.view().time_ms });
        }
    }

    /// The records of each new log: those that stay in it, and then those that come to it.
    pub(super) fn into_records(mut self) -> Vec<Vec<Record>> {
        let mut staying = vec![Vec::new(); self.records.len()];
        let mut coming = staying.clone();
        for (from, records) in std::mem::take(&mut self.records).into_iter().enumerate() {
            let mut receivers = Vec::from_iter(self.departures[from].values().copied());
            receivers.sort_unstable();
            receivers.dedup();
            let mut previous = Some(from);
            for mut record in records {
                let to = match self.destination(from, &mut record) {
                    Destination::Log(to) => to,
                    Destination::WithPrevious => previous,
                    Destination::All => {
                        receivers.iter().for_each(|to| coming[*to].push(record.clone()));
                        Some(from)
                    }
                };
                match to {
                    Some(to) if to == from => staying[to].push(record),
                    Some(to) => coming[to].push(record),
                    None => {}
                }
                previous = to;
            }
        }
        staying.iter_mut().zip(coming).for_each(|(records, coming)| records.extend(coming));
        staying
    }

    /// Finds where a record goes, and changes it to hold there.
    fn destination(&self, from: usize, record: &mut Record) -> Destination {
        let of_topic = |key: &str| {
            Destination::Log(Some(self.departures[from].get(key).copied().unwrap_or(from)))
        };
        let of_group = |id: &mut u64| {
            let moved = self.groups[from].get(id).copied();
            let moved = moved.unwrap_or(Some(MovedGroup { to: from, id: *id }));
            *id = moved.map_or(*id, |moved| moved.id);
            Destination::Log(moved.map(|moved| moved.to))
        };
        match record {
            Record::Snapshots(slice) => {
                slice.events.retain_mut(|event| {
                    let copied = self.snapshots[from][&event.position];
                    copied
                        .inspect(|it| (event.position, event.time_ms) = (it.position, it.time_ms))
                        .is_some()
                });
                of_topic(&slice.topic)
            }
            Record::MergedStates(slice) => of_topic(&slice.topic),
            Record::Topic(record) => of_topic(&record.key),
            Record::TopicRateLimit(record) => of_topic(&record.topic),
            Record::TopicDeleted(record) => of_topic(&record.topic),
            Record::SnapshotsDropped(record) => of_topic(&record.topic),
            Record::SubjectsEvicted(record) => of_topic(&record.topic),
            Record::MirrorPosition(record) => of_topic(&record.topic),
            Record::MirrorChecks(record) => of_topic(&record.topic),
            Record::Group(record) => of_group(&mut record.id),
            Record::GroupFilter(record) => of_group(&mut record.group),
            Record::GroupView(record) => of_group(&mut record.group),
            Record::GroupRemoved(record) => of_group(&mut record.group),
            Record::MemberJoined(record) => of_group(&mut record.group),
            Record::MemberLeft(record) => of_group(&mut record.group),
            Record::Progress(record) => of_group(&mut record.group),
            Record::ProgressChange(record) => of_group(&mut record.progress.group),
            Record::MemoryRecord(_) | Record::Will(_) | Record::WillRemoved(_) => {
                Destination::Log(Some(from))
            }
            Record::ClientOwner(_) => Destination::WithPrevious,
            Record::TopicOwner(record) => of_topic(&record.topic),
            Record::TopicRemoved(record) => of_topic(&record.topic),
            Record::TopicDedupEntries(record) => of_topic(&record.topic),
            Record::DedupEntries(_) | Record::Published(_) | Record::RemovedTopics(_) => {
                Destination::All
            }
        }
    }
}

enum Destination {
    /// The record goes to this log, or to none.
    Log(Option<usize>),
    /// It belongs to the record before it.
    WithPrevious,
    /// It names no topic, so it stays, and every log that gets a topic from its own gets a copy.
    All,
}

fn snapshot_positions(records: &[Record]) -> HashMap<u64, Option<Copied>> {
    let slices = records.iter().filter_map(|record| match record {
        Record::Snapshots(slice) => Some(&slice.events),
        _ => None,
    });
    slices.flatten().map(|event| (event.position, None)).collect()
}

/// The groups on the topics that leave one log, whose pattern groups are `own`.
fn moved_groups(
    records: &[Record],
    departures: &Departures,
    own: &HashMap<GroupIdentity<'_>, u64>,
    all: &[HashMap<GroupIdentity<'_>, u64>],
) -> HashMap<u64, Option<MovedGroup>> {
    let mut groups = HashMap::default();
    for record in records {
        if let Record::Group(record::Group { id, topic, .. }) = record
            && let Some(&to) = departures.get(&**topic)
        {
            groups.insert(*id, Some(MovedGroup { to, id: *id }));
        }
    }
    let mut by_pattern = TopicsMap::<Vec<_>>::default();
    for group in own {
        by_pattern.update(&Topics::from_key(group.0.pattern), |groups| groups.push(group));
    }
    for (topic, &to) in departures {
        let id = forwarding_group_id(topic).0;
        groups.insert(id, Some(MovedGroup { to, id }));
        let on_topic = |pattern_group: &u64| topic_group_id(GroupId(*pattern_group), topic).0;
        // The new log lacks a pattern group only if a crash cut its subscribe or unsubscribe short.
        by_pattern.visit(topic.key(), |(identity, id)| {
            let moved = all[to].get(*identity).map(|id| MovedGroup { to, id: on_topic(id) });
            groups.insert(on_topic(id), moved);
        });
    }
    groups
}
