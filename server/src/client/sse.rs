//! Reads the server-sent events of a feed.

use std::io::{self, BufRead};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// A CloudEvent's JSON.
    Event(String),
    /// A message about the feed itself, such as `live`.
    Notice { name: String, data: String },
}

/// Returns `None` at the end of the stream. An incomplete last message is dropped.
pub(super) fn next_message(stream: &mut impl BufRead) -> io::Result<Option<Message>> {
    let mut name = None;
    let mut data_lines = Vec::new();
    for line in stream.lines() {
        let line = line?;
        let (field, value) = line.split_once(':').unwrap_or((&line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            "event" => name = Some(value.to_owned()),
            "data" => data_lines.push(value.to_owned()),
            _ if !line.is_empty() => {} // A cursor or a keep-alive comment.
            _ if data_lines.is_empty() => name = None,
            _ => {
                // To JSON a space is as good as a line break, and it keeps the event on one line.
                let data = data_lines.join(" ");
                return Ok(Some(match name {
                    Some(name) => Message::Notice { name, data },
                    None => Message::Event(data),
                }));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn messages(mut stream: impl BufRead) -> Vec<Message> {
        std::iter::from_fn(|| next_message(&mut stream).unwrap()).collect()
    }

    #[test]
    fn a_stream_reads_the_same_wherever_it_is_cut() {
        let wire = ": keep-alive\n\nevent: live\nid: c0\ndata: {}\n\n\
                    id: c1\r\n:\r\ndata: {\"a\":\"é: b\"}\r\n\r\n\
                    event: empty\n\ndata:[1,\ndata: 2]\n\n";
        let expected = [
            Message::Notice { name: "live".into(), data: "{}".into() },
            Message::Event("{\"a\":\"é: b\"}".into()),
            Message::Event("[1, 2]".into()),
        ];
        for cut in 0..=wire.len() {
            let (head, tail) = wire.as_bytes().split_at(cut);
            assert_eq!(messages(head.chain(tail)), expected, "cut at {cut}");
        }
    }

    #[test]
    fn an_unfinished_message_is_dropped() {
        assert_eq!(messages(&b"data: {\"a\""[..]), []);
        assert_eq!(messages(&b"data: {}\n"[..]), []);
    }
}
