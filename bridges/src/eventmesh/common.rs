//! What every service has at hand.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_core::lite::{Entry, Lite};
use millrace_core::{
    Answer, ApiError, BATCH_EVENTS_MAX, Broker, Caller, EventBuf, Frame, Name, Parser, Request,
    Verb, missing,
};
use tokio::sync::watch;

use super::link::Link;
use super::outbound::Outbound;
use super::payload::CORRELATION_ID;
use super::{Config, Failure, Gate, ReturnAddress, Stats, Utterance, Visitor};

const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);
/// After so many of a batch, others get a turn.
const EVENTS_AT_ONCE: usize = 256;

pub(super) struct Common {
    pub(super) config: Config,
    pub(super) broker: Arc<Broker>,
    pub(super) link: Link,
    pub(super) gate: Box<dyn Gate>,
    pub(super) outbound: Outbound,
    pub(super) stats: Arc<Stats>,
    /// For the shards, at the next turn.
    pub(super) utterances: RefCell<Vec<(ReturnAddress, Utterance)>>,
    pub(super) is_draining: watch::Sender<bool>,
    /// Work that a stop waits for.
    pub(super) chores: Cell<usize>,
}

impl Common {
    pub(super) fn event_bytes_max(&self) -> usize {
        self.broker.config.event_bytes_max
    }

    /// The one way from a visitor to the core for a request.
    pub(super) async fn submit(
        &self,
        visitor: &Visitor,
        request: Request,
    ) -> Result<Answer, Failure> {
        if let Some((_, events)) = request.events() {
            self.gate.check_publish(visitor.peer, events)?;
        }
        self.submit_checked(visitor, request).await
    }

    async fn submit_checked(&self, visitor: &Visitor, request: Request) -> Result<Answer, Failure> {
        let witness = self.gate.witness_request(visitor, &request);
        let answer = self.link.request(&visitor.caller, request);
        let Some(witness) = witness else { return Ok(answer.await?) };
        // In a task of its own, so that a client that gives up is audited all the same.
        let witnessed = tokio::task::spawn_local(async { answer.await.inspect(|_| witness()) });
        Ok(witnessed.await.map_err(|_| ApiError::draining())??)
    }

    /// Publishes events with one request for each topic, which stores all of its own or none.
    /// One that is malformed or forbidden has all of them refused.
    pub(super) async fn publish_all(
        &self,
        visitor: &Visitor,
        events: impl Iterator<Item = Result<(Name, EventBuf), ApiError>>,
    ) -> Result<(), Failure> {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for (index, event) in events.enumerate() {
            if index == BATCH_EVENTS_MAX {
                let message = format!("a batch may have {BATCH_EVENTS_MAX} events");
                return Err(Failure::new(413, "too_large", message));
            }
            let (topic, event) = event?;
            by_topic.entry(topic).or_default().push(event);
            if index % EVENTS_AT_ONCE == EVENTS_AT_ONCE - 1 {
                tokio::task::yield_now().await;
            }
        }
        for (topic, events) in &by_topic {
            self.gate.check_publish(visitor.peer, events)?;
            visitor.caller.check_events(Verb::Publish, topic, events)?;
        }
        let publish =
            |(topic, events)| self.submit_checked(visitor, Request::Publish { topic, events });
        let under_way = stream::iter(by_topic).map(publish).buffer_unordered(EVENTS_AT_ONCE);
        under_way.try_for_each(async |_| Ok(())).await
    }

    /// Hands a reply to the request that waits for it.
    pub(super) async fn reply(&self, visitor: &Visitor, event: EventBuf) -> Result<(), Failure> {
        let id = event.text_attribute(CORRELATION_ID).ok_or_else(|| missing(CORRELATION_ID))?;
        let correlation = Name::new(CORRELATION_ID, id)?;
        if let Answer::Count(0) =
            self.submit(visitor, Request::Reply { correlation, event }).await?
        {
            let message = "no request is waiting with this correlation id";
            return Err(Failure::new(404, "unknown_correlation", message));
        }
        Ok(())
    }

    /// Publishes an event that the broker has made for a visitor, and that nobody has signed.
    pub(super) async fn publish_for(
        &self,
        visitor: &Visitor,
        topic: Name,
        event: EventBuf,
    ) -> Result<(), Failure> {
        self.gate.check_publish(visitor.peer, &[])?;
        self.submit_checked(visitor, Request::Publish { topic, events: vec![event] })
            .await
            .map(drop)
    }

    /// `owner` is the user to note on its entry.
    pub(super) async fn publish_frame(
        &self,
        visitor: &Visitor,
        lite: Lite,
        frame: &Frame<'_>,
        owner: Option<&str>,
    ) -> Result<(), Failure> {
        let (parser, bytes_max) = (&mut Parser::default(), self.event_bytes_max());
        let mut entry = Entry::of_frame(parser, lite.name(), &frame.encode()?, bytes_max)?;
        owner.map_or(Ok(()), |owner| entry.set_owner(parser, owner))?;
        self.submit(visitor, Request::PublishLite(Box::new((lite, entry)))).await.map(drop)
    }

    /// Returns the reply to an event.
    pub(super) async fn ask(
        &self,
        visitor: &Visitor,
        (topic, event): (Name, EventBuf),
        timeout_ms: u64,
    ) -> Result<EventBuf, Failure> {
        let answer = self.submit(visitor, Request::RequestReply { topic, event, timeout_ms });
        match self.unless_draining(answer).await?? {
            Answer::Reply(event) => Ok(event),
            other => unreachable!("a request was answered with {other:?}"),
        }
    }

    /// An operator of the tenant with this name, which is empty for the default one.
    pub(super) fn operator(&self, tenant: &str) -> Caller {
        Caller::operator((!tenant.is_empty()).then(|| self.broker.tenant(tenant)))
    }

    /// Whether this instance does what only one may: in a cluster, the leader while it has its lease.
    pub(super) fn is_in_charge(&self) -> bool {
        let mut cluster = self.config.cluster.iter();
        cluster.all(|instance| instance.status.stats.is_leader.get() == 1)
            && self.broker.has_delivery_lease(self.link.now())
            && !*self.is_draining.borrow()
    }

    pub(super) async fn unless_draining<T>(
        &self,
        wait: impl Future<Output = T>,
    ) -> Result<T, ApiError> {
        let mut is_draining = self.is_draining.subscribe();
        tokio::select! {
            biased;
            _ = is_draining.wait_for(|is_draining| *is_draining) => Err(ApiError::draining()),
            outcome = wait => Ok(outcome),
        }
    }

    /// Holds up a stop until it is dropped.
    pub(super) fn chore(&self) -> impl Drop {
        self.chores.set(self.chores.get() + 1);
        scopeguard::guard((), |()| {
            self.chores.set(self.chores.get() - 1);
            self.link.stirred.notify_one();
        })
    }

    pub(super) fn utter(&self, to: ReturnAddress, utterance: Utterance) {
        self.utterances.borrow_mut().push((to, utterance));
        self.link.stirred.notify_one();
    }
}

/// Has a service look after itself, twice a second. What fails is tried again then.
pub(super) fn start_upkeep<S: 'static>(
    service: &Rc<S>,
    upkeep: impl AsyncFn(&Rc<S>) -> Result<(), ApiError> + 'static,
) {
    let service = Rc::clone(service);
    tokio::task::spawn_local(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            upkeep(&service).await.unwrap_or_else(|refusal| tracing::debug!("{refusal}"));
        }
    });
}
