//! Encodes what the broker pushes: events, deliveries and notices, in each wire format.

use std::cell::RefCell;
use std::io::Write;

use millrace_core::{
    ApiError, BackendOffset, Delivery, EventBatch, FeedNotice, InitialKind, Name, Offset, Resync,
    StoredEvent,
};
use millrace_proto_http::{chunked, sse};
use millrace_proto_ws::{write_close, write_ping, write_text};
use millrace_wal::Event;

use super::Framing;
use crate::compression;
use crate::json::{write_all, write_error_members, write_string};

/// How a reader's events are encoded. Readers with the same format are sent the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Server-sent events.
    Sse {
        /// Whether the response is in chunks. HTTP/1.0 has none.
        chunked: bool,
    },
    /// One bare event or delivery in each WebSocket message.
    WebSocket {
        /// Whether those are compressed.
        compresses: bool,
    },
    /// The messages of `/ws`, or of the native protocol.
    Multiplexed {
        /// The client's id for the feed, which each of its messages carries. For a stream of
        /// deliveries, that of the subscribe which opened it.
        feed: i64,
        /// What carries them. Native events and deliveries are written by the connection's session.
        framing: Framing,
    },
    /// `{"events":[...],"cursor":"..."}`. One that is cut off is not JSON, so it cannot pass for a whole one.
    Document {
        /// Whether the response is in chunks.
        chunked: bool,
        /// Whether the start of the document has been written.
        has_begun: bool,
    },
}

/// A bare WebSocket is closed with this plus the status of the error.
const ERROR_CLOSE_BASE: u16 = 4000;
/// RFC 6455's code for a server that is stopping.
const GOING_AWAY: u16 = 1001;
/// A bare WebSocket has no notices, so it is closed with this code in place of a `resync`.
const GONE: u16 = 4410;

const DOCUMENT_START: &str = r#"{"events":["#;

/// Formats a cursor in a reused buffer. In a cluster it has any length, and a delivery must not
/// allocate.
fn with_cursor(batch: EventBatch<'_>, event: &StoredEvent, write: impl FnOnce(&str)) {
    thread_local!(static TEXT: RefCell<String> = const { RefCell::new(String::new()) });
    TEXT.with_borrow_mut(|text| {
        batch.write_cursor(event, text);
        write(text);
    });
}

pub(crate) fn write_body(out: &mut Vec<u8>, is_chunked: bool, fill: impl FnOnce(&mut Vec<u8>)) {
    if is_chunked { chunked::write(out, fill) } else { fill(out) }
}

impl Format {
    /// For what a WebSocket is sent beside events and deliveries, which is never compressed.
    pub(crate) const WEBSOCKET: Self = Self::WebSocket { compresses: false };

    pub(crate) fn compresses(self) -> bool {
        matches!(
            self,
            Self::WebSocket { compresses: true }
                | Self::Multiplexed { framing: Framing::CompressedText, .. }
        )
    }

    /// The work that compression adds for events of these lengths.
    pub(crate) fn compression_work(self, lengths: impl Iterator<Item = usize>) -> usize {
        if self.compresses() { compression::work(lengths) } else { 0 }
    }

    #[inline]
    fn write_message(self, out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
        if !self.compresses() {
            return write_text(out, fill);
        }
        compression::write_message(out, |text| {
            fill(text);
            0
        });
    }

    /// Appends an event's message on `/ws`. Returns where in `out` the feed's id ends, which is all that
    /// differs between readers.
    #[inline]
    pub(crate) fn write_event_message(
        self,
        out: &mut Vec<u8>,
        feed: i64,
        batch: EventBatch<'_>,
        event: &StoredEvent,
    ) -> usize {
        let fill = |out: &mut Vec<u8>| {
            write_all(out, &[r#"{"op":"event","feed":"#, itoa::Buffer::new().format(feed)]);
            let id_end = out.len();
            write_event_message_end(out, batch, event);
            id_end
        };
        // The frame's header is finished last and may move the message, so this counts from the end.
        let mut rest_len = 0;
        if self.compresses() {
            rest_len = compression::write_message(out, fill);
        } else {
            write_text(out, |out| {
                let id_end = fill(out);
                rest_len = out.len() - id_end;
            });
        }
        out.len() - rest_len
    }

    pub(crate) fn write_events(self, out: &mut Vec<u8>, batch: EventBatch<'_>, skip: usize) {
        let events = &batch.events[skip..];
        let json = |event: &StoredEvent, out: &mut Vec<u8>| event.view().write_json(out);
        match self {
            Self::Sse { chunked } => write_body(out, chunked, |out| {
                for event in events {
                    let mut write =
                        |id: Option<&str>| sse::event(out, None, id, |out| json(event, out));
                    if batch.is_under_pattern {
                        write(None)
                    } else {
                        with_cursor(batch, event, |id| write(Some(id)))
                    }
                }
            }),
            Self::WebSocket { .. } => {
                events.iter().for_each(|event| self.write_message(out, |out| json(event, out)))
            }
            Self::Multiplexed { feed, .. } => events
                .iter()
                .for_each(|event| _ = self.write_event_message(out, feed, batch, event)),
            Self::Document { chunked, has_begun } => write_body(out, chunked, |out| {
                for (index, event) in events.iter().enumerate() {
                    write_all(out, &[if has_begun || index > 0 { "," } else { DOCUMENT_START }]);
                    json(event, out);
                }
            }),
        }
    }

    pub(crate) fn write_deliveries(self, out: &mut Vec<u8>, deliveries: &[Delivery]) {
        let envelope = |out: &mut Vec<u8>, start: &str, delivery| {
            out.extend_from_slice(start.as_bytes());
            write_delivery_members(out, delivery);
            out.push(b'}');
        };
        match self {
            Self::Sse { chunked } => write_body(out, chunked, |out| {
                deliveries.iter().for_each(|delivery| {
                    sse::event(out, None, None, |out| envelope(out, "{", delivery))
                });
            }),
            Self::Document { .. } => unreachable!("a document carries a feed"),
            Self::WebSocket { .. } | Self::Multiplexed { .. } => {
                let start = if matches!(self, Self::WebSocket { .. }) {
                    "{"
                } else {
                    r#"{"op":"delivery","#
                };
                deliveries.iter().for_each(|delivery| {
                    self.write_message(out, |out| envelope(out, start, delivery))
                });
            }
        }
    }

    /// Writes a notice, and returns whether it ends the feed.
    pub(crate) fn write_feed_notice(self, out: &mut Vec<u8>, notice: FeedNotice) -> bool {
        let (name, cursor) = match notice {
            FeedNotice::Live(cursor) => ("live", cursor.to_string()),
            FeedNotice::Position(cursor) => ("position", cursor.to_string()),
            FeedNotice::Heartbeat(cursor) => ("heartbeat", cursor.to_string()),
            FeedNotice::Stale => {
                self.write_notice(out, "stale", None, |out| {
                    write_all(out, &[r#""reason":"backend""#])
                });
                return false;
            }
            FeedNotice::Demand { topic, subject, is_wanted } => {
                self.write_demand(out, topic.as_str(), &subject, is_wanted);
                return false;
            }
            FeedNotice::Resync(reason) => return self.write_resync(out, reason),
            FeedNotice::Ended(error) => {
                self.write_error(out, &error);
                return true;
            }
        };
        let member = [r#""cursor":""#, &cursor, "\""];
        let Self::Document { chunked, has_begun } = self else {
            self.write_notice(out, name, Some(&cursor), |out| write_all(out, &member));
            return false;
        };
        let start = if has_begun { "" } else { DOCUMENT_START };
        write_body(out, chunked, |out| write_all(out, &[start, "],", &member.concat(), "}"]));
        out.extend_from_slice(if chunked { chunked::LAST } else { &[] });
        true
    }

    fn write_demand(self, out: &mut Vec<u8>, topic: &str, subject: &str, is_wanted: bool) {
        let Self::Multiplexed { framing, .. } = self else {
            unreachable!("only a command opens a demand")
        };
        framing.write_message(out, None, |out| {
            write_all(
                out,
                &[r#"{"op":""#, if is_wanted { "wanted" } else { "unwanted" }, r#"","topic":"#],
            );
            write_string(out, topic);
            write_all(out, &[r#","subject":"#]);
            write_string(out, subject);
            out.push(b'}');
        });
    }

    fn write_resync(self, out: &mut Vec<u8>, reason: Resync) -> bool {
        let reason = reason.name();
        match self {
            Self::WebSocket { .. } => write_close(out, GONE, reason),
            _ => self.write_notice(out, "resync", None, |out| {
                write_all(out, &[r#""reason":""#, reason, "\""])
            }),
        }
        matches!(self, Self::WebSocket { .. })
    }

    /// Writes why a feed or stream cannot go on. A bare WebSocket can say that only by closing.
    pub(crate) fn write_error(self, out: &mut Vec<u8>, error: &ApiError) {
        match self {
            Self::WebSocket { .. } => {
                write_close(out, ERROR_CLOSE_BASE + error.status(), &error.message)
            }
            _ => self.write_notice(out, "error", None, |out| write_error_members(out, error)),
        }
        if matches!(self, Self::Sse { .. }) {
            self.write_end(out);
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
            Self::Sse { chunked } => write_body(out, chunked, |out| {
                sse::event(out, Some(name), id, |out| object(out, &["{"]))
            }),
            Self::WebSocket { .. } | Self::Document { .. } => {}
            Self::Multiplexed { feed, framing } => framing.write_message(out, None, |out| {
                object(
                    out,
                    &[r#"{"op":""#, name, r#"","feed":"#, itoa::Buffer::new().format(feed), ","],
                );
            }),
        }
    }

    /// Writes server-sent events that the gateway has encoded.
    pub(crate) fn write_encoded(self, out: &mut Vec<u8>, events: &[u8]) {
        write_body(out, self == Self::Sse { chunked: true }, |out| out.extend_from_slice(events));
    }

    /// Keeps proxies from closing a quiet stream, and lets the kernel find a peer that has vanished.
    pub(crate) fn write_keep_alive(self, out: &mut Vec<u8>) {
        match self {
            Self::Sse { chunked } => {
                write_body(out, chunked, |out| sse::comment(out, "keep-alive"))
            }
            Self::WebSocket { .. } | Self::Multiplexed { .. } => write_ping(out, &[]),
            Self::Document { .. } => {}
        }
    }

    /// Ends the stream in an orderly way.
    pub(crate) fn write_end(self, out: &mut Vec<u8>) {
        match self {
            Self::Sse { chunked: true } => out.extend_from_slice(chunked::LAST),
            Self::Sse { chunked: false } | Self::Document { .. } => {}
            Self::WebSocket { .. } | Self::Multiplexed { .. } => {
                write_close(out, GOING_AWAY, "the broker is stopping")
            }
        }
    }
}

/// An event that came from a backend is known by the backend's offset, and not by the local one.
fn write_offset(out: &mut Vec<u8>, event: &Event<'_>, own: Offset) {
    match BackendOffset::of(event) {
        Some(backend) => write_backend_offset(out, backend),
        None => write_all(out, &[r#","offset":"#, itoa::Buffer::new().format(own.0)]),
    }
}

pub(super) fn write_backend_offset(out: &mut Vec<u8>, backend: BackendOffset) {
    write_all(out, &[r#","offset":"#, itoa::Buffer::new().format(backend.offset)]);
    write_all(out, &[r#","partition":"#, itoa::Buffer::new().format(backend.partition)]);
}

pub(crate) fn write_expiring(out: &mut Vec<u8>, framing: Framing, left_ms: u64) {
    framing.write_message(out, None, |out| {
        write_all(
            out,
            &[r#"{"op":"expiring","expiresInMs":"#, itoa::Buffer::new().format(left_ms), "}"],
        )
    });
}

fn write_event_message_end(out: &mut Vec<u8>, batch: EventBatch<'_>, event: &StoredEvent) {
    write_all(out, &[r#","topic":"#]);
    write_string(out, Name::in_key(event.topic()));
    write_offset(out, &event.view(), event.offset());
    let kind = match batch.kind {
        Some(InitialKind::Snapshot) => r#"","kind":"snapshot"#,
        Some(InitialKind::History) => r#"","kind":"history"#,
        Some(InitialKind::Recovered) => r#"","kind":"recovered"#,
        None => "",
    };
    with_cursor(batch, event, |cursor| {
        write_all(out, &[r#","cursor":""#, cursor, kind, r#"","event":"#])
    });
    event.view().write_json(out);
    out.push(b'}');
}

pub(super) fn write_delivery_members(out: &mut Vec<u8>, delivery: &Delivery) {
    write!(out, r#""deliveryId":"{}","topic":"#, delivery.id)
        .expect("writing to a vector cannot fail");
    write_string(out, delivery.topic.as_str());
    write_offset(out, &delivery.event(), delivery.offset());
    write_all(
        out,
        &[r#","attempt":"#, itoa::Buffer::new().format(delivery.attempt), r#","event":"#],
    );
    delivery.write_event(out);
}
