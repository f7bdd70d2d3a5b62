//! Builds a catalog and a cache from what a log replays.

use std::collections::BTreeMap;

use millrace_wal::record::{self, Record};
use millrace_wal::{Offset, Position, Replayed};

use super::catalog::Catalog;
use super::drops::Drops;
use crate::cache::Cache;

pub(super) struct Recovery {
    catalog: Catalog,
    cache: Cache,
    drops: Drops,
    /// Only each group's last one counts, and only under its last options.
    progress: BTreeMap<u64, record::Progress>,
}

impl Recovery {
    pub(super) fn new(catalog: Catalog, cache: Cache) -> Self {
        Self { catalog, cache, drops: Drops::default(), progress: BTreeMap::new() }
    }

    pub(super) fn replay(&mut self, replayed: Replayed<'_>) {
        match replayed {
            Replayed::Event(event, mark) => {
                let topic = self.catalog.topic(event.topic());
                let extent = &mut self.catalog.topics[topic].extent;
                extent.head = extent.head.max(event.offset());
                extent.bytes = extent.bytes.max(event.bytes_through());
                if !self.catalog.name_of(topic).is_private() {
                    self.cache.note(topic, event, mark.position);
                }
            }
            Replayed::Record(Record::Snapshots(slice)) => {
                let topic = self.catalog.topic(&slice.topic);
                slice.events.iter().for_each(|event| self.cache.restore(topic, event));
            }
            Replayed::Record(Record::Dropped(dropped)) => {
                self.drops.apply(self.catalog.topic(&dropped.topic), &dropped, &mut self.cache);
            }
            Replayed::Record(Record::Evicted(slice)) => {
                self.cache.evicted.restore(self.catalog.topic(&slice.topic), &slice);
            }
            Replayed::Record(Record::Progress(progress)) => {
                drop(self.progress.insert(progress.group, progress))
            }
            Replayed::Record(record) => self.catalog.apply(record),
        }
    }

    /// `start` is where the replay began.
    pub(super) fn finish(self, start: Position) -> (Catalog, Cache, Drops) {
        let Self { mut catalog, mut cache, mut drops, progress } = self;
        cache.finish_replay(start);
        drops.finish_replay(&catalog, &mut cache);
        progress.into_values().for_each(|progress| catalog.apply(Record::Progress(progress)));
        if catalog.broker.config.instance_id.is_some() {
            catalog.disown();
        }
        // A checkpoint can hold a private mirror whose group was gone before it came to that.
        catalog.private_streams.clone().into_iter().for_each(|topic| catalog.review_mirror(topic));
        for topic in catalog.topics.values_mut() {
            // After a salvage, a group may have seen events that are gone. Their offsets stay used.
            let taken = topic.all_groups().map(|id| catalog.groups[id].group.next().previous());
            topic.extent.head = taken.fold(topic.extent.head, Offset::max);
            topic.extent.deliverable = topic.extent.head;
        }
        (catalog, cache, drops)
    }
}
