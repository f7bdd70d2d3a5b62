//! The CloudEvents SQL test kit.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use serde::Deserialize;
use serde_json::Value as Scalar;

use crate::filter::evaluate::{ErrorWithValue, Evaluator};
use crate::filter::value::{EvalError, Kind, Value};
use crate::filter::{Strictness, sql};

type Attributes = BTreeMap<String, Scalar>;

#[derive(Deserialize)]
struct Suite {
    tests: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Case {
    name: String,
    expression: String,
    result: Option<Scalar>,
    error: Option<String>,
    event: Option<Attributes>,
    #[serde(default)]
    event_overrides: Attributes,
}

fn value(scalar: &Scalar) -> Value<'_> {
    match scalar {
        Scalar::String(text) => Value::Text(text.into()),
        Scalar::Bool(boolean) => Value::Boolean(*boolean),
        number => Value::Integer(i32::deserialize(number).unwrap()),
    }
}

fn zero(kind: Kind) -> Value<'static> {
    match kind {
        Kind::Text => Value::Text("".into()),
        Kind::Number => Value::Integer(0),
        Kind::Boolean => Value::Boolean(false),
    }
}

fn name(error: EvalError) -> &'static str {
    match error {
        EvalError::Math => "math",
        EvalError::Cast => "cast",
        EvalError::MissingAttribute => "missingAttribute",
        EvalError::FunctionEvaluation => "functionEvaluation",
        EvalError::Limit => "generic",
    }
}

fn check(case: Case) {
    let mut event = case.event.unwrap_or_else(|| {
        let required = [("specversion", "1.0"), ("id", "1"), ("source", "/kit"), ("type", "case")];
        required.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect()
    });
    event.extend(case.event_overrides);
    let attribute = |name: &str| event.get(name).map(value);
    let compiled = sql::expression(&case.expression, "filter", 0, Strictness::Strict);
    let (result, error) = match &compiled {
        Ok(expr) => match Evaluator::new(&attribute).outcome(expr) {
            Ok(result) => (result, None),
            Err(ErrorWithValue(error, result)) => {
                (result.unwrap_or(zero(expr.kind())), Some(name(error)))
            }
        },
        // The kit finds a missing function when it evaluates; we do when we compile.
        Err(error) if error.message.contains("expected a function") => {
            (Value::Boolean(false), Some("missingFunction"))
        }
        Err(_) => (Value::Boolean(false), Some("parse")),
    };
    assert_eq!(error, case.error.as_deref(), "{}: {}", case.name, case.expression);
    if let Some(expected) = &case.result {
        assert_eq!(result, value(expected), "{}: {}", case.name, case.expression);
    }
}

#[test]
#[ignore = "needs the CloudEvents SQL test kit in MILLRACE_CONFORMANCE_DIR/cesql"]
fn every_case_gives_its_value_and_error() {
    let root =
        env::var_os("MILLRACE_CONFORMANCE_DIR").expect("MILLRACE_CONFORMANCE_DIR is not set");
    let mut ran = 0;
    for entry in fs::read_dir(Path::new(&root).join("cesql")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "yaml") {
            let suite: Suite = serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap();
            ran += suite.tests.len();
            suite.tests.into_iter().for_each(check);
        }
    }
    assert_eq!(ran, 275);
}
