//! Opens a log, and rebuilds a store's state from what it replays.

use std::sync::Arc;

use millrace_wal::record::{GroupRemoved, Record};
use millrace_wal::{Disk, Log, OpenError, Replayed};

use super::apply::apply_record;
use super::dedup::Dedup;
use super::feeds::Snapshots;
use super::lite_topics::LiteTopics;
use super::memory_definitions::MemoryDefinitions;
use super::mirrors::Mirrors;
use super::publishers::Publishers;
use super::removal::Remover;
use super::subscriptions::Subscriptions;
use super::topics::TopicCatalog;
use super::wills::Wills;
use crate::{LogId, LogSet, Slice, Stats};

pub(super) struct Recovered {
    pub(super) wal: Log,
    pub(super) topics: TopicCatalog,
    pub(super) subscriptions: Subscriptions,
    pub(super) mirrors: Mirrors,
    pub(super) memory_definitions: MemoryDefinitions,
    pub(super) snapshots: Snapshots,
    pub(super) dedup: Dedup,
    pub(super) publishers: Publishers,
    pub(super) wills: Wills,
}

pub(super) fn recover(
    id: LogId,
    disk: Arc<dyn Disk>,
    set: &Arc<LogSet>,
    random: u32,
) -> Result<Recovered, OpenError> {
    let mut topics = TopicCatalog::new(Arc::clone(set));
    let mut subscriptions = Subscriptions::new(id, Arc::clone(set));
    let mut mirrors = Mirrors::new(id, Arc::clone(set));
    let mut snapshots = Snapshots::new(set);
    let mut memory_definitions = MemoryDefinitions::default();
    let mut dedup = Dedup::new(set);
    let mut publishers = Publishers::new(&set.broker);
    let mut wills = Wills::new(id, &set.broker);
    let stats = Stats::default();

    let wal = Log::open(disk, set.log_config(), random, |replayed: Replayed<'_>| {
        let mut topic_id = |key: &str| topics.find_or_create(key, &mut subscriptions);
        match replayed {
            Replayed::Event(ref event, mark) => {
                let topic = topic_id(event.topic);
                topics.replay_event(topic, event);
                if !topics.name(topic).is_private() {
                    snapshots.cache_mut().replay(topic, event, mark.position, &stats);
                    dedup.replay_event(topic, event, mark);
                }
            }
            Replayed::Record(Record::DedupEntries(slice)) => dedup.restore(None, &slice.events),
            Replayed::Record(Record::TopicDedupEntries(slice)) => {
                dedup.restore(Some(topic_id(&slice.topic)), &slice.events);
            }
            Replayed::Record(Record::Snapshots(slice)) => {
                snapshots.restore(topic_id(&slice.topic), &slice)
            }
            Replayed::Record(Record::MergedStates(slice)) => {
                let topic = topic_id(&slice.topic);
                slice.states.iter().for_each(|state| snapshots.cache_mut().set_state(topic, state));
            }
            Replayed::Record(Record::Will(record)) => wills.replay(record),
            Replayed::Record(Record::WillRemoved(record)) => wills.remove(record.id),
            Replayed::Record(Record::SnapshotsDropped(record)) => {
                snapshots.replay_dropped(topic_id(&record.topic), &record, &stats);
            }
            Replayed::Record(Record::TopicRemoved(record)) => {
                let mut remover = Remover {
                    topics: &mut topics,
                    subscriptions: &mut subscriptions,
                    snapshots: &mut snapshots,
                    dedup: &mut dedup,
                    mirrors: &mut mirrors,
                    lites: &mut LiteTopics::default(),
                };
                remover.apply(&record);
                if remover.snapshots.cache_mut().try_sort() {
                    let _ = remover.free_ids(false, Slice::of(usize::MAX / 2, &stats), &stats);
                }
            }
            Replayed::Record(Record::SubjectsEvicted(slice)) => {
                snapshots.cache_mut().evicted_mut().restore(topic_id(&slice.topic), &slice);
            }
            Replayed::Record(Record::Published(record)) => publishers.replay(record),
            Replayed::Record(Record::MemoryRecord(record)) => memory_definitions.replay(&record),
            Replayed::Record(record) => {
                apply_record(record, &mut topics, &mut subscriptions, &mut mirrors)
            }
        }
    })?;

    snapshots.finish_replay(&topics, &mirrors, &wal, &stats);
    subscriptions.finish_replay(&topics);
    if set.config.instance_id.is_some() {
        // In a cluster, the meta store says which groups and rate limits there are.
        for id in Vec::from_iter(subscriptions.groups().stored().map(|group| group.id())) {
            let record = Record::GroupRemoved(GroupRemoved { group: id.0 });
            apply_record(record, &mut topics, &mut subscriptions, &mut mirrors);
        }
        topics.clear_rate_limits();
    }
    let groups = subscriptions.groups();
    // A checkpoint can hold a private mirror whose group was gone before it came to the groups.
    (0..topics.len()).for_each(|topic| mirrors.end_if_unused(topic, &topics, groups));
    // After a salvage, a group may have seen events that are gone. Their offsets stay used.
    let used = |topic| groups.last_read(topic);
    topics.finish_replay(wal.tail().position, |topic| used(topic).unwrap_or_default());
    Ok(Recovered {
        wal,
        topics,
        subscriptions,
        mirrors,
        snapshots,
        dedup,
        publishers,
        memory_definitions,
        wills,
    })
}
