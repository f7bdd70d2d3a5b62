//! The receipt handle, which a broker needs to ack a popped message or to keep it invisible.
//!
//! It travels as eight words: the first offset of its pop, the pop's time, the invisible time, the
//! revive queue, the kind of topic, the broker, the queue, and the message's offset.

use super::{DecodeError, Message, Request, Response};

const RETRY_PREFIX: &str = "%RETRY%";
const INVALID: DecodeError = DecodeError("a popped message has no valid receipt");

/// Identifies one delivery of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceiptHandle {
    /// The first four words, which a renewal replaces.
    lease: String,
    /// 0 for the topic itself; 1 and 2 for the two forms of a retry topic's name.
    kind: u8,
    broker: String,
    /// In a retry topic, these two differ from those of the first delivery.
    queue: u32,
    offset: u64,
}

impl ReceiptHandle {
    /// Returns the handle of a message in the response to a pop by `group`.
    pub fn of(
        message: &Message,
        pop: &Response,
        broker: &str,
        group: &str,
    ) -> Result<Self, DecodeError> {
        if let Some(given) = message.property("POP_CK") {
            return Self::parse(given).ok_or(INVALID);
        }
        let in_group = message.topic.strip_prefix(format!("{RETRY_PREFIX}{group}").as_bytes());
        let kind = match in_group {
            Some([b'_', ..]) => 1,
            Some([b'+', ..]) => 2,
            _ => 0,
        };
        let Message { queue, offset, .. } = *message;
        let source = format!("{kind} {queue} ");
        let starts = pop.fields.get("startOffsetInfo").ok_or(INVALID)?;
        let start = starts.split(';').find_map(|it| it.strip_prefix(&source)?.parse().ok());
        let lease = lease(start.ok_or(INVALID)?, pop)?;
        Ok(Self { lease, kind, broker: broker.to_owned(), queue, offset })
    }

    fn parse(text: &str) -> Option<Self> {
        let words: Vec<_> = text.split(' ').collect();
        let [lease @ .., kind, broker, queue, offset] = words.first_chunk::<8>()?;
        Some(Self {
            lease: lease.join(" "),
            kind: kind.parse().ok()?,
            broker: (*broker).to_owned(),
            queue: queue.parse().ok()?,
            offset: offset.parse().ok()?,
        })
    }

    /// Whether the message has been popped before, and now comes from a retry topic.
    pub fn is_retry(&self) -> bool {
        self.kind != 0
    }

    /// Builds an ack or a renewal, addressed to the topic that really holds the message.
    pub fn request(&self, code: i32, group: &str, topic: &str) -> Request {
        let Self { lease, kind, broker, queue, offset } = self;
        let topic = match kind {
            0 => topic.to_owned(),
            1 => format!("{RETRY_PREFIX}{group}_{topic}"),
            _ => format!("{RETRY_PREFIX}{group}+{topic}"),
        };
        Request::new(code)
            .with("consumerGroup", group)
            .with("topic", topic)
            .with("queueId", queue)
            .with("offset", offset)
            .with("extraInfo", format!("{lease} {kind} {broker} {queue} {offset}"))
    }

    /// Updates the handle from the response to a renewal.
    pub fn renew(&mut self, response: &Response) -> Result<(), DecodeError> {
        self.lease = lease(self.offset, response)?;
        Ok(())
    }
}

fn lease(start: u64, response: &Response) -> Result<String, DecodeError> {
    let [time, invisible, revive] =
        ["popTime", "invisibleTime", "reviveQid"].map(|name| response.number(name));
    Ok(format!("{start} {} {} {}", time?, invisible?, revive?))
}
