//! Copies the subscriptions to patterns from a log of the default set into a log that has no topic yet.

use std::io;

use millrace_wal::record::Record;

use super::state::pattern_groups;
use crate::store::Store;
use crate::store::apply::apply_record;
use crate::store::topics::TopicId;
use crate::{LOOKUP_WORK, Stats, Topics};

/// The records of each pattern group in one log, with its pattern.
#[derive(Debug, Default)]
pub struct PatternGroups(Vec<(Topics, Vec<Record>)>);

impl Store {
    /// The store's pattern groups. This takes as long as the store has topics.
    pub fn pattern_groups(&self) -> PatternGroups {
        let (mut groups, stats) = (PatternGroups::default(), Stats::default());
        (0..self.topics.len()).for_each(|id| self.add_pattern_groups(id, &mut groups, &stats));
        groups
    }

    /// Adds the groups on one entry of the catalog, if that is a pattern.
    pub(crate) fn add_pattern_groups(&self, id: TopicId, all: &mut PatternGroups, stats: &Stats) {
        let name = self.topics.name(id);
        if !name.is_pattern() {
            return;
        }
        let pattern = Topics::from_key(name.key());
        for entry in self.subscriptions.groups().direct_of(id).filter(|it| it.is_stored()) {
            let mut records = vec![Record::Group(entry.group().definition().clone())];
            records.extend(self.subscriptions.detail_records(entry.group()));
            stats.charge(records.len() * LOOKUP_WORK);
            all.0.push((pattern.clone(), records));
        }
    }

    pub(super) fn has_own_groups(&self, topic: TopicId) -> bool {
        self.subscriptions.groups().direct_of(topic).next().is_some()
    }

    /// Stores those of `groups` that the store lacks and that can match its table. This blocks.
    ///
    /// A store that has topics takes none, since nothing says where a group would begin on those.
    pub fn copy_pattern_groups(&mut self, groups: &PatternGroups) -> io::Result<()> {
        let has_topics = self.topic_names().any(|name| !name.is_pattern());
        let Some(scope) = self.set.scope.clone().filter(|_| !has_topics) else { return Ok(()) };
        let own = Vec::from_iter(self.pattern_groups().0.into_iter().flat_map(|(_, it)| it));
        let own = pattern_groups(&own);
        let matching = groups.0.iter().filter(|(pattern, _)| scope.overlaps(pattern));
        let is_missing = |it: &&Vec<_>| pattern_groups(it).keys().any(|it| !own.contains_key(it));
        let missing = matching.map(|(_, records)| records).filter(is_missing);
        self.commit_blocking(&Vec::from_iter(missing.cloned()))
    }

    /// Stores and applies batches of records, while the store is on no shard.
    pub(crate) fn commit_blocking(&mut self, batches: &[Vec<Record>]) -> io::Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        self.log.wal_mut().store_blocking(batches.iter().map(Vec::as_slice))?;
        // They have come from the log that they would be passed on to.
        self.log.wal_mut().take_definitions();
        for record in batches.iter().flatten().cloned() {
            apply_record(record, &mut self.topics, &mut self.subscriptions, &mut self.mirrors);
        }
        Ok(())
    }
}
