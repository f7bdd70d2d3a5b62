//! How far a mirror's snapshots can be trusted: whether they stand for all of the backend's topic, and
//! whether they are current. The adapter decides both, and rebuilds snapshots that are wrong.

use std::collections::BTreeMap;

use millrace_wal::NoRoom;
use millrace_wal::record::{self, Record};

use super::Store;
use super::catalog::{Catalog, TopicId};
use crate::cache::Cause;
use crate::message::{Context, Notice};
use crate::{Coverage, Mirroring, Name, Now, Offset};

/// However short `cache.expiry` is, a mirror must reach back to the publish that began it, by a
/// backend's clock too.
const LOOK_BACK_MS_MIN: u64 = 5000;

impl Catalog {
    pub(super) fn apply_checked(&mut self, record: &record::Checked) {
        let topic = self.topic(&record.topic);
        if let Some(mirror) = self.mirrors.get_mut(&topic) {
            mirror.is_rebuilding = record.is_rebuilding;
            mirror.checks.extend(record.checks.iter().map(|check| (check.partition, *check)));
        }
    }

    pub(super) fn checked_record(&self, topic: TopicId) -> record::Checked {
        let mirror = &self.mirrors[&topic];
        record::Checked {
            topic: self.name_of(topic).key().to_string(),
            is_rebuilding: mirror.is_rebuilding,
            checks: mirror.checks.values().copied().collect(),
        }
    }
}

impl Store {
    pub(super) fn look_back_ms(&self) -> u64 {
        self.broker.config.look_back_ms.max(LOOK_BACK_MS_MIN)
    }

    pub(super) fn coverage_of(&self, topic: TopicId, now: Now) -> Option<Coverage> {
        let (name, mirror) = (self.catalog.name_of(topic), self.catalog.mirrors.get(&topic)?);
        let can_read_twice = self.broker.config.mirroring == Some(Mirroring::ByPosition);
        let (is_whole, look_back_ms) = (mirror.is_whole(), self.look_back_ms());
        let wanted_ms = now.unix_ms.saturating_sub(look_back_ms);
        let is_due = mirror.is_rebuilding || (!is_whole && wanted_ms < mirror.since_ms);
        let rebuild_since_ms = is_due.then_some(wanted_ms.min(mirror.since_ms));
        let coverage = Coverage { is_whole, rebuild_since_ms, look_back_ms };
        (can_read_twice && !name.is_private() && !name.is_lite()).then_some(coverage)
    }

    /// Whether a topic's mirror has left out records that would still be in its snapshot.
    pub(super) fn leaves_out_records(&self, topic: TopicId, now: Now) -> bool {
        let Some(mirror) = self.catalog.mirrors.get(&topic) else { return false };
        let expiry_ms = self.broker.config.snapshot_expiry_ms;
        let have_expired = expiry_ms.is_some_and(|ms| mirror.since_ms + ms <= now.unix_ms);
        let name = self.catalog.name_of(topic);
        !(mirror.is_whole() || have_expired || name.is_private() || name.is_lite())
    }

    /// Appends the records that begin a rebuild. With them the snapshots go, and readers start over.
    pub(super) fn begin_rebuild(
        &mut self,
        topic: TopicId,
        records: Vec<Record>,
        cx: &mut Context,
    ) -> Result<(), NoRoom> {
        let head = self.catalog.topics[topic].extent.head;
        let drop = (head > Offset(0)).then_some(((topic, Cause::Rebuilt), head));
        self.record_drops(records, &BTreeMap::from_iter(drop), cx)
    }

    /// Passes on to every shard that a mirror, or without a topic every one, is stale or current again.
    pub(super) fn tell_staleness(&self, topic: Option<&Name>, is_stale: bool, cx: &mut Context) {
        if self.broker.config.mirroring.is_some() {
            for shard in cx.placement.client_shards() {
                cx.notify(shard, Notice::Stale { log: self.id, topic: topic.cloned(), is_stale });
            }
        }
    }
}
