//! A compiled filter.
//!
//! Every operator works from left to right, so an expression is a first operand and a list of
//! operations on the value so far: `a * 2 > b OR c` is `a`, then `* 2`, `> b` and `OR c`. A long
//! chain is thus a long list, and only what the source nests makes the tree deep.

use super::function::Function;
use super::like::Like;
use super::value::{Fault, Kind, Value};

pub(super) struct Expr {
    pub(super) first: Operand,
    pub(super) operations: Vec<Operation>,
}

pub(super) enum Operand {
    Literal(Value<'static>),
    Attribute(String),
    Exists(String),
    Call(&'static Function, Vec<Expr>),
    /// Whether the expression is true without error. The dialects have no errors, only this.
    Holds(Box<Expr>),
}

pub(super) enum Operation {
    Not,
    Negate,
    Like(Box<Like>),
    In(Set),
    Binary(Operator, Expr),
}

#[derive(Clone, Copy)]
pub(super) enum Operator {
    And,
    Or,
    Xor,
    Equal,
    NotEqual,
    Compare(fn(&i32, &i32) -> bool),
    /// Wide enough that only a division by zero fails.
    Compute(fn(i64, i64) -> Option<i64>),
}

impl Expr {
    pub(super) fn literal(value: Value<'static>) -> Self {
        Operand::Literal(value).into()
    }

    pub(super) fn then(mut self, operation: Operation) -> Self {
        self.operations.push(operation);
        self
    }

    /// The operand, if there is nothing else.
    pub(super) fn as_operand(&self) -> Option<&Operand> {
        self.operations.is_empty().then_some(&self.first)
    }

    pub(super) fn as_literal(&self) -> Option<&Value<'static>> {
        if let Operand::Literal(value) = self.as_operand()? { Some(value) } else { None }
    }

    /// The type of the result. The specification takes a bare attribute for a boolean.
    pub(super) fn kind(&self) -> Kind {
        match (self.operations.last(), &self.first) {
            (Some(Operation::Negate | Operation::Binary(Operator::Compute(_), _)), _) => {
                Kind::Integer
            }
            (None, Operand::Literal(value)) => value.kind(),
            (None, Operand::Call(function, _)) => function.returns,
            _ => Kind::Boolean,
        }
    }
}

impl From<Operand> for Expr {
    fn from(first: Operand) -> Self {
        Self { first, operations: Vec::new() }
    }
}

/// The elements of an `IN`. They count as tried in order, each cast to the type of the value sought.
pub(super) struct Set {
    /// The leading literals in each type, sorted. A type's part ends at the first cast that fails.
    pub(super) literals: Vec<Value<'static>>,
    /// The types for which one does.
    uncastable: Vec<Kind>,
    /// The elements from the first that is no literal.
    pub(super) rest: Vec<Expr>,
}

impl Set {
    pub(super) fn new(mut elements: Vec<Expr>) -> Self {
        let rest = elements.split_off(elements.iter().map_while(Expr::as_literal).count());
        let (mut literals, mut uncastable) = (Vec::new(), Vec::new());
        for kind in Kind::ALL {
            let mut casts = elements.iter().filter_map(Expr::as_literal).map(|it| it.cast(kind));
            if casts.try_for_each(|cast| cast.map(|value| literals.push(value))).is_err() {
                uncastable.push(kind);
            }
        }
        literals.sort_unstable();
        literals.dedup();
        Self { literals, uncastable, rest }
    }

    pub(super) fn has_literal(&self, value: &Value<'_>) -> Result<bool, Fault> {
        let found = self.literals.binary_search(value).is_ok();
        if !found && self.uncastable.contains(&value.kind()) { Err(Fault::Cast) } else { Ok(found) }
    }
}

/// The name under which events hold an attribute, or what was expected instead.
pub(super) fn attribute_name(written: &str) -> Result<String, &'static str> {
    if written.is_empty() || !written.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        Err("an attribute name, which has only a-z and 0-9")
    } else if written.eq_ignore_ascii_case("data") {
        Err("an attribute name (filters cannot read an event's data)")
    } else {
        Ok(written.to_ascii_lowercase())
    }
}
