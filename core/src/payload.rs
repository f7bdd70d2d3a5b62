//! Events as the messages of a multicast line, and the limits that keep each within a packet.

use foldhash::HashMap;
use millrace_protocol::mold::Payload;
use millrace_protocol::native::{AttributeListBuf, WholeEvent};

use crate::{ApiError, ErrorCode, EventRef, EventRefs, Name, Parser};

/// Turns events into messages, and keeps its buffers from one to the next.
#[derive(Default)]
pub struct PayloadWriter {
    parser: Parser,
    data: Vec<u8>,
    attributes: AttributeListBuf,
    whole: Vec<u8>,
}

impl PayloadWriter {
    /// The message for an event. It is never longer than the event's JSON.
    pub fn write<'a>(&'a mut self, payload: Payload, event: EventRef<'a>) -> &'a [u8] {
        let data = event.data(&mut self.parser, &mut self.data);
        if payload == Payload::Data {
            return data.bytes;
        }
        self.attributes.clear();
        event.attributes().for_each(|(name, value)| self.attributes.push(name, value));
        self.whole.clear();
        WholeEvent { attributes: self.attributes.as_list(), data }.write(&mut self.whole);
        &self.whole
    }
}

/// The largest message of one line.
#[derive(Clone, Debug)]
pub struct PayloadLimit {
    /// The line's topic.
    pub topic: Name,
    /// What it sends of each event.
    pub payload: Payload,
    /// How much of that fits a packet.
    pub bytes_max: usize,
}

/// The limits of all lines.
#[derive(Default)]
pub struct PayloadLimits {
    /// The key is a topic's name without its tenant.
    by_name: HashMap<Box<str>, Vec<PayloadLimit>>,
    writer: PayloadWriter,
}

impl PayloadLimits {
    pub(crate) fn new(limits: Vec<PayloadLimit>) -> Self {
        let mut all = Self::default();
        for limit in limits {
            all.by_name.entry(limit.topic.as_str().into()).or_default().push(limit);
        }
        all
    }

    /// Whether an event with about so many bytes of attributes and data may be too large for a topic of
    /// this name. One that may be should be published by itself, so that no other is refused with it.
    #[inline]
    pub fn may_refuse(&self, topic: &str, bytes: usize) -> bool {
        /// What the names of the attributes, and a `time`, add at most.
        const MARGIN_BYTES: usize = 128;
        let is_near = |limit: &PayloadLimit| bytes + MARGIN_BYTES > limit.bytes_max;
        !self.by_name.is_empty() && self.by_name.get(topic).is_some_and(|it| it.iter().any(is_near))
    }

    /// Refuses a batch with an event that would not fit a packet.
    #[inline]
    pub(crate) fn check(&mut self, topic: &Name, events: EventRefs<'_>) -> Result<(), ApiError> {
        if self.by_name.is_empty() {
            return Ok(());
        }
        let limits = self.by_name.get(topic.as_str()).into_iter().flatten();
        for &PayloadLimit { payload, bytes_max, .. } in limits.filter(|it| it.topic == *topic) {
            for event in events.clone().filter(|event| event.json_len > bytes_max) {
                let bytes = self.writer.write(payload, event).len();
                if bytes > bytes_max {
                    let part =
                        if payload == Payload::Data { "an event's data" } else { "an event" };
                    let message = format!(
                        "{part} has {bytes} bytes, and a packet of the multicast line of {topic:?} \
                         has room for {bytes_max}"
                    );
                    return Err(ApiError::new(ErrorCode::TooLarge, message));
                }
            }
        }
        Ok(())
    }
}
