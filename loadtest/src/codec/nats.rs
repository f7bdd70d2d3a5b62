//! The client protocol of NATS.

use anyhow::{Context, Result, bail};

use super::{line, number, write_counted};

pub(crate) const CONNECT: &[u8] = b"CONNECT {\"verbose\":false,\"pedantic\":false}\r\n";
pub(crate) const PING: &[u8] = b"PING\r\n";
pub(crate) const PONG: &[u8] = b"PONG\r\n";

#[derive(Debug)]
pub(crate) enum Operation<'a> {
    Message { subject: &'a [u8], reply: Option<&'a [u8]>, payload: &'a [u8] },
    Ping,
    Pong,
    Other,
}

/// The operation at the start of `input` and its length, once all of it is there.
pub(crate) fn parse(input: &[u8]) -> Result<Option<(Operation<'_>, usize)>> {
    let Some((head, head_bytes)) = line(input) else { return Ok(None) };
    let text = || String::from_utf8_lossy(head);
    // JetStream leaves two spaces where a message has no reply subject.
    let mut words = head.split(|byte| *byte == b' ').filter(|word| !word.is_empty());
    let operation = match words.next().unwrap_or_default() {
        b"MSG" => {
            let bytes = words.next_back().and_then(number).filter(|it| *it <= u32::MAX as usize);
            let (subject, bytes) = words.next().zip(bytes).with_context(|| text().into_owned())?;
            let reply = words.nth(1);
            let length = head_bytes + bytes + 2;
            return Ok(input.get(head_bytes..length).map(|rest| {
                (Operation::Message { subject, reply, payload: &rest[..bytes] }, length)
            }));
        }
        b"PING" => Operation::Ping,
        b"PONG" => Operation::Pong,
        b"INFO" | b"+OK" => Operation::Other,
        _ => bail!("the server said {}", text()),
    };
    Ok(Some((operation, head_bytes)))
}

/// Connects and subscribes. The server's answer to the final ping confirms both.
pub(crate) fn opening(subject: Option<&str>) -> Vec<u8> {
    let subscribe = subject.map(|subject| format!("SUB {subject} 1\r\n")).unwrap_or_default();
    [CONNECT, subscribe.as_bytes(), PING].concat()
}

/// If `reply` is `(inbox, number)`, the answer goes to the subject `{inbox}.{number}`.
pub(crate) fn write_publish(
    subject: &[u8],
    reply: Option<(&str, usize)>,
    payload: &[u8],
    output: &mut Vec<u8>,
) {
    output.extend_from_slice(b"PUB ");
    output.extend_from_slice(subject);
    output.push(b' ');
    if let Some((inbox, number)) = reply {
        output.extend_from_slice(inbox.as_bytes());
        output.push(b'.');
        output.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        output.push(b' ');
    }
    write_counted(payload, output);
}

/// The number in a reply subject that [`write_publish`] wrote.
pub(crate) fn reply_number(subject: &[u8]) -> Option<usize> {
    subject.rsplit(|byte| *byte == b'.').next().and_then(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extra_space_is_not_read_as_a_reply_subject() {
        let reply = |input| match parse(input).unwrap().unwrap().0 {
            Operation::Message { reply, .. } => reply,
            other => panic!("{other:?}"),
        };
        assert_eq!(reply(b"MSG inbox.3 1  0\r\n\r\n"), None);
        assert_eq!(reply(b"MSG fx 1 ack.7 2\r\n{}\r\n"), Some(&b"ack.7"[..]));
    }
}
