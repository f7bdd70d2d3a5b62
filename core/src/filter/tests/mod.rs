mod conformance;
mod limits;
mod numbers;
mod properties;

use millrace_wal::Value::{self, Boolean, Integer, Text};

use super::{EvalError, Filter};
use crate::{ErrorCode, Parser};

type Event<'a> = [(&'a str, Value<'a>)];

const EVENT: &Event<'_> = &[
    ("type", Text("com.shop.order")),
    ("subject", Text("Zürich 50%")),
    ("owner", Text("O'Neil")),
    ("padded", Text("007")),
    ("qty", Integer(7)),
    ("5g", Boolean(true)),
];

fn compile(source: &str) -> Filter {
    Filter::from_text(source).unwrap_or_else(|error| panic!("{source:.200}: {error}"))
}

fn look_up<'a>(event: &Event<'a>, name: &str) -> Option<Value<'a>> {
    event.iter().find(|(key, _)| *key == name).map(|&(_, value)| value)
}

fn evaluate(source: &str, event: &Event<'_>) -> Result<bool, EvalError> {
    compile(source).evaluate(|name| look_up(event, name))
}

fn matches(source: &str, event: &Event<'_>) -> bool {
    evaluate(source, event) == Ok(true)
}

fn error_of(source: &str) -> String {
    let error = Filter::from_text(source).expect_err(source);
    assert_eq!(error.code, ErrorCode::InvalidParameter);
    assert!(error.message.starts_with("filter"), "{error}");
    error.message
}

#[test]
fn sql_matches_only_when_true_without_error() {
    for (source, expected) in [
        ("type = 'com.shop.order' AND qty > 5", true),
        ("\u{a0}TYPE\tlike\r\n\"com.%\"\u{2003}aNd not exists x ", true),
        ("type = 'COM.shop.order'", false),
        ("5g", true),
        ("qty", false),
        ("5g AND qty", true),
        (r"owner = 'O''Neil' AND owner = 'O\'Neil' AND owner != 'O’Neil'", true),
        (r"subject LIKE 'Z_rich%\%'", true),
        ("LENGTH(subject) = 10 AND UPPER(LEFT(subject, 2)) = 'ZÜ'", true),
        ("RIGHT(subject, 9) = 'ürich 50%' AND SUBSTRING(subject, -9, 2) = 'ür'", true),
        ("TRIM('\u{a0} ') = '' AND SUBSTRING('ab', 2, 2147483647) = 'b'", true),
        ("LOWER(type) = type AND SUBSTRING(LOWER(subject), 2, 3) = 'üri'", true),
        ("SUBSTRING('ab', 1, -1) = ''", false),
        ("padded = 7 AND padded != '7' AND qty = '7' AND qty IN ('+07')", true),
        ("qty IN (7, 'x')", true),
        ("qty IN ('x', 7)", false),
        ("qty NOT IN (1, 'x')", false),
        ("qty IN (1, 3 + 4)", true),
        ("10 - 3 - 2 = +5 AND 2 + 3 * 4 = 14 AND 7 -1 = 6 AND -7 % 2 = -1", true),
        ("FALSE AND TRUE OR TRUE", true),
        ("NOT (type = 'x')", true),
        ("missing = 'x' OR TRUE", false),
        ("(EXISTS missing AND missing = 'x') OR TRUE", true),
        ("2147483647 + 1 = 2147483648", true),
        ("-2147483648 / -1 = 2147483648", true),
        ("--2147483648 = 2147483648", true),
        ("-2147483648 % -1 = 0", true),
    ] {
        assert_eq!(matches(source, EVENT), expected, "{source}");
    }
}

#[test]
fn a_failed_evaluation_returns_its_error() {
    use EvalError::{Cast, FunctionEvaluation, Math, MissingAttribute};
    for (source, expected) in [
        ("qty > 7", Ok(false)),
        ("missing = 'x' OR qty = 7", Err(MissingAttribute)),
        ("type > 1", Err(Cast)),
        ("qty", Err(Cast)),
        ("qty / 0.0 = 1", Err(Math)),
        ("LEFT(type, -1) = ''", Err(FunctionEvaluation)),
        (r#"{"exact":{"missing":"x"}}"#, Ok(false)),
        (r#"{"any":[{"sql":"type > 1"},{"sql":"5g"}]}"#, Ok(true)),
        (r#"{"any":[{"sql":"missing"},{"sql":"FALSE"}]}"#, Err(MissingAttribute)),
        (r#"{"any":[{"sql":"missing"},{"sql":"type > 1"},{"sql":"missing"}]}"#, Err(Cast)),
        (r#"{"not":{"not":{"sql":"type > 1"}}}"#, Err(Cast)),
    ] {
        assert_eq!(evaluate(source, EVENT), expected, "{source}");
    }
}

#[test]
fn a_bare_attribute_may_be_a_boolean_as_text() {
    for source in ["urgent", r#"{"sql":"urgent"}"#] {
        for (text, expected) in
            [("true", Ok(true)), ("False", Ok(false)), ("1", Err(EvalError::Cast))]
        {
            assert_eq!(evaluate(source, &[("urgent", Text(text))]), expected, "{source} {text}");
        }
    }
}

#[test]
fn a_likely_mistake_is_refused_but_keeps_its_meaning_once_stored() {
    for (source, position, advice, stored) in [
        ("TRUE OR TRUE AND FALSE", 14, "a OR (b AND c)", Ok(false)),
        ("5g AND 5g OR 5g AND 5g", 17, "a OR (b AND c)", Ok(true)),
        ("TRUE XOR TRUE AND FALSE", 15, "a XOR (b AND c)", Ok(false)),
        ("TRUE OR TRUE XOR TRUE", 14, "a OR (b XOR c)", Ok(false)),
        ("1 < qty < 3", 9, "a < b AND b < c", Ok(true)),
        ("NOT type = 'x'", 10, "NOT (a = b)", Err(EvalError::Cast)),
        ("5g AND NOT type LIKE 'x'", 17, "NOT (a = b)", Err(EvalError::Cast)),
        ("NOT qty IN (1)", 9, "NOT (a = b)", Err(EvalError::Cast)),
        ("qty > '2026-01-01'", 7, "strings have only", Err(EvalError::Cast)),
        ("'a' + qty = 1", 1, "strings have only", Err(EvalError::Cast)),
        ("type != null", 9, "EXISTS", Err(EvalError::MissingAttribute)),
    ] {
        for source in [source.to_owned(), format!(r#"[{{"sql":"{source}"}}]"#)] {
            let message = error_of(&source);
            assert!(message.contains(&format!(": at character {position}, ")), "{message}");
            assert!(message.contains(advice), "{message}");
            let filter = Filter::parse(&source).unwrap();
            assert_eq!(filter.evaluate(|name| look_up(EVENT, name)), stored, "{source}");
        }
    }
}

#[test]
fn dialects_compare_text_and_have_no_errors() {
    for (source, expected) in [
        (r#"{"exact":{"type":"com.shop.order","qty":"7","5g":"true"}}"#, true),
        (r#"{"exact":{"type":"com.shop.order","qty":"07"}}"#, false),
        (r#"{"exact":{"type":"com.shop"}}"#, false),
        (r#"{"prefix":{"Type":"com.shop"}}"#, true),
        (r#"{"prefix":{"type":"com%"}}"#, false),
        (r#"{"suffix":{"subject":"\u00fcrich 50%"}}"#, true),
        (r#"{"suffix":{"subject":"Z"}}"#, false),
        (r#"{"not":{"exact":{"missing":"x"}}}"#, true),
        (r#"{"not":{"sql":"missing = 'x'"}}"#, true),
        (r#"{"any":[{"sql":"1 / 0 = 1"},{"sql":"5g"}]}"#, true),
        (r#"{"all":[{"sql":"5g"},{"sql":"qty"}]}"#, false),
        (r#"{"not":{"any":[{"sql":"5g"},{"sql":"FALSE"}]}}"#, false),
        (r#" [{"sql":"5g"}, {"prefix":{"padded":"00"}}]"#, true),
        (r#"[{"sql":"5g"}, {"prefix":{"padded":"7"}}]"#, false),
        ("[]", true),
    ] {
        assert_eq!(matches(source, EVENT), expected, "{source}");
    }
}

#[test]
fn bad_sql_is_refused_with_its_position_and_cause() {
    for (source, position, cause) in [
        ("", 1, "expected a value or an attribute name, found the end"),
        ("  a = ", 7, "found the end"),
        ("'é' = 'ü' b", 11, "expected an operator or the end, found `b`"),
        ("a = “it's”", 5, "`“` (U+201C); write a straight quote"),
        ("a = 'b’", 5, "needs a closing straight quote"),
        ("a\u{200b} = 1", 2, "U+200B"),
        ("a == 1", 3, "write ="),
        ("a && b", 3, "write AND"),
        ("a is null", 3, "EXISTS"),
        ("a > 1.", 6, "digits after its point"),
        ("a > 1e2147483648", 5, "exponent fits 32 bits"),
        ("a AND or b", 7, "found `or`"),
        ("a NOT b", 7, "expected LIKE or IN"),
        ("a LIKE b", 8, "expected a pattern in quotes"),
        ("a IN ()", 7, "expected a value"),
        ("a IN (1 2)", 9, "expected an operator, `,` or `)`"),
        ("(a", 3, "expected an operator or `)`"),
        ("my_name = 1", 1, "only a-z and 0-9"),
        ("data.price > 1", 1, "cannot read an event's data"),
        ("1 = len(a)", 5, "LENGTH, LOWER"),
        ("left(a) = 'b'", 1, "LEFT(text, length), found 1 argument"),
        ("\"a = 'b'\"", 1, "expected a condition such as type = 'x', found a string"),
    ] {
        let message = error_of(source);
        assert!(message.starts_with(&format!("filter: at character {position}, ")), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_bad_dialect_is_refused_with_its_path_and_cause() {
    for (source, path, cause) in [
        ("{}", ": ", "an object with one member"),
        (r#"{"sql":"a","not":{}}"#, ": ", "an object with one member"),
        (r#"{"regex":{}}"#, ": ", "not or sql, found `\"regex\"`"),
        (r#"[{"sql":"a"},{"any":[7]}]"#, "[1].any[0]: ", "found `7`"),
        (r#"{"all":[]}"#, ".all: ", "at least one filter"),
        (r#"{"not":[{"sql":"a"}]}"#, ".not: ", "an object with one member"),
        (r#"{"exact":{}}"#, ".exact: ", "at least one attribute"),
        (r#"{"exact":{"":"a"}}"#, ".exact: ", "an attribute name"),
        (r#"{"prefix":{"a":""}}"#, ".prefix.a: ", "a string that is not empty"),
        (r#"{"suffix":{"a":7}}"#, ".suffix.a: ", "a string that is not empty"),
        (r#"{"sql":true}"#, ".sql: ", "a string of SQL"),
        (r#"[{"sql":"a ="}]"#, "[0].sql: ", "at character 4"),
        (r#"{"sql":"#, " is not valid JSON", "column 7"),
        ("{“sql”:1}", " is not valid JSON", "character 2, `“` (U+201C), is a typographic quote"),
        ("[\u{a0}]", " is not valid JSON", "(U+00A0), is no plain space"),
    ] {
        let message = error_of(source);
        assert!(message.starts_with(&format!("filter{path}")), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_member_of_a_request_compiles_as_its_source_does() {
    let from_json = |text: &str| Filter::from_json(Parser::default().parse(text.as_bytes())?);
    for (member, source) in [
        (r#"" a = \"b\" ""#, r#"a = "b""#),
        (r#"[ { "sql" : "a = 1" } ]"#, r#"[{"sql":"a = 1"}]"#),
        (r#""{ \"sql\": \"a\" }""#, r#"{"sql":"a"}"#),
    ] {
        let filter = from_json(member).unwrap();
        assert_eq!(filter.source(), source);
        assert_eq!(filter, compile(source));
    }
    assert_eq!(
        from_json("7").unwrap_err().message,
        "filter: expected a string of SQL, an object or a list, found `7`"
    );
}

#[test]
fn index_keys_are_the_narrowest_that_are_sound() {
    for (source, expected) in [
        ("type = 'a'", Some("type=a")),
        ("'07' = n", Some("n=07 n=7")),
        ("subject IN ('b', 'a', 'b')", Some("subject=a subject=b")),
        ("n IN ('TRUE')", Some("n=TRUE n=true")),
        (r"type LIKE 'a\_b_c%'", Some("type^a_b")),
        ("type LIKE 'a'", Some("type=a")),
        ("type = 'a' OR source LIKE 'b%'", Some("source^b type=a")),
        ("specversion = '1.0' AND type LIKE 'a%'", Some("type^a")),
        ("source LIKE 'a%' AND type = 'b'", Some("type=b")),
        ("type = 'a' AND subject LIKE 'b%' AND n > 1", Some("subject^b")),
        ("EXISTS n AND n = 'a'", Some("n=a")),
        (r#"{"exact":{"type":"a","subject":"b"}}"#, Some("subject=b")),
        (r#"{"any":[{"prefix":{"n":"a"}},{"sql":"n = 'b'"}]}"#, Some("n^a n=b")),
        (r#"[{"suffix":{"subject":"a"}},{"prefix":{"type":"b"}}]"#, Some("type^b")),
        (r#"{"not":{"exact":{"type":"a"}}}"#, None),
        ("n = '7.0'", Some("n=7 n=7.0")),
        ("n = 7", None),
        ("7 = n", None),
        ("n IN ('a', 7)", None),
        ("n IN ('a', type)", None),
        ("n NOT IN ('a')", None),
        ("type LIKE '%a'", None),
        ("type = 'a' OR n > 1", None),
        ("[]", None),
    ] {
        let shown = compile(source).index_keys().map(|index_keys| {
            let each = index_keys.into_iter().map(|index_key| {
                [index_key.attribute, index_key.text].join(if index_key.is_prefix {
                    "^"
                } else {
                    "="
                })
            });
            each.collect::<Vec<_>>().join(" ")
        });
        assert_eq!(shown.as_deref(), expected, "{source}");
    }
}
