//! The wills that one log stores: events to be published when their publishers are gone.
//!
//! A will stays stored until all that it calls for has been published, so a crash can repeat it but not lose
//! it. The wills that a start finds have no connection. Each is published after the grace time, unless its
//! publisher has left it again by then.

mod publishing;
mod stale;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_wal::Log;
use millrace_wal::record::{self, Record, WillRemoved};
use rand_chacha::rand_core::RngCore;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use self::publishing::Publishing;
use super::write_queue::WriteError;
use super::{Store, merging};
use crate::message::{Context, ReturnTo, WillAction, WillChange, Write};
use crate::timers::Timers;
use crate::{
    Answer, ApiError, Broker, Caller, Charge, ErrorCode, EventBuf, LOOKUP_WORK, LogId, Name,
    Parser, Resource, Will, WillOwner,
};

/// The most wills that a connection may have for one topic.
const WILLS_MAX: usize = 1024;

/// What a will takes in the tables here, beside its event and its login.
const WILL_BYTES: usize = 800;

pub(crate) struct Wills {
    log: LogId,
    broker: Arc<Broker>,
    all: BTreeMap<u64, StoredWill>,
    /// The wills whose connections are open.
    by_owner: BTreeSet<(WillOwner, u64)>,
    by_publisher: BTreeSet<PublisherKey>,
    /// When each will that is due takes its next step.
    timers: Timers<u64>,
    has_begun_grace: bool,
}

/// A hash of the publisher, whether its connection is open, a hash of the event's `id`, and the will's id.
type PublisherKey = (u128, bool, u64, u64);

struct StoredWill {
    record: record::Will,
    topic: Name,
    /// A hash of the user, the topic, and the event's `source` and `subject`.
    publisher: u128,
    event_id: u64,
    state: State,
    charge: Charge,
}

enum State {
    Connected(WillOwner),
    /// It is from before the start.
    Recovered,
    Publishing(Publishing),
}

impl StoredWill {
    fn new(record: record::Will, state: State, broker: &Broker) -> Self {
        let (event, user) = (event_of(&record), record.user.as_deref());
        let source = event.text_attribute("source").unwrap_or_default();
        let publisher =
            [user.unwrap_or_default(), &record.topic, source, event.subject()].join("\0");
        let bytes = WILL_BYTES + record.event.len() + record.login.len();
        Self {
            topic: Name::from_key(&record.topic),
            publisher: xxh3_128(publisher.as_bytes()),
            event_id: xxh3_64(event.text_attribute("id").unwrap_or_default().as_bytes()),
            state,
            charge: broker
                .accounts
                .of(user.map(Name::from_key).as_ref())
                .charge(Resource::Memory, bytes as u64),
            record,
        }
    }

    /// Its place in the index of publishers. One that is being published can no longer be replaced.
    fn key(&self) -> Option<PublisherKey> {
        let is_connected = match self.state {
            State::Connected(_) => true,
            State::Recovered => false,
            State::Publishing(_) => return None,
        };
        Some((self.publisher, is_connected, self.event_id, self.record.id))
    }
}

fn event_of(record: &record::Will) -> EventBuf {
    EventBuf::extended(&mut Parser::default(), &record.event, &[]).0
}

impl Wills {
    pub(super) fn new(log: LogId, broker: &Arc<Broker>) -> Self {
        let (all, by_owner, by_publisher, timers) = Default::default();
        Self {
            log,
            broker: Arc::clone(broker),
            all,
            by_owner,
            by_publisher,
            timers,
            has_begun_grace: false,
        }
    }

    pub(super) fn replay(&mut self, record: record::Will) {
        self.insert(StoredWill::new(record, State::Recovered, &self.broker));
    }

    fn insert(&mut self, will: StoredWill) {
        if let State::Connected(owner) = will.state {
            self.by_owner.insert((owner, will.record.id));
        }
        self.by_publisher.extend(will.key());
        self.all.insert(will.record.id, will);
    }

    fn take(&mut self, id: u64) -> Option<StoredWill> {
        let will = self.all.remove(&id)?;
        if let State::Connected(owner) = will.state {
            self.by_owner.remove(&(owner, id));
        }
        will.key().inspect(|key| _ = self.by_publisher.remove(key));
        Some(will)
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.take(id);
    }

    /// A checkpoint's record for the first will from this id on, and where to go on.
    pub(super) fn checkpoint_record(&self, from: u64) -> Option<(Record, Option<u64>)> {
        let (id, will) = self.all.range(from..).next()?;
        Some((Record::Will(will.record.clone()), id.checked_add(1)))
    }

    fn of_owner(&self, owner: WillOwner, topic: &Name, cx: &Context) -> Vec<u64> {
        let ids = self.by_owner.range((owner, 0)..=(owner, u64::MAX)).map(|(_, id)| *id);
        ids.inspect(|_| cx.stats.charge(LOOKUP_WORK))
            .filter(|id| self.all[id].topic == *topic)
            .collect()
    }

    /// A will of this publisher, with this event if one is given.
    fn find(&self, publisher: u128, is_connected: bool, event_id: Option<u64>) -> Option<u64> {
        let [first, last] =
            [0, u64::MAX].map(|bound| (publisher, is_connected, event_id.unwrap_or(bound), bound));
        self.by_publisher.range(first..=last).next().map(|key| key.3)
    }

    pub(super) fn change(
        &mut self,
        change: &WillChange,
        wal: &mut Log,
        cx: &mut Context,
    ) -> Result<Answer, WriteError> {
        let topic = &change.topic;
        let count = match &change.action {
            WillAction::Leave(will, caller) => {
                self.leave(topic, will, caller, wal, cx).map(|()| 1)?
            }
            WillAction::Withdraw(owner) => {
                let ids = self.of_owner(*owner, topic, cx);
                self.append_removals(&ids, None, wal)?;
                ids.len()
            }
            WillAction::Publish(owner, caller) => {
                let ids = self.of_owner(*owner, topic, cx);
                ids.iter().for_each(|id| self.begin_publishing(*id, Some(caller.clone()), cx));
                ids.len()
            }
            WillAction::Find(publisher) => self.find(*publisher, true, None).iter().len(),
        };
        Ok(Answer::Count(count))
    }

    /// A will replaces that of its publisher on the same connection, one from before the start, and one with
    /// the same event. That last one's connection has broken, though the broker has not noticed yet.
    fn leave(
        &mut self,
        topic: &Name,
        will: &Will,
        caller: &Caller,
        wal: &mut Log,
        cx: &mut Context,
    ) -> Result<(), WriteError> {
        let record = record::Will {
            id: cx.rng.next_u64(),
            topic: topic.key().to_string(),
            user: caller.name().map(|user| user.key().to_string()),
            login: will.login.clone(),
            event: will.event.json().into_owned(),
            marks_stale: will.marks_stale,
        };
        cx.stats.charge(10 * LOOKUP_WORK + 2 * record.event.len());
        let new = StoredWill::new(record, State::Connected(will.owner), &self.broker);
        new.charge.account().check(Resource::Memory, 0)?;
        let own = self.of_owner(will.owner, topic, cx);
        let (publisher, event_id) = (new.publisher, Some(new.event_id));
        let replaced = (own.iter().copied().find(|id| self.all[id].publisher == publisher))
            .or_else(|| self.find(publisher, true, event_id))
            .or_else(|| self.find(publisher, false, event_id))
            .or_else(|| self.find(publisher, false, None));
        if own.iter().filter(|id| Some(**id) != replaced).count() >= WILLS_MAX {
            let message = format!("a connection may have {WILLS_MAX} wills for one topic");
            return Err(ApiError::new(ErrorCode::LimitReached, message).into());
        }
        wal.reserve(WILL_BYTES + new.record.event.len() + new.record.login.len())?;
        self.append_removals(replaced.as_slice(), Some(Record::Will(new.record.clone())), wal)?;
        self.insert(new);
        Ok(())
    }

    /// Removes wills, in one batch with another record.
    fn append_removals(
        &mut self,
        ids: &[u64],
        with: Option<Record>,
        wal: &mut Log,
    ) -> Result<(), WriteError> {
        let removals = ids.iter().map(|id| Record::WillRemoved(WillRemoved { id: *id }));
        let records = Vec::from_iter(removals.chain(with));
        if !records.is_empty() {
            wal.append_records(&records)?;
        }
        ids.iter().for_each(|id| self.remove(*id));
        Ok(())
    }
}

impl Store {
    /// Refuses a will that its topic would not take, and passes every other change on to the log that stores
    /// the topic's wills. They all come this way, and so stay in order with each other and with publishes.
    pub(super) fn pass_on_will(&mut self, change: Box<WillChange>, to: ReturnTo, cx: &mut Context) {
        if let WillAction::Leave(will, _) = &change.action
            && self.feeds.snapshots().cache().merges()
            && let Err(error) = merging::check_data(will.event.view())
        {
            return cx.answer(to, Err(error));
        }
        cx.write(cx.placement.log_of_wills(&change.topic), Write::StoreWill(change), to);
    }
}
