//! Derives index keys from a filter: attribute values of which an event must have one to match. An
//! index can then skip the filter for all other events.

use super::expr::{Expr, Operand, Operation, Operator};
use super::like::Like;
use super::value::Value;

/// The attribute's value, as text (an integer in decimal, a boolean as `true` or `false`), equals
/// `text` or, with `is_prefix`, starts with it. A prefix is never empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct IndexKey {
    pub(crate) attribute: String,
    pub(crate) text: String,
    pub(crate) is_prefix: bool,
}

pub(super) fn index_keys(condition: &Expr) -> Option<Vec<IndexKey>> {
    let mut keys = KeySet::of(condition)?.keys;
    keys.sort_unstable();
    keys.dedup();
    Some(keys)
}

/// Index keys of which at least one holds whenever some expression is true.
struct KeySet {
    keys: Vec<IndexKey>,
    /// An estimate of how many events the widest key matches. It is used only for ranking.
    width: u8,
}

impl KeySet {
    fn of(expr: &Expr) -> Option<Self> {
        let (keys, rest) = match (&expr.first, &expr.operations[..]) {
            (Operand::Holds(inner), rest) => (Self::of(inner), rest),
            (Operand::Has(name, like), rest) => (Self::of_like(name, like), rest),
            (operand, [test, rest @ ..]) => (Self::of_test(operand, test), rest),
            (_, []) => return None,
        };
        rest.iter().fold(keys, |left, operation| match operation {
            Operation::Binary(Operator::And, right) => {
                let both = left.into_iter().chain(Self::of(right));
                both.min_by_key(|set| (set.width, set.keys.len()))
            }
            Operation::Binary(Operator::Or, right) => Some(left?.union(Self::of(right)?)),
            _ => None,
        })
    }

    fn of_test(left: &Operand, test: &Operation) -> Option<Self> {
        use Operand::{Attribute, Literal};
        match (left, test) {
            (Attribute(name), Operation::Like(like)) => Self::of_like(name, like),
            (Attribute(name), Operation::In(set)) => Self::new(name, set.members()?, false),
            // `n = 5` has no key: it is true of "5", "05", "5.0" and so on.
            (_, Operation::Binary(Operator::Equal, right)) => match (left, right.as_operand()?) {
                (Attribute(name), Literal(text @ Value::Text(_))) => {
                    Self::new(name, text_and_integer(text), false)
                }
                // The left side is cast to a boolean if the right side is one.
                (Literal(value), Attribute(name)) if !value.is_number() => {
                    let boolean = value.to_boolean().map(Value::Boolean);
                    Self::new(name, text_and_integer(value).chain(boolean), false)
                }
                _ => None,
            },
            // The left side alone has no key.
            (_, Operation::Binary(Operator::And, right)) => Self::of(right),
            _ => None,
        }
    }

    fn of_like(attribute: &str, like: &Like) -> Option<Self> {
        let head = Some(like.head()).filter(|head| !head.is_empty())?;
        Self::new(attribute, [Value::Text(head.into())], like.has_wildcard())
    }

    fn new<'a>(
        attribute: &str,
        values: impl IntoIterator<Item = Value<'a>>,
        is_prefix: bool,
    ) -> Option<Self> {
        // Each key has a copy of the name, so the name's length must be bounded.
        if attribute.len() > millrace_event::Attribute::NAME_BYTES_MAX {
            return None;
        }
        let (exact, prefix) = match attribute {
            "subject" | "id" => (0, 1),
            "type" | "source" => (3, 5),
            "specversion" | "datacontenttype" => (6, 7),
            _ => (2, 4),
        };
        let keys = values.into_iter().map(|value| IndexKey {
            attribute: attribute.to_owned(),
            text: value.into_text().into_owned(),
            is_prefix,
        });
        Some(Self { keys: keys.collect(), width: if is_prefix { prefix } else { exact } })
    }

    fn union(mut self, other: Self) -> Self {
        self.keys.extend(other.keys);
        Self { keys: self.keys, width: self.width.max(other.width) }
    }
}

/// Returns the literal, and also the integer that equals it, if there is one.
fn text_and_integer<'a>(literal: &'a Value<'_>) -> impl Iterator<Item = Value<'a>> {
    let integer = literal.to_number().ok().and_then(|number| number.to_i32());
    [literal.borrowed()].into_iter().chain(integer.map(Value::Integer))
}
