//! The numbers of the events that each publisher has stored in this log, so that one which resends
//! after a lost connection or a crash of the broker stores nothing twice.
//!
//! A publisher counts its events across all topics, so one log sees runs of numbers with gaps between
//! them. With each batch it also gives its *floor*, below which it has had every answer. Only the runs
//! above the floor are kept, and their count is bounded by the publisher's credit.
//!
//! The numbers follow their events in the same batch of the log, so a crash keeps both or neither.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use millrace_event::Events;
use millrace_wal::record::{Published, Record, Span};

use crate::{
    Account, ApiError, Broker, Charge, ErrorCode, LOOKUP_WORK, Millis, Name, Resource, Stats,
};

use millrace_protocol::native::PUBLISHER_IDLE_MS;

type PublisherId = [u8; 16];

/// How many publishers one step looks at, to forget the idle ones.
const EXPIRY_STEP: usize = 256;

pub(crate) struct Publishers {
    broker: Arc<Broker>,
    /// Pays for the publishers that have no user, or have not published since the start.
    anonymous: Account,
    by_id: BTreeMap<PublisherId, Publisher>,
    /// Where the search for idle publishers goes on.
    expiring_from: Option<PublisherId>,
}

struct Publisher {
    floor: u64,
    /// In rising order, with a gap between any two.
    runs: VecDeque<Span>,
    /// The time of its last batch. If that was before the start, it is set when it is first needed.
    used_at: Option<Millis>,
    memory: Charge,
}

/// Where a checkpoint goes on: at this publisher, with the run that has this number.
pub(super) type PublishersCursor = (PublisherId, u64);

/// The record that is to follow a batch in the log, if its events are numbered.
pub(super) fn record_of(events: &Events) -> Option<Published> {
    let numbering = events.numbering()?;
    let numbers = Span { first: numbering.first, last: numbering.first + events.len() as u64 - 1 };
    Some(Published { publisher: numbering.publisher, numbers, floor: numbering.floor })
}

impl Publisher {
    const BYTES: usize = 2 * (size_of::<PublisherId>() + size_of::<Self>());

    /// The index of the first run that reaches `number`.
    fn reaching(&self, number: u64) -> usize {
        self.runs.partition_point(|run| run.last < number)
    }

    fn add(&mut self, Published { mut numbers, floor, .. }: Published) {
        self.floor = self.floor.max(floor);
        // A checkpoint repeats runs, so they may overlap.
        let at = self.reaching(numbers.first.saturating_sub(1));
        while let Some(&run) = self.runs.get(at)
            && run.first <= numbers.last.saturating_add(1)
        {
            numbers =
                Span { first: run.first.min(numbers.first), last: run.last.max(numbers.last) };
            self.runs.remove(at);
        }
        self.runs.insert(at, numbers);
        // The last run stays, so that a checkpoint has a record for the floor.
        self.runs.drain(..self.reaching(self.floor).min(self.runs.len() - 1));
        self.memory.set((Self::BYTES + self.runs.capacity() * size_of::<Span>()) as u64);
    }
}

impl Publishers {
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        let (anonymous, by_id, expiring_from) = (broker.accounts.of(None), BTreeMap::new(), None);
        Self { broker: Arc::clone(broker), anonymous, by_id, expiring_from }
    }

    /// Whether a batch has been stored before. If not, there is room to remember it.
    pub(super) fn is_resent(
        &self,
        batch: &Published,
        user: Option<&Name>,
    ) -> Result<bool, ApiError> {
        let Span { first, last } = batch.numbers;
        let Some(publisher) = self.by_id.get(&batch.publisher) else {
            return self
                .account_of(user)
                .check(Resource::Memory, Publisher::BYTES as u64)
                .map(|()| false);
        };
        match publisher.runs.get(publisher.reaching(first)).filter(|run| run.first <= last) {
            _ if last < publisher.floor => Ok(true),
            Some(run) if run.first <= first && last <= run.last => Ok(true),
            Some(_) => Err(ApiError::new(
                ErrorCode::Conflict,
                format!(
                    "only some of the events {first} to {last} are stored; resend a batch as it was"
                ),
            )),
            None if publisher.runs.len() < publisher.runs.capacity() => Ok(false),
            None => {
                let more = publisher.runs.len() * size_of::<Span>();
                publisher.memory.account().check(Resource::Memory, more as u64).map(|()| false)
            }
        }
    }

    fn account_of(&self, user: Option<&Name>) -> Account {
        user.map_or_else(|| self.anonymous.clone(), |_| self.broker.accounts.of(user))
    }

    /// Takes in a record that has just been appended.
    pub(super) fn on_appended(&mut self, record: Published, user: Option<&Name>, now: Millis) {
        let known =
            self.by_id.get_mut(&record.publisher).filter(|it| it.memory.account().user() == user);
        let publisher = match known {
            Some(publisher) => publisher,
            None => {
                let memory = self.account_of(user).charge(Resource::Memory, 0);
                let publisher = self.find_or_create(record.publisher);
                publisher.memory = memory;
                publisher
            }
        };
        publisher.used_at = Some(now);
        publisher.add(record);
    }

    pub(super) fn replay(&mut self, record: Published) {
        self.find_or_create(record.publisher).add(record);
    }

    fn find_or_create(&mut self, id: PublisherId) -> &mut Publisher {
        self.by_id.entry(id).or_insert_with(|| Publisher {
            floor: 0,
            runs: VecDeque::new(),
            used_at: None,
            memory: self.anonymous.charge(Resource::Memory, 0),
        })
    }

    /// Looks at the next few publishers, and forgets those that have been idle for too long.
    pub(super) fn expire(&mut self, now: Millis, stats: &Stats) {
        let mut rest = self.by_id.range_mut(self.expiring_from.unwrap_or_default()..);
        let mut idle = Vec::new();
        for (id, publisher) in rest.by_ref().take(EXPIRY_STEP) {
            stats.charge(LOOKUP_WORK);
            if publisher.used_at.get_or_insert(now).after(PUBLISHER_IDLE_MS) <= now {
                idle.push(*id);
            }
        }
        self.expiring_from = rest.next().map(|(id, _)| *id);
        idle.iter().for_each(|id| drop(self.by_id.remove(id)));
    }

    /// The next records of a checkpoint, and where it goes on after them.
    pub(super) fn checkpoint_slice(
        &self,
        (from, number): PublishersCursor,
        count: usize,
    ) -> (Vec<Record>, Option<PublishersCursor>) {
        let publishers = self.by_id.range(from..);
        let mut records = publishers.flat_map(|(&publisher, it)| {
            let first = if publisher == from { it.reaching(number) } else { 0 };
            it.runs.range(first..).map(move |&numbers| Published {
                publisher,
                numbers,
                floor: it.floor,
            })
        });
        let slice = records.by_ref().take(count).map(Record::Published).collect();
        (slice, records.next().map(|next| (next.publisher, next.numbers.first)))
    }
}
