//! Which set of logs each table of the policy file has, and so which set a topic belongs in.
//!
//! Sets keep their numbers when tables are added, removed or reordered, because logs are numbered by
//! them, and cursors and delivery ids hold those numbers.

use crate::names::split_tenant;
use crate::{LogId, Name, Scope, Topics};

/// The most sets that can be open, including those of tables that were removed since the start.
pub const SETS_MAX: usize = u64::BITS as usize;

/// Numbers the sets of logs. With `n` logs in each, set `k` has those from `k * n` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetId(pub u16);

impl SetId {
    /// The set for the topics that no table matches.
    pub const DEFAULT: Self = Self(0);

    /// The set that has `log`, if each has `logs` logs.
    pub fn of(log: LogId, logs: usize) -> Self {
        Self(log.0 / logs as u16)
    }

    /// The set's logs, if each set has `logs`.
    pub fn logs(self, logs: usize) -> impl Iterator<Item = LogId> {
        (0..logs).map(move |index| self.log(index, logs))
    }

    /// The log with this index in the set.
    pub fn log(self, index: usize, logs: usize) -> LogId {
        LogId((usize::from(self.0) * logs + index) as u16)
    }

    /// The numbers that a table's set can have, if each has `logs` logs.
    pub fn for_tables(logs: usize) -> impl Iterator<Item = Self> {
        (1..SETS_MAX.min(usize::from(LogId::FIRST_ALIAS) / logs) as u16).map(Self)
    }
}

/// Some sets, one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SetMask(u64);

impl SetMask {
    fn with(self, set: SetId) -> Self {
        Self(self.0 | 1 << set.0)
    }

    pub(crate) fn contains(self, set: SetId) -> bool {
        self.0.checked_shr(set.0.into()).is_some_and(|bits| bits & 1 == 1)
    }

    /// The sets, in rising order.
    pub(crate) fn iter(self) -> impl Iterator<Item = SetId> {
        let end = u64::BITS - self.0.leading_zeros();
        (0..end as u16).map(SetId).filter(move |set| self.contains(*set))
    }
}

/// The sets that are open beside the default one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sets {
    /// The tables, in the order of the file.
    pub tables: Vec<(Scope, SetId)>,
    /// The sets of the tables that were removed since the start. They have no topics, but keep their
    /// subscriptions to patterns up to date, so that a table which comes back can have its set again.
    pub retired: Vec<(Scope, SetId)>,
}

impl Sets {
    /// The set that a topic belongs in. Dead letters and lite topics go with their topic.
    pub fn set_of(&self, topic: &Name) -> SetId {
        if self.tables.is_empty() {
            return SetId::DEFAULT;
        }
        let topic = split_tenant(topic.policy_key());
        let table = self.tables.iter().find(|(scope, _)| scope.matches(topic));
        table.map_or(SetId::DEFAULT, |(_, set)| *set)
    }

    pub(crate) fn open(&self) -> SetMask {
        self.with_default(|_| true)
    }

    /// The sets that can hold a topic which matches the pattern.
    pub(crate) fn holding(&self, pattern: &Topics) -> SetMask {
        let mut sets = SetMask::default();
        for (scope, set) in self.tables.iter().filter(|(scope, _)| scope.overlaps(pattern)) {
            sets = sets.with(*set);
            if scope.covers(pattern) {
                return sets;
            }
        }
        sets.with(SetId::DEFAULT)
    }

    /// The sets that store a subscription to the pattern. This does not depend on the order of the
    /// tables, and the default set has every such subscription, so that a new set can copy them.
    pub(crate) fn subscribing(&self, pattern: &Topics) -> SetMask {
        self.with_default(|scope| scope.overlaps(pattern))
    }

    fn with_default(&self, is_wanted: impl Fn(&Scope) -> bool) -> SetMask {
        let wanted = self.tables.iter().chain(&self.retired).filter(|(scope, _)| is_wanted(scope));
        wanted.map(|(_, set)| *set).chain([SetId::DEFAULT]).fold(SetMask::default(), SetMask::with)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets() -> Sets {
        let table = |text, tenant, set| (Scope::parse(text, tenant).unwrap(), SetId(set));
        let tables =
            vec![table("q/fx/>", None, 4), table("q/>", None, 1), table(">", Some("t"), 2)];
        Sets { tables, retired: vec![table("old/*", None, 63)] }
    }

    #[test]
    fn the_first_table_that_matches_decides_also_for_dead_letters_and_lite_topics() {
        let topic = |name| Name::topic(name).unwrap();
        for (name, set) in [("q/fx/eur", 4), ("q/fx", 1), ("q", 0), ("old/a", 0)] {
            let name = topic(name);
            for derived in [name.dead_letters(), name.carrier().lite("a/b"), name.private(7), name]
            {
                assert_eq!(sets().set_of(&derived), SetId(set), "{derived:?}");
            }
        }
        assert_eq!(sets().set_of(&topic("q/a").within("t")), SetId(1));
        assert_eq!(sets().set_of(&topic("b").within("t")), SetId(2));
        assert_eq!(sets().set_of(&topic("b").within("u")), SetId(0));
    }

    #[test]
    fn a_pattern_reaches_only_the_sets_that_can_match() {
        let numbers = |mask: SetMask| Vec::from_iter(mask.iter().map(|set| set.0));
        for (key, holding, subscribing) in [
            ("q/fx/*", &[4][..], &[0, 1, 4][..]),
            ("q/>_DLQ", &[1, 4], &[0, 1, 4]),
            ("orders/>", &[0], &[0]),
            (">", &[0, 1, 4], &[0, 1, 4, 63]),
            ("t\u{1f}*", &[2], &[0, 2]),
        ] {
            let pattern = Topics::from_key(key);
            assert_eq!(numbers(sets().holding(&pattern)), holding, "{key}");
            assert_eq!(numbers(sets().subscribing(&pattern)), subscribing, "{key}");
        }
    }
}
