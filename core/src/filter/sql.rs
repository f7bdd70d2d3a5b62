//! Parses CloudEvents SQL.

use std::cmp::Ordering;
use std::fmt::Display;
use std::mem;

use super::arithmetic::Arithmetic;
use super::expr::{Expr, Operand, Operation, Operator, attribute_name};
use super::function::FUNCTIONS;
use super::like::Like;
use super::number::Number;
use super::set::Set;
use super::token::Token;
use super::value::{Kind, Value};
use super::{DEPTH_MAX, Strictness};
use crate::ApiError;

/// Each operator with its precedence. Unlike in standard SQL, `AND` and `OR` have the same.
const OPERATORS: [(&str, u8, Operator); 15] = [
    ("AND", 0, Operator::And),
    ("OR", 0, Operator::Or),
    ("XOR", 0, Operator::Xor),
    ("=", 1, Operator::Equal),
    ("!=", 1, Operator::NotEqual),
    ("<>", 1, Operator::NotEqual),
    ("<", 1, Operator::Compare(Ordering::is_lt)),
    ("<=", 1, Operator::Compare(Ordering::is_le)),
    (">", 1, Operator::Compare(Ordering::is_gt)),
    (">=", 1, Operator::Compare(Ordering::is_ge)),
    ("+", 2, Operator::Compute(Arithmetic::Add)),
    ("-", 2, Operator::Compute(Arithmetic::Subtract)),
    ("*", 3, Operator::Compute(Arithmetic::Multiply)),
    ("/", 3, Operator::Compute(Arithmetic::Divide)),
    ("%", 3, Operator::Compute(Arithmetic::Remainder)),
];

const KEYWORDS: [&str; 9] = ["AND", "OR", "XOR", "NOT", "LIKE", "IN", "EXISTS", "TRUE", "FALSE"];

/// Parses a boolean expression. `path` and `depth` locate it within the filter.
pub(super) fn condition(
    source: &str,
    path: &str,
    depth: usize,
    strictness: Strictness,
) -> Result<Expr, ApiError> {
    let expr = expression(source, path, depth, strictness)?;
    let found = match expr.kind() {
        Kind::Boolean => return Ok(expr),
        Kind::Text => "a string",
        Kind::Number => "a number",
    };
    Err(ApiError::parameter(format!(
        "{path}: at character 1, expected a condition such as type = 'x', found {found}"
    )))
}

/// Parses an expression of any type.
pub(super) fn expression(
    source: &str,
    path: &str,
    depth: usize,
    strictness: Strictness,
) -> Result<Expr, ApiError> {
    let next = Token::read(source, 0);
    let mut parser = Parser { source, path, depth, strictness, next, last_string: next };
    let expr = parser.binary(0)?;
    parser.expect("", "an operator or the end")?;
    Ok(expr)
}

struct Parser<'a> {
    source: &'a str,
    path: &'a str,
    depth: usize,
    strictness: Strictness,
    next: Token<'a>,
    last_string: Token<'a>,
}

impl<'a> Parser<'a> {
    /// Parses a chain of operators that bind at least as tightly as `binding_min`.
    fn binary(&mut self, binding_min: u8) -> Result<Expr, ApiError> {
        let (mut expr, mut previous) = (self.postfix()?, None);
        while let Some((binding, operator)) = self.operator(binding_min, &expr, previous)? {
            expr.operations.push(Operation::Binary(operator, self.binary(binding + 1)?));
            previous = Some(operator);
        }
        Ok(expr)
    }

    /// Consumes the next operator, if it binds tightly enough. `left` is the expression before it.
    fn operator(
        &mut self,
        binding_min: u8,
        left: &Expr,
        previous: Option<Operator>,
    ) -> Result<Option<(u8, Operator)>, ApiError> {
        if let (Some(previous), Some(Operation::Binary(_, right))) =
            (previous, left.operations.last())
        {
            self.check_operand(previous, right)?;
        }
        let found = OPERATORS
            .iter()
            .find(|(word, binding, _)| *binding >= binding_min && self.next.is(word));
        let Some(&(_, binding, operator)) = found else { return Ok(None) };
        self.check_order(previous, operator)?;
        self.check_operand(operator, left)?;
        self.advance();
        Ok(Some((binding, operator)))
    }

    /// Refuses two operators in a row that standard SQL, or mathematics, would read differently.
    fn check_order(&self, previous: Option<Operator>, next: Operator) -> Result<(), ApiError> {
        use Operator::{And, Compare, Equal, NotEqual, Or, Xor};
        let advice = match (previous, next) {
            (Some(Or), And) => "write (a OR b) AND c, or a OR (b AND c)",
            (Some(Xor), And) => "write (a XOR b) AND c, or a XOR (b AND c)",
            (Some(Or), Xor) => "write (a OR b) XOR c, or a OR (b XOR c)",
            (Some(Compare(_) | Equal | NotEqual), Compare(_)) => "write a < b AND b < c",
            _ => return Ok(()),
        };
        self.mistake(self.next, "parentheses", advice)
    }

    /// Refuses a string just read that could only ever fail its cast, as in `time > '2026-01-01'`.
    fn check_operand(&self, operator: Operator, operand: &Expr) -> Result<(), ApiError> {
        let needs_number = matches!(operator, Operator::Compare(_) | Operator::Compute(_));
        if needs_number && operand.as_literal().is_some_and(|it| it.to_number().is_err()) {
            return self.mistake(
                self.last_string,
                "a number",
                "strings have only =, !=, LIKE and IN",
            );
        }
        Ok(())
    }

    /// Refuses `NOT a = b`, which the specification reads as `(NOT a) = b`, unlike standard SQL.
    fn check_not(&self) -> Result<(), ApiError> {
        let is_operator = |(word, binding, _): &(&str, u8, _)| *binding > 0 && self.next.is(word);
        if OPERATORS.iter().any(is_operator)
            || ["NOT", "LIKE", "IN"].iter().any(|it| self.next.is(it))
        {
            return self.mistake(self.next, "parentheses", "write NOT (a = b), or (NOT a) = b");
        }
        Ok(())
    }

    fn postfix(&mut self) -> Result<Expr, ApiError> {
        let mut expr = self.prefix()?;
        loop {
            let is_negated = self.take("NOT");
            let operation = if self.take("LIKE") {
                let pattern = self.string().ok_or_else(|| self.expected("a pattern in quotes"))?;
                Operation::Like(Like::new(&pattern).into())
            } else if self.take("IN") {
                Operation::In(Set::new(self.parenthesized(Self::list)?).into())
            } else if is_negated {
                return Err(self.expected("LIKE or IN"));
            } else {
                return Ok(expr);
            };
            expr.operations.push(operation);
            expr.operations.extend(is_negated.then_some(Operation::Not));
        }
    }

    fn prefix(&mut self) -> Result<Expr, ApiError> {
        let mut operations = Vec::new();
        loop {
            if self.take("NOT") {
                operations.push(Operation::Not);
            } else if !self.is_at_number() && self.take("-") {
                operations.push(Operation::Negate);
            } else {
                let operand = self.operand()?;
                if operations.iter().any(|operation| matches!(operation, Operation::Not)) {
                    self.check_not()?;
                }
                return Ok(operations.into_iter().rfold(operand, Expr::then));
            }
        }
    }

    fn operand(&mut self) -> Result<Expr, ApiError> {
        let operand = if self.next.is("(") {
            return self.parenthesized(|parser| parser.binary(0));
        } else if self.is_at_number() {
            Operand::Literal(self.number()?)
        } else if let Some(text) = self.string() {
            Operand::Literal(Value::Text(text.into()))
        } else if self.next.is("TRUE") || self.next.is("FALSE") {
            Operand::Literal(Value::Boolean(self.advance().is("TRUE")))
        } else if self.take("EXISTS") {
            Operand::Exists(self.attribute("an attribute name")?)
        } else if self.is_at_name() && self.after_next().is("(") {
            self.call()?
        } else {
            if self.next.is("NULL") {
                self.mistake(self.next, "a value", "test for an attribute with EXISTS")?;
            }
            Operand::Attribute(self.attribute("a value or an attribute name")?)
        };
        Ok(operand.into())
    }

    /// The sign is part of the literal, or the lowest integer could not be written.
    fn number(&mut self) -> Result<Value<'static>, ApiError> {
        let is_negative = !self.next.is_number() && self.advance().is("-");
        let text = [if is_negative { "-" } else { "" }, self.next.text].concat();
        let value = match Number::parse(&text) {
            Some(Number::Small(integer)) => Value::Integer(integer),
            Some(Number::Wide(_)) => Value::Wide(text.into()),
            None => return Err(self.expected("a number whose exponent fits 32 bits")),
        };
        self.advance();
        Ok(value)
    }

    fn string(&mut self) -> Option<String> {
        let content = self.next.as_string()?;
        self.last_string = self.advance();
        Some(content)
    }

    fn attribute(&mut self, expected: &str) -> Result<String, ApiError> {
        let name = if self.is_at_name() { attribute_name(self.next.text) } else { Err(expected) };
        let name = name.map_err(|expected| self.expected(expected))?;
        self.advance();
        Ok(name)
    }

    fn call(&mut self) -> Result<Operand, ApiError> {
        let name = self.advance();
        let arguments = self
            .parenthesized(|parser| if parser.next.is(")") { Ok(vec![]) } else { parser.list() })?;
        let Some(function) = FUNCTIONS.iter().find(|function| name.is(function.name)) else {
            let known = FUNCTIONS.each_ref().map(|function| function.name).join(", ");
            return Err(self.refuse(name, format_args!("a function ({known})"), name.describe()));
        };
        if !function.arity.contains(&arguments.len()) {
            let expected =
                format_args!("a function call {}({})", function.name, function.parameters);
            let plural = if arguments.len() == 1 { "" } else { "s" };
            return Err(self.refuse(
                name,
                expected,
                format!("{} argument{plural}", arguments.len()),
            ));
        }
        Ok(Operand::Call(function, arguments))
    }

    fn list(&mut self) -> Result<Vec<Expr>, ApiError> {
        let mut elements = vec![self.binary(0)?];
        while self.take(",") {
            elements.push(self.binary(0)?);
        }
        if self.next.is(")") { Ok(elements) } else { Err(self.expected("an operator, `,` or `)`")) }
    }

    /// All recursion that the source can repeat goes through here.
    fn parenthesized<T>(
        &mut self,
        inside: fn(&mut Self) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        if self.depth >= DEPTH_MAX {
            return Err(self.expected(format_args!("at most {DEPTH_MAX} levels of nesting")));
        }
        self.expect("(", "`(`")?;
        self.depth += 1;
        let parsed = inside(self)?;
        self.depth -= 1;
        self.expect(")", "an operator or `)`")?;
        Ok(parsed)
    }

    fn is_at_number(&self) -> bool {
        let is_sign = self.next.is("-") || self.next.is("+");
        if is_sign { self.after_next().is_number() } else { self.next.is_number() }
    }

    fn is_at_name(&self) -> bool {
        self.next.is_word() && !KEYWORDS.iter().any(|keyword| self.next.is(keyword))
    }

    fn after_next(&self) -> Token<'a> {
        Token::read(self.source, self.next.at + self.next.text.len())
    }

    fn advance(&mut self) -> Token<'a> {
        let after = self.after_next();
        mem::replace(&mut self.next, after)
    }

    fn take(&mut self, word: &str) -> bool {
        self.next.is(word).then(|| self.advance()).is_some()
    }

    fn expect(&mut self, word: &str, expected: &str) -> Result<(), ApiError> {
        if self.take(word) { Ok(()) } else { Err(self.expected(expected)) }
    }

    fn expected(&self, expected: impl Display) -> ApiError {
        self.refuse(self.next, expected, self.next.describe())
    }

    /// In strict mode, refuses text that is valid but would not do what its author meant.
    fn mistake(&self, token: Token<'_>, expected: &str, advice: &str) -> Result<(), ApiError> {
        match self.strictness {
            Strictness::Strict => {
                Err(self.refuse(token, expected, format!("{}; {advice}", token.describe())))
            }
            Strictness::Lenient => Ok(()),
        }
    }

    fn refuse(&self, token: Token<'_>, expected: impl Display, found: String) -> ApiError {
        let (path, number) = (self.path, self.source[..token.at].chars().count() + 1);
        ApiError::parameter(format!(
            "{path}: at character {number}, expected {expected}, found {found}"
        ))
    }
}
