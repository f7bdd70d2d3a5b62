//! Arithmetic that does not overflow. What fits 32 bits takes one machine instruction, and the rest
//! is done on big integers.

use num_bigint::{BigInt, Sign};

use super::evaluate::Budget;
use super::number::Number;
use super::value::{EvalError, Value};

/// The digits that an operand may have on each side of the point, written without an exponent.
const DIGITS_MAX: i64 = 200;
/// The significant digits that a quotient of decimals keeps at least.
const QUOTIENT_DIGITS: u32 = 40;
/// What an operand costs as a big integer, and what each of its digits adds.
const OPERAND_STEPS: usize = 512;
const DIGIT_STEPS: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// The number `units` divided by ten to the power of `places`.
struct Scaled {
    units: BigInt,
    places: u32,
    /// The digits before the point.
    whole_digits: u32,
    /// As in SQL, this depends on how the number was written, and decides whether a division
    /// truncates.
    is_integer: bool,
}

impl Arithmetic {
    #[inline]
    pub(super) fn apply(
        self,
        left: Number<'_>,
        right: Number<'_>,
        budget: &mut Budget,
    ) -> Result<Value<'static>, EvalError> {
        if let (Number::Small(left), Number::Small(right)) = (left, right)
            && let Some(result) = self.on_small(left, right)
        {
            return Ok(Value::Integer(result));
        }
        self.on_wide(Scaled::new(left, budget)?, Scaled::new(right, budget)?)
    }

    fn on_small(self, left: i32, right: i32) -> Option<i32> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
            Self::Remainder => left.checked_rem(right),
        }
    }

    fn on_wide(self, left: Scaled, right: Scaled) -> Result<Value<'static>, EvalError> {
        let is_integer = left.is_integer && right.is_integer;
        let common = left.places.max(right.places);
        let (units, places) = match self {
            Self::Divide | Self::Remainder if right.units == BigInt::ZERO => {
                return Err(EvalError::Math);
            }
            Self::Add => (left.units_at(common) + right.units_at(common), common),
            Self::Subtract => (left.units_at(common) - right.units_at(common), common),
            Self::Remainder => (left.units_at(common) % right.units_at(common), common),
            Self::Multiply => (left.units * right.units, left.places + right.places),
            Self::Divide if is_integer => (left.units / right.units, 0),
            Self::Divide => {
                let places = left.places + right.whole_digits + QUOTIENT_DIGITS;
                (left.units_at(places + right.places) / right.units, places)
            }
        };
        Ok(if is_integer { integer(&units) } else { decimal(&units, places as usize) })
    }
}

impl Scaled {
    fn new(number: Number<'_>, budget: &mut Budget) -> Result<Self, EvalError> {
        let mut buffer = itoa::Buffer::new();
        let decimal = number.as_decimal(&mut buffer);
        let exponent = decimal.exponent();
        if decimal.magnitude > DIGITS_MAX || -exponent > DIGITS_MAX {
            return Err(EvalError::Math);
        }
        let (whole_digits, places) = (decimal.magnitude.max(0) as u32, (-exponent).max(0) as u32);
        budget.spend(OPERAND_STEPS + DIGIT_STEPS * (whole_digits + places) as usize)?;
        let digits: Vec<_> = decimal.digits().chain((0..exponent).map(|_| 0)).collect();
        let sign = if decimal.is_negative { Sign::Minus } else { Sign::Plus };
        let units = BigInt::from_radix_be(sign, &digits, 10).ok_or(EvalError::Math)?;
        Ok(Self { units, places, whole_digits, is_integer: decimal.is_integer() })
    }

    /// `places` must be at least `self.places`.
    fn units_at(&self, places: u32) -> BigInt {
        &self.units * power_of_ten(places - self.places)
    }
}

pub(super) fn negate(number: Number<'_>) -> Value<'static> {
    match number {
        Number::Small(small) => {
            small.checked_neg().map_or_else(|| integer(&-BigInt::from(small)), Value::Integer)
        }
        Number::Wide(decimal) if decimal.is_negative => absolute(number),
        Number::Wide(decimal) => Value::Wide(format!("-{}", decimal.unsigned).into()),
    }
}

pub(super) fn absolute(number: Number<'_>) -> Value<'static> {
    match number {
        Number::Small(small @ 0..) => Value::Integer(small),
        Number::Small(_) => negate(number),
        Number::Wide(decimal) => Value::Wide(decimal.unsigned.to_owned().into()),
    }
}

/// Drops the fraction.
pub(super) fn truncate(
    number: Number<'_>,
    budget: &mut Budget,
) -> Result<Value<'static>, EvalError> {
    if let Some(small) = number.to_i32() {
        return Ok(Value::Integer(small));
    }
    let Scaled { units, places, .. } = Scaled::new(number, budget)?;
    Ok(integer(&(units / power_of_ten(places))))
}

fn power_of_ten(exponent: u32) -> BigInt {
    BigInt::from(10).pow(exponent)
}

fn integer(units: &BigInt) -> Value<'static> {
    i32::try_from(units).map_or_else(|_| Value::Wide(units.to_string().into()), Value::Integer)
}

/// The result always has a point, so that it stays a decimal in the next operation.
fn decimal(units: &BigInt, places: usize) -> Value<'static> {
    let digits = format!("{:0>width$}", units.magnitude().to_string(), width = places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    let sign = if units.sign() == Sign::Minus { "-" } else { "" };
    Value::Wide(format!("{sign}{whole}.{:0<1}", fraction.trim_end_matches('0')).into())
}
