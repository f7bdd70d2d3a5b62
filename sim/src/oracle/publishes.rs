//! Checks what is stored against what was published, and against the answer that the publisher got.

use std::collections::BTreeMap;
use std::fmt::Write;

use millrace_core::{ApiError, ErrorCode, Name, Offset, Receipt};
use millrace_wal::Event;

use super::clock::Clock;
use super::ids::PublishId;
use super::log_model::Effect;
use super::topic_model::{CreatedBy, Entry, TopicModel, integer};
use crate::coverage::{Case, Coverage};
use crate::network::ClientId;
use crate::plan::Plan;

/// The parts of an event that a publisher draws at random.
#[derive(Clone)]
pub(crate) struct EventSpec {
    pub(crate) id: u64,
    /// Empty if the event has no subject.
    pub(crate) subject: String,
    pub(crate) colour: &'static str,
    pub(crate) effect: Effect,
    pub(crate) key: Option<u8>,
    pub(crate) ttl_ms: Option<u64>,
    pub(crate) padding: usize,
}

#[derive(Default)]
pub(super) struct Publishes {
    all: Vec<Publish>,
    /// The newest stored publish of each client and topic.
    newest: BTreeMap<(usize, Name), PublishId>,
    /// For each event id, the offset of each copy and the publish that stored it. Some copies may
    /// have been lost in a crash.
    copies: BTreeMap<u64, Vec<(Offset, PublishId)>>,
}

struct Publish {
    client: ClientId,
    topic: Name,
    /// Each event's id and JSON.
    events: Vec<(u64, String)>,
    /// The index and offset of each event that was appended.
    stored: Vec<(usize, Offset)>,
    is_answered: bool,
    /// It has been sent again, with the same numbers.
    is_resent: bool,
}

/// The parts of the oracle that publishes are checked against.
pub(crate) struct PublishCheck<'a> {
    pub(super) publishes: &'a mut Publishes,
    pub(super) topic_model: &'a mut TopicModel,
    pub(super) plan: &'a Plan,
    pub(super) clock: &'a mut Clock,
    pub(super) coverage: &'a mut Coverage,
}

impl PublishCheck<'_> {
    /// Returns the JSON to send. Each event carries the id of its publish and its index in it.
    pub(crate) fn on_publish(
        &mut self,
        client: ClientId,
        topic: &Name,
        specs: &[EventSpec],
    ) -> (PublishId, Vec<String>) {
        let publish = self.publishes.all.len();
        let json = |(index, spec): (usize, &EventSpec)| {
            let EventSpec { id, subject, colour, effect, key, ttl_ms, padding } = spec;
            let mut json =
                format!(r#"{{"specversion":"1.0","source":"/sim","type":"t","colour":"{colour}""#);
            _ = write!(json, r#","id":"{id}","publish":{publish},"index":{index}"#);
            if !subject.is_empty() {
                _ = write!(json, r#","subject":"{subject}""#);
            }
            json += match effect {
                Effect::Replace => "",
                Effect::Keep => r#","emretain":false"#,
                Effect::Delete => r#","emdelete":true"#,
            };
            key.iter().for_each(|key| _ = write!(json, r#","partitionkey":{key}"#));
            ttl_ms.iter().for_each(|ms| _ = write!(json, r#","emttl":{ms}"#));
            let data = "x".repeat(*padding);
            json + r#","data":""# + &data + r#""}"#
        };
        let texts: Vec<_> = specs.iter().enumerate().map(json).collect();
        let events = specs.iter().map(|spec| spec.id).zip(texts.clone()).collect();
        let (topic, stored) = (topic.clone(), Vec::new());
        self.publishes.all.push(Publish {
            client,
            topic,
            events,
            stored,
            is_answered: false,
            is_resent: false,
        });
        (PublishId(publish), texts)
    }

    /// Returns the JSON of a publish that is sent again with the same numbers. Whatever of it is still
    /// in the log must not be stored a second time.
    pub(crate) fn on_resent(&mut self, id: PublishId) -> Vec<String> {
        let Publishes { all, newest, copies } = &mut *self.publishes;
        let publish = &mut all[id.0];
        let is_there = |offset| {
            self.topic_model
                .get(&publish.topic, offset)
                .is_some_and(|it| it.created_by == CreatedBy::Publish(id))
        };
        // The offset of a lost event may now go to another event of the same publish.
        for (index, offset) in publish.stored.extract_if(.., |(_, offset)| !is_there(*offset)) {
            let copies = copies.entry(publish.events[index].0).or_default();
            copies.retain(|copy| *copy != (offset, id));
        }
        publish.is_resent = true;
        newest.remove(&(publish.client.0, publish.topic.clone()));
        publish.events.iter().map(|(_, json)| json.clone()).collect()
    }

    pub(super) fn on_stored(&mut self, event: &Event<'_>, topic: &Name) -> CreatedBy {
        let number = |name| integer(event, name).expect("every event was published") as usize;
        let (id, index, offset) = (PublishId(number("publish")), number("index"), event.offset);
        let publish = &self.publishes.all[id.0];
        let (event_id, json) = &publish.events[index];
        assert_eq!((topic, &*event.json()), (&publish.topic, &**json), "{id:?} is stored altered");
        assert!(!publish.is_answered, "{id:?} is stored after its answer");
        if let Some((last_index, last)) = publish.stored.last() {
            assert!(*last_index < index && last.next() == offset, "{id:?} is stored in pieces");
        }
        if let Some(window_ms) = self.plan.config_of(topic).dedup_window_ms
            && let Some((first, entry)) = self.copies(topic, *event_id).last()
            && (self.plan.dedup_is_exact(topic) || entry.created_by == CreatedBy::Publish(id))
        {
            let is_forgotten = entry.unix_ms + window_ms < self.clock.unix_ms_max;
            assert!(is_forgotten, "event {offset} of {topic:?} is a duplicate of {first}");
        }

        let Publishes { all, newest, copies } = &mut *self.publishes;
        let publish = &mut all[id.0];
        let before = newest.insert((publish.client.0, topic.clone()), id);
        assert!(before <= Some(id), "{id:?} is stored after {before:?} of the same connection");
        copies.entry(publish.events[index].0).or_default().push((offset, id));
        publish.stored.push((index, offset));
        CreatedBy::Publish(id)
    }

    /// The stored events that have this id, oldest first.
    fn copies(&self, topic: &Name, id: u64) -> impl Iterator<Item = (Offset, &Entry)> {
        self.publishes.copies.get(&id).into_iter().flatten().filter_map(|(offset, publish)| {
            let entry = self.topic_model.get(topic, *offset)?;
            (entry.created_by == CreatedBy::Publish(*publish)).then_some((*offset, entry))
        })
    }

    pub(crate) fn on_accepted(&mut self, id: PublishId, receipt: Receipt) {
        self.publishes.all[id.0].is_answered = true;
        let Publish { topic, events, stored, is_resent, .. } = &self.publishes.all[id.0];
        if *is_resent && receipt.duplicates == events.len() && !stored.is_empty() {
            for (_, offset) in stored {
                self.topic_model.on_confirmed(topic, *offset, "accepted", self.clock.now.ms);
            }
            return self.coverage.record(Case::Resent);
        }
        assert_eq!(stored.len() + receipt.duplicates, events.len(), "{id:?} is stored in part");
        let (mut confirmed, mut cases) = (Vec::new(), vec![Case::Accepted]);
        cases.extend((events.len() > 1).then_some(Case::Batch));
        for (index, (event_id, _)) in events.iter().enumerate() {
            // A retry may have overtaken this answer, so a duplicate can be of any copy.
            let mut copies: Vec<_> = self.copies(topic, *event_id).collect();
            if let Some((_, offset)) = stored.iter().find(|(stored, _)| *stored == index) {
                copies.retain(|(copy, _)| copy == offset);
            } else {
                assert!(
                    self.plan.config_of(topic).dedup_window_ms.is_some(),
                    "{id:?} is deduplicated"
                );
                let is_old = copies.iter().all(|(_, entry)| entry.appended < self.clock.started);
                cases.push(if is_old { Case::DuplicateOfEarlierRun } else { Case::Duplicate });
            }
            if index + 1 == events.len() {
                copies.retain(|(copy, _)| *copy == receipt.offset());
            }
            let (offset, _) = copies.first().unwrap_or_else(|| {
                panic!("{id:?} is accepted as {receipt:?}, but its event {index} is not there")
            });
            confirmed.push(*offset);
        }
        let topic = topic.clone();
        confirmed.into_iter().for_each(|offset| {
            self.topic_model.on_confirmed(&topic, offset, "accepted", self.clock.now.ms)
        });
        cases.into_iter().for_each(|case| self.coverage.record(case));
    }

    pub(crate) fn on_refused(&mut self, id: PublishId, error: &ApiError) {
        let publish = &mut self.publishes.all[id.0];
        publish.is_answered = true;
        let is_unknown = error.code == ErrorCode::StorageFailed || publish.is_resent;
        assert!(is_unknown || publish.stored.is_empty(), "{id:?} is stored and refused: {error}");
    }
}
