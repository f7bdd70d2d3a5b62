//! The files that JSONTestSuite says every parser must accept.

use std::path::Path;
use std::{env, fs};

use millrace_testkit::broker;

use crate::readers::Readers;
use crate::{ATTRIBUTE_HEADERS, event_text};

#[test]
#[ignore = "needs JSONTestSuite's y_ files in MILLRACE_CONFORMANCE_DIR/json"]
fn every_valid_json_text_passes_through_as_data() {
    let folder = env::var_os("MILLRACE_CONFORMANCE_DIR").expect("MILLRACE_CONFORMANCE_DIR is set");
    let files =
        Path::new(&folder).join("json").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|end| end == "json")).collect();
    assert_eq!(files.len(), 95);

    let broker = broker!();
    let mut readers = Readers::open(&broker, "t");
    let headers = [&ATTRIBUTE_HEADERS[..], &[("content-type", "application/json")]].concat();
    let with_data =
        |data: &str| event_text(&format!(r#""datacontenttype":"application/json","data":{data}"#));
    for file in files {
        println!("{}", file.display());
        let data = fs::read_to_string(file).unwrap();
        let expected = with_data(&without_whitespace(&data));
        broker.publish("t", &with_data(&data));
        readers.expect(&expected);
        broker.call("POST", "/events/publish?topic=t", &headers, data.as_bytes()).expect(202);
        readers.expect(&expected);
    }
}

/// Removes the white space between tokens, which is all that may change.
fn without_whitespace(json: &str) -> String {
    let (mut in_string, mut is_escaped) = (false, false);
    let keep = |character: &char| {
        in_string ^= *character == '"' && !is_escaped;
        is_escaped = *character == '\\' && !is_escaped;
        in_string || !character.is_ascii_whitespace()
    };
    json.chars().filter(keep).collect()
}
