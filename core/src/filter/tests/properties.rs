//! Checks seeded random filters on random events, against simpler ways to the same answer.

use fastrand::Rng;
use millrace_wal::Value::{self, Boolean, Integer, Text};

use super::{compile, evaluate, look_up};
use crate::filter::function::FUNCTIONS;
use crate::filter::{Filter, IndexKey};

const SEEDS: u64 = 3000;
const NAMES: [&str; 3] = ["subject", "type", "n"];
/// Many of these are the same number or boolean, spelt differently.
const TEXTS: [&str; 16] = [
    "1",
    "01",
    "+1",
    "0",
    "-0",
    "-1",
    "true",
    "TRUE",
    "False",
    "é",
    "éa ",
    "tr",
    "1.0",
    "10E-1",
    "2.5",
    "9000000000",
];
const INTEGERS: [i32; 6] = [0, 1, -1, 2, i32::MIN, i32::MAX];

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn some(rng: &mut Rng, count_max: usize, mut one: impl FnMut(&mut Rng) -> String) -> Vec<String> {
    (0..rng.usize(1..=count_max)).map(|_| one(rng)).collect()
}

fn value(rng: &mut Rng) -> Value<'static> {
    match rng.u8(..4) {
        0 => Integer(pick(rng, &INTEGERS)),
        1 => Boolean(rng.bool()),
        _ => Text(pick(rng, &TEXTS)),
    }
}

fn event(rng: &mut Rng) -> Vec<(&'static str, Value<'static>)> {
    let whole = NAMES.map(|name| (name, value(rng)));
    whole.into_iter().filter(|_| rng.u8(..8) > 0).collect()
}

fn as_text(value: Value<'_>) -> String {
    match value {
        Text(text) => text.to_owned(),
        Integer(integer) => integer.to_string(),
        Boolean(boolean) => boolean.to_string(),
    }
}

fn literal(rng: &mut Rng) -> String {
    match value(rng) {
        Text(text) if text.ends_with(['0', '5']) && rng.bool() => text.to_owned(),
        Text(text) => format!("'{text}'"),
        other => as_text(other),
    }
}

fn term(rng: &mut Rng, depth: u8) -> String {
    match rng.u8(..if depth == 0 { 2 } else { 5 }) {
        0 => literal(rng),
        1 => pick(rng, &NAMES).to_owned(),
        2 => format!("-{}", term(rng, depth - 1)),
        3 => {
            let operator = pick(rng, &["+", "-", "*", "/", "%"]);
            format!("({})", some(rng, 3, |rng| term(rng, depth - 1)).join(operator))
        }
        _ => {
            let function = &FUNCTIONS[rng.usize(..FUNCTIONS.len())];
            let count = rng.usize(*function.arity.start()..=3.min(*function.arity.end()));
            let arguments: Vec<_> = (0..count).map(|_| term(rng, depth - 1)).collect();
            format!("{}({})", function.name, arguments.join(","))
        }
    }
}

fn sql(rng: &mut Rng, depth: u8) -> String {
    let (name, not) = (pick(rng, &NAMES), pick(rng, &["", "", "", "NOT"]));
    match rng.u8(..if depth == 0 { 7 } else { 12 }) {
        0 => format!("{name} = {}", literal(rng)),
        1 => format!("{} = {name}", literal(rng)),
        2 => format!("{name} {not} IN ({})", some(rng, 3, literal).join(",")),
        3 => format!("{name} {not} LIKE '{}{}'", pick(rng, &TEXTS), pick(rng, &["", "%", "_"])),
        4 => format!("{name} IN ({}, {})", literal(rng), term(rng, 1)),
        5 => format!("{} {} {}", term(rng, 2), pick(rng, &["=", "!=", "<"]), term(rng, 2)),
        6 => format!("{not} {} {name}", pick(rng, &["", "EXISTS"])),
        7 => format!("{not} ({})", sql(rng, depth - 1)),
        _ => {
            let operator = pick(rng, &[" AND ", " AND ", " OR ", " OR ", " XOR ", " = "]);
            [sql(rng, depth - 1), sql(rng, depth - 1)].join(operator)
        }
    }
}

fn dialect(rng: &mut Rng, depth: u8) -> String {
    let names = ["exact", "prefix", "suffix", "sql", "not", "all", "any"];
    let name = pick(rng, if depth == 0 { &names[..4] } else { &names });
    let body = match name {
        "sql" => format!(r#""{}""#, sql(rng, 1)),
        "not" => dialect(rng, depth - 1),
        "all" | "any" => format!("[{}]", some(rng, 3, |rng| dialect(rng, depth - 1)).join(",")),
        _ => format!(r#"{{"{}":"{}"}}"#, pick(rng, &NAMES), pick(rng, &TEXTS)),
    };
    format!(r#"{{"{name}":{body}}}"#)
}

fn source(rng: &mut Rng) -> String {
    if rng.bool() { sql(rng, 2) } else { dialect(rng, 2) }
}

#[test]
fn every_match_has_one_of_the_index_keys() {
    let mut checked = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let filter = Filter::parse(&source(rng)).unwrap();
        let index_keys = filter.index_keys();
        for event in (0..100).map(|_| event(rng)) {
            let is_match = filter.evaluate(|name| look_up(&event, name)) == Ok(true);
            let Some(index_keys) = index_keys.as_ref().filter(|_| is_match) else { continue };
            let holds = |index_key: &IndexKey| {
                look_up(&event, &index_key.attribute).map(as_text).is_some_and(|text| {
                    text == index_key.text
                        || index_key.is_prefix && text.starts_with(&index_key.text)
                })
            };
            assert!(
                index_keys.iter().any(holds),
                "seed {seed}: {filter:?} {event:?} {index_keys:?}"
            );
            checked += 1;
        }
    }
    assert!(checked > SEEDS, "only {checked} events matched a filter with anchors");
}

#[test]
fn a_damaged_filter_compiles_or_is_refused() {
    let noise: Vec<_> = "'\"\\()[]{},:%_-+=<!. \n\0\u{a0}“é😀9e".chars().collect();
    let mut compiled = 0;
    for seed in 0..4 * SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut chars: Vec<_> = source(rng).chars().collect();
        for _ in 0..rng.u8(1..4) {
            let start = rng.usize(..=chars.len());
            let end = chars.len().min(start + rng.usize(..3));
            chars.splice(start..end, rng.bool().then(|| pick(rng, &noise)));
        }
        match Filter::parse(&String::from_iter(chars)) {
            Err(error) => assert!(error.message.starts_with("filter"), "seed {seed}"),
            Ok(filter) => {
                let (stored, event) = (Filter::parse(filter.source()).unwrap(), event(rng));
                let [first, second] = [filter, stored].map(|filter| {
                    (filter.evaluate(|name| look_up(&event, name)), filter.index_keys(), filter)
                });
                assert_eq!(first, second, "seed {seed}");
                compiled += 1;
            }
        }
    }
    assert!((SEEDS / 2..3 * SEEDS).contains(&compiled), "{compiled} compiled");
}

#[test]
fn in_agrees_with_a_chain_of_comparisons() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (elements, event) = (some(rng, 5, literal), [("n", value(rng))]);
        let scan = format!("{} = n", elements.join(" = n OR "));
        let set = format!("n IN ({})", elements.join(","));
        assert_eq!(evaluate(&set, &event), evaluate(&scan, &event), "seed {seed}");
    }
}

#[test]
fn like_agrees_with_a_backtracking_matcher() {
    fn like(pattern: &[char], text: &[char]) -> bool {
        let (wanted, rest) = match pattern {
            [] => return text.is_empty(),
            ['%', rest @ ..] => return (0..=text.len()).any(|skip| like(rest, &text[skip..])),
            ['_', rest @ ..] => (text.first(), rest),
            ['\\', literal @ ('%' | '_'), rest @ ..] | [literal, rest @ ..] => {
                (Some(literal), rest)
            }
        };
        !text.is_empty() && text.first() == wanted && like(rest, &text[1..])
    }
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let pieces = ["a", "a", "é", "%", "%", "%", "_", "_", r"\%", r"\a"];
        let pattern = some(rng, 7, |rng| pick(rng, &pieces).to_owned()).concat();
        let filter = compile(&format!("n LIKE '{pattern}'"));
        let pattern: Vec<_> = pattern.chars().collect();
        // The last length is searched with vector instructions.
        for len in
            (0..10).chain((pattern.iter().filter(|it| **it == '%').count() < 4).then_some(70))
        {
            let text: Vec<_> =
                (0..len).map(|_| pick(rng, &['a', 'a', 'é', 'é', '%', '\\'])).collect();
            let string = String::from_iter(&text);
            assert_eq!(
                filter.evaluate(|_| Some(Text(&string))),
                Ok(like(&pattern, &text)),
                "seed {seed}"
            );
        }
    }
}
