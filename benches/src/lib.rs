//! What the microbenchmarks in `benches/` have in common.

use millrace_core::{EventBuf, Parser};

/// The size of the usual event, as in `millrace-load`.
pub const EVENT_BYTES: usize = 256;

/// A price quote whose JSON has exactly `bytes`: as many levels of a book as fit, then padding.
pub fn event_json(bytes: usize) -> String {
    const START: &str = concat!(
        r#"{"specversion":"1.0","id":"4711","source":"/desk/fx","type":"quote","subject":"EUR/USD","#,
        r#""time":"2026-01-31T09:30:00.123Z","data":{"book":["#
    );
    const LEVEL: &str = r#"{"px":1.08423,"qty":250000},"#;
    const END: &str = "]}}";
    let room = bytes - START.len() - END.len() - r#""""#.len();
    let (levels, padding) = (LEVEL.repeat(room / LEVEL.len()), "x".repeat(room % LEVEL.len()));
    format!(r#"{START}{levels}"{padding}"{END}"#)
}

/// Parses and validates an event as a publish does.
pub fn parse_event(parser: &mut Parser, json: &str) -> EventBuf {
    let checked = parser.parse(json.as_bytes()).and_then(|event| EventBuf::new(event, json.len()));
    checked.expect("the event is valid")
}
