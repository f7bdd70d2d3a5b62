//! What the broker sends unasked: events, deliveries and notices, in each wire format.

use std::io::Write;

use millrace_core::{Cursor, Delivery, Name, StoredEvent};
use millrace_proto_http::{chunked, sse};
use millrace_proto_ws::{write_close, write_ping, write_text};

use super::{Failure, write_all, write_string};

/// Readers with the same format are sent the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Sse {
        chunked: bool,
    },
    /// One bare event or delivery in each message.
    WebSocket,
    /// `/ws`, where a feed's messages carry its id.
    Multiplexed {
        feed: i64,
    },
}

/// RFC 6455's code for a server that is stopping.
const GOING_AWAY: u16 = 1001;

fn write_sse(out: &mut Vec<u8>, is_chunked: bool, fill: impl FnOnce(&mut Vec<u8>)) {
    if is_chunked { chunked::write(out, fill) } else { fill(out) }
}

impl Format {
    pub(crate) fn write_events(self, out: &mut Vec<u8>, topic: &Name, events: &[StoredEvent]) {
        let json =
            |event: &StoredEvent, out: &mut Vec<u8>| out.extend_from_slice(event.json().as_bytes());
        match self {
            Self::Sse { chunked } => write_sse(out, chunked, |out| {
                for event in events {
                    sse::event(out, None, Some(&Cursor::after(event).encode()), |out| {
                        json(event, out)
                    });
                }
            }),
            Self::WebSocket => {
                events.iter().for_each(|event| write_text(out, |out| json(event, out)))
            }
            Self::Multiplexed { feed } => {
                let mut number = itoa::Buffer::new();
                for event in events {
                    write_text(out, |out| {
                        write_all(
                            out,
                            &[r#"{"op":"event","feed":"#, number.format(feed), r#","topic":"#],
                        );
                        write_string(out, topic.as_str());
                        write_all(out, &[r#","offset":"#, number.format(event.offset().0)]);
                        write_all(
                            out,
                            &[
                                r#","cursor":""#,
                                &Cursor::after(event).encode(),
                                r#"","event":"#,
                                event.json(),
                                "}",
                            ],
                        );
                    });
                }
            }
        }
    }

    pub(crate) fn write_deliveries(self, out: &mut Vec<u8>, deliveries: &[Delivery]) {
        let envelope = |out: &mut Vec<u8>, start: &str, delivery| {
            out.extend_from_slice(start.as_bytes());
            write_delivery_members(out, delivery);
            out.push(b'}');
        };
        match self {
            Self::Sse { chunked } => write_sse(out, chunked, |out| {
                deliveries.iter().for_each(|delivery| {
                    sse::event(out, None, None, |out| envelope(out, "{", delivery))
                });
            }),
            Self::WebSocket | Self::Multiplexed { .. } => {
                let start = if self == Self::WebSocket { "{" } else { r#"{"op":"delivery","# };
                deliveries
                    .iter()
                    .for_each(|delivery| write_text(out, |out| envelope(out, start, delivery)));
            }
        }
    }

    pub(crate) fn write_live(self, out: &mut Vec<u8>, cursor: Cursor) {
        let cursor = &*cursor.encode();
        self.write_notice(out, "live", Some(cursor), |out| {
            write_all(out, &[r#""cursor":""#, cursor, "\""])
        });
    }

    /// Says why a feed or stream cannot go on. A bare WebSocket can say it only by closing.
    pub(crate) fn write_failure(self, out: &mut Vec<u8>, failure: &Failure) {
        match self {
            Self::WebSocket => write_close(out, failure.close_code(), &failure.message),
            _ => self.write_notice(out, "error", None, |out| failure.write_members(out)),
        }
    }

    fn write_notice(
        self,
        out: &mut Vec<u8>,
        name: &str,
        id: Option<&str>,
        members: impl FnOnce(&mut Vec<u8>),
    ) {
        let object = |out: &mut Vec<u8>, start: &[&str]| {
            write_all(out, start);
            members(out);
            out.push(b'}');
        };
        match self {
            Self::Sse { chunked } => write_sse(out, chunked, |out| {
                sse::event(out, Some(name), id, |out| object(out, &["{"]))
            }),
            Self::WebSocket => {}
            Self::Multiplexed { feed } => write_text(out, |out| {
                object(
                    out,
                    &[r#"{"op":""#, name, r#"","feed":"#, itoa::Buffer::new().format(feed), ","],
                );
            }),
        }
    }

    /// Keeps proxies from closing a quiet stream, and lets the kernel find a peer that has vanished.
    pub(crate) fn write_keep_alive(self, out: &mut Vec<u8>) {
        match self {
            Self::Sse { chunked } => write_sse(out, chunked, |out| sse::comment(out, "keep-alive")),
            Self::WebSocket | Self::Multiplexed { .. } => write_ping(out, &[]),
        }
    }

    pub(crate) fn write_goodbye(self, out: &mut Vec<u8>) {
        match self {
            Self::Sse { chunked: true } => out.extend_from_slice(chunked::LAST),
            Self::Sse { chunked: false } => {}
            Self::WebSocket | Self::Multiplexed { .. } => {
                write_close(out, GOING_AWAY, "the broker is stopping")
            }
        }
    }
}

pub(super) fn write_delivery_members(out: &mut Vec<u8>, delivery: &Delivery) {
    write!(out, r#""deliveryId":"{}","topic":"#, delivery.id)
        .expect("writing to a vector cannot fail");
    write_string(out, delivery.topic.as_str());
    write_all(out, &[r#","offset":"#, itoa::Buffer::new().format(delivery.offset().0)]);
    write_all(
        out,
        &[r#","attempt":"#, itoa::Buffer::new().format(delivery.attempt), r#","event":"#],
    );
    delivery.write_event(out);
}
