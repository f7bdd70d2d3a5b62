//! The client's half of each protocol: bytes in, bytes out.

pub(crate) mod http;
pub(crate) mod multiplex;
pub(crate) mod native;
pub(crate) mod nats;
pub(crate) mod resp;
pub(crate) mod websocket;

use anyhow::{Result, ensure};

const UNIT_BYTES_MAX: usize = 64 << 20;

/// Reassembles protocol messages that can arrive split at any byte.
#[derive(Default)]
pub(crate) struct Reassembly {
    rest: Vec<u8>,
}

impl Reassembly {
    /// `take` handles the message at the start of its bytes and returns its length, or `None` if it
    /// is incomplete.
    pub(crate) fn feed(
        &mut self,
        input: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<Option<usize>>,
    ) -> Result<()> {
        let mut take_all = |bytes: &[u8]| {
            let mut taken = 0;
            while let Some(length) = take(&bytes[taken..])? {
                taken += length;
            }
            anyhow::Ok(taken)
        };
        if self.rest.is_empty() {
            self.rest.extend_from_slice(&input[take_all(input)?..]);
        } else {
            self.rest.extend_from_slice(input);
            let taken = take_all(&self.rest)?;
            self.rest.drain(..taken);
        }
        ensure!(self.rest.len() <= UNIT_BYTES_MAX, "a message from the server does not end");
        Ok(())
    }
}

/// The first line without its line end, and its length including the line end.
pub(crate) fn line(bytes: &[u8]) -> Option<(&[u8], usize)> {
    let end = memchr::memchr(b'\n', bytes)?;
    Some((bytes[..end].strip_suffix(b"\r").unwrap_or(&bytes[..end]), end + 1))
}

pub(crate) fn number(digits: &[u8]) -> Option<usize> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Writes the length and then the payload, each with a line end, as NATS and Redis both do.
pub(crate) fn write_counted(payload: &[u8], output: &mut Vec<u8>) {
    output.extend_from_slice(itoa::Buffer::new().format(payload.len()).as_bytes());
    output.extend_from_slice(b"\r\n");
    output.extend_from_slice(payload);
    output.extend_from_slice(b"\r\n");
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;

    /// Checks that `parse` finds `expected` in `wire`, wherever that is cut.
    fn units<T: Debug>(
        wire: &'static [u8],
        parse: impl Fn(&[u8]) -> Result<Option<(String, usize)>>,
        expected: &[T],
    ) {
        let expected: Vec<_> = expected.iter().map(|unit| format!("{unit:?}")).collect();
        for cut in 0..=wire.len() {
            let (mut reassembly, mut found) = (Reassembly::default(), Vec::new());
            for piece in [&wire[..cut], &wire[cut..]] {
                let take = |bytes: &[u8]| {
                    let (unit, length) = parse(bytes)?.unzip();
                    found.extend(unit);
                    Ok(length)
                };
                reassembly.feed(piece, take).unwrap();
            }
            assert_eq!(found, expected, "cut at {cut}");
        }
    }

    #[test]
    fn nats_is_read_wherever_it_is_cut() {
        use nats::Operation::{Message, Other, Ping, Pong};

        units(
            b"INFO {}\r\nMSG a.b 1 3\r\nx\ny\r\nPING\r\nMSG c 1 back 0\r\n\r\nPONG\r\n",
            |bytes| Ok(nats::parse(bytes)?.map(|(it, length)| (format!("{it:?}"), length))),
            &[
                Other,
                Message { subject: b"a.b", reply: None, payload: b"x\ny" },
                Ping,
                Message { subject: b"c", reply: Some(b"back"), payload: b"" },
                Pong,
            ],
        );
        assert!(nats::parse(b"-ERR 'Slow Consumer'\r\n").is_err());
    }

    #[test]
    fn resp_is_read_wherever_it_is_cut() {
        use resp::Reply::{Error, Value};

        units(
            b":1\r\n*3\r\n$7\r\nmessage\r\n$1\r\nt\r\n$3\r\nx\ny\r\n-OOM full\r\n$3\r\n1-0\r\n",
            |bytes| Ok(resp::parse(bytes)?.map(|(it, length)| (format!("{it:?}"), length))),
            &[Value(b"1"), Value(b"x\ny"), Error(b"OOM full"), Value(b"1-0")],
        );
    }
}
