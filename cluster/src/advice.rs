//! Scaling advice: how many instances the groups' lag calls for, by the formula of JSON Streams.
//!
//! Each instance computes its *demand*, the number of consumer copies that its own groups would
//! need. The leader adds the demands up.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use millrace_core::cluster::{GroupKey, GroupQuery, Instruction, Lag};
use millrace_core::{EventBuf, Name, Parser};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Instance, keys, lock};

/// The `work.*` settings. `docs/configuration.md` explains each.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields repeat the settings")]
pub struct AdviceConfig {
    pub interval: Duration,
    pub event_time: Duration,
    pub groups_per_instance: u64,
    pub lag_max: Option<LagLimit>,
    pub lag_topic: Option<Name>,
    pub instances_topic: Option<Name>,
}

/// The lag beyond which a group needs more consumer copies.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged)]
pub enum LagLimit {
    /// One limit for every group and topic.
    All(u64),
    /// Limits by group and then by topic. What is not listed has no limit.
    Each(BTreeMap<String, BTreeMap<String, u64>>),
}

impl FromStr for LagLimit {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

/// The consumer copies that one instance's groups need: the most for any one group, and the total.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Demand {
    largest: u64,
    sum: u64,
}

/// What the leader publishes: how many instances should run, and how many do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Advice {
    pub(super) desired: u64,
    running: usize,
    time: String,
}

impl AdviceConfig {
    /// Returns the demand of `groups` groups, of which those in `lags` are behind.
    fn demand(&self, groups: usize, lags: &[Lag]) -> Demand {
        let capacity = (1000 / self.event_time.as_millis()) as u64;
        let mut behind = HashMap::<&GroupKey, (u64, u64)>::new();
        for Lag { key, topic, events, partitions } in lags {
            let limit = match &self.lag_max {
                Some(LagLimit::All(limit)) => Some(limit),
                Some(LagLimit::Each(limits)) => {
                    limits.get(key.label()).and_then(|it| it.get(topic.as_str()))
                }
                None => None,
            };
            let extra = limit.map_or(0, |limit| events.saturating_sub(*limit).div_ceil(capacity));
            let largest = behind.entry(key).or_default();
            *largest = (largest.0.max(*partitions as u64), largest.1.max(extra));
        }
        let extra_copies =
            || behind.values().map(|(partitions, extra)| partitions.saturating_sub(1).min(*extra));
        Demand {
            largest: 1 + extra_copies().max().unwrap_or(0),
            sum: groups as u64 + extra_copies().sum::<u64>(),
        }
    }

    fn desired(&self, demands: &[Demand]) -> u64 {
        let sum: u64 = demands.iter().map(|demand| demand.sum).sum();
        demands
            .iter()
            .map(|demand| demand.largest)
            .fold(sum.div_ceil(self.groups_per_instance).max(1), u64::max)
    }
}

impl Instance {
    pub(super) fn run_advisor(&self) {
        loop {
            std::thread::sleep(self.config.work.interval);
            self.update_advice().unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
    }

    fn update_advice(&self) -> Result<()> {
        let Some(lease) = self.lease() else { return Ok(()) };
        let work = &self.config.work;
        let lags = self.instruct(Instruction::GroupQuery(GroupQuery::Lags))?.lags;
        let demand = work.demand(lock(&self.claims).len(), &lags);
        self.meta
            .commit(&[], &[keys::put(keys::demand(self.instance_id), &demand, Some(lease))])?;
        if lock(&self.state).leader != Some(self.instance_id) {
            return Ok(());
        }
        let demands = self
            .meta
            .list(keys::DEMANDS)?
            .0
            .iter()
            .map(|it| it.parse_value())
            .collect::<Result<Vec<_>>>()?;
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let advice = Advice {
            desired: work.desired(&demands),
            running: lock(&self.state).members.len(),
            time,
        };
        // The key is tied to the lease, so a leader that has lost its lease cannot write it.
        self.meta.commit(&[], &[keys::put(keys::ADVICE, &advice, Some(lease))])?;

        let Advice { desired, running, time } = advice;
        if let Some(topic) = &work.lag_topic {
            self.publish_event(topic, "millrace.cluster.lag", json!({"_id": self.member.id, "desired": desired, "running": running, "time": time}))?;
        }
        if let Some(topic) = &work.instances_topic {
            let mut message = self.groups_by_instance();
            message.extend([
                ("_id".into(), json!(Uuid::new_v4())),
                ("time".into(), json!(time)),
                ("leader".into(), json!(self.member.id)),
            ]);
            self.publish_event(topic, "millrace.cluster.instances", message.into())?;
        }
        Ok(())
    }

    fn groups_by_instance(&self) -> serde_json::Map<String, Value> {
        let state = lock(&self.state);
        let groups_of = |instance_id| {
            let mut groups: Vec<_> = state
                .owners
                .iter()
                .filter(|(_, it)| it.0 == instance_id)
                .map(|(key, _)| key.label())
                .collect();
            groups.sort_unstable();
            groups.dedup();
            json!(groups)
        };
        state
            .members
            .iter()
            .map(|(instance_id, (member, _))| (member.id.clone(), groups_of(*instance_id)))
            .collect()
    }

    fn publish_event(&self, topic: &Name, kind: &str, data: Value) -> Result<()> {
        let event = json!({"specversion": "1.0", "id": Uuid::new_v4(), "source": "/millrace/cluster", "type": kind, "subject": data["_id"], "data": data});
        let event =
            EventBuf::new(Parser::default().parse(event.to_string().as_bytes())?, usize::MAX)?;
        self.instruct(Instruction::Publish(topic.clone(), event))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::Topics;
    use millrace_core::cluster::GroupName;

    use super::*;

    fn desired(limit: Option<&str>, groups: usize, events: u64, partitions: usize) -> u64 {
        let (lag_topic, instances_topic) = (None, None);
        let (interval, event_time) = (Duration::from_secs(60), Duration::from_millis(20));
        let lag_max = limit.map(|text| text.parse().unwrap());
        let work = AdviceConfig {
            interval,
            event_time,
            groups_per_instance: 50,
            lag_max,
            lag_topic,
            instances_topic,
        };
        let key = GroupKey {
            topics: Topics::parse("orders").unwrap(),
            name: GroupName::Queue("billing".into()),
        };
        let lag = Lag { key, topic: Name::topic("orders").unwrap(), events, partitions };
        work.desired(&[work.demand(groups, &[lag]), Demand::default()])
    }

    #[test]
    fn lag_beyond_the_limit_adds_copies_up_to_the_partition_count() {
        assert_eq!(desired(Some("100"), 1, 1100, 12), 12);
        assert_eq!(desired(Some("100"), 1, 1100, 64), 21);
        assert_eq!(desired(Some("100"), 1, 101, 12), 2);
        assert_eq!(desired(Some("100"), 1, 100, 12), 1);
        assert_eq!(desired(None, 1, 1100, 12), 1);
        assert_eq!(desired(Some(r#"{"billing":{"orders":1000}}"#), 1, 1100, 12), 3);
        assert_eq!(desired(Some(r#"{"billing":{"refunds":1}}"#), 1, 1100, 12), 1);
        assert_eq!(desired(Some("100"), 150, 101, 12), 4);
    }
}
