//! Frames built in the test, for cases that the test server never sends.

use std::io::Write;

use bytes::{BufMut, Bytes, BytesMut};
use serde_json::Value;

use super::*;

fn frame(encoding: u8, header: &[u8], body: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    frame.put_u32((4 + header.len() + body.len()) as u32);
    frame.put_u8(encoding);
    frame.put_uint(header.len() as u64, 3);
    [&frame, header, body].concat()
}

fn responses(pieces: &[&[u8]]) -> Result<Vec<Response>, DecodeError> {
    let (mut input, mut responses) = (BytesMut::new(), Vec::new());
    for piece in pieces {
        input.extend_from_slice(piece);
        while let Some(response) = Response::decode(&mut input)? {
            responses.push(response);
        }
    }
    Ok(responses)
}

fn response(fields: &str) -> Response {
    let header = format!(r#"{{"code":0,"flag":1,"extFields":{{{fields}}}}}"#);
    responses(&[&frame(0, header.as_bytes(), b"")]).unwrap().remove(0)
}

/// Builds a stored message at offset 42 of queue 3. A topic of over 127 bytes selects format V2.
fn stored(flags: u32, topic: &str, properties: &str, body: &[u8]) -> Vec<u8> {
    let is_v2 = topic.len() > 127;
    let mut rest = Vec::new();
    rest.put_u32(if is_v2 { 0xDAA3_20AB } else { 0xDAA3_20A7 });
    rest.put_u32(crc32fast::hash(body) & 0x7FFF_FFFF);
    rest.put_u32(3);
    rest.put_u32(0);
    rest.put_u64(42);
    rest.put_u64(9999);
    rest.put_u32(flags);
    rest.put_u64(1111);
    rest.put_bytes(0xAA, if flags & 0x10 == 0 { 8 } else { 20 });
    rest.put_u64(2222);
    rest.put_bytes(0xBB, if flags & 0x20 == 0 { 8 } else { 20 });
    rest.put_bytes(0, 12);
    for (field, width) in
        [(body, 4), (topic.as_bytes(), 1 + is_v2 as usize), (properties.as_bytes(), 2)]
    {
        rest.put_uint(field.len() as u64, width);
        rest.put_slice(field);
    }
    [&(4 + rest.len() as u32).to_be_bytes(), &rest[..]].concat()
}

fn only(stored: Vec<u8>) -> Message {
    let [message] = Message::decode_all(stored.into()).try_into().unwrap();
    message.unwrap()
}

fn header_of(request: &Request, keys: Option<&Keys>) -> Value {
    let frame = request.encode(7, keys);
    serde_json::Deserializer::from_slice(&frame[8..]).into_iter().next().unwrap().unwrap()
}

#[test]
fn responses_are_read_in_both_encodings_wherever_the_stream_is_cut() {
    let binary = b"\0\x11\x07\x01\x91\0\0\0\x09\0\0\0\x01\0\0\0\x02no\0\0\0\x09\0\x01k\0\0\0\x02-1";
    let wire = [
        frame(0, br#"{"code":0,"flag":1,"opaque":8,"remark":null,"extFields":null}"#, b"body"),
        frame(0, br#"{"code":40,"flag":2,"opaque":8,"language":"JAVA"}"#, b"a request"),
        frame(1, binary, b""),
    ]
    .concat();
    let whole = responses(&[&wire]).unwrap();
    let [first, second] = &whole[..] else { panic!("{whole:?}") };
    assert_eq!((first.id, first.code, &first.body[..]), (8, 0, &b"body"[..]));
    assert_eq!((second.id, second.code, &*second.remark, second.number("k")), (9, 17, "no", Ok(0)));
    for cut in 0..=wire.len() {
        assert_eq!(responses(&[&wire[..cut], &wire[cut..]]).unwrap(), whole, "cut at {cut}");
    }
}

#[test]
fn invalid_frames_are_refused() {
    let overlong_header = b"\0\0\0\x05\0\0\0\x09x";
    for wire in [
        &b"HTTP/1.1 400"[..],
        &[0; 4],
        overlong_header,
        &frame(2, b"{}", b""),
        &frame(0, b"{", b""),
    ] {
        assert!(responses(&[wire]).is_err(), "{wire:?}");
    }
}

#[test]
fn a_signature_covers_the_sorted_values_and_the_body() {
    // The values and the body join up to the second test case of RFC 2202.
    let keys = Keys { access: "what ".into(), secret: "Jefe".into() };
    let request = Request::new(1).with("b", "want ").with("a", "do ya ").with_body("for nothing?");
    let fields = &header_of(&request, Some(&keys))["extFields"];
    assert_eq!(fields["Signature"], "7/zfauXrL6LSdBbV8YTfnCWafHk=");
    assert!(!fields.to_string().contains("Jefe"));
}

#[test]
fn stored_messages_are_read_in_every_layout() {
    for topic in ["t", &"t".repeat(200)] {
        for flags in [0, 0x10, 0x20, 0x30] {
            let message = only(stored(flags, topic, "KEYS\x01k\x02odd\x02TAGS\x01a", b"hi"));
            assert_eq!((message.queue, message.offset, message.stored_at), (3, 42, 2222));
            assert_eq!(
                (&message.topic, message.body(2).unwrap()),
                (&topic.to_owned().into(), "hi".into())
            );
            assert!(message.properties().eq([("KEYS", &b"k"[..]), ("TAGS", b"a")]));
        }
    }
}

#[test]
fn a_damaged_message_does_not_affect_its_neighbours() {
    let good = stored(0, "t", "", b"hello");
    let is_readable = |it: &Result<Message, _>| it.as_ref().is_ok_and(|it| it.body(9).is_ok());
    let readable = |bytes: Vec<u8>| {
        Message::decode_all(bytes.into()).iter().map(is_readable).collect::<Vec<_>>()
    };
    for cut in 1..good.len() {
        assert_eq!(readable([&good, &good[..cut]].concat()), [true, false], "cut at {cut}");
    }
    // Its format, the length of its body, and its body.
    for at in [4, 84, 90] {
        let mut bad = good.clone();
        bad[at] ^= 0x40;
        assert_eq!(readable([bad, good.clone()].concat()), [false, true], "flipped at {at}");
    }
}

#[test]
fn bodies_are_decompressed_up_to_a_limit() {
    let plain = [b'x'; 10_000];
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    zlib.write_all(&plain).and(lz4.write_all(&plain)).unwrap();
    let (zlib, lz4) = (zlib.finish().unwrap(), lz4.finish().unwrap());
    let zstd =
        ruzstd::encoding::compress_to_vec(&plain[..], ruzstd::encoding::CompressionLevel::Fastest);
    for (flags, packed) in [(0x001, &zlib), (0x301, &zlib), (0x101, &lz4), (0x201, &zstd)] {
        let message = only(stored(flags, "t", "", packed));
        assert_eq!(message.body(plain.len()).unwrap(), plain[..], "flags {flags:x}");
        assert!(message.body(plain.len() - 1).is_err());
        assert!(only(stored(flags, "t", "", b"not compressed")).body(100).is_err());
    }
}

#[test]
fn a_batch_that_is_stored_whole_is_unpacked() {
    let mut batch = Vec::new();
    for body in ["one", "two"] {
        let mut member =
            OutboundMessage { body: body.as_bytes().into(), properties: String::new() };
        member.push_property("KEYS", body);
        member.push_property("TAGS", "cannot\x02be written");
        member.append_to(&mut batch);
    }
    let members = Message::decode_all(stored(0xC0, "t", "", &batch).into());
    assert_eq!(members.len(), 2);
    for (member, (offset, body)) in members.into_iter().flatten().zip([(42, "one"), (43, "two")]) {
        assert_eq!((member.offset, member.body(3)), (offset, Ok(Bytes::from(body))));
        assert!(member.properties().eq([("KEYS", body.as_bytes())]));
    }
}

#[test]
fn routes_are_read_in_apaches_dialect() {
    let broker = r#"{"cluster":"c\"{1:","brokerName":"a","brokerAddrs":{1:"h:2",0:"[::1]:1"}}"#;
    let orphan = r#"{"cluster":"d","brokerName":"b","brokerAddrs":{1:"h:3"}}"#;
    let queues = |name, perm| {
        format!(r#"{{"brokerName":"{name}","readQueueNums":8,"writeQueueNums":4,"perm":{perm}}}"#)
    };
    let (a, b) = (queues("a", 6), queues("b", 4));
    let route = format!(r#"{{"brokerDatas":[{broker},{orphan}],"queueDatas":[{a},{b}]}}"#);
    let expected = [
        BrokerQueues {
            broker: "a".into(),
            master: Some("[::1]:1".into()),
            readable: 8,
            writable: 4,
        },
        BrokerQueues { broker: "b".into(), master: None, readable: 8, writable: 0 },
    ];
    assert_eq!(BrokerQueues::decode_all(route.as_bytes()).unwrap(), expected);

    let clusters = format!(r#"{{"brokerAddrTable":{{"a":{broker},"b":{orphan}}}}}"#);
    let clusters = Cluster::decode_all(clusters.as_bytes()).unwrap();
    assert!(clusters.keys().eq([r#"c"{1:"#, "d"]));
}

#[test]
fn a_receipt_names_the_topic_that_holds_the_message() {
    let lease = r#""popTime":"500","invisibleTime":"10","reviveQid":"6""#;
    let pop = response(&format!(r#"{lease},"startOffsetInfo":"0 33 1;0 3 40;1 3 41;2 3 39""#));
    let ack = |receipt: &ReceiptHandle| {
        let fields = &header_of(&receipt.request(request_code::ACK, "g", "t"), None)["extFields"];
        ["topic", "queueId", "offset", "extraInfo"].map(|it| fields[it].as_str().unwrap()).join("|")
    };
    let receipt = |topic, properties| {
        ReceiptHandle::of(&only(stored(0, topic, properties, b"x")), &pop, "b", "g")
    };
    for (topic, properties, expected) in [
        ("t", "", "t|3|42|40 500 10 6 0 b 3 42"),
        ("%RETRY%g_t", "", "%RETRY%g_t|3|42|41 500 10 6 1 b 3 42"),
        ("%RETRY%g+t", "", "%RETRY%g+t|3|42|39 500 10 6 2 b 3 42"),
        ("t", "POP_CK\x011 2 3 4 1 c 0 9", "%RETRY%g_t|0|9|1 2 3 4 1 c 0 9"),
    ] {
        assert_eq!(ack(&receipt(topic, properties).unwrap()), expected);
    }
    assert!(receipt("t", "POP_CK\x011 2 3").is_err());

    let mut renewed = receipt("t", "").unwrap();
    renewed.renew(&response(r#""popTime":"900","invisibleTime":"20","reviveQid":"1""#)).unwrap();
    assert_eq!(ack(&renewed), "t|3|42|42 900 20 1 0 b 3 42");
}
