//! A subscription to a pattern. To the oracle it is a group on each topic, all with one member.

use millrace_core::{Name, Offset, Topics};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::groups::Roster;
use super::{MemberId, Oracle};

/// It selects the topics that clients follow, and no others.
pub(super) fn pattern() -> Topics {
    Topics::parse("t*").expect("it is valid")
}

/// The number that a log knows one topic's group by, given that of the pattern's.
fn child_of(parent: u64, topic: &Name) -> u64 {
    xxh3_64_with_seed(topic.as_str().as_bytes(), parent)
}

impl Roster {
    /// A topic gets its first event, and so its log. Each pattern there covers it from that event.
    pub(super) fn on_new_topic(&mut self, topic: &Name, log: usize) {
        for member in self.members.iter().filter(|member| member.is_under_pattern) {
            for seat in &member.seats {
                let group = &mut self.groups[seat.group.0];
                if group.terms.topic == *topic {
                    group.stored_as = member.parents.get(&log).map(|it| child_of(*it, topic));
                    group.first = Offset(1);
                }
            }
        }
    }
}

impl Oracle {
    /// Every log stores the subscription on its own, and founds the groups of the topics it has.
    pub(super) fn on_pattern_joined(&mut self, id: MemberId, log: usize, parent: u64) {
        let member = &mut self.roster.members[id.0];
        if member.parents.insert(log, parent) == Some(parent) {
            return;
        }
        for id in member.seats.iter().map(|seat| seat.group).collect::<Vec<_>>() {
            let group = &self.roster.groups[id.0];
            assert!(!group.is_confirmed, "log {log} has lost the pattern of {id:?}");
            let topic = &group.terms.topic;
            if self.ledger.get(topic, Offset(1)).is_some_and(|first| first.place.log == log) {
                self.found(id, child_of(parent, topic));
            }
        }
    }

    /// The broker counts a pattern once in each log, and once for each topic that exists.
    pub(crate) fn memberships_per_pattern(&self) -> usize {
        let groups = self.roster.groups.iter();
        let direct = groups.filter(|group| group.is_confirmed && !group.terms.is_under_pattern);
        let exists = |topic: &&Name| {
            self.ledger.head(topic) > Offset(0)
                || direct.clone().any(|it| it.terms.topic == **topic)
        };
        self.plan.config.logs + self.plan.topics.iter().filter(exists).count()
    }
}
