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
            subscriptions.changes(topics).apply_group(record, topic);
        }
        Record::GroupFilter(record) => subscriptions.changes(topics).apply_group_filter(&record),
        Record::GroupView(record) => subscriptions.changes(topics).apply_group_view(&record),
        Record::MemberJoined(record) => subscriptions.changes(topics).apply_member_joined(&record),
        Record::MemberLeft(record) => subscriptions.changes(topics).apply_member_left(&record),
        Record::ClientOwner(record) => subscriptions.changes(topics).apply_client_owner(&record),
        Record::Progress(record) => subscriptions.changes(topics).apply_progress(record),
        Record::ProgressChange(record) => {
            subscriptions.changes(topics).apply_progress_change(record)
        }
        Record::GroupRemoved(record) => {
            for topic in subscriptions.changes(topics).apply_group_removed(GroupId(record.group)) {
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
        // This has an effect only in another log.
        Record::MemoryRecord(_) => {}
        // These describe the publishers, the wills, the deduplication window and the cache, which take them in
        // themselves.
        Record::Published(_)
        | Record::DedupEntries(_)
        | Record::TopicDedupEntries(_)
        | Record::Will(_)
        | Record::WillRemoved(_)
        | Record::Snapshots(_)
        | Record::MergedStates(_)
        | Record::SnapshotsDropped(_)
        | Record::SubjectsEvicted(_) => {}
        // This changes the caches too, so the `Remover` applies it.
        Record::TopicRemoved(_) => {}
    }
}
