//! The elements of an `IN`. The result is as if each were tried in order as `element = value`, but
//! the leading literals are found by binary search.

use std::cmp::Ordering;

use super::evaluate::Budget;
use super::expr::Expr;
use super::memory::Footprint;
use super::number::Number;
use super::value::{EvalError, Value};

pub(super) struct Set {
    /// The literals that a string can equal as a string, sorted.
    texts: Vec<String>,
    /// The literals that a string can equal as a number.
    numbers: Numbers,
    /// The literals that a number can equal: those before the first that is not a number.
    as_numbers: Numbers,
    are_all_numbers: bool,
    /// The literals that a boolean can equal: those before the first that is not a boolean.
    as_booleans: Vec<bool>,
    are_all_booleans: bool,
    /// The elements from the first that is not a literal.
    pub(super) rest: Vec<Expr>,
}

/// Both lists are sorted by value, and a number that equals a 32-bit integer is in the first.
struct Numbers {
    small: Vec<i32>,
    wide: Vec<String>,
}

impl Set {
    pub(super) fn new(mut elements: Vec<Expr>) -> Self {
        let rest = elements.split_off(elements.iter().map_while(Expr::as_literal).count());
        let literals = || elements.iter().filter_map(Expr::as_literal);
        let texts = literals().filter(|it| !it.is_number());
        let mut texts: Vec<_> = texts.map(|it| it.borrowed().into_text().into_owned()).collect();
        texts.sort_unstable();
        let mut as_booleans: Vec<_> = literals().map_while(|it| it.to_boolean().ok()).collect();
        as_booleans.sort_unstable();
        as_booleans.dedup();
        Self {
            texts,
            numbers: Numbers::new(literals().filter(|it| it.is_number())),
            as_numbers: Numbers::new(literals()),
            are_all_numbers: literals().all(|it| it.to_number().is_ok()),
            as_booleans,
            are_all_booleans: literals().all(|it| it.to_boolean().is_ok()),
            rest,
        }
    }

    pub(super) fn measure(&self, footprint: &mut Footprint) {
        footprint.add_block(size_of::<Self>());
        footprint.add_texts(&self.texts);
        for numbers in [&self.numbers, &self.as_numbers] {
            footprint.add_list(&numbers.small);
            footprint.add_texts(&numbers.wide);
        }
        footprint.add_list(&self.as_booleans);
        footprint.add_exprs(&self.rest);
        self.members().into_iter().flatten().for_each(|it| footprint.add_key(it.bytes().max(1)));
    }

    /// How many comparisons a search of the literals takes.
    pub(super) fn search_depth(&self) -> usize {
        let Numbers { small, wide } = &self.as_numbers;
        (self.texts.len() + small.len() + wide.len() + 1).ilog2() as usize
    }

    pub(super) fn has_literal(
        &self,
        value: &Value<'_>,
        budget: &mut Budget,
    ) -> Result<bool, EvalError> {
        let (is_found, could_cast_all) = match value {
            Value::Text(text) => {
                let is_found = self.texts.binary_search_by(|it| it.as_str().cmp(text)).is_ok();
                if is_found || self.numbers.is_empty() {
                    return Ok(is_found);
                }
                budget.spend(text.len())?;
                (Number::parse(text).is_some_and(|number| self.numbers.contains(number)), true)
            }
            Value::Integer(_) | Value::Wide(_) => {
                (self.as_numbers.contains(value.to_number()?), self.are_all_numbers)
            }
            Value::Boolean(boolean) => (self.as_booleans.contains(boolean), self.are_all_booleans),
        };
        if is_found || could_cast_all { Ok(is_found) } else { Err(EvalError::Cast) }
    }

    /// Every attribute value that is in the set, or `None` if they cannot be listed. A number, for
    /// example, has endless spellings.
    pub(super) fn members(&self) -> Option<impl Iterator<Item = Value<'_>>> {
        let texts = self.texts.iter().map(|text| Value::Text(text.into()));
        let integers = self.as_numbers.small.iter().copied().map(Value::Integer);
        let booleans = self.as_booleans.iter().copied().map(Value::Boolean);
        (self.rest.is_empty() && self.numbers.is_empty())
            .then(|| texts.chain(integers).chain(booleans))
    }
}

impl Numbers {
    /// Takes the values before the first that is not a number.
    fn new<'a>(values: impl Iterator<Item = &'a Value<'static>>) -> Self {
        let (mut small, mut wide) = (Vec::new(), Vec::new());
        for (number, value) in values.map_while(|it| Some((it.to_number().ok()?, it))) {
            match number.to_i32() {
                Some(integer) => small.push(integer),
                None => wide.push((number, value)),
            }
        }
        small.sort_unstable();
        wide.sort_unstable_by(|left, right| left.0.compare(right.0));
        let wide = wide.into_iter().map(|(_, value)| value.borrowed().into_text().into_owned());
        Self { small, wide: wide.collect() }
    }

    fn is_empty(&self) -> bool {
        self.small.is_empty() && self.wide.is_empty()
    }

    fn contains(&self, number: Number<'_>) -> bool {
        let compare =
            |text: &String| Number::parse(text).map_or(Ordering::Less, |it| it.compare(number));
        match number.to_i32() {
            Some(integer) => self.small.binary_search(&integer).is_ok(),
            None => self.wide.binary_search_by(compare).is_ok(),
        }
    }
}
