//! Compiles the filter dialects of the CloudEvents Subscriptions API.

use super::expr::{Expr, Operand, Operation, Operator, attribute_name};
use super::like::Like;
use super::token::excerpt;
use super::value::Value;
use super::{DEPTH_MAX, Origin, sql};
use crate::{ApiError, Json};

const DIALECTS: &str = "exact, prefix, suffix, all, any, not or sql";

/// One dialect object, or a list of them that must all hold.
pub(super) fn condition(json: Json<'_>, origin: Origin) -> Result<Expr, ApiError> {
    let top = Place { json, path: "filter".to_owned(), depth: 0, origin };
    match json.elements().map(Iterator::count) {
        Some(0) => Ok(Expr::literal(Value::Boolean(true))),
        Some(_) => top.list(Operator::And),
        None if json.members().is_some() => top.dialect(),
        None => Err(top.expected("a string of SQL, an object or a list")),
    }
}

/// A value, and where it stands in the filter.
struct Place<'a> {
    json: Json<'a>,
    path: String,
    depth: usize,
    origin: Origin,
}

impl<'a> Place<'a> {
    fn dialect(&self) -> Result<Expr, ApiError> {
        if self.depth >= DEPTH_MAX {
            return Err(self.expected(&format!("at most {DEPTH_MAX} levels of nesting")));
        }
        let mut members = self.json.members().into_iter().flatten();
        let (Some((key, json)), None) = (members.next(), members.next()) else {
            return Err(self.expected(&format!("an object with one member: {DIALECTS}")));
        };
        let name = key.as_str().unwrap_or_default();
        let inner = Place { depth: self.depth + 1, ..self.step(json, &format!(".{name}")) };
        match &*name {
            "exact" => inner.attributes(Like::exact),
            "prefix" => inner.attributes(Like::prefix),
            "suffix" => inner.attributes(Like::suffix),
            "all" => inner.list(Operator::And),
            "any" => inner.list(Operator::Or),
            "not" => Ok(inner.dialect()?.then(Operation::Not)),
            "sql" => {
                let source = json.as_str().ok_or_else(|| inner.expected("a string of SQL"))?;
                let condition = sql::condition(&source, &inner.path, inner.depth, self.origin)?;
                Ok(Operand::Holds(condition.into()).into())
            }
            _ => Err(self.step(key, "").expected(DIALECTS)),
        }
    }

    fn list(&self, operator: Operator) -> Result<Expr, ApiError> {
        let elements = self.json.elements().into_iter().flatten().enumerate();
        let parts = elements.map(|(index, json)| self.step(json, &format!("[{index}]")).dialect());
        self.join(parts, operator, "a list of at least one filter")
    }

    fn attributes(&self, pattern: fn(&str) -> Like) -> Result<Expr, ApiError> {
        let parts = self.json.members().into_iter().flatten().map(|(key, json)| {
            let name = attribute_name(&key.as_str().unwrap_or_default())
                .map_err(|expected| self.step(key, "").expected(expected))?;
            let text = json.as_str().filter(|text| !text.is_empty()).ok_or_else(|| {
                self.step(json, &format!(".{name}")).expected("a string that is not empty")
            })?;
            Ok(Operand::Has(name, pattern(&text).into()).into())
        });
        self.join(parts, Operator::And, "an object with at least one attribute")
    }

    fn join(
        &self,
        mut parts: impl Iterator<Item = Result<Expr, ApiError>>,
        operator: Operator,
        expected: &str,
    ) -> Result<Expr, ApiError> {
        let first = parts.next().ok_or_else(|| self.expected(expected))??;
        parts.try_fold(first, |joined, part| Ok(joined.then(Operation::Binary(operator, part?))))
    }

    fn step(&self, json: Json<'a>, step: &str) -> Self {
        Self { json, path: format!("{}{step}", self.path), depth: self.depth, origin: self.origin }
    }

    fn expected(&self, expected: &str) -> ApiError {
        let found = excerpt(self.json.raw());
        ApiError::parameter(format!("{}: expected {expected}, found {found}", self.path))
    }
}
