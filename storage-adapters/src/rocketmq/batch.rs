//! How a reader converts messages to events and submits them to its tail, one batch at a time.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::Duration;

use millrace_core::{ApiError, BackendOffset, ErrorCode};
use tokio::sync::{mpsc, oneshot};

use super::client::Client;
use super::error::Result;
use super::lite;
use super::topic::{ROUTE_TTL, Topic};
use super::wire::{DecodeError, Message, Response, response_code};
use crate::record::{Header, RecordMetadata};
use crate::{Fetched, FetchedEvent};

/// How long a broker may hold a long poll while it has no new message.
pub(super) const LONG_POLL: Duration = Duration::from_secs(15);
/// How long to wait for the response to a long poll. A broker checks for expired polls only every
/// five seconds.
pub(super) const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(25);
/// The least time between two requests that return nothing, in case a broker does not hold them.
const IDLE_DELAY: Duration = Duration::from_millis(100);
const BATCH_BYTES: usize = 256 << 10;

/// One reader's part of a report. Here `is_caught_up`, `is_unreachable` and `lag` describe that reader
/// alone.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) fetched: Fetched,
    pub(super) bytes: usize,
    /// The reader lacks messages that the topic has long held, until a batch says that it has caught
    /// up.
    pub(super) is_overdue: bool,
}

impl Batch {
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
    }
}

/// A batch that waits for its tail to report it.
pub(super) struct SubmittedBatch {
    pub(super) reader: u32,
    pub(super) batch: Batch,
    /// Signalled once the caller has stored the events.
    pub(super) stored: oneshot::Sender<()>,
}

/// What the readers of one tail share.
#[derive(Clone)]
pub(super) struct TailContext {
    pub(super) client: Rc<Client>,
    pub(super) topic: Rc<Topic>,
    /// The tail reads the topic's Lite Topics, and skips its other messages.
    pub(super) is_lite: bool,
    pub(super) tail: mpsc::UnboundedSender<SubmittedBatch>,
}

impl TailContext {
    /// Adds a message as an event, or counts it as unreadable and adds its placeholder.
    pub(super) fn add_message(
        &self,
        batch: &mut Batch,
        message: &Message,
        backend_offset: BackendOffset,
    ) {
        if self.client.lite_of(message).is_some() != self.is_lite {
            return;
        }
        let time_ms = message.stored_at.try_into().ok();
        let metadata = RecordMetadata {
            topic: &self.topic.name,
            backend_offset,
            time_ms,
            is_compacted: false,
        };
        let (key, headers) = (message.property("KEYS").map(str::as_bytes), headers(message));
        let headers = headers.iter().map(|(name, value)| (name.as_bytes(), Some(&**value)));
        // Allow twice the limit, since an event loses its white space.
        let body = message.body(self.client.options.event_bytes_max.saturating_mul(2));
        let mut records = self.client.records.borrow_mut();
        let mut read = |body| records.read_raw(key, Some(body), headers.clone(), metadata);
        let event = match (&body, self.client.lite_of(message)) {
            (Ok(body), Some(name)) => lite::read(name, message, body, || read(&body[..])),
            (Ok(body), None) => read(&body[..]),
            (Err(error), _) => {
                let is_too_long = *error == DecodeError::TOO_LONG;
                let code = if is_too_long { ErrorCode::TooLarge } else { ErrorCode::InvalidEvent };
                Err(ApiError::new(code, error.to_string()))
            }
        };
        let (is_placeholder, body) = (event.is_err(), body.as_ref().ok().map(|body| &body[..]));
        let event =
            event.map_err(|error| records.placeholder(key, body, headers, metadata, &error));
        batch.fetched.unreadable += u64::from(is_placeholder);
        if let Ok(event) | Err(Some(event)) = event {
            batch.bytes += event.json_len();
            let time_ms = message.stored_at;
            batch.fetched.events.push(FetchedEvent {
                event,
                backend_offset,
                time_ms,
                is_placeholder,
            });
        }
    }

    /// The least time from a request that returned nothing to the next.
    pub(super) fn idle_delay(&self, response: &Response) -> Duration {
        let is_missing = response.code == response_code::NO_TOPIC;
        if is_missing { self.client.options.retry_interval.min(ROUTE_TTL) } else { IDLE_DELAY }
    }

    /// Retries a reader's step until it succeeds. The step's argument says whether it has failed
    /// before. From the second failure until its next batch, the reader counts as unreachable.
    pub(super) async fn retry<T>(
        &self,
        reader: u32,
        mut step: impl AsyncFnMut(bool) -> Result<T>,
    ) -> T {
        let mut failures = 0_u32;
        let attempt = async || {
            let result = step(failures > 0).await;
            failures = failures.saturating_add(result.is_err().into());
            if result.is_err() && failures == 2 {
                let fetched = Fetched { is_unreachable: true, ..Fetched::default() };
                self.submit(reader, Batch { fetched, ..Batch::default() }).await;
            }
            result
        };
        self.client.retry(&self.topic.name, attempt).await
    }

    /// Submits a batch without events, for which nobody waits.
    pub(super) fn notify(&self, reader: u32, batch: Batch) {
        _ = self.tail.send(SubmittedBatch { reader, batch, stored: oneshot::channel().0 });
    }

    /// Submits a batch to the tail, and returns once the caller has stored its events.
    pub(super) async fn submit(&self, reader: u32, batch: Batch) {
        let (stored, confirmation) = oneshot::channel();
        // A tail that has ended is about to cancel its readers. This must not return then, or the
        // reader would ack messages that were not stored.
        _ = self.tail.send(SubmittedBatch { reader, batch, stored });
        if confirmation.await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// EventMesh 1.x writes each attribute as a property of the same name. RocketMQ's own are in capitals.
fn headers(message: &Message) -> Vec<Header<'_>> {
    let has_attributes = message.property("specversion").is_some();
    let is_attribute = |name: &str| {
        has_attributes
            && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
    };
    let rename = |name| match name {
        "datacontenttype" if has_attributes => Cow::from("content-type"),
        _ if is_attribute(name) => format!("ce_{name}").into(),
        _ => Cow::from(name),
    };
    message.properties().map(|(name, value)| (rename(name), value.into())).collect()
}
