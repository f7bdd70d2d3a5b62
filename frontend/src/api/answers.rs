//! Renders the core's answers as HTTP responses and as messages on `/ws`.

use std::io::Write;

use millrace_core::{Answer, ApiError, DeliveryId, ErrorCode, Name, Parser, Receipt, StoredEvent};
use millrace_wal::Value;

use super::Framing;
use super::admin_rows::{self, RowFormat};
use super::format::{write_backend_offset, write_delivery_members};
use crate::config::Config;
use crate::json::{write_all, write_error_members, write_string};
use crate::response::Response;

/// The kind of request that an answer is for. The answer alone does not say how to render it.
pub(crate) enum AnswerKind {
    Publish,
    Batch {
        count: usize,
    },
    Subscribe,
    Unsubscribe,
    AckOne,
    AckMany,
    Withdraw,
    Nack,
    Extend,
    Poll,
    LiteCreated,
    LitePublish,
    Entries {
        as_frames: bool,
    },
    RequestReply,
    Reply {
        status: u16,
    },
    DeadLetters {
        full: bool,
    },
    Replay {
        topic: Name,
    },
    Rows(RowFormat),
    Reject {
        client: Name,
    },
    Seek,
    RemoveGroup,
    DeleteTopic,
    /// A change, which has nothing to report but its success.
    Done,
    /// A request whose answer has no members, such as the opening of a feed.
    Plain,
}

/// Turns a count of zero into an error, for the requests that name exactly one thing.
fn check(kind: &AnswerKind, answer: Answer) -> Result<Answer, ApiError> {
    match (kind, &answer) {
        (AnswerKind::AckOne | AnswerKind::Nack | AnswerKind::Extend, Answer::Count(0)) => {
            Err(DeliveryId::unknown())
        }
        (AnswerKind::Reply { .. }, Answer::Count(0)) => Err(ApiError::unknown_correlation()),
        (AnswerKind::DeleteTopic, Answer::Count(0)) => Err(admin_rows::unknown_topic()),
        (AnswerKind::RemoveGroup, Answer::Count(0)) => Err(ApiError::new(
            ErrorCode::UnknownSubscription,
            "this topic or pattern has no such group",
        )),
        (AnswerKind::Seek, Answer::Count(0)) => Err(ApiError::new(
            ErrorCode::UnknownSubscription,
            "clientId does not subscribe to this topic or pattern",
        )),
        _ => Ok(answer),
    }
}

/// Renders a successful answer. `body` is an empty buffer to reuse.
pub(crate) fn http_answer(
    config: &Config,
    kind: &AnswerKind,
    answer: Answer,
    mut body: Vec<u8>,
) -> Response {
    let answer = match check(kind, answer) {
        Ok(answer) => answer,
        Err(error) => return Response::of_error(error),
    };

    let out = &mut body;
    let status = match kind {
        AnswerKind::Publish | AnswerKind::Batch { .. } | AnswerKind::LitePublish => 202,
        AnswerKind::Reply { status } => *status,
        _ => 200,
    };
    let next_after = match &answer {
        Answer::DeadLetters(events) => events.last().map(|event| event.offset().0),
        _ => None,
    };
    match (kind, answer) {
        (_, Answer::Reply(event)) => {
            return Response {
                content_type: "application/cloudevents+json",
                ..Response::json(200, event.json().into_owned().into())
            };
        }
        (AnswerKind::Rows(format), Answer::Rows(page)) => {
            return admin_rows::render(*format, &page);
        }
        (_, Answer::Deliveries(deliveries)) => write_array(out, &deliveries, |out, delivery| {
            out.push(b'{');
            write_delivery_members(out, delivery);
            out.push(b'}');
        }),
        (_, Answer::Entries(entries)) => {
            let mut parser = Parser::default();
            write_array(out, &entries, |out, entry| match kind {
                AnswerKind::Entries { as_frames: true } => {
                    write_string(out, &entry.to_base64(&mut parser))
                }
                _ => out.extend(entry.to_event(&mut parser)),
            });
        }
        (AnswerKind::LiteCreated, _) => out.extend_from_slice(br#"{"status":"created"}"#),
        (AnswerKind::LitePublish, _) => out.extend_from_slice(br#"{"status":"accepted"}"#),
        (AnswerKind::DeadLetters { full: true }, Answer::DeadLetters(events)) => {
            write_array(out, &events, |out, event| event.view().write_json(out));
        }
        (_, Answer::DeadLetters(events)) => {
            write_array(out, &events, |out, event| write_string(out, id_of(event)))
        }
        (_, answer) => {
            let word = match kind {
                AnswerKind::Publish | AnswerKind::Batch { .. } => "accepted",
                AnswerKind::Reply { .. }
                | AnswerKind::Seek
                | AnswerKind::RemoveGroup
                | AnswerKind::DeleteTopic
                | AnswerKind::Done => "ok",
                AnswerKind::AckOne | AnswerKind::AckMany => "acked",
                AnswerKind::Nack => "nacked",
                AnswerKind::Extend => "extended",
                _ => "",
            };
            if !word.is_empty() {
                write_all(out, &[r#","status":""#, word, "\""]);
            }
            write_members(out, config, kind, &answer);
            // Every member is written after a comma, so the first comma becomes the opening brace.
            out[0] = b'{';
            out.push(b'}');
        }
    }
    Response::json(status, body).with_next_page(next_after)
}

/// Appends the message that answers a request on `/ws`. A request without an `id` gets one only if
/// it fails.
pub(crate) fn ws_answer(
    out: &mut Vec<u8>,
    framing: Framing,
    config: &Config,
    id: Option<i64>,
    kind: &AnswerKind,
    answer: Result<Answer, ApiError>,
) {
    let answer = answer.and_then(|answer| check(kind, answer));
    if id.is_none() && answer.is_ok() {
        return;
    }
    let attached = match &answer {
        Ok(Answer::Reply(event)) if !framing.is_text() => Some(event.view()),
        _ => None,
    };
    framing.write_message(out, attached, |out| {
        write_all(out, &[r#"{"op":""#, if answer.is_ok() { "ok" } else { "error" }, "\""]);
        if let Some(id) = id {
            write_all(out, &[r#","id":"#, itoa::Buffer::new().format(id)]);
        }
        match &answer {
            Ok(_) if attached.is_some() => {}
            Ok(answer) => write_members(out, config, kind, answer),
            Err(error) => {
                out.push(b',');
                write_error_members(out, error);
            }
        }
        out.push(b'}');
    });
}

/// Appends each member after a comma.
fn write_members(out: &mut Vec<u8>, config: &Config, kind: &AnswerKind, answer: &Answer) {
    let written = match (kind, answer) {
        (_, Answer::Accepted(receipt)) => write_receipt(out, kind, receipt),
        (_, Answer::Produced(backend)) => {
            write_backend_offset(out, *backend);
            if let AnswerKind::Batch { count } = kind {
                write!(out, r#","count":{count}"#)
            } else {
                Ok(())
            }
        }
        (_, Answer::Subscribed(id)) => write_subscribed(out, id, &config.advertised_url),
        (_, Answer::SubscribedAt(id, url)) => write_subscribed(out, id, url),
        (AnswerKind::Unsubscribe, Answer::Count(count)) => {
            write!(out, r#","removed":{}"#, *count > 0)
        }
        (AnswerKind::Reject { client }, Answer::Count(count)) => {
            out.extend_from_slice(br#","clientId":"#);
            write_string(out, client.as_str());
            write!(out, r#","removed":{count}"#)
        }
        (AnswerKind::AckMany | AnswerKind::Withdraw, Answer::Count(count)) => {
            write!(out, r#","count":{count}"#)
        }
        (_, Answer::Reply(event)) => write!(out, r#","event":{}"#, event.json()),
        (AnswerKind::Replay { topic }, Answer::Replayed { replayed, skipped }) => {
            out.extend_from_slice(br#","topic":"#);
            write_string(out, topic.as_str());
            write!(out, r#","replayed":{replayed},"skipped":{skipped}"#)
        }
        _ => Ok(()),
    };
    written.expect("writing to a vector cannot fail");
}

fn write_subscribed(out: &mut Vec<u8>, id: &uuid::Uuid, url: &str) -> std::io::Result<()> {
    write!(out, r#","subscriptionId":"{id}","instanceUrl":"#).map(|()| write_string(out, url))
}

fn write_receipt(out: &mut Vec<u8>, kind: &AnswerKind, receipt: &Receipt) -> std::io::Result<()> {
    let mut offset = itoa::Buffer::new();
    write_all(
        out,
        &[
            r#","offset":"#,
            offset.format(receipt.offset().0),
            r#","cursor":""#,
            &receipt.cursor.encode(),
            "\"",
        ],
    );
    let mut events = 1;
    if let AnswerKind::Batch { count } = *kind {
        events = count;
        write!(out, r#","count":{count}"#)?;
        if receipt.duplicates > 0 {
            write!(out, r#","duplicates":{}"#, receipt.duplicates)?;
        }
    }
    if receipt.duplicates == events {
        out.extend_from_slice(br#","duplicate":true"#);
    }
    Ok(())
}

fn write_array<T>(out: &mut Vec<u8>, items: &[T], mut write: impl FnMut(&mut Vec<u8>, &T)) {
    out.push(b'[');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(out, item);
    }
    out.push(b']');
}

fn id_of(event: &StoredEvent) -> &str {
    match event.attribute("id") {
        Some(Value::Text(id)) => id,
        _ => "",
    }
}
