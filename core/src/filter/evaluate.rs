//! Evaluates an expression on one event, and stops at the first error.
//!
//! No part of an expression runs twice, so work that is proportional to the source is bounded
//! already. Work that is proportional to the event is paid for out of a [`Budget`].

use std::borrow::Cow;

use super::expr::{Expr, Operand, Operation, Operator};
use super::number::Number;
use super::set::Set;
use super::value::{EvalError, Kind, Value};
use super::{STEPS_MAX, arithmetic};

/// The cost of one search of the event's attribute table.
const LOOKUP_STEPS: usize = 64;
/// The bytes that vector instructions copy, compare or search in one step.
const BULK_BYTES: usize = 16;

/// The work of one operand, operator or comparison, beside the steps that it spends.
const OPERATION_WORK: usize = 8;

pub(super) type Outcome<'a> = Result<Value<'a>, ErrorWithValue<'a>>;
type Lookup<'a> = &'a dyn Fn(&str) -> Option<Value<'a>>;

/// In CloudEvents SQL an error comes with a value, which is the zero of its type unless one is
/// given. Only the conformance tests read that value.
pub(super) struct ErrorWithValue<'a>(
    pub(super) EvalError,
    #[cfg_attr(not(test), expect(dead_code))] pub(super) Option<Value<'a>>,
);

impl From<EvalError> for ErrorWithValue<'_> {
    fn from(error: EvalError) -> Self {
        Self(error, None)
    }
}

/// The steps that an evaluation has left.
pub(super) struct Budget(usize);

impl Budget {
    pub(super) fn spend(&mut self, steps: usize) -> Result<(), EvalError> {
        self.0 = self.0.checked_sub(steps).ok_or(EvalError::Limit)?;
        Ok(())
    }

    /// Charges for a pass that handles many bytes at a time.
    pub(super) fn spend_bulk(&mut self, bytes: usize) -> Result<(), EvalError> {
        self.spend(bytes / BULK_BYTES)
    }
}

/// Whether the event matches, and how much work that took. A miss is returned as an error if any part
/// of the evaluation failed.
pub(super) fn condition<'a>(
    expr: &'a Expr,
    attribute: Lookup<'a>,
) -> (Result<bool, EvalError>, usize) {
    let mut evaluator = Evaluator::new(attribute);
    let result = match (evaluator.condition(expr), evaluator.caught) {
        (Ok(false), Some(error)) => Err(error),
        (result, _) => result,
    };
    let steps_left = if result == Err(EvalError::Limit) { 0 } else { evaluator.budget.0 };
    (result, STEPS_MAX - steps_left + evaluator.operations * OPERATION_WORK)
}

pub(super) struct Evaluator<'a> {
    attribute: Lookup<'a>,
    pub(super) budget: Budget,
    /// An error that the `sql` dialect turned into false. Any other outranks a missing attribute.
    caught: Option<EvalError>,
    /// The source bounds these, so they count as work but not against the budget.
    operations: usize,
}

impl<'a> Evaluator<'a> {
    pub(super) fn new(attribute: Lookup<'a>) -> Self {
        Self { attribute, budget: Budget(STEPS_MAX), caught: None, operations: 0 }
    }

    /// Evaluates to text, and charges for one bulk pass over the result.
    pub(super) fn text(&mut self, expr: &'a Expr) -> Result<Cow<'a, str>, EvalError> {
        let text = self.value(expr)?.into_text();
        self.budget.spend_bulk(text.len())?;
        Ok(text)
    }

    /// Evaluates a position or a length.
    pub(super) fn integer(&mut self, expr: &'a Expr) -> Result<i32, EvalError> {
        let value = self.value(expr)?;
        self.number(&value)?.to_i32().ok_or(EvalError::Cast)
    }

    /// Casts to a number, and charges for reading the digits.
    #[inline]
    pub(super) fn number<'v>(&mut self, value: &'v Value<'_>) -> Result<Number<'v>, EvalError> {
        self.budget.spend(value.bytes())?;
        value.to_number()
    }

    pub(super) fn boolean(&mut self, expr: &'a Expr) -> Result<bool, EvalError> {
        self.value(expr)?.to_boolean()
    }

    /// A bare attribute may be the string "true", since HTTP's binary mode carries only strings.
    fn condition(&mut self, expr: &'a Expr) -> Result<bool, EvalError> {
        let value = self.value(expr)?;
        if value.is_number() { Err(EvalError::Cast) } else { value.to_boolean() }
    }

    pub(super) fn value(&mut self, expr: &'a Expr) -> Result<Value<'a>, EvalError> {
        self.outcome(expr).map_err(|ErrorWithValue(error, _)| error)
    }

    pub(super) fn outcome(&mut self, expr: &'a Expr) -> Outcome<'a> {
        self.operations += 1 + expr.operations.len();
        let mut outcome = self.operand(&expr.first);
        for operation in &expr.operations {
            let value = outcome.map_err(|ErrorWithValue(error, _)| error)?;
            outcome = self.apply(operation, &value);
        }
        outcome
    }

    fn operand(&mut self, operand: &'a Operand) -> Outcome<'a> {
        Ok(match operand {
            Operand::Literal(value) => value.borrowed(),
            Operand::Attribute(name) => self.look_up(name)?.ok_or(EvalError::MissingAttribute)?,
            Operand::Exists(name) => Value::Boolean(self.look_up(name)?.is_some()),
            Operand::Call(function, arguments) => (function.body)(self, arguments)?,
            Operand::Has(name, like) => Value::Boolean(match self.look_up(name)? {
                Some(it) => like.matches(it.as_text(&mut itoa::Buffer::new()), &mut self.budget)?,
                None => false,
            }),
            Operand::Holds(expr) => Value::Boolean(match self.condition(expr) {
                Ok(holds) => holds,
                // The answer is unknown, so a `not` must not turn it into a match.
                Err(EvalError::Limit) => return Err(EvalError::Limit.into()),
                Err(error) => {
                    if matches!(self.caught, None | Some(EvalError::MissingAttribute)) {
                        self.caught = Some(error);
                    }
                    false
                }
            }),
        })
    }

    fn apply(&mut self, operation: &'a Operation, left: &Value<'a>) -> Outcome<'a> {
        Ok(Value::Boolean(match operation {
            // Elsewhere an integer casts to a boolean, but the test kit demands this of `NOT 10`.
            Operation::Not if left.kind() == Kind::Number => {
                return Err(ErrorWithValue(EvalError::Cast, Some(Value::Boolean(true))));
            }
            Operation::Not => !left.to_boolean()?,
            Operation::Negate => return Ok(arithmetic::negate(self.number(left)?)),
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
    ) -> Result<Value<'a>, EvalError> {
        // The left side may decide, and the right side must then not be evaluated.
        let decisive = matches!(operator, Operator::Or);
        if matches!(operator, Operator::And | Operator::Or) && left.to_boolean()? == decisive {
            return Ok(Value::Boolean(decisive));
        }
        let right = self.value(right)?;
        self.combine(left, operator, &right)
    }

    /// This is separate from [`binary`](Self::binary), which recurses and so needs a small stack
    /// frame.
    fn combine(
        &mut self,
        left: &Value<'_>,
        operator: Operator,
        right: &Value<'_>,
    ) -> Result<Value<'a>, EvalError> {
        Ok(Value::Boolean(match operator {
            Operator::And | Operator::Or => right.to_boolean()?,
            Operator::Xor => left.to_boolean()? ^ right.to_boolean()?,
            Operator::Equal => self.equals(left, right)?,
            Operator::NotEqual => !self.equals(left, right)?,
            Operator::Compare(holds) => holds(self.number(left)?.compare(self.number(right)?)),
            Operator::Compute(arithmetic) => {
                return arithmetic.apply(self.number(left)?, self.number(right)?, &mut self.budget);
            }
        }))
    }

    fn contains(&mut self, set: &'a Set, value: &Value<'a>) -> Result<bool, EvalError> {
        self.operations += set.search_depth();
        if set.has_literal(value, &mut self.budget)? {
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

    /// Casts `value` to the type of `model`, except that a number is never compared by its spelling.
    fn equals(&mut self, value: &Value<'_>, model: &Value<'_>) -> Result<bool, EvalError> {
        Ok(match model {
            Value::Text(text) if value.is_number() => {
                self.budget.spend(text.len())?;
                let number = self.number(value)?;
                Number::parse(text).is_some_and(|model| number.compare(model).is_eq())
            }
            Value::Text(text) => {
                self.budget.spend_bulk(value.bytes().min(text.len()))?;
                value.as_text(&mut itoa::Buffer::new()) == text
            }
            Value::Integer(_) | Value::Wide(_) => {
                self.number(value)?.compare(self.number(model)?).is_eq()
            }
            Value::Boolean(boolean) => value.to_boolean()? == *boolean,
        })
    }

    fn look_up(&mut self, name: &str) -> Result<Option<Value<'a>>, EvalError> {
        self.budget.spend(LOOKUP_STEPS)?;
        Ok((self.attribute)(name))
    }
}
