//! An event to publish.

use std::time::SystemTime;

use millrace_protocol::native::{AttributeList, AttributeListBuf, Time};
use millrace_protocol::{Data, Value};

/// The attributes that many events have in common. A connection sends them once.
#[derive(Clone, Debug)]
pub struct Template(AttributeListBuf);

impl Template {
    /// For events with this `source` and `type`.
    pub fn new(source: &str, r#type: &str) -> Self {
        let required = [("specversion", "1.0"), ("source", source), ("type", r#type)];
        Self(required.into_iter().map(|(name, text)| (name, Value::Text(text))).collect())
    }

    /// Adds a `datacontenttype`, which [`Data::text`] needs.
    #[must_use]
    pub fn content_type(self, content_type: &str) -> Self {
        self.attribute("datacontenttype", Value::Text(content_type))
    }

    /// Adds any other attribute.
    #[must_use]
    pub fn attribute(mut self, name: &str, value: Value<'_>) -> Self {
        self.0.push(name, value);
        self
    }

    /// An event with these attributes, and an `id` that no other event has.
    #[inline]
    pub fn event<'a>(&'a self, data: Data<'a>) -> Event<'a> {
        let (id, subject, time, own) = Default::default();
        Event { shared: self.0.as_list(), id, subject, time, own, data }
    }
}

/// A CloudEvent to publish. It borrows all its parts, and is made by [`Template::event`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Event<'a> {
    pub(crate) shared: AttributeList<'a>,
    pub(crate) id: Option<&'a str>,
    pub(crate) subject: Option<&'a str>,
    pub(crate) time: Option<Time>,
    pub(crate) own: AttributeList<'a>,
    pub(crate) data: Data<'a>,
}

impl<'a> Event<'a> {
    /// Gives the event an `id` of the caller's choice. One like `order-17` takes the least room.
    #[inline]
    pub fn id(self, id: &'a str) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Sets the `subject`, which is the event's key within its topic.
    #[inline]
    pub fn subject(self, subject: &'a str) -> Self {
        Self { subject: Some(subject), ..self }
    }

    /// Sets the `time`, to the nanosecond. Times before 1970 and after 2554 are cut to those years.
    #[inline]
    pub fn time(self, time: SystemTime) -> Self {
        let nanos = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        Self { time: Some(Time { ticks: nanos.try_into().unwrap_or(u64::MAX), digits: 9 }), ..self }
    }

    /// Sets the attributes that differ from event to event, beside `id`, `subject` and `time`.
    #[inline]
    pub fn attributes(self, attributes: &'a AttributeListBuf) -> Self {
        Self { own: attributes.as_list(), ..self }
    }
}
