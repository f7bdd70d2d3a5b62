//! Evaluates an expression on one event, and stops at the first error.
//!
//! No part of an expression runs twice, so work that is proportional to the source is bounded
//! already. Work that is proportional to the event is paid for out of a [`Budget`].

use std::borrow::Cow;

use super::STEPS_MAX;
use super::expr::{Expr, Operand, Operation, Operator, Set};
use super::value::{Fault, Kind, Value};

/// A look-up searches the event's table of attributes.
const LOOKUP_STEPS: usize = 64;

pub(super) type Outcome<'a> = Result<Value<'a>, Failure<'a>>;
type Lookup<'a> = &'a dyn Fn(&str) -> Option<Value<'a>>;

/// In CloudEvents SQL an error comes with a value: the zero of its type, unless one is given.
pub(super) struct Failure<'a>(pub(super) Fault, pub(super) Option<Value<'a>>);

impl From<Fault> for Failure<'_> {
    fn from(fault: Fault) -> Self {
        Self(fault, None)
    }
}

/// The steps that an evaluation has left.
pub(super) struct Budget(usize);

impl Budget {
    pub(super) fn spend(&mut self, steps: usize) -> Result<(), Fault> {
        self.0 = self.0.checked_sub(steps).ok_or(Fault::Limit)?;
        Ok(())
    }
}

pub(super) fn evaluate<'a>(expr: &'a Expr, attribute: Lookup<'a>) -> (Value<'a>, Option<Fault>) {
    match (Evaluator { attribute, budget: Budget(STEPS_MAX) }).outcome(expr) {
        Ok(value) => (value, None),
        Err(Failure(fault, value)) => (value.unwrap_or_else(|| expr.kind().zero()), Some(fault)),
    }
}

pub(super) struct Evaluator<'a> {
    attribute: Lookup<'a>,
    pub(super) budget: Budget,
}

impl<'a> Evaluator<'a> {
    /// Evaluates and casts, and pays for one pass over the result.
    pub(super) fn text(&mut self, expr: &'a Expr) -> Result<Cow<'a, str>, Fault> {
        let text = self.value(expr)?.into_text();
        self.budget.spend(text.len())?;
        Ok(text)
    }

    pub(super) fn integer(&mut self, expr: &'a Expr) -> Result<i32, Fault> {
        let value = self.value(expr)?;
        self.cast_to_integer(&value)
    }

    pub(super) fn boolean(&mut self, expr: &'a Expr) -> Result<bool, Fault> {
        self.value(expr)?.to_boolean()
    }

    fn value(&mut self, expr: &'a Expr) -> Result<Value<'a>, Fault> {
        self.outcome(expr).map_err(|Failure(fault, _)| fault)
    }

    fn outcome(&mut self, expr: &'a Expr) -> Outcome<'a> {
        let mut outcome = self.operand(&expr.first);
        for operation in &expr.operations {
            let value = outcome.map_err(|Failure(fault, _)| fault)?;
            outcome = self.apply(operation, &value);
        }
        outcome
    }

    fn operand(&mut self, operand: &'a Operand) -> Outcome<'a> {
        Ok(match operand {
            Operand::Literal(value) => value.borrowed(),
            Operand::Attribute(name) => self.look_up(name)?.ok_or(Fault::MissingAttribute)?,
            Operand::Exists(name) => Value::Boolean(self.look_up(name)?.is_some()),
            Operand::Call(function, arguments) => (function.body)(self, arguments)?,
            Operand::Holds(expr) => match self.value(expr) {
                // The answer is unknown, so a `not` must not turn it into a match.
                Err(Fault::Limit) => return Err(Fault::Limit.into()),
                result => Value::Boolean(matches!(result, Ok(Value::Boolean(true)))),
            },
        })
    }

    fn apply(&mut self, operation: &'a Operation, left: &Value<'a>) -> Outcome<'a> {
        Ok(Value::Boolean(match operation {
            // Elsewhere an integer casts to a boolean, but the test kit demands this of `NOT 10`.
            Operation::Not if left.kind() == Kind::Integer => {
                return Err(Failure(Fault::Cast, Some(Value::Boolean(true))));
            }
            Operation::Not => !left.to_boolean()?,
            Operation::Negate => {
                let negated = self.cast_to_integer(left)?.checked_neg();
                return Ok(Value::Integer(negated.ok_or(Fault::Math)?));
            }
            Operation::Like(like) => {
                like.matches(left.as_text(&mut itoa::Buffer::new()), &mut self.budget)?
            }
            Operation::In(set) => self.contains(set, left)?,
            Operation::Binary(operator, right) => return Ok(self.binary(left, *operator, right)?),
        }))
    }

    fn binary(
        &mut self,
        left: &Value<'a>,
        operator: Operator,
        right: &'a Expr,
    ) -> Result<Value<'a>, Fault> {
        Ok(Value::Boolean(match operator {
            Operator::And => left.to_boolean()? && self.boolean(right)?,
            Operator::Or => left.to_boolean()? || self.boolean(right)?,
            Operator::Xor => left.to_boolean()? ^ self.boolean(right)?,
            Operator::Equal | Operator::NotEqual => {
                let right = self.value(right)?;
                self.equals(left, &right)? == matches!(operator, Operator::Equal)
            }
            Operator::Compare(holds) => holds(&self.cast_to_integer(left)?, &self.integer(right)?),
            Operator::Compute(compute) => {
                let wide = compute(self.cast_to_integer(left)?.into(), self.integer(right)?.into());
                let result = wide.and_then(|wide| wide.try_into().ok());
                return result.map(Value::Integer).ok_or(Fault::Math);
            }
        }))
    }

    fn contains(&mut self, set: &'a Set, value: &Value<'a>) -> Result<bool, Fault> {
        if set.has_literal(value)? {
            return Ok(true);
        }
        for element in &set.rest {
            let element = self.value(element)?;
            if self.equals(&element, value)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Casts `value` to the type of `model`.
    fn equals(&mut self, value: &Value<'_>, model: &Value<'_>) -> Result<bool, Fault> {
        Ok(match model {
            Value::Text(text) => {
                self.budget.spend(value.bytes().min(text.len()))?;
                value.as_text(&mut itoa::Buffer::new()) == text
            }
            Value::Integer(integer) => self.cast_to_integer(value)? == *integer,
            Value::Boolean(boolean) => value.to_boolean()? == *boolean,
        })
    }

    /// A number may have any count of leading zeros.
    fn cast_to_integer(&mut self, value: &Value<'_>) -> Result<i32, Fault> {
        self.budget.spend(value.bytes())?;
        value.to_integer()
    }

    fn look_up(&mut self, name: &str) -> Result<Option<Value<'a>>, Fault> {
        self.budget.spend(LOOKUP_STEPS)?;
        Ok((self.attribute)(name))
    }
}
