//! An event that has been received.

use millrace_protocol::native::{AttributeListBuf, Cursor, Decoded, Place, WholeEvent};
use millrace_protocol::{Data, Encoding, Value};

/// A CloudEvent that has been received, and where the broker has it. It borrows the client's buffer.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Decoded(&'a Decoded<'a>),
    Whole { topic: &'a str, event: WholeEvent<'a>, place: Place<'a> },
}

impl<'a> From<&'a Decoded<'a>> for Message<'a> {
    #[inline]
    fn from(decoded: &'a Decoded<'a>) -> Self {
        Self(Source::Decoded(decoded))
    }
}

impl<'a> From<WholeEvent<'a>> for Message<'a> {
    fn from(event: WholeEvent<'a>) -> Self {
        Self(Source::Whole { topic: "", event, place: Place::default() })
    }
}

impl<'a> Message<'a> {
    pub(crate) fn on_line(topic: &'a str, offset: u64, event: WholeEvent<'a>) -> Self {
        Self(Source::Whole { topic, event, place: Place { offset, ..Place::default() } })
    }

    /// Its topic. A reply has none, and gives an empty string.
    #[inline]
    pub fn topic(&self) -> &'a str {
        match self.0 {
            Source::Decoded(&Decoded { topic, .. }) | Source::Whole { topic, .. } => topic,
        }
    }

    /// Its `id`.
    #[inline]
    pub fn id(&self) -> &'a str {
        match self.0 {
            Source::Decoded(decoded) => decoded.id,
            Source::Whole { .. } => self.text_attribute("id").unwrap_or_default(),
        }
    }

    /// Its `subject`.
    #[inline]
    pub fn subject(&self) -> Option<&'a str> {
        match self.0 {
            Source::Decoded(decoded) => {
                decoded.subject.or_else(|| text_of(decoded.shared.get("subject")?))
            }
            Source::Whole { .. } => self.text_attribute("subject"),
        }
    }

    /// Its data.
    #[inline]
    pub fn data(&self) -> Data<'a> {
        match self.0 {
            Source::Decoded(decoded) => decoded.data,
            Source::Whole { event, .. } => event.data,
        }
    }

    /// Every attribute, with its name.
    pub fn attributes(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> + Clone + use<'a> {
        let (decoded, whole) = match self.0 {
            Source::Decoded(decoded) => (Some(decoded.attributes()), None),
            Source::Whole { event, .. } => (None, Some(event.attributes.iter())),
        };
        decoded.into_iter().flatten().chain(whole.into_iter().flatten())
    }

    /// The attribute of this name.
    pub fn attribute(&self, name: &str) -> Option<Value<'a>> {
        self.attributes().find_map(|(found, value)| (found == name).then_some(value))
    }

    /// The value of an attribute that is a string.
    pub fn text_attribute(&self, name: &str) -> Option<&'a str> {
        text_of(self.attribute(name)?)
    }

    /// If the event is a request, what to pass with the reply.
    pub fn correlation_id(&self) -> Option<&'a str> {
        self.text_attribute("emcorrelationid")
    }

    /// On a feed with `batches`, whether more events of its batch follow. A [`Live`](crate::FeedNotice::Live) also ends a batch.
    pub fn has_more(&self) -> bool {
        self.flag("emmore")
    }

    /// Whether its publisher has died since, so that its data may be out of date.
    pub fn is_stale(&self) -> bool {
        self.flag("emstale")
    }

    fn flag(&self, name: &str) -> bool {
        self.attribute(name).and_then(Value::to_bool) == Some(true)
    }

    #[inline]
    fn place(&self) -> Place<'a> {
        match self.0 {
            Source::Decoded(decoded) => decoded.place.unwrap_or_default(),
            Source::Whole { place, .. } => place,
        }
    }

    /// Its offset in its topic, or in [`Self::partition`].
    #[inline]
    pub fn offset(&self) -> u64 {
        self.place().offset
    }

    /// Its partition, if it has come from a backend.
    #[inline]
    pub fn partition(&self) -> Option<u32> {
        self.place().partition
    }

    /// For a delivery, which attempt it is, counted from 1.
    #[inline]
    pub fn attempt(&self) -> u32 {
        self.place().attempt
    }

    /// On a feed of one topic, the cursor that resumes after this event. Its text is what
    /// [`FeedOptions::after`](crate::FeedOptions::after) takes.
    #[inline]
    pub fn cursor(&self) -> Option<Cursor<'a>> {
        self.place().cursor
    }

    /// A copy that can be kept.
    pub fn to_owned(&self) -> OwnedMessage {
        let (Place { offset, partition, attempt, cursor }, data) = (self.place(), self.data());
        let (cursor, cursor_text) = match cursor {
            Some(Cursor::Bytes(bytes)) => (Some(Cursor::Bytes(bytes)), None),
            Some(Cursor::Text(text)) => (None, Some(text.into())),
            None => (None, None),
        };
        OwnedMessage {
            topic: self.topic().into(),
            attributes: self.attributes().collect(),
            encoding: data.encoding,
            data: data.bytes.into(),
            place: Place { offset, partition, attempt, cursor },
            cursor_text,
        }
    }
}

fn text_of(value: Value<'_>) -> Option<&str> {
    let Value::Text(text) = value else { return None };
    Some(text)
}

/// A [`Message`] that owns its memory.
#[derive(Clone, Debug)]
pub struct OwnedMessage {
    topic: Box<str>,
    attributes: AttributeListBuf,
    encoding: Encoding,
    data: Box<[u8]>,
    place: Place<'static>,
    cursor_text: Option<Box<str>>,
}

impl OwnedMessage {
    /// Borrows the message, to read its parts.
    pub fn view(&self) -> Message<'_> {
        let event = WholeEvent { attributes: self.attributes.as_list(), data: self.data() };
        let cursor = self.cursor_text.as_deref().map(Cursor::Text).or(self.place.cursor);
        Message(Source::Whole { topic: &self.topic, event, place: Place { cursor, ..self.place } })
    }

    /// Its data.
    pub fn data(&self) -> Data<'_> {
        Data { encoding: self.encoding, bytes: &self.data }
    }

    /// About how much memory it takes.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.topic.len() + self.attributes.as_list().bytes() + self.data.len()
    }
}
