//! Seeded properties of the event parser, on generated events. `fuzz/` searches without a seed.

use fastrand::Rng;
use millrace_core::{Code, Draft, Parser};

const SEEDS: u64 = 2000;
const REQUIRED: &str = r#""specversion":"1.0","id":"1","source":"/s","type":"t""#;

#[rustfmt::skip]
const SCALARS: [&str; 14] = [
    "null", "true", "false", "0", "-0", "1.10", "1e999", "-1E-999", "9007199254740993",
    "123456789012345678901234567890", r#""""#, r#"" a\\""#, r#""\"} \n""#, r#""\ud83c\udf0a €""#,
];

/// One event as its tokens, so that a test can put what it likes between them.
fn event(rng: &mut Rng) -> Vec<&'static str> {
    let mut tokens = vec!["{", REQUIRED, ",", r#""data""#, ":"];
    push_value(rng, 4, &mut tokens);
    tokens.push("}");
    tokens
}

fn push_value(rng: &mut Rng, depth: u8, tokens: &mut Vec<&'static str>) {
    if depth == 0 || rng.u8(..3) == 0 {
        return tokens.push(SCALARS[rng.usize(..SCALARS.len())]);
    }
    let is_object = rng.bool();
    tokens.push(if is_object { "{" } else { "[" });
    for (index, name) in [r#""id""#, r#""a b""#, r#""""#].iter().take(rng.usize(..4)).enumerate() {
        tokens.extend((index > 0).then_some(","));
        if is_object {
            tokens.extend([*name, ":"]);
        }
        push_value(rng, depth - 1, tokens);
    }
    tokens.push(if is_object { "}" } else { "]" });
}

fn spaced(rng: &mut Rng, tokens: &[&str]) -> String {
    let spaces = ["", "", " ", "\t", "\n", "\r\n\r\n"];
    tokens.iter().flat_map(|token| [spaces[rng.usize(..spaces.len())], token]).collect()
}

#[test]
fn every_token_comes_out_as_it_went_in_alone_or_in_a_batch() {
    let mut parser = Parser::default();
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let events = [event(rng), event(rng)];
        let sent = events.each_ref().map(|tokens| spaced(rng, tokens));

        let alone = Draft::new(parser.parse(sent[0].as_bytes()).unwrap(), usize::MAX).unwrap();
        assert_eq!(alone.json(), events[0].concat(), "seed {seed}");

        let batch = format!("[{}]", sent.join(","));
        let batch = Draft::batch(parser.parse(batch.as_bytes()).unwrap(), usize::MAX).unwrap();
        let kept: Vec<_> = batch.iter().map(Draft::json).collect();
        assert_eq!(kept, events.map(|tokens| tokens.concat()), "seed {seed}");
    }
}

#[test]
fn an_event_that_is_cut_short_or_lacks_a_bracket_is_not_json() {
    let mut parser = Parser::default();
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut tokens = event(rng);
        let whole = spaced(rng, &tokens).into_bytes();
        let brackets: Vec<_> =
            (0..tokens.len()).filter(|at| "{}[]".contains(tokens[*at])).collect();
        tokens.remove(rng.choice(brackets).unwrap());
        for broken in [&whole[..rng.usize(..whole.len())], spaced(rng, &tokens).as_bytes()] {
            let refusal = parser.parse(broken).err().map(|refusal| refusal.code);
            assert_eq!(refusal, Some(Code::InvalidJson), "seed {seed}");
        }
    }
}

#[test]
fn binary_mode_keeps_the_tokens_of_its_body_and_decodes_a_header_once() {
    let mut parser = Parser::default();
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut tokens = Vec::new();
        push_value(rng, 4, &mut tokens);
        let subject: String = (0..rng.usize(1..9))
            .map(|_| rng.choice(['%', '4', '1', '"', '\\', '€']).unwrap())
            .collect();
        let escaped: String = subject.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let headers = [
            ("specversion", "1.0"),
            ("id", "1"),
            ("source", "/s"),
            ("type", "t"),
            ("subject", &escaped),
        ];
        let headers = headers.into_iter().map(|(name, value)| (name, value.as_bytes()));
        let body = spaced(rng, &tokens);

        let draft =
            Draft::from_binary(&mut parser, headers, Some("application/json"), body.as_bytes())
                .unwrap();
        assert_eq!(draft.text_attribute("subject"), Some(&*subject), "seed {seed}");
        assert!(draft.json().contains(&format!(r#""data":{}"#, tokens.concat())), "seed {seed}");
    }
}
