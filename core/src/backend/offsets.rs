//! Positions in a backend's topics. Unlike a position in a log, they mean the same on every
//! instance.
//!
//! ```text
//! PartitionOffsets   0_41-1_7-2_903         partition_offset, for each partition
//! TopicOffsets       Zng~0_41.ZXE~0_3-1_5   a topic in base64 and its offsets, for each topic
//! ```

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use millrace_wal::{Event, Value};
use serde::{Deserialize, Serialize};

use crate::{BackendOffset, Name, Topics};

/// The hidden attribute with a topic's offsets after a mirrored event. It is not in the JSON, and
/// its name is not legal in a published event.
pub(crate) const OFFSETS_ATTRIBUTE: &str = "@f";

/// Beyond these limits a cursor would not fit a URL. It then goes without offsets, and works only
/// on the instance that made it.
pub(crate) const PARTITIONS_MAX: usize = 256;
const TOPICS_MAX: usize = 128;
const TEXT_BYTES_MAX: usize = 4096;

/// The offset of the next unread record in each partition. A partition that is not listed is wholly
/// unread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionOffsets(pub(crate) BTreeMap<u32, u64>);

impl From<BTreeMap<u32, u64>> for PartitionOffsets {
    fn from(next: BTreeMap<u32, u64>) -> Self {
        Self(next)
    }
}

impl PartitionOffsets {
    /// The text of the topic's offsets just after an event, as it was stored with that event.
    pub(crate) fn text_of<'a>(event: &Event<'a>) -> Option<&'a str> {
        let Value::Text(text) = event.attribute(OFFSETS_ATTRIBUTE)? else { return None };
        Some(text)
    }

    pub(crate) fn next_in(&self, partition: u32) -> u64 {
        self.0.get(&partition).copied().unwrap_or(0)
    }

    pub(crate) fn has_passed(&self, backend_offset: BackendOffset) -> bool {
        backend_offset.offset < self.next_in(backend_offset.partition)
    }

    /// Whether no partition is behind its offset in `other`.
    pub(crate) fn has_reached(&self, other: &Self) -> bool {
        other.0.iter().all(|(partition, next)| *next <= self.next_in(*partition))
    }

    /// Moves to just after a record. That is a move backwards if the backend has lost its data.
    pub(crate) fn pass(&mut self, backend_offset: BackendOffset) {
        self.0.insert(backend_offset.partition, backend_offset.offset + 1);
    }

    pub(crate) fn advance_to(&mut self, other: &Self) {
        for (&partition, &next) in &other.0 {
            self.0.insert(partition, next.max(self.next_in(partition)));
        }
    }

    pub(crate) fn retreat_to(&mut self, backend_offset: BackendOffset) {
        self.0.insert(
            backend_offset.partition,
            backend_offset.offset.min(self.next_in(backend_offset.partition)),
        );
    }

    /// The next offset of each partition that is at least partly read.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = BackendOffset> {
        let begun = self.0.iter().filter(|(_, next)| **next > 0);
        begun.map(|(&partition, &offset)| BackendOffset { partition, offset })
    }

    pub(crate) fn write(&self, out: &mut String) {
        let mut number = itoa::Buffer::new();
        for (index, BackendOffset { partition, offset }) in self.offsets().enumerate() {
            out.extend([if index > 0 { "-" } else { "" }, number.format(partition), "_"]);
            out.push_str(number.format(offset));
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let part = |part: &str| {
            let (partition, next) = part.split_once('_')?;
            Some((partition.parse().ok()?, next.parse().ok()?))
        };
        text.split_terminator('-').map(part).collect::<Option<_>>().map(Self)
    }
}

/// The partition offsets of each topic of a feed. A topic that is not listed is wholly unread.
#[derive(Clone, Debug, Default)]
pub(crate) struct TopicOffsets(BTreeMap<Name, PartitionOffsets>);

impl TopicOffsets {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Name, &PartitionOffsets)> {
        self.0.iter()
    }

    pub(crate) fn of(&self, topic: &str) -> Option<&PartitionOffsets> {
        self.0.get(topic)
    }

    /// Once this is true, no more topics are added, and the offsets cannot be written as text.
    pub(crate) fn is_overfull(&self) -> bool {
        self.0.len() > TOPICS_MAX
    }

    pub(crate) fn change(&mut self, topic: &str, change: impl FnOnce(&mut PartitionOffsets)) {
        if let Some(partition_offsets) = self.0.get_mut(topic) {
            change(partition_offsets);
        } else if !self.is_overfull() {
            change(self.0.entry(Name::from_key(topic)).or_default());
        }
    }

    pub(crate) fn pass(&mut self, event: &Event<'_>) {
        if let Some(backend_offset) = BackendOffset::of(event) {
            self.change(event.topic, |partition_offsets| partition_offsets.pass(backend_offset));
        }
    }

    pub(crate) fn has_passed(&self, event: &Event<'_>) -> bool {
        self.of(event.topic).zip(BackendOffset::of(event)).is_some_and(|(it, at)| it.has_passed(at))
    }

    pub(crate) fn advance_to(&mut self, other: &Self) {
        other.iter().for_each(|(topic, to)| self.change(topic.key(), |it| it.advance_to(to)));
    }

    /// For a feed on a single topic, the topic's name is left out.
    pub(crate) fn to_text(&self, topics: &Topics) -> Option<String> {
        let mut text = String::new();
        for (topic, partition_offsets) in &self.0 {
            if topics.single().is_none() {
                text.push_str(if text.is_empty() { "" } else { "." });
                URL_SAFE_NO_PAD.encode_string(topic.as_str(), &mut text);
                text.push('~');
            }
            partition_offsets.write(&mut text);
        }
        (!self.is_overfull() && text.len() <= TEXT_BYTES_MAX).then_some(text)
    }

    pub(crate) fn parse(text: &str, topics: &Topics) -> Option<Self> {
        if let Some(topic) = topics.single() {
            return Some(Self([(topic.clone(), PartitionOffsets::parse(text)?)].into()));
        }
        let part = |part: &str| {
            let (topic, partition_offsets) = part.split_once('~')?;
            let topic =
                Name::topic(str::from_utf8(&URL_SAFE_NO_PAD.decode(topic).ok()?).ok()?).ok()?;
            let topic = topics.name().tenant().map_or_else(|| topic.clone(), |it| topic.within(it));
            Some((topic, PartitionOffsets::parse(partition_offsets)?))
                .filter(|(topic, _)| topics.covers(topic))
        };
        let parsed = text.split_terminator('.').map(part).collect::<Option<_>>().map(Self);
        parsed.filter(|topic_offsets| !topic_offsets.is_overfull())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic_offsets(topics: impl IntoIterator<Item = String>) -> TopicOffsets {
        let mut topic_offsets = TopicOffsets::default();
        for topic in topics {
            topic_offsets.change(&topic, |it| *it = PartitionOffsets::parse("0_41-7_3").unwrap());
        }
        topic_offsets
    }

    #[test]
    fn topic_offsets_round_trip_as_text_only_for_their_own_feed() {
        for (topics, names) in
            [("fx/é", &["fx/é"][..]), ("fx/>", &["fx/é", "fx/a.b~c"]), ("fx/>", &[])]
        {
            let (topics, topic_offsets) = (
                Topics::parse(topics).unwrap(),
                topic_offsets(names.iter().map(|it| it.to_string())),
            );
            let text = topic_offsets.to_text(&topics).unwrap();
            assert_eq!(TopicOffsets::parse(&text, &topics).unwrap().0, topic_offsets.0);
            assert_eq!(
                TopicOffsets::parse(&text, &Topics::parse("eq/>").unwrap()).is_some(),
                names.is_empty()
            );
        }
    }

    #[test]
    fn offsets_of_too_many_topics_are_not_written() {
        let (topics, many) =
            (Topics::parse(">").unwrap(), |count| (0..count).map(|it| format!("{it}")));
        assert!(topic_offsets(many(TOPICS_MAX)).to_text(&topics).is_some());
        assert!(topic_offsets(many(TOPICS_MAX + 5)).to_text(&topics).is_none());
    }
}
