//! Gives events their offsets and appends them.

use millrace_wal::{DeadLetter, Event, StoredEvent};

use super::catalog::TopicId;
use super::dedup::Verdict;
use super::{AfterSync, Setback, Store};
use crate::message::Context;
use crate::{Answer, ApiError, Cursor, ErrorCode, EventBuf, Name, Receipt};

impl Store {
    pub(super) fn publish(
        &mut self,
        name: &Name,
        events: &[EventBuf],
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        self.check_log(cx)?;
        let corrections = self.log.corrections();
        let verdicts =
            self.dedup.as_mut().map(|dedup| dedup.judge(name, events, cx.now, corrections));
        let is_new = |index: usize| {
            verdicts.as_ref().is_none_or(|verdicts| matches!(verdicts[index], Verdict::New(_)))
        };
        let new = || events.iter().enumerate().filter(|(index, _)| is_new(*index));
        let count = new().count();
        // An event of the batch can be read only when the last has been appended.
        let (mut earlier, mut last) = (Vec::new(), None);
        if count > 0 {
            let topic = self.admit(name, new().map(|(_, event)| event), cx)?;
            self.catalog.spend_rate(topic, count);
            for (place, (_, event)) in new().enumerate() {
                earlier.extend(last.replace(self.append(
                    topic,
                    event,
                    None,
                    place + 1 < count,
                    cx,
                )));
            }
            self.check_log(cx)?;
            let stored = || earlier.iter().chain(&last);
            if let (Some(dedup), Some(verdicts)) = (&mut self.dedup, &verdicts) {
                dedup.remember(verdicts, stored(), self.log.corrections(), &cx.stats);
            }
            self.announce(topic, stored(), cx);
            cx.stats.published.add(count);
        }
        let cursor = match verdicts.as_ref().and_then(|verdicts| verdicts.last()) {
            Some(Verdict::Seen(cursor)) => Some(*cursor),
            Some(Verdict::SeenInBatch(place)) => earlier.get(*place).map(Cursor::after),
            _ => None,
        };
        let cursor =
            cursor.or_else(|| last.as_ref().map(Cursor::after)).expect("a publish has an event");
        let duplicates = events.len() - count;
        cx.stats.duplicates.add(duplicates);
        Ok(Answer::Accepted(Receipt { cursor, duplicates }))
    }

    fn check_log(&self, cx: &Context) -> Result<(), ApiError> {
        if self.log.failure().is_some() {
            cx.stats.publishes_failed.add(1);
            return Err(crate::log_errors::storage_failed());
        }
        Ok(())
    }

    /// Checks every limit and reserves room, after which only a failing disk can refuse the events.
    fn admit<'a>(
        &mut self,
        name: &Name,
        events: impl Iterator<Item = &'a EventBuf>,
        cx: &mut Context,
    ) -> Result<TopicId, Setback> {
        let (count, json_bytes, stored_bytes) =
            events.fold((0, 0, 0), |(count, json, stored), event| {
                (count + 1, json + event.json_len as u64, stored + stored_bytes_max(name, event))
            });
        let known = self.catalog.topics.get_index_of(name);
        match known {
            Some(topic) => {
                self.catalog.check_rate(topic, count, cx)?;
                self.check_backlogs(topic, json_bytes)
                    .inspect_err(|_| cx.stats.backlog_refusals.add(1))?
            }
            None => self.check_new_topic(name)?,
        }
        let reserved = self.log.reserve(stored_bytes).map_err(Setback::from);
        cx.stats.publishes_failed.add(matches!(reserved, Err(Setback::Refused(_))).into());
        reserved?;
        Ok(known.unwrap_or_else(|| self.catalog.topic(name.key())))
    }

    pub(super) fn check_new_topic(&self, name: &Name) -> Result<(), ApiError> {
        if !self.catalog.parents_for(name).is_empty() {
            self.check_room_for_subscriptions(1)?;
        }
        if self.broker.has_room_for_topic() {
            return Ok(());
        }
        let max = self.broker.config.topics_max;
        Err(ApiError::new(
            ErrorCode::TopicLimit,
            format!("the broker has millrace.topics.max topics, {max}"),
        ))
    }

    pub(super) fn check_backlogs(&self, topic: TopicId, more_bytes: u64) -> Result<(), ApiError> {
        let topic = &self.catalog.topics[topic];
        let mut groups = topic.awake_groups().map(|id| &self.catalog.groups[id].group);
        // An empty backlog takes anything, or a cap below one batch would refuse it for ever.
        let full = groups.find(|group| {
            let backlog = group.backlog_bytes(topic.extent);
            !group.limits.drop_oldest
                && backlog > 0
                && backlog + more_bytes > group.limits.backlog_bytes_max
        });
        let Some(group) = full else { return Ok(()) };
        let mut whose = match group.members().next() {
            Some((_, member)) if member.client == Name::forwarder() => {
                "forwarding to the backend".to_owned()
            }
            Some((_, member)) => format!("clientId {:?}", member.client),
            None => "no member".to_owned(),
        };
        if group.is_pool() {
            whose = format!("group {:?} (with {whose})", group.definition.name);
        }
        let (topic, cap) = (&group.topic, group.limits.backlog_bytes_max);
        let message =
            format!("the backlog of {whose} on topic {topic:?} is at its maxBacklogBytes, {cap}");
        Err(ApiError::new(ErrorCode::BacklogFull, message))
    }

    /// Appends one event into room that was reserved for it.
    pub(super) fn append(
        &mut self,
        topic: TopicId,
        draft: &EventBuf,
        letter: Option<DeadLetter>,
        continued: bool,
        cx: &Context,
    ) -> StoredEvent {
        self.catalog.rouse_for(topic, draft, &cx.stats);
        let (name, topic) =
            self.catalog.topics.get_index_mut(topic).expect("topics are never removed");
        let event = Event {
            offset: topic.extent.head.next().0,
            time_ms: cx.now.unix_ms.max(self.log.time_ms()),
            bytes_before: topic.extent.bytes,
            topic: name.key(),
            text: &draft.text,
            attributes: &draft.attributes,
            json_len: draft.json_len as u32,
            letter: letter.map(Box::new),
        };
        topic.extent.head = topic.extent.head.next();
        topic.extent.bytes += draft.json_len as u64;
        self.log.append_event(&event, continued)
    }

    /// Feeds get new events at once. Subscribers get them when a publisher would get its answer.
    pub(super) fn announce<'a>(
        &mut self,
        topic: TopicId,
        events: impl Iterator<Item = &'a StoredEvent> + Clone,
        cx: &mut Context,
    ) {
        // The append itself may have failed, and then the events would not even survive a kill.
        if self.log.failure().is_some() {
            return;
        }
        if !self.catalog.private_streams.contains(&topic) {
            events.clone().for_each(|event| self.cache.note(topic, event, event.mark().position));
            self.watchers.send(self.id, self.catalog.name_of(topic), events, cx);
        }
        let head = self.catalog.topics[topic].extent.head;
        if self.publishes_await_sync() {
            self.after_sync(AfterSync::Deliver(topic, head), cx);
        } else {
            self.catalog.make_deliverable(topic, head);
        }
    }
}

pub(super) fn stored_bytes_max(topic: &Name, event: &EventBuf) -> usize {
    Event::stored_bytes_max(topic.key().len(), event.text.len(), event.attributes.len())
}
