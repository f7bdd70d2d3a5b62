//! The event parser: seeded properties on generated events, and what is repaired. `fuzz/` searches
//! without a seed.

use fastrand::Rng;
use millrace_event::{BatchReader, EventBuf, Events, Parser};
use millrace_protocol::{ApiError, ErrorCode};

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

        let alone = EventBuf::new(parser.parse(sent[0].as_bytes()).unwrap(), usize::MAX).unwrap();
        assert_eq!(alone.json(), events[0].concat(), "seed {seed}");

        let batch = format!("[{}]", sent.join(","));
        let batch = Events::of_array(parser.parse(batch.as_bytes()).unwrap(), usize::MAX).unwrap();
        let kept: Vec<_> = batch.iter().map(|it| it.json()).collect();
        assert_eq!(kept, events.map(|tokens| tokens.concat()), "seed {seed}");
    }
}

#[test]
fn a_batch_reads_the_same_at_once_and_one_event_at_a_time_however_it_is_damaged() {
    let (mut parser, mut accepted) = (Parser::default(), 0);
    let texts = |events: Events| Vec::from_iter(events.iter().map(|it| it.json().into_owned()));
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let events = Vec::from_iter((0..rng.usize(..4)).map(|_| {
            let tokens = event(rng);
            spaced(rng, &tokens)
        }));
        let mut text = format!(" [{} ] ", events.join(",")).into_bytes();
        let at = rng.usize(..text.len());
        match rng.u8(..4) {
            0 => text.truncate(at),
            1 => text.insert(at, *rng.choice(br#"[]{},"\ "#).unwrap()),
            2 => _ = text.remove(at),
            _ => {}
        }
        let whole = parser.parse(&text).and_then(|json| Events::of_array(json, usize::MAX)).ok();
        let stepwise = BatchReader::new(&text, usize::MAX).and_then(|mut reader| {
            let mut events = Events::with_capacity(0);
            while reader.read(&text, &mut parser, &mut events).ok()? {}
            Some(events)
        });
        accepted += u64::from(whole.is_some());
        assert_eq!(stepwise.map(texts), whole.map(texts), "seed {seed}");
    }
    assert!((SEEDS / 4..SEEDS * 3 / 4).contains(&accepted), "{accepted}");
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
            let error = parser.parse(broken).err().map(|error| error.code);
            assert_eq!(error, Some(ErrorCode::InvalidJson), "seed {seed}");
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

        let event =
            EventBuf::from_binary(&mut parser, headers, Some("application/json"), body.as_bytes())
                .unwrap();
        assert_eq!(event.text_attribute("subject"), Some(&*subject), "seed {seed}");
        assert!(event.json().contains(&format!(r#""data":{}"#, tokens.concat())), "seed {seed}");
    }
}

fn with(members: &str) -> Result<EventBuf, ApiError> {
    let json = format!("{{{REQUIRED},{members}}}");
    EventBuf::new(Parser::default().parse(json.as_bytes())?, usize::MAX)
}

/// Asserts that the event is repaired to this, and that this needs no repair.
#[track_caller]
fn assert_repaired(sent: &str, expected: &str) {
    let check = |json: &str| EventBuf::new(Parser::default().parse(json.as_bytes())?, usize::MAX);
    let (repaired, valid) = (check(sent).unwrap(), check(expected).unwrap());
    assert_eq!((&*repaired.json(), repaired.is_repaired()), (expected, true));
    assert_eq!((&*valid.json(), valid.is_repaired()), (expected, false));
}

#[test]
fn a_time_with_an_offset_is_repaired_and_keeps_its_digits() {
    for (sent, expected) in [
        ("2026-01-31T09:30:00.120+0000", "2026-01-31T09:30:00.120+00:00"),
        ("2026-01-31T09:30:00-0530", "2026-01-31T09:30:00-05:30"),
        ("2026-01-31T09:30Z", "2026-01-31T09:30:00Z"),
        ("2026-01-31T09:30+01:00[Europe/Paris]", "2026-01-31T09:30:00+01:00"),
        ("2026-01-31T09:30:00.1234567Z[UTC]", "2026-01-31T09:30:00.1234567Z"),
        ("2026-01-31T09:30:00GMT+01:00", "2026-01-31T09:30:00+01:00"),
        ("2026-01-31T09:30:00,5Z", "2026-01-31T09:30:00.5Z"),
        ("2026-01-31 09:30:00Z", "2026-01-31T09:30:00Z"),
        ("2026-01-31 09:30:00.25+01", "2026-01-31T09:30:00.25+01:00"),
        ("2026-01-31 09:30:00 UTC", "2026-01-31T09:30:00Z"),
        ("2026-01-31 09:30:00 +0100 CET", "2026-01-31T09:30:00+01:00"),
        ("20260131T093000Z", "2026-01-31T09:30:00Z"),
        ("Sat, 31 Jan 2026 09:30:00 GMT", "2026-01-31T09:30:00Z"),
        ("Sat, 31 Jan 2026 09:30:00 -0500", "2026-01-31T09:30:00-05:00"),
    ] {
        let event = |time| format!(r#"{{{REQUIRED},"time":"{time}"}}"#);
        assert_repaired(&event(sent), &event(expected));
    }
}

#[test]
fn an_ambiguous_or_malformed_time_is_refused() {
    for time in [
        r#""2026-01-31T09:30:00""#,
        r#""2026-01-31T09:30:00[Europe/Paris]""#,
        r#""2026-01-31 09:30:00 CST""#,
        r#""Sat, 31 Jan 2026 09:30:00 CST""#,
        r#""2026-01-31""#,
        r#""2026-02-30T09:30+0000""#,
        r#""2026-01-31T1:2:03Z""#,
        r#""2026-01-31T09:30.5Z""#,
        r#""01/02/2026 09:30:00 +0000""#,
        r#""202é-01-31T09:30é""#,
        "1769851800",
    ] {
        let error = with(&format!(r#""time":{time}"#)).unwrap_err();
        assert!(error.message.starts_with("time must be an RFC 3339 time with its zone"), "{time}");
    }
}

#[test]
fn a_source_is_encoded_no_more_than_it_needs() {
    for (sent, expected) in [
        ("/accounts/a#blobs/my file #2.txt", "/accounts/a#blobs/my%20file%20%232.txt"),
        ("/subscriptions/{id}", "/subscriptions/%7Bid%7D"),
        ("/a%20b/100%", "/a%20b/100%25"),
        ("http://[::1]:80/é f", "http://[::1]:80/%C3%A9%20f"),
        ("urn:till[4]", "urn:till%5B4%5D"),
        ("10.0.0.1:8080", "10.0.0.1%3A8080"),
    ] {
        let event = |it| format!(r#"{{"specversion":"1.0","id":"1","source":"{it}","type":"t"}}"#);
        assert_repaired(&event(sent), &event(expected));
    }
}

#[test]
fn other_members_are_repaired_and_the_rest_keep_their_text() {
    for (sent, expected) in [
        (r##""dataschema":"#","time":"","datacontenttype":"","n":1"##, r#""n":1"#),
        (r##""dataschema":"#1.0""##, r##""emdataschema":"#1.0""##),
        (r#""dataschema":"http://a/b c""#, r#""dataschema":"http://a/b%20c""#),
        (
            r#""tenant_id":7,"Trace-Id":"a\/b","a.b":true"#,
            r#""tenantid":7,"traceid":"a\/b","ab":true"#,
        ),
        (r#""txId":"5","txid":null"#, r#""txid":"5""#),
        (r#""txId":"5","txid":"5""#, r#""txid":"5""#),
        (
            r#""iodebeziumtxId":"5","iodebeziumtxid":"5:77""#,
            r#""iodebeziumsourcetxid":"5","iodebeziumtxid":"5:77""#,
        ),
        (r#""lsn":9007199254740993,"px":1.10"#, r#""lsn":"9007199254740993","px":"1.10""#),
        (r#""emttl":2592000000,"subject":7"#, r#""emttl":"2592000000","subject":"7""#),
        (r#""Data":[1e999, 1.10]"#, r#""data":[1e999,1.10]"#),
        (r#""data":null,"data_base64":"AA==""#, r#""data_base64":"AA==""#),
        (r#""data_base64":"-_\r\n8""#, r#""data_base64":"+/8=""#),
        (
            r#""datacontenttype":"text/plain","data":{"a": 1.10}"#,
            r#""datacontenttype":"text/plain","data":"{\"a\":1.10}""#,
        ),
    ] {
        assert_repaired(&format!("{{{REQUIRED},{sent}}}"), &format!("{{{REQUIRED},{expected}}}"));
    }
    let numbers = r#"{"specVersion":1.0,"id":1,"source":"/s","type":"t"}"#;
    assert_repaired(numbers, &format!("{{{REQUIRED}}}"));
}

#[test]
fn an_ambiguous_event_is_not_repaired() {
    for (members, cause) in [
        (r#""txId":"5","txid":"6""#, "txId and txid would both be named txid"),
        (r#""_id":"2""#, "id and _id would both be named id"),
        (r#""a_b":1,"a_b":1"#, "a_b is given twice"),
        (r#""dataBase64":"AA==""#, "dataBase64 is no attribute name"),
        (r#""da-ta":"x""#, "da-ta is no attribute name"),
        (r#""größe":1"#, "größe is no attribute name"),
        (r#""Payload":{}"#, "payload must be a string"),
        (r#""datacontenttype":"text/xml","data":{}"#, "data must be a string"),
    ] {
        let error = with(members).unwrap_err();
        assert!(error.message.starts_with(cause), "{members}: {error}");
    }
}

#[test]
fn a_repair_counts_against_the_size_limit() {
    let json = br#"{"specversion":"1.0","id":"1","source":"a b","type":"t"}"#;
    let check = |bytes_max| EventBuf::new(Parser::default().parse(json).unwrap(), bytes_max);
    assert_eq!(check(json.len() + 1).unwrap_err().code, ErrorCode::TooLarge);
    assert!(check(json.len() + 2).unwrap().is_repaired());
}
