//! Filters on the attributes of events: CloudEvents SQL 1.0 and the Subscriptions API's dialects.
//!
//! Both compile to one [`Expr`]. The limits here bound the time, memory and stack that compiling
//! or evaluating one can take, whatever the filter and the event.

mod arithmetic;
mod dialect;
mod evaluate;
mod expr;
mod function;
mod index_key;
mod like;
mod memory;
mod number;
mod selection;
mod set;
mod sql;
#[cfg(test)]
mod tests;
mod token;
mod value;

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use expr::Expr;
use index_key::IndexKey;
use memory::Footprint;
pub use selection::Selection;
pub(crate) use selection::{FilterIndex, SelectionIndex};
use value::EvalError;
use value::Value;

use crate::{ApiError, Json, Parser, Stats};

const SOURCE_BYTES_MAX: usize = 64 << 10;
/// How deep parentheses and dialects may nest, together.
const DEPTH_MAX: usize = 32;
/// The longest string that a function may return.
const TEXT_BYTES_MAX: usize = 256 << 10;
/// The steps of one evaluation. A step is about the work of looking at one byte on its own.
const STEPS_MAX: usize = 1 << 20;

/// A filter with more keys is not indexed, since adding them all would take too long. A long list is
/// searched quickly anyway.
const INDEX_KEYS_MAX: usize = 2000;
/// A filter with more operands and operators counts as costly.
const CHEAP_OPERATIONS_MAX: usize = 64;

/// The work of compiling one byte of source, and of adding one key to an index or removing it.
const SOURCE_BYTE_WORK: usize = 25;
const INDEX_KEY_WORK: usize = 300;

/// A compiled condition on an event's attributes. Two filters are equal if their source texts are.
#[derive(Clone)]
pub struct Filter(Arc<Compiled>);

struct Compiled {
    source: String,
    condition: Expr,
    footprint: Footprint,
    is_indexed: bool,
    cost: FilterCost,
    /// The hash of the source, so that a table of filters can grow without reading them all.
    hash: u64,
}

/// What it takes to find out whether an event matches a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FilterCost {
    /// A few comparisons, and only for the events that an index finds.
    Indexed,
    /// A few comparisons for every event.
    Cheap,
    /// Work that depends on the event, and may be up to [`STEPS_MAX`].
    Costly,
}

/// How strictly a filter's text is checked.
#[derive(Clone, Copy)]
enum Strictness {
    /// For a request: a likely mistake, such as `a OR b AND c`, is refused.
    Strict,
    /// For a stored filter: only the grammar is checked, since its subscription must keep working.
    Lenient,
}

impl Filter {
    /// Compiles a filter from the log or from another instance.
    pub fn parse(source: &str) -> Result<Self, ApiError> {
        Self::compile_text(source, Strictness::Lenient)
    }

    /// Compiles a request parameter, which is JSON if it starts with `{` or `[`, and SQL otherwise.
    pub fn from_text(text: &str) -> Result<Self, ApiError> {
        Self::compile_text(text, Strictness::Strict)
    }

    /// Compiles a member of a JSON request: a string (as for [`from_text`](Self::from_text)), a
    /// dialect object, or a list.
    pub(crate) fn from_json(json: Json<'_>) -> Result<Self, ApiError> {
        match json.as_str() {
            Some(text) => Self::from_text(&text),
            None => Self::compile_dialect(json, Strictness::Strict),
        }
    }

    fn compile_text(text: &str, strictness: Strictness) -> Result<Self, ApiError> {
        check_length(text)?;
        let source = text.trim();
        if !source.starts_with(['{', '[']) {
            return Ok(Self::new(
                source.to_owned(),
                sql::condition(text, "filter", 0, strictness)?,
            ));
        }
        let mut parser = Parser::default();
        let json = parser.parse(source.as_bytes()).map_err(|error| {
            let cause = token::typography(text).unwrap_or_default();
            ApiError::parameter(format!("filter is {error}{cause}"))
        })?;
        Self::compile_dialect(json, strictness)
    }

    fn compile_dialect(json: Json<'_>, strictness: Strictness) -> Result<Self, ApiError> {
        let mut source = String::new();
        json.write_compact(&mut source);
        check_length(&source)?;
        Ok(Self::new(source, dialect::condition(json, strictness)?))
    }

    fn new(source: String, condition: Expr) -> Self {
        let mut footprint = Footprint::default();
        footprint.add_block(2 * size_of::<usize>() + size_of::<Compiled>());
        footprint.add_block(source.capacity());
        footprint.add_expr(&condition);
        let is_indexed =
            footprint.keys <= INDEX_KEYS_MAX && index_key::index_keys(&condition).is_some();
        if !is_indexed {
            (footprint.keys, footprint.key_bytes) = (0, 0);
        }
        let cost = if footprint.has_costly_part || footprint.operations > CHEAP_OPERATIONS_MAX {
            FilterCost::Costly
        } else if is_indexed {
            FilterCost::Indexed
        } else {
            FilterCost::Cheap
        };
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let hash = HASHER.hash_one(&source);
        Self(Arc::new(Compiled { source, condition, footprint, is_indexed, cost, hash }))
    }

    /// An estimate of the memory that the compiled filter takes, with its keys in one index.
    pub fn memory_bytes(&self) -> usize {
        self.0.footprint.bytes + self.0.footprint.key_bytes
    }

    pub(crate) fn cost(&self) -> FilterCost {
        self.0.cost
    }

    /// The work that compiling the filter took.
    pub fn compile_work(&self) -> usize {
        self.0.source.len() * SOURCE_BYTE_WORK
    }

    /// The work of adding the filter to an index, or of removing it.
    pub fn index_work(&self) -> usize {
        self.0.footprint.keys * INDEX_KEY_WORK
    }

    /// The text from which `parse` makes an equal filter. It is stored in the log.
    pub(crate) fn source(&self) -> &str {
        &self.0.source
    }

    /// Whether the filter matches an event. `attribute` looks up the event's attributes by their
    /// lower-case names. An error is a miss during which some part of the filter failed, even
    /// inside a dialect.
    #[cfg(test)]
    pub(crate) fn evaluate<'a>(
        &self,
        attribute: impl Fn(&str) -> Option<millrace_wal::Value<'a>>,
    ) -> Result<bool, EvalError> {
        evaluate::condition(&self.0.condition, &|name| attribute(name).map(Value::from)).0
    }

    /// Whether the filter matches an event. It charges the work, and counts an error as a miss.
    pub(crate) fn matches<'a>(
        &self,
        attribute: impl Fn(&str) -> Option<millrace_wal::Value<'a>>,
        stats: &Stats,
    ) -> bool {
        let (result, work) =
            evaluate::condition(&self.0.condition, &|name| attribute(name).map(Value::from));
        stats.charge(work);
        result.inspect_err(|error| count(*error, stats)) == Ok(true)
    }

    /// The distinct keys of which an event must have one to match, or `None` if the filter cannot
    /// be indexed.
    pub(crate) fn index_keys(&self) -> Option<Vec<IndexKey>> {
        self.0.is_indexed.then(|| index_key::index_keys(&self.0.condition))?
    }
}

pub(crate) fn count(error: EvalError, stats: &Stats) {
    stats.filter_errors.add(1);
    stats.filter_missing_attributes.add((error == EvalError::MissingAttribute).into());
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
        self.0.hash.hash(state);
    }
}
