//! The three types of CloudEvents SQL, the casts between them, and what can go wrong.

use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Value<'a> {
    Text(Cow<'a, str>),
    Integer(i32),
    Boolean(bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    Integer,
    Boolean,
}

/// An error in evaluation. All but the last are the specification's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Math,
    Cast,
    MissingAttribute,
    FunctionEvaluation,
    /// Too much work, or too long a string.
    Limit,
}

impl Kind {
    pub(super) const ALL: [Self; 3] = [Self::Text, Self::Integer, Self::Boolean];

    pub(super) fn zero(self) -> Value<'static> {
        match self {
            Self::Text => Value::Text("".into()),
            Self::Integer => Value::Integer(0),
            Self::Boolean => Value::Boolean(false),
        }
    }
}

impl<'a> Value<'a> {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Text(_) => Kind::Text,
            Self::Integer(_) => Kind::Integer,
            Self::Boolean(_) => Kind::Boolean,
        }
    }

    /// The bytes of a string; the other types cost nothing to read.
    pub(super) fn bytes(&self) -> usize {
        if let Self::Text(text) = self { text.len() } else { 0 }
    }

    pub(super) fn borrowed(&self) -> Value<'_> {
        if let Self::Text(text) = self { Value::Text(Cow::Borrowed(text)) } else { self.clone() }
    }

    /// As [`into_text`](Self::into_text), without allocating.
    pub(super) fn as_text<'b>(&'b self, digits: &'b mut itoa::Buffer) -> &'b str {
        match self {
            Self::Text(text) => text,
            Self::Integer(integer) => digits.format(*integer),
            Self::Boolean(true) => "true",
            Self::Boolean(false) => "false",
        }
    }

    pub(super) fn into_text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => text,
            other => other.as_text(&mut itoa::Buffer::new()).to_owned().into(),
        }
    }

    pub(super) fn to_integer(&self) -> Result<i32, Fault> {
        match *self {
            Self::Text(ref text) => text.parse().map_err(|_| Fault::Cast),
            Self::Integer(integer) => Ok(integer),
            Self::Boolean(boolean) => Ok(boolean.into()),
        }
    }

    pub(super) fn to_boolean(&self) -> Result<bool, Fault> {
        match self {
            Self::Text(text) if text.eq_ignore_ascii_case("true") => Ok(true),
            Self::Text(text) if text.eq_ignore_ascii_case("false") => Ok(false),
            Self::Text(_) => Err(Fault::Cast),
            Self::Integer(integer) => Ok(*integer != 0),
            Self::Boolean(boolean) => Ok(*boolean),
        }
    }

    pub(super) fn cast(&self, kind: Kind) -> Result<Self, Fault> {
        match kind {
            Kind::Text => Ok(Self::Text(self.clone().into_text())),
            Kind::Integer => self.to_integer().map(Self::Integer),
            Kind::Boolean => self.to_boolean().map(Self::Boolean),
        }
    }
}

impl<'a, 'event: 'a> From<millrace_wal::Value<'event>> for Value<'a> {
    fn from(value: millrace_wal::Value<'event>) -> Self {
        match value {
            millrace_wal::Value::Text(text) => Self::Text(text.into()),
            millrace_wal::Value::Integer(integer) => Self::Integer(integer),
            millrace_wal::Value::Boolean(boolean) => Self::Boolean(boolean),
        }
    }
}
