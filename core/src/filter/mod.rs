//! Filters on the attributes of events: CloudEvents SQL 1.0 and the Subscriptions API's dialects.
//!
//! Both compile to one [`Expr`]. The limits here bound the time, memory and stack that compiling
//! or evaluating one can take, whatever the filter and the event.

mod anchor;
mod dialect;
mod evaluate;
mod expr;
mod function;
mod like;
mod sql;
#[cfg(test)]
mod tests;
mod token;
mod value;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub(crate) use anchor::Anchor;
use expr::Expr;
use value::Value;

use crate::{Json, Parser, Refusal};

const SOURCE_BYTES_MAX: usize = 64 << 10;
/// How deep parentheses and dialects may nest, together.
const DEPTH_MAX: usize = 32;
/// The longest string that a function may return.
const TEXT_BYTES_MAX: usize = 256 << 10;
/// The steps of one evaluation. A step is about the work of reading one byte.
const STEPS_MAX: usize = 1 << 20;

/// A compiled condition on an event's attributes. Two are equal if they were written alike.
#[derive(Clone)]
pub struct Filter(Arc<Compiled>);

struct Compiled {
    source: String,
    condition: Expr,
}

impl Filter {
    /// A query parameter or a stored source: JSON if it starts with `{` or `[`, else SQL.
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        check_length(text)?;
        let source = text.trim();
        if !source.starts_with(['{', '[']) {
            return Ok(Self::new(source.to_owned(), sql::condition(text, "filter", 0)?));
        }
        let mut parser = Parser::default();
        let json = parser.parse(source.as_bytes()).map_err(|refusal| {
            let cause = token::typography(text).unwrap_or_default();
            Refusal::parameter(format!("filter is {refusal}{cause}"))
        })?;
        Self::from_json(json)
    }

    /// A member of a request: a string (as for [`parse`](Self::parse)), a dialect object, or a list.
    pub(crate) fn from_json(json: Json<'_>) -> Result<Self, Refusal> {
        if let Some(text) = json.as_str() {
            return Self::parse(&text);
        }
        let mut source = String::new();
        json.write_compact(&mut source);
        check_length(&source)?;
        Ok(Self::new(source, dialect::condition(json)?))
    }

    fn new(source: String, condition: Expr) -> Self {
        Self(Arc::new(Compiled { source, condition }))
    }

    /// Text from which `parse` makes an equal filter. It is stored in the log.
    pub(crate) fn source(&self) -> &str {
        &self.0.source
    }

    /// Whether it is true, without error, of the event whose attributes `attribute` looks up by
    /// their lower-case names.
    pub(crate) fn matches<'a>(
        &self,
        attribute: impl Fn(&str) -> Option<millrace_wal::Value<'a>>,
    ) -> bool {
        let attribute = |name: &str| attribute(name).map(Value::from);
        matches!(evaluate::evaluate(&self.0.condition, &attribute), (Value::Boolean(true), None))
    }

    /// For an index: no event matches unless one of these holds, and none is listed twice. `None`
    /// if the filter allows no index.
    pub(crate) fn anchors(&self) -> Option<Vec<Anchor>> {
        anchor::anchors(&self.0.condition)
    }
}

fn check_length(source: &str) -> Result<(), Refusal> {
    match source.len() {
        ..=SOURCE_BYTES_MAX => Ok(()),
        bytes => Err(Refusal::parameter(format!(
            "filter may have {SOURCE_BYTES_MAX} bytes, and has {bytes}"
        ))),
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Filter").field(&self.source()).finish()
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl Eq for Filter {}

impl Hash for Filter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.source().hash(state);
    }
}
