//! Parses CloudEvents SQL.

use std::fmt::Display;
use std::mem;

use super::DEPTH_MAX;
use super::expr::{Expr, Operand, Operation, Operator, Set, attribute_name};
use super::function::FUNCTIONS;
use super::like::Like;
use super::token::Token;
use super::value::{Kind, Value};
use crate::Refusal;

/// Each with how tightly it binds. Unlike in SQL proper, `AND` and `OR` are level.
const OPERATORS: [(&str, u8, Operator); 15] = [
    ("AND", 0, Operator::And),
    ("OR", 0, Operator::Or),
    ("XOR", 0, Operator::Xor),
    ("=", 1, Operator::Equal),
    ("!=", 1, Operator::NotEqual),
    ("<>", 1, Operator::NotEqual),
    ("<", 1, Operator::Compare(i32::lt)),
    ("<=", 1, Operator::Compare(i32::le)),
    (">", 1, Operator::Compare(i32::gt)),
    (">=", 1, Operator::Compare(i32::ge)),
    ("+", 2, Operator::Compute(i64::checked_add)),
    ("-", 2, Operator::Compute(i64::checked_sub)),
    ("*", 3, Operator::Compute(i64::checked_mul)),
    ("/", 3, Operator::Compute(i64::checked_div)),
    ("%", 3, Operator::Compute(i64::checked_rem)),
];

const KEYWORDS: [&str; 9] = ["AND", "OR", "XOR", "NOT", "LIKE", "IN", "EXISTS", "TRUE", "FALSE"];

/// An expression that can be true. `path` and `depth` say where in the filter it stands.
pub(super) fn condition(source: &str, path: &str, depth: usize) -> Result<Expr, Refusal> {
    let expr = expression(source, path, depth)?;
    let found = match expr.kind() {
        Kind::Boolean => return Ok(expr),
        Kind::Text => "a string",
        Kind::Integer => "an integer",
    };
    Err(Refusal::parameter(format!(
        "{path}: at character 1, expected a condition such as type = 'x', found {found}"
    )))
}

/// An expression of any type.
pub(super) fn expression(source: &str, path: &str, depth: usize) -> Result<Expr, Refusal> {
    let mut parser = Parser { source, path, depth, next: Token::read(source, 0) };
    let expr = parser.binary(0)?;
    parser.expect("", "an operator or the end")?;
    Ok(expr)
}

struct Parser<'a> {
    source: &'a str,
    path: &'a str,
    depth: usize,
    next: Token<'a>,
}

impl<'a> Parser<'a> {
    /// Takes the operators that bind at least as tightly as `binding_min`.
    fn binary(&mut self, binding_min: u8) -> Result<Expr, Refusal> {
        let mut expr = self.postfix()?;
        while let Some(&(_, binding, operator)) = OPERATORS
            .iter()
            .find(|(word, binding, _)| *binding >= binding_min && self.next.is(word))
        {
            self.advance();
            expr = expr.then(Operation::Binary(operator, self.binary(binding + 1)?));
        }
        Ok(expr)
    }

    fn postfix(&mut self) -> Result<Expr, Refusal> {
        let mut expr = self.prefix()?;
        loop {
            let is_negated = self.take("NOT");
            let operation = if self.take("LIKE") {
                let pattern = self.string().ok_or_else(|| self.expected("a pattern in quotes"))?;
                Operation::Like(Like::new(&pattern).into())
            } else if self.take("IN") {
                Operation::In(Set::new(self.parenthesized(Self::list)?))
            } else if is_negated {
                return Err(self.expected("LIKE or IN"));
            } else {
                return Ok(expr);
            };
            expr.operations.push(operation);
            expr.operations.extend(is_negated.then_some(Operation::Not));
        }
    }

    fn prefix(&mut self) -> Result<Expr, Refusal> {
        let mut operations = Vec::new();
        loop {
            if self.take("NOT") {
                operations.push(Operation::Not);
            } else if !self.is_at_integer() && self.take("-") {
                operations.push(Operation::Negate);
            } else {
                return Ok(operations.into_iter().rfold(self.operand()?, Expr::then));
            }
        }
    }

    fn operand(&mut self) -> Result<Expr, Refusal> {
        let operand = if self.next.is("(") {
            return self.parenthesized(|parser| parser.binary(0));
        } else if self.is_at_integer() {
            Operand::Literal(Value::Integer(self.integer()?))
        } else if let Some(text) = self.string() {
            Operand::Literal(Value::Text(text.into()))
        } else if self.next.is("TRUE") || self.next.is("FALSE") {
            Operand::Literal(Value::Boolean(self.advance().is("TRUE")))
        } else if self.take("EXISTS") {
            Operand::Exists(self.attribute("an attribute name")?)
        } else if self.is_at_name() && self.after_next().is("(") {
            self.call()?
        } else {
            Operand::Attribute(self.attribute("a value or an attribute name")?)
        };
        Ok(operand.into())
    }

    /// The sign is part of the literal, or the lowest integer could not be written.
    fn integer(&mut self) -> Result<i32, Refusal> {
        let sign = if self.next.is_number() { "" } else { self.advance().text };
        let integer = format!("{sign}{}", self.next.text).parse().map_err(|_| {
            self.expected(format_args!("an integer from {} to {}", i32::MIN, i32::MAX))
        })?;
        self.advance();
        Ok(integer)
    }

    fn string(&mut self) -> Option<String> {
        let content = self.next.as_string()?;
        self.advance();
        Some(content)
    }

    fn attribute(&mut self, expected: &str) -> Result<String, Refusal> {
        let name = if self.is_at_name() { attribute_name(self.next.text) } else { Err(expected) };
        let name = name.map_err(|expected| self.expected(expected))?;
        self.advance();
        Ok(name)
    }

    fn call(&mut self) -> Result<Operand, Refusal> {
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

    fn list(&mut self) -> Result<Vec<Expr>, Refusal> {
        let mut elements = vec![self.binary(0)?];
        while self.take(",") {
            elements.push(self.binary(0)?);
        }
        if self.next.is(")") { Ok(elements) } else { Err(self.expected("an operator, `,` or `)`")) }
    }

    /// All recursion that the source can repeat goes through here.
    fn parenthesized<T>(
        &mut self,
        inside: fn(&mut Self) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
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

    fn is_at_integer(&self) -> bool {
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

    fn expect(&mut self, word: &str, expected: &str) -> Result<(), Refusal> {
        if self.take(word) { Ok(()) } else { Err(self.expected(expected)) }
    }

    fn expected(&self, expected: impl Display) -> Refusal {
        self.refuse(self.next, expected, self.next.describe())
    }

    fn refuse(&self, token: Token<'_>, expected: impl Display, found: String) -> Refusal {
        let (path, number) = (self.path, self.source[..token.at].chars().count() + 1);
        Refusal::parameter(format!(
            "{path}: at character {number}, expected {expected}, found {found}"
        ))
    }
}
