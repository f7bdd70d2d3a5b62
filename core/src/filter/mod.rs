//! Filters on the attributes of events: CloudEvents SQL 1.0 and the Subscriptions API's dialects.
//!
//! Both compile to one [`Expr`]. The limits here bound the time, memory and stack that compiling
//! or evaluating one can take, whatever the filter and the event.

mod anchor;
mod arithmetic;
mod dialect;
mod evaluate;
mod expr;
mod function;
mod like;
mod number;
mod set;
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
pub(crate) use value::Fault;
use value::Value;

use crate::{ApiError, Json, Parser, Stats};

const SOURCE_BYTES_MAX: usize = 64 << 10;
/// How deep parentheses and dialects may nest, together.
const DEPTH_MAX: usize = 32;
/// The longest string that a function may return.
const TEXT_BYTES_MAX: usize = 256 << 10;
/// The steps of one evaluation. A step is about the work of looking at one byte on its own.
const STEPS_MAX: usize = 1 << 20;

/// A compiled condition on an event's attributes. Two are equal if they were written alike.
#[derive(Clone)]
pub struct Filter(Arc<Compiled>);

struct Compiled {
    source: String,
    condition: Expr,
}

/// Where a filter's text comes from.
#[derive(Clone, Copy)]
enum Origin {
    /// A likely mistake, such as `a OR b AND c`, is refused.
    Request,
    /// It was accepted once, and its subscription must keep it, so only the grammar is checked.
    Stored,
}

impl Filter {
    /// A source from the log or from another node.
    pub fn parse(source: &str) -> Result<Self, ApiError> {
        Self::compile_text(source, Origin::Stored)
    }

    /// A parameter of a request: JSON if it starts with `{` or `[`, else SQL.
    pub fn from_text(text: &str) -> Result<Self, ApiError> {
        Self::compile_text(text, Origin::Request)
    }

    /// A member of a request: a string (as for [`from_text`](Self::from_text)), a dialect object,
    /// or a list.
    pub(crate) fn from_json(json: Json<'_>) -> Result<Self, ApiError> {
        match json.as_str() {
            Some(text) => Self::from_text(&text),
            None => Self::compile_dialect(json, Origin::Request),
        }
    }

    fn compile_text(text: &str, origin: Origin) -> Result<Self, ApiError> {
        check_length(text)?;
        let source = text.trim();
        if !source.starts_with(['{', '[']) {
            return Ok(Self::new(source.to_owned(), sql::condition(text, "filter", 0, origin)?));
        }
        let mut parser = Parser::default();
        let json = parser.parse(source.as_bytes()).map_err(|refusal| {
            let cause = token::typography(text).unwrap_or_default();
            ApiError::parameter(format!("filter is {refusal}{cause}"))
        })?;
        Self::compile_dialect(json, origin)
    }

    fn compile_dialect(json: Json<'_>, origin: Origin) -> Result<Self, ApiError> {
        let mut source = String::new();
        json.write_compact(&mut source);
        check_length(&source)?;
        Ok(Self::new(source, dialect::condition(json, origin)?))
    }

    fn new(source: String, condition: Expr) -> Self {
        Self(Arc::new(Compiled { source, condition }))
    }

    /// Text from which `parse` makes an equal filter. It is stored in the log.
    pub(crate) fn source(&self) -> &str {
        &self.0.source
    }

    /// Whether it is true of the event whose attributes `attribute` looks up by their lower-case
    /// names. An error is a miss for which something went wrong, also inside a dialect.
    pub(crate) fn evaluate<'a>(
        &self,
        attribute: impl Fn(&str) -> Option<millrace_wal::Value<'a>>,
    ) -> Result<bool, Fault> {
        evaluate::condition(&self.0.condition, &|name| attribute(name).map(Value::from))
    }

    /// As [`evaluate`](Self::evaluate), with an error as a miss that is counted.
    pub(crate) fn matches<'a>(
        &self,
        attribute: impl Fn(&str) -> Option<millrace_wal::Value<'a>>,
        stats: &Stats,
    ) -> bool {
        self.evaluate(attribute).inspect_err(|fault| count(*fault, stats)) == Ok(true)
    }

    /// For an index: no event matches unless one of these holds, and none is listed twice. `None`
    /// if the filter allows no index.
    pub(crate) fn anchors(&self) -> Option<Vec<Anchor>> {
        anchor::anchors(&self.0.condition)
    }
}

pub(crate) fn count(fault: Fault, stats: &Stats) {
    stats.filter_errors.add(1);
    stats.filter_missing_attributes.add((fault == Fault::MissingAttribute).into());
}

fn check_length(source: &str) -> Result<(), ApiError> {
    match source.len() {
        ..=SOURCE_BYTES_MAX => Ok(()),
        bytes => Err(ApiError::parameter(format!(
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
