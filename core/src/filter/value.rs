//! The types of CloudEvents SQL, the casts between them, and what can go wrong.

use std::borrow::Cow;

use super::number::Number;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Value<'a> {
    Text(Cow<'a, str>),
    Integer(i32),
    /// The text of a decimal, or of an integer beyond 32 bits. The specification has neither.
    Wide(Cow<'a, str>),
    Boolean(bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    Number,
    Boolean,
}

/// An error in evaluation. All but the last are the specification's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EvalError {
    /// A division by zero, or a number with too many digits for arithmetic.
    Math,
    /// A value cannot be cast to the number or the boolean that an operator needs.
    Cast,
    /// The event lacks an attribute that SQL reads.
    MissingAttribute,
    /// A position or a length is outside its string.
    FunctionEvaluation,
    /// Too much work, or too long a string.
    Limit,
}

impl<'a> Value<'a> {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Text(_) => Kind::Text,
            Self::Integer(_) | Self::Wide(_) => Kind::Number,
            Self::Boolean(_) => Kind::Boolean,
        }
    }

    pub(super) fn is_number(&self) -> bool {
        self.kind() == Kind::Number
    }

    /// The bytes of what is held as text; the other types cost nothing to read.
    pub(super) fn bytes(&self) -> usize {
        if let Self::Text(text) | Self::Wide(text) = self { text.len() } else { 0 }
    }

    pub(super) fn borrowed(&self) -> Value<'_> {
        match *self {
            Self::Text(ref text) => Value::Text(Cow::Borrowed(text)),
            Self::Wide(ref text) => Value::Wide(Cow::Borrowed(text)),
            Self::Integer(integer) => Value::Integer(integer),
            Self::Boolean(boolean) => Value::Boolean(boolean),
        }
    }

    /// Like [`into_text`](Self::into_text), without allocating.
    pub(super) fn as_text<'b>(&'b self, digits: &'b mut itoa::Buffer) -> &'b str {
        match self {
            Self::Text(text) | Self::Wide(text) => text,
            Self::Integer(integer) => digits.format(*integer),
            Self::Boolean(true) => "true",
            Self::Boolean(false) => "false",
        }
    }

    pub(super) fn into_text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) | Self::Wide(text) => text,
            other => other.as_text(&mut itoa::Buffer::new()).to_owned().into(),
        }
    }

    #[inline]
    pub(super) fn to_number(&self) -> Result<Number<'_>, EvalError> {
        match self {
            Self::Text(text) | Self::Wide(text) => Number::parse(text).ok_or(EvalError::Cast),
            Self::Integer(integer) => Ok(Number::Small(*integer)),
            Self::Boolean(boolean) => Ok(Number::Small((*boolean).into())),
        }
    }

    pub(super) fn to_boolean(&self) -> Result<bool, EvalError> {
        match self {
            Self::Text(text) if text.eq_ignore_ascii_case("true") => Ok(true),
            Self::Text(text) if text.eq_ignore_ascii_case("false") => Ok(false),
            Self::Text(_) => Err(EvalError::Cast),
            Self::Integer(integer) => Ok(*integer != 0),
            Self::Wide(_) => Ok(self.to_number()?.to_i32() != Some(0)),
            Self::Boolean(boolean) => Ok(*boolean),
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
