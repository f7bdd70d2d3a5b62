use serde_json::{Value, json};

use super::*;

fn text_of(write: impl FnOnce(&mut Vec<u8>) -> Option<()>) -> Option<String> {
    let mut out = Vec::new();
    write(&mut out).map(|()| String::from_utf8(out).unwrap())
}

fn merged(state: &str, patches: &str) -> String {
    text_of(|out| merge(state.as_bytes(), patches.as_bytes(), out)).unwrap()
}

fn patch_between(old: &str, new: &str) -> Option<String> {
    text_of(|out| diff(old.as_bytes(), new.as_bytes(), out))
}

/// The algorithm as the RFC gives it.
fn plain_merge(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    let target = target.as_object_mut().unwrap();
    for (name, value) in patch {
        match value {
            Value::Null => drop(target.remove(name)),
            _ => plain_merge(target.entry(name).or_insert(Value::Null), value),
        }
    }
}

fn random_object(rng: &mut fastrand::Rng, depth: usize) -> Value {
    let member = |_| {
        let name = rng.choice(["a", "b", "c", "", "q\"", "\\", "é", "{", ","]).unwrap();
        let value = match rng.u8(..if depth == 0 { 5 } else { 8 }) {
            0 => Value::Null,
            1 => json!([{ "x": null }, "]}", [rng.u8(..2)]]),
            2 => json!("\\\",}{"),
            3 | 4 => json!(rng.u8(..3)),
            _ => random_object(rng, depth - 1),
        };
        (name.to_owned(), value)
    };
    Value::Object((0..depth + 2).map(member).collect())
}

#[test]
fn digits_escapes_and_the_order_of_members_are_kept() {
    for (state, patches, expected) in [
        (r#"{"a":1.10,"b":2}"#, r#"{"b":1e999}"#, r#"{"a":1.10,"b":1e999}"#),
        (r#"{"a":1,"b":2}"#, r#"{"\u0061":"\u00e9"}"#, r#"{"a":"\u00e9","b":2}"#),
        (
            r#"{"a":1,"b":2}"#,
            r#"{"a":null}{"a":9007199254740993}"#,
            r#"{"b":2,"a":9007199254740993}"#,
        ),
        (r#"{"a":{"x":1}}"#, r#"{"a":0}{"a":{"y":{"z":null}}}"#, r#"{"a":{"y":{}}}"#),
        (r#"{"e":null}"#, r#"{"a":[null]}"#, r#"{"e":null,"a":[null]}"#),
        ("{}", r#"{"a":1,"a":2}{}"#, r#"{"a":2}"#),
    ] {
        assert_eq!(merged(state, patches), expected, "{state} with {patches}");
    }
}

#[test]
fn a_patch_has_only_what_changed() {
    for (old, new, expected) in [
        (r#"{"a":1.1,"b":2}"#, r#"{"b":2,"a":1.10}"#, Some(r#"{"a":1.10}"#)),
        (
            r#"{"a":{"x":1,"y":2},"b":{}}"#,
            r#"{"a":{"y":3},"b":{}}"#,
            Some(r#"{"a":{"y":3,"x":null}}"#),
        ),
        (r#"{"a":1,"n":null}"#, r#"{"a":{},"n":null}"#, Some(r#"{"a":{}}"#)),
        (r#"{"a":1}"#, r#"{"a":1}"#, Some("{}")),
        (r#"{"a":1}"#, r#"{"a":null}"#, None),
        ("{}", r#"{"a":{"b":null}}"#, None),
    ] {
        assert_eq!(patch_between(old, new).as_deref(), expected, "from {old} to {new}");
    }
}

#[test]
fn members_are_selected_by_their_names_at_the_top() {
    let object = br#"{"x":{"bid":1},"b\u0069d":1.10,"s":"\"ask\":1","ask":[2,{}]}"#;
    let selected = text_of(|out| select(object, |name| name == b"bid" || name == b"ask", out));
    assert_eq!(selected.unwrap(), r#"{"b\u0069d":1.10,"ask":[2,{}]}"#);
}

#[test]
fn it_agrees_with_the_plain_algorithm_however_the_patches_are_grouped() {
    let (mut rng, mut diffs) = (fastrand::Rng::with_seed(7386), 0);
    for _ in 0..500 {
        let mut expected = random_object(&mut rng, 2);
        let first = expected.to_string();
        let (mut state, mut patches) = (first.clone(), String::new());
        for _ in 0..5 {
            let patch = random_object(&mut rng, 2);
            plain_merge(&mut expected, &patch);
            patches += &patch.to_string();
            state = merged(&state, &patch.to_string());
        }
        assert_eq!(serde_json::from_str::<Value>(&state).unwrap(), expected);
        assert_eq!(merged(&first, &patches), state);

        let patch = patch_between(&first, &state).expect("no patch adds a null");
        assert_eq!(serde_json::from_str::<Value>(&merged(&first, &patch)).unwrap(), expected);
        if let Some(back) = patch_between(&state, &first) {
            plain_merge(&mut expected, &serde_json::from_str(&back).unwrap());
            assert_eq!(expected.to_string(), first);
            diffs += 1;
        }
    }
    assert!(diffs > 100, "{diffs}");
}

#[test]
fn text_that_is_cut_short_or_nested_without_end_gives_nothing() {
    let text = r#"{"a\"":[1,"]"],"b":{"c":"\\"}}"#;
    for cut in 0..text.len() {
        assert_eq!(text_of(|out| merge(&text.as_bytes()[..cut], b"", out)), None, "cut at {cut}");
    }
    assert_eq!(text_of(|out| merge(r#"{"a":"#.repeat(100_000).as_bytes(), b"", out)), None);
}
