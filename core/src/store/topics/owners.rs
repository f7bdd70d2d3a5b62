//! Counts each topic of one log, and its memory, against the user who made it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::{ApiError, Broker, Charge, Name, Resource};

/// About what a topic takes beside its name, in the catalog and in the tables of the caches.
const TOPIC_BYTES: u64 = 512;

/// What stays of that when the topic is removed, until another takes its id.
const VACANCY_BYTES: u64 = 256;

struct Holding {
    topics: Charge,
    memory: Charge,
}

/// A topic has no owner if there are no access rules, or if an operator or the broker made it.
pub(super) struct Owners {
    broker: Arc<Broker>,
    holdings: BTreeMap<Option<Name>, Holding>,
    /// Nobody owns a removed topic, so these count only towards the total.
    vacancies: Charge,
    /// This log's part of the broker's count of patterns.
    patterns: usize,
}

fn memory_bytes(topic: &Name) -> u64 {
    TOPIC_BYTES + topic.key().len() as u64
}

impl Owners {
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        let vacancies = broker.accounts.of(None).charge(Resource::Memory, 0);
        Self { broker: Arc::clone(broker), holdings: BTreeMap::new(), vacancies, patterns: 0 }
    }

    /// Topics without an owner may take every place, but together only one user's part of the memory.
    pub(super) fn check_room(&self, topic: &Name, user: Option<&Name>) -> Result<(), ApiError> {
        let account = self.broker.accounts.of(user);
        account.check(Resource::Topics, 1)?;
        let payer = if user.is_some() { &account } else { &self.broker.unowned };
        payer.check(Resource::Memory, memory_bytes(topic))
    }

    pub(super) fn add(&mut self, topic: &Name, user: Option<&Name>) {
        let Holding { topics, memory } = self.holdings.entry(user.cloned()).or_insert_with(|| {
            let account =
                user.map_or_else(|| self.broker.unowned.clone(), |_| self.broker.accounts.of(user));
            let [topics, memory] =
                [Resource::Topics, Resource::Memory].map(|it| account.charge(it, 0));
            Holding { topics, memory }
        });
        self.patterns += usize::from(topic.is_pattern());
        self.broker.patterns.fetch_add(topic.is_pattern().into(), Relaxed);
        topics.set(topics.amount() + 1);
        memory.set(memory.amount() + memory_bytes(topic));
        self.vacancies.set(self.vacancies.amount().saturating_sub(VACANCY_BYTES));
    }

    pub(super) fn remove(&mut self, topic: &Name, user: &Option<Name>) {
        let Holding { topics, memory } =
            self.holdings.get_mut(user).expect("each topic is counted");
        self.patterns -= usize::from(topic.is_pattern());
        self.broker.patterns.fetch_sub(topic.is_pattern().into(), Relaxed);
        topics.set(topics.amount() - 1);
        memory.set(memory.amount() - memory_bytes(topic));
        self.vacancies.set(self.vacancies.amount() + VACANCY_BYTES);
        if topics.amount() == 0 {
            self.holdings.remove(user);
        }
    }
}

/// A log is opened a second time after topics have moved.
impl Drop for Owners {
    fn drop(&mut self) {
        self.broker.patterns.fetch_sub(self.patterns, Relaxed);
    }
}
