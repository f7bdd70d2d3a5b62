//! Compiles the filter dialects of the CloudEvents Subscriptions API.

use super::expr::{Expr, Operand, Operation, Operator, attribute_name};
use super::like::Like;
use super::token::excerpt;
use super::value::Value;
use super::{DEPTH_MAX, Strictness, sql};
use crate::{ApiError, Json};

const DIALECTS: &str = "exact, prefix, suffix, all, any, not or sql";

/// Compiles one dialect object, or a list of them that must all hold.
pub(super) fn condition(json: Json<'_>, strictness: Strictness) -> Result<Expr, ApiError> {
    let top = Node { json, path: "filter".to_owned(), depth: 0, strictness };
    match json.elements().map(Iterator::count) {
        Some(0) => Ok(Expr::literal(Value::Boolean(true))),
        Some(_) => top.list(Operator::And),
        None if json.members().is_some() => top.dialect(),
        None => Err(top.expected("a string of SQL, an object or a list")),
    }
}

/// A JSON value inside the filter, with its path for error messages.
struct Node<'a> {
    json: Json<'a>,
    path: String,
    depth: usize,
    strictness: Strictness,
}

impl<'a> Node<'a> {
    fn dialect(&self) -> Result<Expr, ApiError> {
        if self.depth >= DEPTH_MAX {
            return Err(self.expected(&format!("at most {DEPTH_MAX} levels of nesting")));
        }
        let mut members = self.json.members().into_iter().flatten();
        let (Some((key, json)), None) = (members.next(), members.next()) else {
            return Err(self.expected(&format!("an object with one member: {DIALECTS}")));
        };
        let name = key.as_str().unwrap_or_default();
        let inner = Node { depth: self.depth + 1, ..self.child(json, &format!(".{name}")) };
        match &*name {
            "exact" => inner.attributes(Like::exact),
            "prefix" => inner.attributes(Like::prefix),
            "suffix" => inner.attributes(Like::suffix),
            "all" => inner.list(Operator::And),
            "any" => inner.list(Operator::Or),
            "not" => Ok(inner.dialect()?.then(Operation::Not)),
            "sql" => {
                let source = json.as_str().ok_or_else(|| inner.expected("a string of SQL"))?;
                let condition = sql::condition(&source, &inner.path, inner.depth, self.strictness)?;
                Ok(Operand::Holds(condition.into()).into())
            }
            _ => Err(self.child(key, "").expected(DIALECTS)),
        }
    }

    fn list(&self, operator: Operator) -> Result<Expr, ApiError> {
        let elements = self.json.elements().into_iter().flatten().enumerate();
        let parts = elements.map(|(index, json)| self.child(json, &format!("[{index}]")).dialect());
        self.join(parts, operator, "a list of at least one filter")
    }

    fn attributes(&self, pattern: fn(&str) -> Like) -> Result<Expr, ApiError> {
        let parts = self.json.members().into_iter().flatten().map(|(key, json)| {
            let name = attribute_name(&key.as_str().unwrap_or_default())
                .map_err(|expected| self.child(key, "").expected(expected))?;
            let text = json.as_str().filter(|text| !text.is_empty()).ok_or_else(|| {
                self.child(json, &format!(".{name}")).expected("a string that is not empty")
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

    fn child(&self, json: Json<'a>, segment: &str) -> Self {
        Self {
            json,
            path: format!("{}{segment}", self.path),
            depth: self.depth,
            strictness: self.strictness,
        }
    }

    fn expected(&self, expected: &str) -> ApiError {
        let found = excerpt(self.json.raw());
        ApiError::parameter(format!("{}: expected {expected}, found {found}", self.path))
    }
}
