//! Merge patches on text: any bytes give no panic, and two objects give what `serde_json`'s values do.

#![no_main]

use libfuzzer_sys::fuzz_target;
use millrace_protocol::patch;
use serde_json::{Map, Value, json};

/// RFC 7386, as it is written there.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    let target = target.as_object_mut().unwrap();
    for (name, value) in patch {
        match value {
            Value::Null => drop(target.remove(name)),
            _ => merge(target.entry(name).or_insert(Value::Null), value),
        }
    }
}

fn merged(state: &[u8], patch: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    patch::merge(state, patch, &mut out).unwrap();
    out
}

fuzz_target!(|input: &[u8]| {
    let (old, new) = input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or(0));
    let new = new.trim_ascii_start();
    patch::merge(old, new, &mut Vec::new());
    patch::diff(old, new, &mut Vec::new());
    patch::select(old, |name| name.len() % 2 == 0, &mut Vec::new());

    let parse = |text: &[u8]| serde_json::from_slice::<Map<_, _>>(text).map(Value::Object);
    let (Ok(old), Ok(new)) = (parse(old), parse(new)) else { return };
    let [old, new] = [old, new].map(|value| value.to_string().into_bytes());
    let (mut expected, mut delta) = (parse(&old).unwrap(), Vec::new());
    merge(&mut expected, &parse(&new).unwrap());
    assert_eq!(parse(&merged(&old, &new)).unwrap(), expected);
    if patch::diff(&old, &new, &mut delta).is_some() {
        assert_eq!(parse(&merged(&old, &delta)).unwrap(), parse(&new).unwrap());
    }
});
