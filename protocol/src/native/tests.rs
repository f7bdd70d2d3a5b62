use fastrand::Rng;

use super::*;
use crate::{Data, Encoding, Value};

const SEEDS: u64 = 300;

fn quote_attributes() -> AttributeListBuf {
    let texts = [("specversion", "1.0"), ("source", "/fx"), ("type", "quote")];
    texts.into_iter().map(|(name, text)| (name, Value::Text(text))).collect()
}

fn quote<'a>(shared: &'a AttributeListBuf, number: u64, data: &'a [u8]) -> EventFields<'a> {
    EventFields {
        topic: "fx",
        id: Id::Numbered("q-", number),
        subject: Some("EUR/USD"),
        time: Some(Time { ticks: 1_769_851_800_000 + 250 * number, digits: 3 }),
        shared: shared.as_list(),
        own: AttributeList::default(),
        data: Data::bytes(data),
        place: None,
    }
}

fn cursor(position: u64, offset: u64) -> Cursor<'static> {
    let parts = [0x01aa_bbcc_0000_0007_u64, position, offset].map(u64::to_be_bytes);
    Cursor::Bytes(parts.concat().try_into().unwrap())
}

/// One of each frame, by the name under which `docs/protocol.md` has its bytes.
fn vectors() -> Vec<(&'static str, Vec<u8>)> {
    let (shared, mut encoder) = (quote_attributes(), Encoder::default());
    let mut with_events = |frame, events: &[EventFields<'_>]| {
        let (mut block, mut out) = (Block::default(), Vec::new());
        events.iter().for_each(|event| encoder.encode(event, &mut block));
        block.write_start(frame, &mut Head::default(), &mut out);
        [&out, block.body()].concat()
    };
    let quotes = [quote(&shared, 1, &[0xde, 0xad]), quote(&shared, 2, &[0xbe, 0xef])];
    let placed = |index: usize, place| EventFields { place: Some(place), ..quotes[index] };
    let in_feed = |index, position, offset| {
        placed(index, Place { offset, cursor: Some(cursor(position, offset)), ..Place::default() })
    };
    let own = AttributeListBuf::from_iter([
        ("emttl", Value::Integer(500)),
        ("emretain", Value::Boolean(false)),
    ]);
    let delivery = EventFields {
        id: Id::Text("a"),
        subject: None,
        time: None,
        own: own.as_list(),
        data: Data::json("{}"),
        ..placed(0, Place { offset: 9, attempt: 2, ..Place::default() })
    };
    let mut all = vec![
        (
            "PUBLISH",
            with_events(
                Frame::Publish { is_atomic: false, skip: 0, unanswered: 0, events: &[] },
                &quotes,
            ),
        ),
        (
            "EVENTS",
            with_events(
                Frame::Events { feed: 1, kind: EventKind::Live, is_first: true, events: &[] },
                &[in_feed(0, 4096, 41), in_feed(1, 4296, 42)],
            ),
        ),
        (
            "DELIVERIES",
            with_events(Frame::Deliveries { subscribe: 2, first: 0, events: &[] }, &[delivery]),
        ),
    ];
    let (failure, mut buffer) =
        (Failure { status: 403, code: "forbidden", message: "no" }, Vec::new());
    let welcome = Welcome {
        version: 1,
        remembers_numbers: true,
        frame_bytes_max: 2 << 20,
        credit_frames: 1000,
        credit_bytes: 4 << 20,
        keepalive_ms: 15_000,
    };
    let event = WholeEvent { attributes: own.as_list(), data: Data::text("hi") };
    let frames = [
        (
            "HELLO",
            Frame::Hello {
                version: 1,
                publisher: std::array::from_fn(|it| it as u8),
                credit: 1 << 20,
            },
        ),
        ("WELCOME", Frame::Welcome(welcome)),
        ("ERROR", Frame::Error(failure)),
        ("PING", Frame::Ping),
        ("PONG", Frame::Pong),
        ("MESSAGE", Frame::Message { json: r#"{"op":"ok","id":3}"#, event: Some(event) }),
        ("DEFINE_TEXT", encoder.definition(0)),
        ("DEFINE_ATTRIBUTES", encoder.definition(1)),
        ("DEFINE_TEXT", encoder.definition(2)),
        ("DEFINE_TEXT", encoder.definition(3)),
        ("FORGET", Frame::Forget),
        ("ACCEPTED", Frame::Accepted { end: 300 }),
        ("REFUSED", Frame::Refused { first: 7, count: 2, failure }),
        ("CREDIT", Frame::Credit { bytes: 65_536 }),
        (
            "ACK",
            Frame::Ack { id: 0, ranges: Ranges::new([0..200, 205..206].into_iter(), &mut buffer) },
        ),
        ("NACK", Frame::Nack { id: 4, number: 200, delay_ms: 1000, requeue: true }),
        ("EXTEND", Frame::Extend { id: -1, number: 201, timeout_ms: 0 }),
    ];
    for (name, frame) in frames {
        let mut out = Vec::new();
        frame.write(&mut out);
        assert_eq!(Frame::read(&mut &out[..], usize::MAX), Ok(Some(frame)));
        all.push((name, out));
    }
    all
}

#[test]
fn the_description_has_the_bytes_of_each_frame() {
    let description = include_str!("../../../docs/protocol.md").replace(' ', "");
    let rows = vectors()
        .into_iter()
        .map(|(name, bytes)| format!("|`{name}`|`{}`|", const_hex::encode(bytes)));
    let missing = Vec::from_iter(rows.filter(|row| !description.contains(row)));
    assert!(missing.is_empty(), "{}", missing.join("\n"));
}

/// Reads frames as a connection does, from input that comes in two pieces.
fn read_all(pieces: [&[u8]; 2]) -> Vec<String> {
    let (mut buffered, mut frames) = (Vec::new(), Vec::new());
    for piece in pieces {
        buffered.extend_from_slice(piece);
        let mut rest = &buffered[..];
        while let Some(frame) = Frame::read(&mut rest, 1000).unwrap() {
            frames.push(format!("{frame:?}"));
        }
        buffered = rest.to_vec();
    }
    frames
}

#[test]
fn frames_read_the_same_wherever_the_input_is_cut() {
    let mut wire = Vec::from_iter(vectors().into_iter().flat_map(|(_, bytes)| bytes));
    Frame::DefineText { slot: 300, text: &"long".repeat(100) }.write(&mut wire);
    let whole = read_all([&wire, &[]]);
    assert_eq!(whole.len(), vectors().len() + 1);
    for cut in 0..wire.len() {
        assert_eq!(read_all([&wire[..cut], &wire[cut..]]), whole, "cut at {cut}");
    }
}

#[test]
fn a_bad_frame_is_named() {
    let cases: [(&[u8], &str); 6] = [
        (&[0], "a frame ends inside one of its fields"),
        (&[1, 99], "a frame is of no known kind"),
        (&[0xff; 10], "a number is too large for its field"),
        (&[0xe9, 7], "a frame may have 1000 bytes"),
        (&[3, 7, 0, 0xff], "a text is not UTF-8"),
        (&[5, 8, 0, 1, b'a', 9], "an attribute's value is of no known type"),
    ];
    for (mut bytes, message) in cases {
        assert_eq!(Frame::read(&mut bytes, 1000).unwrap_err().message, message);
    }
    assert_eq!(Frame::read(&mut &[2, 200, 1][..], 1000), Ok(Some(Frame::Optional { kind: 200 })));
}

/// The two ends of one direction.
#[derive(Default)]
struct Link {
    encoder: Encoder,
    decoder: Decoder,
    sent: Head,
    received: Head,
}

impl Link {
    /// Sends events in one frame, checks what arrives, and returns the size of the frame.
    fn pass(
        &mut self,
        frame: Frame<'_>,
        events: &[EventFields<'_>],
        times: &[Option<&str>],
    ) -> usize {
        let (defined, mut block, mut wire) = (self.encoder.slots(), Block::default(), Vec::new());
        events.iter().for_each(|event| self.encoder.encode(event, &mut block));
        for slot in defined..self.encoder.slots() {
            assert!(block.slots().contains(&(slot as Slot)));
            match self.encoder.definition(slot as Slot) {
                Frame::DefineText { slot, text } => self.decoder.define_text(slot, text).unwrap(),
                Frame::DefineAttributes { slot, attributes } => {
                    self.decoder.define_attributes(slot, attributes).unwrap()
                }
                other => panic!("{other:?}"),
            }
        }
        block.write_start(frame, &mut self.sent, &mut wire);
        wire.extend_from_slice(block.body());
        let (Frame::Publish { events: mut rest, .. } | Frame::Events { events: mut rest, .. }) =
            Frame::read(&mut &wire[..], usize::MAX).unwrap().unwrap()
        else {
            panic!()
        };
        let mut expanded = 0;
        for (index, sent) in events.iter().enumerate() {
            let got = self.decoder.decode(&mut rest, &mut self.received).unwrap();
            let id = match sent.id {
                Id::Numbered(prefix, number) => format!("{prefix}{number}"),
                Id::Text(id) => id.into(),
            };
            assert_eq!((got.topic, got.id, got.subject), (sent.topic, &*id, sent.subject));
            assert_eq!(
                (got.shared, got.own, got.data, got.place),
                (sent.shared, sent.own, sent.data, sent.place)
            );
            assert!(times.get(index).is_none_or(|time| got.time == *time));
            assert!(got.expanded_bytes() <= sent.expanded_bytes_max());
            expanded += sent.expanded_bytes_max();
        }
        assert!(rest.is_empty() && block.expanded_bytes() <= expanded);
        wire.len()
    }
}

const PUBLISH: Frame<'_> =
    Frame::Publish { is_atomic: false, skip: 0, unanswered: 1000, events: &[] };
const EVENTS: Frame<'_> =
    Frame::Events { feed: 1, kind: EventKind::Live, is_first: false, events: &[] };

#[test]
fn a_quote_of_40_bytes_takes_at_most_64_even_in_a_frame_of_its_own() {
    let (shared, subjects) =
        (quote_attributes(), Vec::from_iter((0..5000).map(|it| format!("S{it}"))));
    let (mut up, mut down) = (Link::default(), Link::default());
    for number in 1..20_000 {
        // They come a second apart, have times in nanoseconds, and lie 8,000 bytes apart in the log.
        let time =
            Some(Time { ticks: 1_769_851_800_123_456_789 + number * 1_000_000_007, digits: 9 });
        let event = EventFields {
            subject: Some(&subjects[number as usize % 5000]),
            time,
            ..quote(&shared, number, &[7; 40])
        };
        let place = Place {
            offset: number,
            cursor: Some(cursor(number * 8000, number)),
            ..Place::default()
        };
        let sizes = [
            up.pass(PUBLISH, &[event], &[]),
            down.pass(EVENTS, &[EventFields { place: Some(place), ..event }], &[]),
        ];
        assert!(number == 1 || sizes.iter().all(|size| *size <= 64), "{sizes:?}");
    }
}

#[test]
fn any_events_arrive_as_they_were_sent() {
    const TIMES: [&str; 5] = [
        "2026-01-31T09:30:00Z",
        "2026-01-31T09:30:00.000Z",
        "2026-01-31T09:30:01.012345678Z",
        "1970-01-01T00:00:00.5Z",
        "9999-12-31T23:59:59.999Z",
    ];
    let lists = [
        AttributeListBuf::default(),
        quote_attributes(),
        AttributeListBuf::from_iter([("n", Value::Integer(i32::MIN)), ("b", Value::Boolean(true))]),
    ];
    for seed in 0..SEEDS {
        let (mut rng, mut link) = (Rng::with_seed(seed), Link::default());
        for _ in 0..10 {
            let times = Vec::from_iter(
                (0..rng.usize(1..8)).map(|_| rng.choice(TIMES).filter(|_| rng.bool())),
            );
            let event = |time: &Option<&str>| {
                let offset = rng.u64(..) >> rng.u8(..64);
                let cursors = [None, Some(Cursor::Text("a.b")), Some(cursor(rng.u64(..), offset))];
                let place = Place {
                    offset,
                    partition: rng.bool().then(|| rng.u32(..9)),
                    attempt: rng.u32(..3),
                    cursor: rng.choice(cursors).unwrap(),
                };
                let encoding = Encoding::from_bits(rng.u8(..));
                EventFields {
                    topic: rng.choice(["a", "b/é", ""]).unwrap(),
                    id: Id::of(rng.choice(["1", "q-07", "x", "18446744073709551615"]).unwrap()),
                    subject: rng.choice([None, Some("a"), Some("")]).unwrap(),
                    time: time.map(|time| link.encoder.parse_time(time).unwrap()),
                    shared: lists[rng.usize(..3)].as_list(),
                    own: lists[rng.usize(..3)].as_list(),
                    data: Data {
                        encoding,
                        bytes: &[0x80; 300]
                            [..rng.usize(..300) * usize::from(encoding != Encoding::None)],
                    },
                    place: rng.bool().then_some(place),
                }
            };
            let events = Vec::from_iter(times.iter().map(event));
            link.pass(EVENTS, &events, &times);
        }
    }
}

#[test]
fn an_id_is_numbered_only_if_its_text_comes_back_and_its_prefix_is_likely_to_repeat() {
    let numbered = [
        ("17", "", 17),
        ("0", "", 0),
        ("q17", "q", 17),
        ("order-007", "order-00", 7),
        ("a-long-prefix-000", "a-long-prefix-00", 0),
    ];
    for (id, prefix, number) in numbered {
        assert_eq!(Id::of(id), Id::Numbered(prefix, number));
    }
    for id in ["", "abc", "18446744073709551616", "0b4f3c2e-9d1a-4c55-8e0f-5a7d2c9b1e42"] {
        assert_eq!(Id::of(id), Id::Text(id));
    }
}

#[test]
fn a_time_that_would_come_back_changed_stays_text() {
    let mut encoder = Encoder::default();
    assert!(encoder.parse_time("2016-12-31T23:59:59Z").is_some());
    let others = [
        "2016-12-31T23:59:60Z",
        "2016-12-31t23:59:59Z",
        "2016-12-31T23:59:59z",
        "2016-12-31T23:59:59+00:00",
        "2016-12-31T23:59:59.Z",
        "2016-12-31T23:59:59.1234567890Z",
        "2016-12-31T23:59:59.+1Z",
        "1969-12-31T23:59:59Z",
        "9999-12-31T23:59:59.123456789Z",
    ];
    for text in others {
        assert_eq!(encoder.parse_time(text), None, "{text}");
    }
}

#[test]
fn the_tables_are_bounded_and_a_sender_that_heeds_its_own_never_overfills_the_other() {
    for name_bytes in [8, NAME_BYTES_MAX] {
        let (shared, mut link) = (quote_attributes(), Link::default());
        let mut number = 0;
        while link.encoder.has_room() {
            let subject = format!("{number:0name_bytes$}");
            link.pass(
                PUBLISH,
                &[EventFields { subject: Some(&subject), ..quote(&shared, 1, &[]) }],
                &[],
            );
            number += 1;
        }
        assert!((25..1 << 16).contains(&number));
        assert!(link.decoder.define_text(0, "again").is_err());
    }
    let (mut decoder, name) = (Decoder::default(), "x".repeat(NAME_BYTES_MAX));
    assert_eq!((0..).position(|slot| decoder.define_text(slot, &name).is_err()), Some(32));
}
