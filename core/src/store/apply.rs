//! The one place where a record changes the topics, the subscriptions and the mirrors.
//!
//! It runs whether the record was appended a moment ago or is being replayed, so a restart cannot
//! arrive at a different state.

use millrace_wal::record::Record;

use super::mirrors::Mirrors;
use super::subscriptions::Subscriptions;
use super::topics::TopicCatalog;
use crate::group::GroupId;

/// A record about an unknown group is ignored: the checkpoint under way has that group later on.
pub(super) fn apply_record(
    record: Record,
    topics: &mut TopicCatalog,
    subscriptions: &mut Subscriptions,
    mirrors: &mut Mirrors,
) {
    match record {
        Record::Topic(record) => {
            let topic = topics.find_or_create(&record.key, subscriptions);
            topics.apply_topic(topic, &record);
        }
        Record::TopicRateLimit(record) => {
            let topic = topics.find_or_create(&record.topic, subscriptions);
            topics.apply_rate_limit(topic, &record);
        }
        Record::TopicDeleted(record) => {
            let topic = topics.find_or_create(&record.topic, subscriptions);
            topics.apply_topic_deleted(topic, &record);
        }
        Record::TopicOwner(record) => {
            let topic = topics.find_or_create(&record.topic, subscriptions);
            topics.apply_topic_owner(topic, &record);
        }
        Record::RemovedTopics(record) => topics.apply_removed_topics(&record),
        Record::Group(record) => {
            let topic = topics.find_or_create(&record.topic, subscriptions);
            subscriptions.apply_group(record, topic, topics);
        }
        Record::GroupFilter(record) => subscriptions.apply_group_filter(&record, topics),
        Record::GroupView(record) => subscriptions.apply_group_view(&record, topics),
        Record::MemberJoined(record) => subscriptions.apply_member_joined(&record),
        Record::MemberLeft(record) => subscriptions.apply_member_left(&record, topics),
        Record::ClientOwner(record) => subscriptions.clients_mut().apply_client_owner(&record),
        Record::Progress(record) => {
            if let Some(entry) =
                subscriptions.groups_mut().mark_dirty(GroupId(record.group), topics)
            {
                entry.group_mut().restore(&record);
            }
        }
        Record::GroupRemoved(record) => {
            for topic in subscriptions.apply_group_removed(&record, topics) {
                mirrors.end_if_unused(topic, topics, subscriptions.groups());
                topics.mark_maybe_unused(topic);
            }
        }
        Record::MirrorPosition(record) => {
            let topic = topics.find_or_create(&record.topic, subscriptions);
            mirrors.apply_mirror_position(topic, &record, topics);
        }
        Record::MirrorChecks(record) => {
            let topic = topics.find_or_create(&record.topic, subscriptions);
            if let Some(mirror) = mirrors.get_mut(topic) {
                mirror.apply_mirror_checks(&record);
            }
        }
        // These describe the deduplication window and the cache, which take them in themselves.
        Record::DedupEntries(_)
        | Record::TopicDedupEntries(_)
        | Record::Snapshots(_)
        | Record::SnapshotsDropped(_)
        | Record::SubjectsEvicted(_) => {}
        // This changes the caches too, so the `Remover` applies it.
        Record::TopicRemoved(_) => {}
    }
}
