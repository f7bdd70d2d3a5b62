//! The records that are not events.
//!
//! Each one sets some state outright, so replaying it twice is harmless. That lets a checkpoint be
//! written in slices, between other records, while the state goes on changing.
//!
//! A record's fields are part of the format. To store something new, add a kind.

use rkyv::rancor::Failure;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame;

/// What is known of a topic beyond its events. Every field only ever grows.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    /// The topic's key.
    pub key: String,
    /// The offset of its newest event.
    pub head: u64,
    /// The JSON bytes of all events that it ever had.
    pub bytes: u64,
    /// The highest ack floor of the groups that it had.
    pub floor: u64,
    /// On a dead-letter topic, the dead letters that were replayed.
    pub replayed: Vec<Span>,
}

/// The offsets from `first` to `last`, both included.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The lowest offset.
    pub first: u64,
    /// The highest offset.
    pub last: u64,
}

/// One position in a topic, shared by the members of a group or private to one subscriber.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// A random id.
    pub id: u64,
    /// The topic's key.
    pub topic: String,
    /// The group's name; empty for a subscriber of its own.
    pub name: String,
    /// 0 broadcast, 1 multicast, 2 load balance.
    pub mode: u8,
    /// One member gets everything.
    pub exclusive: bool,
    /// A key never has two events in flight. It is stored as the frame's kind, not as a field.
    #[rkyv(with = rkyv::with::Skip)]
    pub ordered: bool,
    /// A full backlog drops its oldest events instead of refusing new ones.
    pub drop_oldest: bool,
    /// Events below this offset are skipped.
    pub first: u64,
    /// Events that arrived before this Unix time are skipped.
    pub not_before_ms: u64,
    /// Events past their `emttl` are skipped. This and the following are absent where the
    /// broker's settings decide.
    pub respect_ttl: Option<bool>,
    /// How long a delivery may stay unacknowledged.
    pub ack_timeout_ms: Option<u32>,
    /// How many deliveries an event gets. Zero is unlimited.
    pub attempts_max: Option<u32>,
    /// How many unacked deliveries each member may hold.
    pub inflight_max: Option<u32>,
    /// The largest backlog, in JSON bytes.
    pub backlog_bytes_max: Option<u64>,
}

/// A client joined a group.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MemberJoined {
    /// The group's id.
    pub group: u64,
    /// The client's key.
    pub client: String,
    /// The subscription's id, as the client knows it.
    pub subscription: [u8; 16],
}

/// A client left a group.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MemberLeft {
    /// The group's id.
    pub group: u64,
    /// The client's key.
    pub client: String,
}

/// A group was removed, together with its position.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct GroupRemoved {
    /// The group's id.
    pub group: u64,
}

/// A group's progress: everything below `next` is settled, except `unsettled`.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The group's id.
    pub group: u64,
    /// The first offset that the group has not read yet.
    pub next: u64,
    /// The JSON bytes of the topic below `next`.
    pub taken_bytes: u64,
    /// The events below `next` that are not settled, in rising order.
    pub unsettled: Vec<Unsettled>,
}

/// The progress of a group with many unsettled events, for those of them that have changed.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ProgressChange {
    /// It has the unsettled events within `changed`. The others stay as they were stored.
    pub progress: Progress,
    /// In rising order.
    pub changed: Vec<Span>,
    /// The `next` of the record that this one builds on. If a salvage has lost that, this is ignored.
    pub previous_next: u64,
}

impl ProgressChange {
    /// An upper bound on what this record or a [`Progress`] takes in the log, for so many events.
    pub const fn stored_bytes_max(events: usize) -> usize {
        let event_bytes = size_of::<ArchivedUnsettled>() + size_of::<ArchivedSpan>();
        frame::bytes_for(size_of::<ArchivedProgressChange>() + events * event_bytes)
    }
}

/// Consecutive unsettled events in the same state.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unsettled {
    /// The lowest offset.
    pub first: u64,
    /// For a replayed event, the offset of its dead letter; otherwise zero.
    pub dead_letter: u64,
    /// The number of events.
    pub count: u32,
    /// How often each was delivered.
    pub attempts: u32,
    /// The epoch of their frames, which their delivery ids hold.
    pub epoch: u32,
    /// How many of those deliveries do not count towards the limit. 0.1.0 has zeros here, as padding.
    pub uncounted: u32,
}

const _: () = assert!(size_of::<ArchivedUnsettled>() == 32);

/// A slice of the events that deduplication remembers, of topics that are not known.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct DedupEntries {
    /// Oldest first.
    pub events: Vec<DedupEntry>,
}

/// A slice of the events of one topic that deduplication remembers.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicDedupEntries {
    /// The topic's key.
    pub topic: String,
    /// Oldest first.
    pub events: Vec<DedupEntry>,
}

/// An event that deduplication remembers, with the offset and mark that its publisher was given.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct DedupEntry {
    /// A hash of topic, `source` and `id`.
    pub identity: [u8; 16],
    /// The arrival time, in Unix milliseconds.
    pub time_ms: u64,
    /// The event's offset.
    pub offset: u64,
    /// The end of the event's frame.
    pub position: u64,
    /// The epoch of its frame.
    pub epoch: u32,
}

/// The numbers of some events that a publisher has stored in this log. It follows them in their batch.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    /// A hash of the user and of the id that the publisher has chosen.
    pub publisher: [u8; 16],
    /// The numbers of the events.
    pub numbers: Span,
    /// The publisher had been answered for every number below this.
    pub floor: u64,
}

impl Published {
    /// What the record takes in the log.
    pub const STORED_BYTES: usize = frame::bytes_for(size_of::<ArchivedPublished>());
}

/// The filter of a group.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct GroupFilter {
    /// The group's id.
    pub group: u64,
    /// The filter as it was written; empty for none.
    pub source: String,
}

/// A slice of a topic's snapshot, which has one event for each subject.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Snapshots {
    /// The topic's key.
    pub topic: String,
    /// Oldest first.
    pub events: Vec<Snapshot>,
}

/// The snapshot's event for one subject.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// The subject, which is empty for events that have none.
    pub subject: String,
    /// The event's offset.
    pub offset: u64,
    /// The end of the event's frame.
    pub position: u64,
    /// The arrival time, in Unix milliseconds.
    pub time_ms: u64,
    /// The length of its JSON.
    pub json_len: u32,
}

/// A slice of a topic's merged states.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MergedStates {
    /// The topic's key.
    pub topic: String,
    /// In no order.
    pub states: Vec<MergedState>,
}

/// What the patches of one subject have added up to.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MergedState {
    /// The subject, which is empty for events that have none.
    pub subject: String,
    /// The offset of the subject's snapshot, which is the last event that the state includes.
    pub offset: u64,
    /// A JSON object.
    pub data: Vec<u8>,
}

/// An event to be published when its publisher is gone.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Will {
    /// A random id.
    pub id: u64,
    /// The topic's key.
    pub topic: String,
    /// The key of the user who left it, if the broker has access rules.
    pub user: Option<String>,
    /// What the front end needs to find that user's rights again.
    pub login: String,
    /// The event's JSON.
    pub event: String,
    /// Whether the snapshots that have the event's `source` are then marked as stale.
    pub marks_stale: bool,
}

/// A will was withdrawn, replaced or published.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct WillRemoved {
    /// The will's id.
    pub id: u64,
}

/// How far a backend's topic has been copied into the log.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MirrorPosition {
    /// The key of the topic that holds the copy.
    pub topic: String,
    /// The Unix time from which it is copied. 0 if that left out none of the backend's records.
    pub since_ms: u64,
    /// Where the log was when the copy began, unless that left out some of the backend's records.
    pub whole_after: Option<u64>,
    /// The partitions that have moved. Others stay as earlier records left them.
    pub next: Vec<NextOffset>,
}

impl MirrorPosition {
    /// An upper bound on the record's size in the log.
    pub fn stored_bytes_max(&self) -> usize {
        let parts =
            self.topic.len() + frame::ALIGN + self.next.len() * size_of::<ArchivedNextOffset>();
        frame::bytes_for(size_of::<ArchivedMirrorPosition>() + parts)
    }
}

/// The first record of one partition that has not been copied.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextOffset {
    /// The backend's number for the partition.
    pub partition: u32,
    /// The backend's offset.
    pub offset: u64,
}

/// What a mirror stores beside its [`MirrorPosition`] records, to detect that the backend's offsets have
/// changed their meaning.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MirrorChecks {
    /// The key of the topic that holds the copy.
    pub topic: String,
    /// Whether the mirror's snapshots were dropped, and have not all been read again.
    pub is_rebuilding: bool,
    /// The partitions that have changed. Others stay as earlier records left them.
    pub checks: Vec<Check>,
}

impl MirrorChecks {
    /// An upper bound on the record's size in the log.
    pub fn stored_bytes_max(&self) -> usize {
        let parts =
            self.topic.len() + frame::ALIGN + self.checks.len() * size_of::<ArchivedCheck>();
        frame::bytes_for(size_of::<ArchivedMirrorChecks>() + parts)
    }
}

/// Tells whether an offset in a backend's partition still refers to the same record. Only the
/// backend's adapter interprets it.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Check {
    /// The backend's number for the partition.
    pub partition: u32,
    /// Differs for a topic that was deleted and created again. 0 if the backend has no such thing.
    pub topic_id: u64,
    /// The epoch of the last record that was read. Another record at that offset would have another
    /// epoch.
    pub epoch: Option<u64>,
}

/// A client belongs to a user, for as long as it has a subscription.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ClientOwner {
    /// The client's key.
    pub client: String,
    /// The user's key.
    pub user: String,
}

/// What the members of a group may see.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct GroupView {
    /// The group's id.
    pub group: u64,
    /// The rules, which are empty if the members may see everything.
    pub rules: Vec<ViewRule>,
}

/// One rule of a view. Of the rules that match an event, the highest priority decides. An event
/// that matches none is hidden.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ViewRule {
    /// A topic or a pattern, without its tenant.
    pub topics: String,
    /// A pattern over subjects.
    pub subject: Option<String>,
    /// Whether the rule allows. Otherwise it denies.
    pub allows: bool,
    /// The rule's priority. Rules of equal priority have the same effect.
    pub priority: i64,
}

/// A topic's rate limit.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicRateLimit {
    /// The topic's key.
    pub topic: String,
    /// The size of the token bucket, or `None` if the topic has no limit.
    pub capacity: Option<u64>,
    /// The events a second, as the bits of an `f64`.
    pub rate_bits: u64,
}

/// A topic was deleted.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicDeleted {
    /// The topic's key.
    pub topic: String,
    /// The offset of the topic's last event when it was deleted.
    pub through: u64,
}

/// A topic counts against the user who made it.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicOwner {
    /// The topic's key.
    pub topic: String,
    /// The user's key.
    pub user: String,
}

/// A topic was removed with all that it held. Later records and events of its key are another topic's.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicRemoved {
    /// The topic's key.
    pub topic: String,
    /// The offset of its last event, or 0 if it had none.
    pub through: u64,
    /// A reader below this position has not seen its events go.
    pub position: u64,
}

/// A slice of what is remembered of removed topics. Unlike [`TopicRemoved`], it removes nothing.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct RemovedTopics {
    /// Those that are remembered by name.
    pub topics: Vec<TopicRemoved>,
    /// The highest `through` of those that no longer are, except lite topics.
    pub others_through: u64,
    /// Their highest `position`.
    pub others_position: u64,
    /// The highest `through` of all removed lite topics.
    pub lite_through: u64,
}

/// A topic's snapshots up to an offset were dropped without an event.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct SnapshotsDropped {
    /// The topic's key.
    pub topic: String,
    /// Why they were dropped: 0, the topic was deleted; 1, they expired; 2, the cache was full; 3,
    /// they are being read again from a backend.
    pub cause: u8,
    /// The offset of the last snapshot that was dropped.
    pub through: u64,
    /// A reader below this position has not seen the drop.
    pub position: u64,
}

/// A slice of the subjects that a topic's snapshot lacks, because there was no room for them.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct SubjectsEvicted {
    /// The topic's key.
    pub topic: String,
    /// The XXH3-64 hashes of the subjects.
    pub subjects: Vec<u64>,
    /// Whether more subjects were evicted than are listed.
    pub has_others: bool,
    /// The offset of the topic's last snapshot that was dropped.
    pub offset: u64,
    /// The end of that snapshot's frame.
    pub position: u64,
    /// The arrival time, in Unix milliseconds.
    pub time_ms: u64,
}

/// A record of a log in memory, which another log stores for it.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct MemoryRecord {
    kind: u8,
    archive: Vec<u8>,
}

impl MemoryRecord {
    /// Wraps a record.
    pub fn of(record: &Record) -> Self {
        let (kind, archive) = record.encode();
        Self { kind, archive: archive.to_vec() }
    }

    /// The record within, if it is valid.
    pub fn record(&self) -> Option<Record> {
        let mut archive = <AlignedVec>::new();
        archive.extend_from_slice(&self.archive);
        Record::decode(self.kind, &archive)
    }
}

impl Published {
    /// Serialises the record without an allocation.
    pub(crate) fn with_archive<T>(&self, with: impl FnOnce(u8, &[u8]) -> T) -> T {
        let mut archive = rkyv::util::Align([0; size_of::<ArchivedPublished>()]);
        frame::serialize(self, &mut *archive);
        with(kind::PUBLISHED, &*archive)
    }
}

impl Record {
    /// Whether the record says what a client has asked for, and nothing about events.
    pub(crate) fn is_definition(&self) -> bool {
        matches!(
            self,
            Self::Group(_)
                | Self::GroupFilter(_)
                | Self::GroupView(_)
                | Self::GroupRemoved(_)
                | Self::MemberJoined(_)
                | Self::MemberLeft(_)
                | Self::ClientOwner(_)
                | Self::TopicRateLimit(_)
        )
    }
}

/// The first frame of every segment.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) struct SegmentStart {
    /// Where the segment before it ends, which tells a complete segment from a truncated one.
    pub(crate) previous_end: u64,
    /// The time of the newest event before it, by which the earlier segment ages.
    pub(crate) time_ms: u64,
}

/// Which files make up the log, and which runs wrote it. Written by retention before it removes a
/// file, and as the first record of a checkpoint.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Layout {
    /// All segments from this one on are there as they were written.
    pub(crate) first_uncompacted: u32,
    /// Older files that hold events which are still needed, oldest first.
    pub(crate) kept: Vec<KeptFile>,
    pub(crate) epochs: Vec<EpochEnd>,
    /// The time of the newest event.
    pub(crate) time_ms: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) struct KeptFile {
    pub(crate) segment: u32,
    pub(crate) rewrite: u32,
    pub(crate) len: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) struct EpochEnd {
    pub(crate) end: u64,
    pub(crate) epoch: u32,
}

/// The `kind` byte of the frames that the log writes for itself.
pub(crate) mod kind {
    pub(crate) const JSON_EVENT: u8 = 1;
    pub(crate) const SEGMENT_START: u8 = 2;
    /// An empty frame, written only for the synced position in its header.
    pub(crate) const STAMP: u8 = 3;
    pub(crate) const LAYOUT: u8 = 4;
    pub(crate) const INDEX: u8 = 5;
    pub(crate) const HEAD: u8 = 6;
    /// Follows a layout, and holds the end of the newest event that is past retention.
    pub(crate) const RETENTION_FLOOR: u8 = 7;
    pub(crate) const CLOCK: u8 = 8;
    /// The topic and the common attributes of some binary events that follow it.
    pub(crate) const SHARED: u8 = 9;
    pub(crate) const BINARY_EVENT: u8 = 10;
    /// A [`Group`](super::Group) that is `ordered`.
    pub(crate) const ORDERED_GROUP: u8 = 30;
    pub(crate) const PUBLISHED: u8 = 45;

    pub(crate) fn is_event(kind: u8) -> bool {
        matches!(kind, JSON_EVENT | BINARY_EVENT)
    }
}

macro_rules! records {
    ($($kind:literal => $name:ident,)*) => {
        /// Any record that the log stores for its caller.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Record {
            $(#[doc = concat!("Kind ", $kind, ".")] $name($name),)*
        }

        impl Record {
            pub(crate) fn encode(&self) -> (u8, AlignedVec) {
                match self {
                    Self::Group(group) if group.ordered => (kind::ORDERED_GROUP, encode(group)),
                    $(Self::$name(record) => ($kind, encode(record)),)*
                }
            }

            pub(crate) fn decode(kind: u8, archive: &[u8]) -> Option<Self> {
                match kind {
                    kind::ORDERED_GROUP => {
                        decode(archive).map(|group| Self::Group(Group { ordered: true, ..group }))
                    }
                    $($kind => decode(archive).map(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

records! {
    16 => Topic,
    17 => Group,
    18 => MemberJoined,
    19 => MemberLeft,
    20 => GroupRemoved,
    21 => Progress,
    22 => DedupEntries,
    23 => GroupFilter,
    24 => Snapshots,
    25 => MirrorPosition,
    26 => ClientOwner,
    27 => GroupView,
    28 => TopicRateLimit,
    29 => TopicDeleted,
    31 => SnapshotsDropped,
    32 => SubjectsEvicted,
    33 => MirrorChecks,
    37 => MemoryRecord,
    40 => TopicOwner,
    41 => TopicRemoved,
    42 => RemovedTopics,
    43 => TopicDedupEntries,
    44 => ProgressChange,
    45 => Published,
    46 => MergedStates,
    47 => Will,
    48 => WillRemoved,
}

type Serializer<'a> =
    rkyv::api::high::HighSerializer<AlignedVec, rkyv::ser::allocator::ArenaHandle<'a>, Failure>;

pub(crate) fn encode(record: &impl for<'a> Serialize<Serializer<'a>>) -> AlignedVec {
    rkyv::to_bytes(record).expect("a record is far below rkyv's 2 GiB")
}

pub(crate) fn decode<T>(archive: &[u8]) -> Option<T>
where
    T: Archive,
    T::Archived: for<'a> rkyv::bytecheck::CheckBytes<rkyv::api::high::HighValidator<'a, Failure>>
        + Deserialize<T, rkyv::api::high::HighDeserializer<Failure>>,
{
    rkyv::from_bytes(archive).ok()
}
