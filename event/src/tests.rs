use fastrand::Rng;
use millrace_protocol::{ApiError, ErrorCode};

use crate::{EventBuf, Parser, Value};

const HEAD: &str = r#"{"specversion":"1.0","id":"1","source":"/s","type":"t""#;

fn check(text: &str) -> Result<EventBuf, ApiError> {
    EventBuf::new(Parser::default().parse(text.as_bytes())?, 1 << 20)
}

fn with(members: &str) -> Result<EventBuf, ApiError> {
    check(&format!("{HEAD},{members}}}"))
}

#[test]
fn numbers_keep_their_digits_whatever_their_size() {
    let data = r#""data":[9007199254740993,0.1234567890123456789,1.10,123456789012345678901234567890,1e999,-1E-999,-0]"#;
    assert_eq!(with(data).unwrap().json(), format!("{HEAD},{data}}}"));
}

#[test]
fn a_malformed_number_is_refused_beside_a_huge_one() {
    for bad in ["01", "1.", "-", "1e", "+1", ".5", "1.5.5", "1e5x", "--1"] {
        assert_eq!(
            with(&format!(r#""data":[1e999,{bad}]"#)).unwrap_err().code,
            ErrorCode::InvalidJson,
            "{bad}"
        );
    }
}

#[test]
fn only_white_space_between_tokens_and_null_attributes_are_removed() {
    let pretty = "\u{feff}{\r\n \"specversion\" : \"1.0\",\n\n\"id\":\"1\",\t\"subject\":null,\"source\":\"/s\",\"type\":\"t\",\n\"data\": { \"a b\" : [ 1 , \" \\n \" , { } , null ]\n}\n}\n";
    assert_eq!(
        check(pretty).unwrap().json(),
        format!(r#"{HEAD},"data":{{"a b":[1," \n ",{{}},null]}}}}"#)
    );
}

#[test]
fn attributes_are_found_with_their_types_and_without_escapes() {
    let event = with(r#""subject":"EUR\/\u20ac","\u0061b":7,"n":-3,"on":true,"s":"""#).unwrap();
    assert_eq!(event.attribute("subject"), Some(Value::Text("EUR/€")));
    assert_eq!(event.attribute("ab"), Some(Value::Integer(7)));
    assert_eq!(event.attribute("n"), Some(Value::Integer(-3)));
    assert_eq!(event.attribute("on"), Some(Value::Boolean(true)));
    assert_eq!(event.attribute("s"), Some(Value::Text("")));
    assert!(event.json().contains(r#""subject":"EUR\/\u20ac""#));
}

#[test]
fn an_error_names_the_invalid_member() {
    for (members, named) in [
        (r#""subject":"""#, "subject"),
        (r#""subject":"a\nb""#, "subject"),
        (r#""\u0069d":"2""#, "id is given twice"),
        (r#""time":"yesterday""#, "time"),
        (r#""$ref":"x""#, "$ref"),
        (r#""n":{}"#, "n must be"),
        (r#""emttl":"soon""#, "emttl"),
        (r#""emretain":1"#, "emretain"),
        (r#""data_base64":"!!""#, "data_base64"),
        (r#""data":1,"data_base64":"AA==""#, "not both"),
        (r#""datacontenttype":"text/xml","data":{}"#, "data must be a string"),
    ] {
        let error = with(members).unwrap_err();
        assert_eq!(error.code, ErrorCode::InvalidEvent, "{members}");
        assert!(error.message.contains(named), "{members}: {error}");
    }
    assert_eq!(check("{}").unwrap_err().message, "specversion is required");
}

#[test]
fn extending_replaces_an_attribute_and_reports_the_original_length() {
    let json = format!(r#"{HEAD},"emdlqreason":"old","data":[1]}}"#);
    let added = [("emdlqreason", Value::Text("a\"b")), ("emdlqattempts", Value::Integer(6))];
    let (event, original_len) = EventBuf::extended(&mut Parser::default(), &json, &added);
    assert_eq!(
        event.json(),
        format!(r#"{HEAD},"data":[1],"emdlqreason":"a\"b","emdlqattempts":6}}"#)
    );
    assert_eq!(&event.json()[..original_len], format!(r#"{HEAD},"data":[1]"#));
    assert_eq!(event.attribute("emdlqreason"), Some(Value::Text("a\"b")));
}

/// Compares the parser with `serde_json` on texts that are nearly JSON.
#[test]
fn the_parser_agrees_with_serde_json_on_mangled_events() {
    const PIECES: [&str; 20] = [
        "{", "}", "[", "]", ",", ":", "\"", "\\", " ", "\n", "0", "1", "-", ".", "e", "true",
        "null", "\"k\":", "é", "\u{1}",
    ];
    let mut parser = Parser::default();
    let mut accepted = 0;
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let mut data = String::from(r#"{"a":[1,-2.5,"x\"y",{"b":null}], "c" : true}"#);
        for _ in 0..rng.usize(1..4) {
            let at = data.floor_char_boundary(rng.usize(..=data.len()));
            let end = data.ceil_char_boundary(at + rng.usize(..3));
            data.replace_range(at..end, PIECES[rng.usize(..PIECES.len())]);
        }
        let text = format!(r#"{HEAD},"data":{data}}}"#);
        let expected = serde_json::from_str::<serde_json::Value>(&text).ok();
        let parsed = parser.parse(text.as_bytes());
        assert_eq!(parsed.is_ok(), expected.is_some(), "seed {seed}: {text}");
        if let Ok(event) = parsed.and_then(|json| EventBuf::new(json, 1 << 20)) {
            let expected = expected.unwrap();
            let kept: serde_json::Value = serde_json::from_str(&event.json()).unwrap();
            assert_eq!(kept["data"], expected["data"], "seed {seed}");
            assert!(!event.json().contains('\n'), "seed {seed}");
            accepted += 1;
        }
    }
    assert!(accepted > 1000, "only {accepted} texts were valid");
}

#[test]
fn a_name_that_is_given_twice_is_found_among_many() {
    let extensions = String::from_iter((0..40).map(|number| format!(r#","x{number}":1"#)));
    for twice in ["x0", "x30"] {
        let json = format!(
            r#"{{"specversion":"1.0","id":"1","source":"/","type":"t"{extensions},"{twice}":2}}"#
        );
        let error = EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), usize::MAX)
            .unwrap_err();
        assert_eq!(error.message, format!("{twice} is given twice"));
    }
}
