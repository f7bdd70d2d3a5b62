//! The exact bytes of responses, chunks and events.

use millrace_proto_http::{Response, chunked, sse};

/// What `write` appends, having checked that earlier output is left alone.
fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = b"earlier\r\n".to_vec();
    write(&mut out);
    String::from_utf8(out).unwrap().strip_prefix("earlier\r\n").unwrap().to_owned()
}

#[test]
fn a_response_ends_in_one_of_three_ways() {
    let head = "HTTP/1.1 202 Accepted\r\nContent-Type: text/plain\r\nContent-Length: 2\r\n\r\n";
    assert_eq!(written(|out| Response::new(out, 202).head_only("text/plain", 2)), head);
    assert_eq!(
        written(|out| Response::new(out, 202).body("text/plain", b"ok")),
        [head, "ok"].concat()
    );
    assert_eq!(written(|out| Response::new(out, 100).finish()), "HTTP/1.1 100 Continue\r\n\r\n");
}

#[test]
fn an_unknown_status_has_an_empty_reason() {
    assert_eq!(written(|out| Response::new(out, 299).finish()), "HTTP/1.1 299 \r\n\r\n");
}

#[test]
fn a_header_value_cannot_start_a_line() {
    let response = written(|out| Response::new(out, 200).header("A", "1\r\nB: 2\0").finish());
    assert_eq!(response, "HTTP/1.1 200 OK\r\nA: 1  B: 2 \r\n\r\n");
}

#[test]
fn a_chunk_starts_with_its_size() {
    for size in [1, 15, 16, 0xabc, 0x1_0000] {
        let data = "x".repeat(size);
        let chunk = written(|out| chunked::write(out, |out| out.extend(data.bytes())));
        assert_eq!(chunk, format!("{size:08x}\r\n{data}\r\n"));
    }
}

#[test]
fn an_empty_chunk_is_not_written() {
    assert_eq!(written(|out| chunked::write(out, |_| {})), "");
}

#[test]
fn each_field_of_an_event_is_one_line() {
    for (name, id, data, expected) in [
        (None, None, "{}", "data: {}\n\n"),
        (None, Some("7"), "{}", "id: 7\ndata: {}\n\n"),
        (Some("live"), Some("7"), "{}", "event: live\nid: 7\ndata: {}\n\n"),
        (Some("a\nb"), Some("7\r\0"), "{\r\n\n}", "event: a b\nid: 7  \ndata: {   }\n\n"),
    ] {
        assert_eq!(
            written(|out| sse::event(out, name, id, |out| out.extend(data.bytes()))),
            expected
        );
    }
    assert_eq!(written(|out| sse::comment(out, "hi\ndata: x")), ": hi data: x\n\n");
}
