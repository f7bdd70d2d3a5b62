//! Reads a topic's events by their offsets, for a caller that keeps no state in the store.

use millrace_wal::{Position, ReadRequest, StoredEvent};

use super::commit_log::{CommitLog, Reader};
use super::topics::TopicCatalog;
use crate::message::{Context, ReturnTo};
use crate::{Answer, ApiError, Cursor, LOOKUP_WORK, TopicPage, TopicRead, Topics};

pub(super) struct TopicReader<'a> {
    pub(super) log: &'a mut CommitLog,
    pub(super) topics: &'a TopicCatalog,
}

impl TopicReader<'_> {
    pub(super) fn read(&mut self, read: Box<TopicRead>, to: ReturnTo, cx: &mut Context) {
        let (head, deleted_through) =
            (self.topics.extent_of(&read.topic).head, self.topics.deleted_through_of(&read.topic));
        if read.events_max == 0 || read.from > head || read.from <= deleted_through {
            return self.on_read(*read, to, Ok(Vec::new()), cx);
        }
        let query = ReadRequest {
            topic: read.topic.key().clone(),
            from: read.from,
            not_before_ms: 0,
            hint: Position::default(),
            events_max: read.events_max,
            bytes_max: read.bytes_max,
        };
        if let Some((read, events)) =
            self.log.read(query, "by offset", read, |it| Reader::Topic(it, to))
        {
            self.on_read(*read, to, Ok(events), cx);
        }
    }

    pub(super) fn on_read(
        &self,
        TopicRead { topic, from, .. }: TopicRead,
        to: ReturnTo,
        found: Result<Vec<StoredEvent>, ApiError>,
        cx: &mut Context,
    ) {
        let page = found.map(|mut events| {
            cx.stats.charge(events.len() * LOOKUP_WORK);
            // Retention leaves holes between the events that it keeps.
            let is_next = |(event, index): &(&StoredEvent, u64)| {
                event.offset() == from + *index && !self.topics.is_event_deleted(event)
            };
            events.truncate(events.iter().zip(0..).take_while(is_next).count());
            let wal = self.log.wal();
            let head =
                Cursor::new(topic.key(), self.topics.feed_head(&Topics::from(topic.clone()), wal));
            Answer::TopicPage(Box::new(TopicPage { events, head, history: wal.history() }))
        });
        cx.answer(to, page);
    }
}
