//! Moves topics into the sets of logs that the policy file now gives them. It runs before the shards
//! start, and blocks.
//!
//! A topic has the same index in every set, so a move concerns the logs of one index. Each that loses
//! or gains a topic is written again: its events in the order of their arrival, and then its state as
//! a checkpoint. The old logs are only read, so the caller can switch to the new ones all at once.

mod patterns;
mod state;

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use millrace_wal::record::Record;
use millrace_wal::{Corruption, DeadLetter, Disk, Successor};

pub use self::patterns::PatternGroups;
use self::state::State;
use super::Store;
use super::maintenance::CheckpointSource;
use crate::message::Write;
use crate::{LogId, Name, SetId, Sets};

/// Why topics cannot be moved.
#[derive(Debug, thiserror::Error)]
pub enum MoveError {
    /// Memory would lose what the disk has.
    #[error(
        "topic {0:?} has stored events or subscriptions, which storage = \"memory\" would lose; \
         start without that, delete the topic, and then set it again"
    )]
    IntoMemory(Name),
    /// Two logs have the topic, which no broker brings about.
    #[error("topic {0:?} is in two logs; the directory has files of another one")]
    InTwoLogs(Name),
    /// An event cannot be read.
    #[error("{0}; `millrace wal salvage` keeps what is whole")]
    Corrupt(#[from] Corruption),
    /// The new logs cannot be written.
    #[error("cannot write the new logs, which need as much room as the old ones: {0}")]
    Io(#[from] io::Error),
}

/// The topics that leave one log, each with the index of the store that it goes to.
type Departures = HashMap<Name, usize>;

impl Store {
    /// The set that the store's log is in.
    pub fn set_id(&self) -> SetId {
        SetId::of(self.id(), self.set.config.logs)
    }

    /// The ids of the store's topics are below this.
    pub(crate) fn topic_ids_end(&self) -> usize {
        self.topics.len()
    }

    pub(crate) fn topic_with_id(&self, id: usize) -> Option<&Name> {
        Some(self.topics.name(id)).filter(|name| !name.is_pattern() && !name.is_vacant())
    }

    pub(crate) fn waiting_writes(&self) -> impl Iterator<Item = &Write> {
        let long = self.long_append.iter().flat_map(|append| append.writes());
        self.writes.iter().chain(self.control.iter()).chain(long)
    }

    /// All the store's state, as a checkpoint would write it.
    fn checkpoint_records(&mut self) -> Vec<Record> {
        let Self { log, topics, subscriptions, feeds, mirrors, dedup, .. } = self;
        let (snapshots, dedup) = (feeds.snapshots(), &*dedup);
        let memory_definitions = &self.memory_definitions;
        let source = CheckpointSource {
            topics,
            subscriptions,
            snapshots,
            mirrors,
            dedup,
            publishers: &self.publishers,
            memory_definitions,
            wills: &self.wills,
        };
        source.read_all(log.wal().tail().position)
    }

    /// The store's topics that belong in another set, each with that set.
    pub fn misplaced_topics<'a>(
        &'a self,
        sets: &'a Sets,
    ) -> impl Iterator<Item = (&'a Name, SetId)> {
        let topics = self.topic_names().filter(|topic| !topic.is_pattern());
        topics.map(|topic| (topic, sets.set_of(topic))).filter(|(_, set)| *set != self.set_id())
    }

    /// Refuses to give up topics to sets in memory, unless they have nothing to lose.
    pub fn check_move(
        &self,
        sets: &Sets,
        is_in_memory: impl Fn(SetId) -> bool,
    ) -> Result<(), MoveError> {
        let mut leaving = HashMap::default();
        for (topic, _) in self.misplaced_topics(sets).filter(|(_, set)| is_in_memory(*set)) {
            let id = self.topics.find(topic.key()).expect("it was just listed");
            if self.has_own_groups(id) {
                return Err(MoveError::IntoMemory(topic.clone()));
            }
            leaving.insert(&**topic.key(), (topic, self.topics.deleted_through(id)));
        }
        for event in self.log.wal().stored_events().take_while(|_| !leaving.is_empty()) {
            let event = event?;
            if let Some((topic, _)) = leaving.get(event.topic()).filter(|it| event.offset() > it.1)
            {
                return Err(MoveError::IntoMemory((*topic).clone()));
            }
        }
        Ok(())
    }
}

/// Writes the successors of those `stores` that lose or gain a topic, to the empty disks that `stage`
/// returns. `stores` has the log of one index from every set, and must not be used afterwards.
pub fn move_topics(
    stores: &mut [Store],
    sets: &Sets,
    mut stage: impl FnMut(LogId) -> io::Result<Arc<dyn Disk>>,
    random: u32,
) -> Result<(), MoveError> {
    let departures = stores.iter().map(|store| departures(store, stores, sets));
    let departures = departures.collect::<Result<Vec<_>, _>>()?;
    let mut is_rewritten = Vec::from_iter(departures.iter().map(|topics| !topics.is_empty()));
    for to in departures.iter().flat_map(HashMap::values) {
        is_rewritten[*to] |= !stores[*to].set.config.is_in_memory;
    }
    let records = stores.iter_mut().zip(&is_rewritten).map(|(store, is_rewritten)| {
        if *is_rewritten { store.checkpoint_records() } else { Vec::new() }
    });
    let mut records = Vec::from_iter(records);
    for (index, records) in records.iter_mut().enumerate() {
        forget_reused_names(records, index, stores);
    }
    let mut state = State::new(records, &departures);

    let mut successors = Vec::new();
    for (index, store) in stores.iter().enumerate() {
        let gives =
            |from: &usize| *from == index || departures[*from].values().any(|it| *it == index);
        let predecessors = (0..stores.len()).filter(gives).map(|from| stores[from].log.wal());
        let (predecessors, config) = (Vec::from_iter(predecessors), store.set.log_config());
        let random = random.wrapping_add(store.id().0.into());
        let disk = is_rewritten[index].then(|| stage(store.id())).transpose()?;
        successors.push(disk.map(|disk| Successor::new(disk, config, random, &predecessors)));
    }
    copy_events(stores, &departures, &mut successors, &mut state)?;
    for (successor, records) in successors.into_iter().zip(state.into_records()) {
        successor.map(|successor| successor.finish(records)).transpose()?;
    }
    Ok(())
}

/// A name that was removed from one log may have been used again in another, with offsets of its own.
/// What the first remembers of it would then hide the new events.
fn forget_reused_names(records: &mut [Record], index: usize, stores: &[Store]) {
    let holder = |key: &str| stores.iter().position(|store| store.topics.find(key).is_some());
    for record in records {
        if let Record::RemovedTopics(removed) = record {
            removed.topics.retain(|it| holder(&it.topic).is_none_or(|holder| holder == index));
        }
    }
}

fn departures(store: &Store, stores: &[Store], sets: &Sets) -> Result<Departures, MoveError> {
    let departure = |(topic, set): (&Name, SetId)| {
        let holders = stores.iter().filter(|it| it.topics.find(topic.key()).is_some());
        if holders.count() > 1 {
            return Err(MoveError::InTwoLogs(topic.clone()));
        }
        let to = stores.iter().position(|it| it.set_id() == set);
        Ok((topic.clone(), to.expect("every set is open")))
    };
    store.misplaced_topics(sets).map(departure).collect()
}

/// Copies the events of the stores that have successors, oldest first.
fn copy_events(
    stores: &[Store],
    departures: &[Departures],
    successors: &mut [Option<Successor>],
    state: &mut State,
) -> Result<(), MoveError> {
    let rewritten = (0..stores.len()).filter(|from| successors[*from].is_some());
    let mut sources = Vec::from_iter(
        rewritten.map(|from| (from, stores[from].log.wal().stored_events().peekable())),
    );
    loop {
        let heads = sources.iter_mut().enumerate().filter_map(|(source, (_, events))| {
            Some((events.peek()?.as_ref().map_or(0, |event| event.arrival_ms()), source))
        });
        let Some((_, source)) = heads.min() else { return Ok(()) };
        let (from, events) = &mut sources[source];
        let (from, event) = (*from, events.next().expect("it was just peeked")?);
        let topics = &stores[from].topics;
        let is_present = topics
            .find(event.topic())
            .is_some_and(|id| event.offset() > topics.deleted_through(id));
        let to = departures[from].get(event.topic()).copied().unwrap_or(from);
        if let Some(successor) = successors[to].as_mut().filter(|_| is_present) {
            let regroup = |it: DeadLetter| DeadLetter { group: state.new_id(from, it.group), ..it };
            let copy = successor.copy(&event, event.view().dead_letter.map(regroup))?;
            state.on_copied(from, &event, &copy);
        }
    }
}
