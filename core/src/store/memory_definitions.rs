//! Stores the subscriptions and rate limits of topics in memory, so that they outlive a restart.
//!
//! A log in memory passes on the records that define them to the log with its index in the default
//! set. That one stores them wrapped, where they have no effect until a start hands them back. Neither
//! events nor progress ever come here.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Bound;

use millrace_wal::record::{self, GroupRemoved, MemoryRecord, Record};
use xxhash_rust::xxh3::xxh3_64;

use super::Store;
use super::commit_log::CommitLog;
use super::subscriptions::records::owner_record;
use super::topics::rate_limit_record;
use crate::message::{Command, Context, Waiter};
use crate::{ApiError, LOOKUP_WORK, Name, SetId, Sets, log_errors};

/// The id of a group, or for a rate limit the hash of its topic.
type Key = (u64, Part);

/// The parts of a group sort in the order in which they must be applied.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Definition,
    Filter,
    View,
    Member(String),
    RateLimit,
}

#[derive(Default)]
pub(crate) struct MemoryDefinitions {
    records: BTreeMap<Key, Vec<Record>>,
    /// The member that the last record was about. The record of its owner follows at once.
    last_member: Option<Key>,
    /// The batches that have yet to be appended, and the answer that waits for each.
    unsaved: VecDeque<(Vec<Record>, Waiter)>,
}

impl MemoryDefinitions {
    pub(super) fn replay(&mut self, wrapped: &MemoryRecord) {
        wrapped.record().into_iter().for_each(|record| _ = self.apply(record));
    }

    /// Returns whether the record defines something of a single topic.
    fn apply(&mut self, record: Record) -> bool {
        let last_member = self.last_member.take();
        let (key, is_removal) = match &record {
            Record::Group(group) if group.topic.contains(Name::WILDCARDS) => return false,
            Record::Group(group) => ((group.id, Part::Definition), false),
            Record::GroupFilter(it) => ((it.group, Part::Filter), false),
            Record::GroupView(it) => ((it.group, Part::View), false),
            Record::MemberJoined(it) => ((it.group, Part::Member(it.client.clone())), false),
            Record::MemberLeft(it) => ((it.group, Part::Member(it.client.clone())), true),
            Record::TopicRateLimit(it) => {
                ((xxh3_64(it.topic.as_bytes()), Part::RateLimit), it.capacity.is_none())
            }
            Record::GroupRemoved(GroupRemoved { group }) => {
                let keys = Vec::from_iter(self.group(*group).map(|(key, _)| key.clone()));
                keys.iter().for_each(|key| _ = self.records.remove(key));
                return !keys.is_empty();
            }
            Record::ClientOwner(_) => {
                let member = last_member.and_then(|key| self.records.get_mut(&key));
                return member.map(|records| records.push(record)).is_some();
            }
            _ => return false,
        };
        match &key {
            _ if is_removal => return self.records.remove(&key).is_some(),
            (_, Part::Definition | Part::RateLimit) => {}
            (id, _) if self.group(*id).next().is_none() => return false,
            (_, Part::Member(_)) => self.last_member = Some(key.clone()),
            _ => {}
        }
        self.records.insert(key, vec![record]);
        true
    }

    fn group(&self, id: u64) -> impl Iterator<Item = (&Key, &Vec<Record>)> {
        self.records.range((id, Part::Definition)..=(id, Part::RateLimit))
    }

    /// Takes in the records of a log in memory.
    pub(super) fn add(&mut self, records: Vec<Record>, waiter: Waiter, cx: &Context) {
        cx.stats.charge(4 * LOOKUP_WORK * records.len());
        let batch = self.apply_and_wrap(records);
        self.unsaved.push_back((batch, waiter));
    }

    fn apply_and_wrap(&mut self, records: Vec<Record>) -> Vec<Record> {
        records.iter().filter(|&record| self.apply(record.clone())).map(wrap).collect()
    }

    /// Appends what has been added. A batch that is refused is stored by the next checkpoint.
    pub(super) fn save(&mut self, log: &mut CommitLog, cx: &mut Context) {
        while let Some((batch, _)) = self.unsaved.front() {
            let appended =
                if batch.is_empty() { Ok(()) } else { log.wal_mut().append_records(batch) };
            let result: Result<(), ApiError> = match appended.map_err(log_errors::for_append_error)
            {
                Ok(()) => Ok(()),
                Err(Some(error)) => Err(error),
                Err(None) => return,
            };
            match (self.unsaved.pop_front().and_then(|(_, waiter)| waiter), result) {
                (Some((to, answer)), Ok(())) => log.answer_after_sync(to, answer, cx),
                (Some((to, _)), Err(error)) => cx.answer(to, Err(error)),
                (None, _) => {}
            }
        }
    }

    /// A checkpoint's records for the first definition after the id `after`, and that one's id.
    pub(super) fn checkpoint_records(&self, after: Option<u64>) -> Option<(Vec<Record>, u64)> {
        let from = after.map_or(Bound::Unbounded, |id| Bound::Excluded((id, Part::RateLimit)));
        let ((id, _), _) = self.records.range((from, Bound::Unbounded)).next()?;
        Some((self.group(*id).flat_map(|(_, records)| records).map(wrap).collect(), *id))
    }

    /// Each definition for a topic that starts empty: its topic, its records, and the one that ends it.
    fn all(&self) -> impl Iterator<Item = (Name, Vec<Record>, Record)> {
        self.records.values().filter_map(|records| match &records[0] {
            Record::TopicRateLimit(limit) => {
                let topic = Name::from_key(&limit.topic);
                Some((topic.clone(), records.clone(), rate_limit_record(&topic, None)))
            }
            Record::Group(group) => {
                let mut records = vec![Record::Group(record::Group { first: 1, ..group.clone() })];
                records.extend(self.group(group.id).skip(1).flat_map(|(_, it)| it).cloned());
                let end = Record::GroupRemoved(GroupRemoved { group: group.id });
                Some((Name::from_key(&group.topic), records, end))
            }
            _ => None,
        })
    }
}

fn wrap(record: &Record) -> Record {
    Record::MemoryRecord(MemoryRecord::of(record))
}

impl Store {
    /// Passes on the definitions that a log in memory has been given, with the answers that wait for them.
    pub(super) fn pass_on_definitions(&mut self, cx: &mut Context) {
        let logs = self.set.config.logs;
        while let Some((records, waiter)) = self.log.pop_definitions() {
            if self.set.broker.config.is_in_memory {
                waiter.into_iter().for_each(|(to, answer)| cx.answer(to, Ok(answer)));
                continue;
            }
            let with_owners = records.into_iter().flat_map(|record| {
                let owner = self.owner_record_for(&record);
                [record].into_iter().chain(owner)
            });
            let home = SetId::DEFAULT.log(usize::from(self.id().0) % logs, logs);
            cx.command(home, Command::StoreDefinitions(Box::new((with_owners.collect(), waiter))));
        }
    }

    /// A new member may have got its owner with another subscription, which can end before this one.
    fn owner_record_for(&self, record: &Record) -> Option<Record> {
        let Record::MemberJoined(member) = record else { return None };
        let client = Name::from_key(&member.client);
        Some(owner_record(&client, self.subscriptions.clients().get(&client)?.owner()?))
    }
}

/// Hands the stored definitions back to the logs of their topics. `stores` has the log of one index
/// from every set, in order. This blocks.
pub fn restore_definitions(stores: &mut [&mut Store], sets: &Sets) -> io::Result<()> {
    let mut by_set = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (topic, records, end) in stores[0].memory_definitions.all() {
        let (batches, ends) = by_set.entry(sets.set_of(&topic)).or_default();
        batches.push(records);
        ends.push(end);
    }
    for (set, (batches, ends)) in by_set {
        let store = stores.iter_mut().find(|it| it.set_id() == set).expect("every set is open");
        store.commit_blocking(&batches)?;
        // A topic that is on disk by now keeps its definitions itself.
        if !store.set.config.is_in_memory {
            let ends = stores[0].memory_definitions.apply_and_wrap(ends);
            stores[0].log.wal_mut().store_blocking(ends.chunks(1))?;
        }
    }
    Ok(())
}
