//! The built-in functions. Positions and lengths count characters.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use super::evaluate::{Budget, ErrorWithValue, Evaluator, Outcome};
use super::expr::Expr;
use super::value::{EvalError, Kind, Value};
use super::{TEXT_BYTES_MAX, arithmetic};

/// Beyond this, converting ASCII in bulk is faster than looking at each byte for one to convert.
const RECASE_SCAN_BYTES_MAX: usize = 256;

type Body = for<'a> fn(&mut Evaluator<'a>, &'a [Expr]) -> Outcome<'a>;

pub(super) struct Function {
    pub(super) name: &'static str,
    /// The parameter list, as error messages show it.
    pub(super) parameters: &'static str,
    /// The parser checks this, so `body` may index its arguments.
    pub(super) arity: RangeInclusive<usize>,
    pub(super) returns: Kind,
    pub(super) body: Body,
}

const fn function(
    name: &'static str,
    parameters: &'static str,
    arity: RangeInclusive<usize>,
    returns: Kind,
    body: Body,
) -> Function {
    Function { name, parameters, arity, returns, body }
}

pub(super) static FUNCTIONS: [Function; 13] = [
    function("ABS", "number", 1..=1, Kind::Number, |eval, args| match eval.value(&args[0])? {
        // The specification and its test kit demand this error.
        Value::Integer(i32::MIN) => {
            Err(ErrorWithValue(EvalError::Math, Some(Value::Integer(i32::MAX))))
        }
        value => Ok(arithmetic::absolute(eval.number(&value)?)),
    }),
    function("BOOL", "value", 1..=1, Kind::Boolean, |eval, args| {
        Ok(Value::Boolean(eval.boolean(&args[0])?))
    }),
    function("CONCAT", "text, ...", 0..=usize::MAX, Kind::Text, |eval, args| join(eval, "", args)),
    function("CONCAT_WS", "separator, text, ...", 1..=usize::MAX, Kind::Text, |eval, args| {
        let separator = eval.text(&args[0])?;
        join(eval, &separator, &args[1..])
    }),
    function("INT", "value", 1..=1, Kind::Number, |eval, args| {
        let value = eval.value(&args[0])?;
        Ok(arithmetic::truncate(eval.number(&value)?, &mut eval.budget)?)
    }),
    function("LEFT", "text, length", 2..=2, Kind::Text, |eval, args| {
        end(eval, args, |text, length, budget| Ok(0..offset(text, length, budget)?))
    }),
    function("LENGTH", "text", 1..=1, Kind::Number, |eval, args| {
        let length = eval.text(&args[0])?.chars().count();
        Ok(Value::Integer(length.try_into().map_err(|_| EvalError::Limit)?))
    }),
    function("LOWER", "text", 1..=1, Kind::Text, |eval, args| {
        recase(eval, &args[0], u8::is_ascii_uppercase, str::to_lowercase)
    }),
    function("RIGHT", "text, length", 2..=2, Kind::Text, |eval, args| {
        end(eval, args, |text, length, budget| {
            Ok(offset(text, text.chars().count().saturating_sub(length), budget)?..text.len())
        })
    }),
    function("STRING", "value", 1..=1, Kind::Text, |eval, args| {
        Ok(Value::Text(eval.text(&args[0])?))
    }),
    function("SUBSTRING", "text, position[, length]", 2..=3, Kind::Text, substring),
    function("TRIM", "text", 1..=1, Kind::Text, |eval, args| {
        let text = eval.text(&args[0])?;
        let start = text.len() - text.trim_start().len();
        let range = start..text.trim_end().len().max(start);
        eval.budget.spend(text.len() - range.len())?;
        Ok(part(text, range))
    }),
    function("UPPER", "text", 1..=1, Kind::Text, |eval, args| {
        recase(eval, &args[0], u8::is_ascii_lowercase, str::to_uppercase)
    }),
];

fn join<'a>(eval: &mut Evaluator<'a>, separator: &str, parts: &'a [Expr]) -> Outcome<'a> {
    let mut joined = String::new();
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            eval.budget.spend_bulk(separator.len())?;
            joined.push_str(separator);
        }
        joined.push_str(&eval.text(part)?);
        if joined.len() > TEXT_BYTES_MAX {
            return Err(EvalError::Limit.into());
        }
    }
    Ok(Value::Text(joined.into()))
}

/// Implements `LOWER` and `UPPER`. Short ASCII text that is already in the right case is not
/// copied.
fn recase<'a>(
    eval: &mut Evaluator<'a>,
    argument: &'a Expr,
    changes: fn(&u8) -> bool,
    convert: fn(&str) -> String,
) -> Outcome<'a> {
    let text = eval.text(argument)?;
    if !text.is_ascii() {
        eval.budget.spend(text.len())?;
    } else if text.len() > RECASE_SCAN_BYTES_MAX {
        eval.budget.spend_bulk(text.len())?;
    } else if !text.as_bytes().iter().any(changes) {
        return Ok(Value::Text(text));
    }
    let converted = convert(&text);
    if converted.len() > TEXT_BYTES_MAX {
        return Err(EvalError::Limit.into());
    }
    Ok(Value::Text(converted.into()))
}

/// Implements `LEFT` and `RIGHT`.
fn end<'a>(
    eval: &mut Evaluator<'a>,
    args: &'a [Expr],
    range: fn(&str, usize, &mut Budget) -> Result<Range<usize>, EvalError>,
) -> Outcome<'a> {
    let text = eval.text(&args[0])?;
    let Ok(length) = eval.integer(&args[1])?.try_into() else {
        return Err(ErrorWithValue(EvalError::FunctionEvaluation, Some(Value::Text(text))));
    };
    let range = range(&text, length, &mut eval.budget)?;
    Ok(part(text, range))
}

fn substring<'a>(eval: &mut Evaluator<'a>, args: &'a [Expr]) -> Outcome<'a> {
    let text = eval.text(&args[0])?;
    let position = eval.integer(&args[1])?;
    let length = args.get(2).map_or(Ok(i32::MAX), |length| eval.integer(length))?;
    let length = length.try_into().map_err(|_| EvalError::FunctionEvaluation)?;
    let (chars, distance) = (text.chars().count(), position.unsigned_abs() as usize);
    if distance > chars {
        return Err(EvalError::FunctionEvaluation.into());
    }
    // Position 0 starts at the end, and so gives the empty string that it should.
    let skipped = if position > 0 { distance - 1 } else { chars - distance };
    let start = offset(&text, skipped, &mut eval.budget)?;
    let range = start..start + offset(&text[start..], length, &mut eval.budget)?;
    Ok(part(text, range))
}

/// The bytes of the first `chars` characters, or of all if there are fewer.
fn offset(text: &str, chars: usize, budget: &mut Budget) -> Result<usize, EvalError> {
    let most = &text.as_bytes()[..chars.min(text.len())];
    if most.is_ascii() {
        return Ok(most.len());
    }
    let bytes = text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at);
    budget.spend(bytes)?;
    Ok(bytes)
}

fn part(text: Cow<'_, str>, range: Range<usize>) -> Value<'_> {
    Value::Text(match text {
        Cow::Borrowed(text) => text[range].into(),
        Cow::Owned(mut text) => {
            text.truncate(range.end);
            text.replace_range(..range.start, "");
            text.into()
        }
    })
}
