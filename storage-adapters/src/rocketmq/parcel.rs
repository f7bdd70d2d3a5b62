//! How a reader hands messages to its tail: as events, a parcel at a time.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::Duration;

use millrace_core::{BackendOffset, EventBuf};
use tokio::sync::{mpsc, oneshot};

use super::client::Client;
use super::lite;
use super::topic::{ROUTE_LIFE, Topic};
use super::wire::{Message, Response, said};
use crate::record::{Header, Place, Record};
use crate::{Fault, Fetched};

/// How long a broker may hold a reader's request while it has nothing new.
pub(super) const HOLD: Duration = Duration::from_secs(15);
/// How long the answer may take then. Apache looks for expired holds only every five seconds.
pub(super) const HOLD_PATIENCE: Duration = Duration::from_secs(25);
/// The least time between two requests that bring nothing, in case a broker holds none.
const IDLE_PAUSE: Duration = Duration::from_millis(100);
const PARCEL_BYTES: usize = 256 << 10;

/// One reader's share of a report. Here `is_caught_up`, `is_cut_off` and `lag` speak of that reader alone.
#[derive(Default)]
pub(super) struct Parcel {
    pub(super) fetched: Fetched,
    pub(super) bytes: usize,
}

impl Parcel {
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= PARCEL_BYTES
    }
}

/// A parcel on its way to the caller.
pub(super) struct Delivery {
    pub(super) reader: u32,
    pub(super) parcel: Parcel,
    /// Is told once the caller has stored the events.
    pub(super) stored: oneshot::Sender<()>,
}

/// What the readers of one tail share.
#[derive(Clone)]
pub(super) struct Courier {
    pub(super) client: Rc<Client>,
    pub(super) topic: Rc<Topic>,
    /// The tail wants the topic's Lite Topics, and not its other messages.
    pub(super) is_lite: bool,
    pub(super) tail: mpsc::UnboundedSender<Delivery>,
}

impl Courier {
    /// Adds a message as an event, or counts it as unreadable.
    pub(super) fn pack(&self, parcel: &mut Parcel, message: &Message, origin: BackendOffset) {
        if self.client.lite_of(message).is_some() != self.is_lite {
            return;
        }
        match self.read(message, origin) {
            Ok(draft) => {
                parcel.bytes += draft.json().len();
                parcel.fetched.events.push((draft, origin));
            }
            Err(problem) => {
                tracing::debug!(
                    topic = self.topic.name,
                    ?origin,
                    "a message is unreadable: {problem}"
                );
                parcel.fetched.unreadable += 1;
            }
        }
    }

    fn read(&self, message: &Message, origin: BackendOffset) -> Result<EventBuf, String> {
        // As much again for white space, which an event loses.
        let bytes_max = self.client.common.event_bytes_max.saturating_mul(2);
        let body = message.body(bytes_max).map_err(|flaw| flaw.to_string())?;
        let record = Record {
            key: message.property("KEYS").map(|key| key.as_bytes().into()),
            value: Some(body[..].into()),
            headers: headers(message),
        };
        let time_ms = message.stored_at.try_into().ok();
        let place = Place { topic: &self.topic.name, origin, time_ms };
        let as_event = || self.client.records.borrow_mut().read(&record, place);
        let event = match self.client.lite_of(message) {
            Some(name) => lite::read(name, message, &body, as_event),
            None => as_event(),
        };
        event.map_err(|refusal| refusal.to_string())
    }

    /// The least time from a request that brought nothing to the next.
    pub(super) fn idle_pause(&self, response: &Response) -> Duration {
        let is_missing = response.code == said::NO_TOPIC;
        if is_missing { self.client.common.retry_interval.min(ROUTE_LIFE) } else { IDLE_PAUSE }
    }

    /// Repeats a reader's step until it succeeds, and tells the step whether it has failed before.
    /// From the second failure the reader counts as cut off, until its next parcel.
    pub(super) async fn insist<T>(
        &self,
        reader: u32,
        mut step: impl AsyncFnMut(bool) -> Result<T, Fault>,
    ) -> T {
        let mut failures = 0_u32;
        let attempt = async || {
            let outcome = step(failures > 0).await;
            failures = failures.saturating_add(outcome.is_err().into());
            if outcome.is_err() && failures == 2 {
                let fetched = Fetched { is_cut_off: true, ..Fetched::default() };
                self.deliver(reader, Parcel { fetched, bytes: 0 }).await;
            }
            outcome
        };
        self.client.insist(&self.topic.name, attempt).await
    }

    /// Returns once the caller has stored the parcel's events.
    pub(super) async fn deliver(&self, reader: u32, parcel: Parcel) {
        let (stored, wait) = oneshot::channel();
        // A tail that has ended is about to cancel its readers, which must ack nothing meanwhile.
        _ = self.tail.send(Delivery { reader, parcel, stored });
        if wait.await.is_err() {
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
