//! A compiled filter.
//!
//! Every operator works from left to right, so an expression is a first operand and a list of
//! operations on the value so far: `a * 2 > b OR c` is `a`, then `* 2`, `> b` and `OR c`. A long
//! chain is thus a long list, and only what the source nests makes the tree deep.

use std::cmp::Ordering;

use super::arithmetic::Arithmetic;
use super::function::Function;
use super::like::Like;
use super::set::Set;
use super::value::{Kind, Value};

pub(super) struct Expr {
    pub(super) first: Operand,
    pub(super) operations: Vec<Operation>,
}

pub(super) enum Operand {
    Literal(Value<'static>),
    Attribute(String),
    Exists(String),
    Call(&'static Function, Vec<Expr>),
    /// The `exact`, `prefix` or `suffix` dialect, for which an absent attribute is a miss and not
    /// an error.
    Has(String, Box<Like>),
    /// The `sql` dialect: whether the expression is true without error.
    Holds(Box<Expr>),
}

pub(super) enum Operation {
    Not,
    Negate,
    Like(Box<Like>),
    In(Box<Set>),
    Binary(Operator, Expr),
}

#[derive(Clone, Copy)]
pub(super) enum Operator {
    And,
    Or,
    Xor,
    Equal,
    NotEqual,
    Compare(fn(Ordering) -> bool),
    Compute(Arithmetic),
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
                Kind::Number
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
