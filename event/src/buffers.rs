//! The memory that events are built in, and the ways to add one to it.
//!
//! From a valid event, only white space between tokens and `null` attributes are removed.

use millrace_protocol::{ApiError, ErrorCode};

use crate::builder::Builder;
use crate::member::Member;
use crate::validate::Checker;
use crate::{
    Attribute, Attributes, Data, Encoding, EventRef, Json, Parser, Value, batch, invalid, render,
    repair,
};

/// The parts of any number of events, one event after another.
#[derive(Clone, Debug, Default)]
pub(crate) struct Buffers {
    pub(crate) text: String,
    pub(crate) table: Vec<Attribute>,
    pub(crate) data: Vec<u8>,
}

/// A place between two events in their [`Buffers`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Boundary {
    text: u32,
    table: u32,
    data: u32,
}

/// What is known of an event beside its parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub(crate) json_len: u32,
    /// `None` for an event in JSON form.
    pub(crate) encoding: Option<Encoding>,
    pub(crate) is_repaired: bool,
}

impl Summary {
    pub(crate) fn of_json(json_len: usize) -> Self {
        Self { json_len: json_len as u32, encoding: None, is_repaired: false }
    }

    pub(crate) fn of_binary(json_len: usize, encoding: Encoding) -> Self {
        Self { encoding: Some(encoding), ..Self::of_json(json_len) }
    }
}

impl Buffers {
    #[inline]
    pub(crate) fn end(&self) -> Boundary {
        let [text, table, data] = [self.text.len(), self.table.len(), self.data.len()];
        Boundary { text: text as u32, table: table as u32, data: data as u32 }
    }

    pub(crate) fn truncate(&mut self, end: Boundary) {
        self.text.truncate(end.text as usize);
        self.table.truncate(end.table as usize);
        self.data.truncate(end.data as usize);
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        self.text.capacity() + self.table.capacity() * size_of::<Attribute>() + self.data.capacity()
    }

    /// The event between two boundaries, without any shared attributes.
    #[inline(always)]
    pub(crate) fn event(&self, start: Boundary, end: Boundary, summary: Summary) -> EventRef<'_> {
        let text = &self.text[start.text as usize..end.text as usize];
        let table = &self.table[start.table as usize..end.table as usize];
        let bytes = &self.data[start.data as usize..end.data as usize];
        EventRef {
            shared: Attributes::default(),
            own: Attributes { text, table },
            binary: summary.encoding.map(|encoding| Data { encoding, bytes }),
            json_len: summary.json_len as usize,
        }
    }

    /// Validates an event in the JSON format, of at most `bytes_max`, and adds it. An invalid event
    /// is repaired if its meaning is unambiguous.
    #[inline]
    pub(crate) fn push_json(
        &mut self,
        event: Json<'_>,
        bytes_max: usize,
    ) -> Result<Summary, ApiError> {
        self.push_valid(event, bytes_max)
            .or_else(|error| self.push_repaired(event, bytes_max, error))
    }

    #[cold]
    fn push_repaired(
        &mut self,
        event: Json<'_>,
        bytes_max: usize,
        error: ApiError,
    ) -> Result<Summary, ApiError> {
        if error.code != ErrorCode::InvalidEvent {
            return Err(error);
        }
        let json = repair::repair(event)?.ok_or(error)?;
        let summary = self.push_valid(Parser::default().parse_str(&json)?, bytes_max)?;
        Ok(Summary { is_repaired: true, ..summary })
    }

    fn push_valid(&mut self, event: Json<'_>, bytes_max: usize) -> Result<Summary, ApiError> {
        let start = self.end();
        self.write_valid(event, bytes_max).inspect_err(|_| self.truncate(start))
    }

    fn write_valid(&mut self, event: Json<'_>, bytes_max: usize) -> Result<Summary, ApiError> {
        let members = event.members().ok_or_else(|| invalid("an event must be a JSON object"))?;
        let is_unchanged = event.is_compact() && !members.clone().any(|(_, value)| value.is_null());
        let mut builder = Builder::new(self);
        if is_unchanged {
            builder.copy_whole(event);
        }
        let mut checker = Checker::default();
        for (key, value) in members {
            let member = Member::new(key, value);
            if checker.check(&member)? {
                builder.push(&member);
            }
        }
        let json_len = builder.finish();
        if json_len > bytes_max {
            return Err(batch::too_large(bytes_max));
        }
        checker.finish()?;
        Ok(Summary::of_json(json_len))
    }

    /// Adds a valid attribute to the event that begins at `start`, but not to any JSON.
    #[inline]
    pub(crate) fn push_attribute(&mut self, start: Boundary, name: &str, value: Value<'_>) {
        let name_at = self.text.len() - start.text as usize;
        let value_at = name_at + name.len();
        self.text.push_str(name);
        if let Value::Text(text) = value {
            self.text.push_str(text);
        }
        self.table.push(Attribute::new(name_at..value_at, value, value_at));
    }

    /// Whether the event that begins at `start` has an attribute of this name.
    pub(crate) fn has_name(&self, start: Boundary, name: &str) -> bool {
        self.event(start, self.end(), Summary::of_json(0)).attribute(name).is_some()
    }

    /// Validates and adds the data of a binary event. Returns what it adds to the event's JSON.
    #[inline]
    pub(crate) fn push_data(
        &mut self,
        data: Data<'_>,
        has_json_type: bool,
        parser: &mut Parser,
    ) -> Result<usize, ApiError> {
        let start = self.data.len();
        match (data.encoding, has_json_type) {
            (Encoding::None, _) => {}
            (Encoding::Json, true) => (parser.parse_data(data.bytes)?)
                .for_each_compact_piece(|piece| self.data.extend_from_slice(piece.as_bytes())),
            (Encoding::Json, false) => {
                return Err(invalid("the data is JSON, but datacontenttype says that it is not"));
            }
            (Encoding::Text, true) => {
                return Err(invalid("text data needs a datacontenttype, such as text/plain"));
            }
            (Encoding::Text, false) if simdutf8::basic::from_utf8(data.bytes).is_err() => {
                return Err(invalid("text data must be UTF-8"));
            }
            (Encoding::Text | Encoding::Bytes, _) => self.data.extend_from_slice(data.bytes),
        }
        Ok(render::data_len(Data { bytes: &self.data[start..], ..data }))
    }

    /// Adds a copy of an event, whose shared attributes become its own.
    pub(crate) fn push_copy(&mut self, event: EventRef<'_>) -> Summary {
        let start = self.end();
        let Some(data) = event.binary else {
            self.text.push_str(event.own.text);
            self.table.extend_from_slice(event.own.table);
            return Summary::of_json(event.json_len);
        };
        for (name, value) in event.shared.iter().chain(event.own.iter()) {
            self.push_attribute(start, name, value);
        }
        self.data.extend_from_slice(data.bytes);
        Summary::of_binary(event.json_len, data.encoding)
    }
}
