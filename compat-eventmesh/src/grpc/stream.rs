//! `subscribeStream`: subscriptions, acks and replies come in, and events go out.
//!
//! The 1.x SDK never acks. So an event is acknowledged when it counts as read, unless the client has
//! subscribed with `emacks` set to `true`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_core::{Admission, ApiError, Delivery, DeliveryId, DeliveryUpdate, Name, Request};
use millrace_frontend::Principal;
use millrace_gateway::DeliveryStream;
use millrace_gateway::payload::{CORRELATION_ID, json_of};
use prost::Message;
use tokio::sync::mpsc::Sender;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tonic::{Status, Streaming};

use super::call::{Call, status_of};
use super::proto::{CloudEvent, DELIVERY_ID, MESSAGE_TYPE, Outcome};
use super::unary::Consumer;
use super::unread::{PREFIX_BYTES, Unread};
use super::window::Window;
use crate::subscribers::{Application, Item};

/// A client that leaves so many answers unread is not read either.
const NOTICES_MAX: usize = 16;
/// How often its rights are looked at, and its subscriptions kept from expiring.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// Each review puts off the timeout of what is unread by this much.
const EXTENSION_MS: u64 = 10_000;

type Out = Sender<Result<Bytes, Status>>;

struct Stream<'a> {
    call: &'a Call,
    credential: Option<Vec<u8>>,
    principal: Principal,
    member: Option<Member<'a>>,
    notices: VecDeque<CloudEvent>,
    deliveries: VecDeque<Delivery>,
    /// The last fetch has brought one event, and not for the first time. If that is a suspect, the core
    /// hands out nothing more before it is acked, so no report of its reading would ever come.
    has_lone_retry: bool,
    window: Window,
    unread: Unread<Delivery>,
    /// The Java SDK's `close` only closes its half, and leaves the rest to the broker.
    ends_with_input: bool,
}

/// A stream's place in its group. Each stream of one process has its own.
struct Member<'a> {
    call: &'a Call,
    client: Name,
    key: String,
    family: String,
    sends_acks: bool,
    /// From its first subscription on.
    deliveries: Option<DeliveryStream<'a>>,
    _admission: Option<Admission>,
}

impl Call {
    pub(super) async fn stream(&self, mut incoming: Streaming<Bytes>, out: Out, window: Window) {
        let cx = &self.server.cx;
        let whole = async {
            let first = timeout(cx.config.request_timeout, incoming.message()).await;
            let first =
                first.map_err(|_| Status::deadline_exceeded("no subscription came in time"))?;
            let Some(first) = first?.map(|bytes| self.decode(bytes)).transpose()? else {
                return Ok(());
            };
            let credential = self.credential(&first);
            let principal = self.login(credential.clone()).await.map_err(|error| {
                let envelope = self.refuse(None, &error, Outcome::SubscribeFailed).about(&[]);
                drop(out.try_send(Ok(envelope.encode_to_vec().into())));
                status_of(error)
            })?;
            let config = &cx.broker.config;
            let ack_timeout = Duration::from_millis(config.ack_timeout_ms.into());
            let mut stream = Stream {
                call: self,
                credential,
                principal,
                member: None,
                notices: VecDeque::new(),
                deliveries: VecDeque::new(),
                has_lone_retry: false,
                window,
                unread: Unread::new(config.inflight_max, ack_timeout),
                ends_with_input: first.text("language").is_some_and(|it| it == "JAVA"),
            };
            stream.take_subscription(&first).await;
            stream.run(incoming, &out).await
        };
        let outcome = cx.unless_draining(whole).await;
        if let Err(status) = outcome.unwrap_or_else(|error| Err(status_of(error))) {
            drop(out.send(Err(status)).await);
        }
    }
}

impl<'a> Member<'a> {
    fn new(call: &'a Call, principal: &Principal, consumer: &Consumer) -> Result<Self, ApiError> {
        let _admission = principal.caller.tenant().map(|tenant| tenant.connect()).transpose()?;
        let (mut streaming, family) = (call.server.streaming.borrow_mut(), consumer.family.clone());
        let first = format!("{family}@{}", consumer.process);
        let mut names =
            [first.clone()].into_iter().chain((2..).map(|it: u64| format!("{first}#{it}")));
        let name = names.find(|name| !streaming.contains(&principal.key(name))).unwrap_or_default();
        let (client, key) =
            (Name::new("consumergroup, with env, idc, ip and pid,", &name)?, principal.key(&name));
        streaming.insert(key.clone());
        Ok(Self { call, client, key, family, sends_acks: false, deliveries: None, _admission })
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.call.server.streaming.borrow_mut().remove(&self.key);
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.ack_read();
        let mut unread = self.unread.take_all();
        unread.extend(self.deliveries.drain(..));
        self.member.iter().flat_map(|it| &it.deliveries).for_each(|it| it.give_back(&unread));
    }
}

impl Stream<'_> {
    /// A client that closes its half still gets its events, unless it is the Java SDK.
    async fn run(&mut self, mut incoming: Streaming<Bytes>, out: &Out) -> Result<(), Status> {
        let (mut reviews, mut is_heard) = (interval(REVIEW_INTERVAL), true);
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.ack_read();
            let source = self.member.as_ref().and_then(|member| member.deliveries.as_ref());
            let has_output = !(self.notices.is_empty() && self.deliveries.is_empty());
            if !is_heard && (self.ends_with_input || (!has_output && source.is_none())) {
                return Ok(());
            }
            tokio::select! {
                () = out.closed() => return Ok(()),
                Ok(room) = out.reserve(), if has_output => {
                    if let Some(message) = self.next_message() {
                        room.send(Ok(message));
                    }
                }
                () = self.window.updated() => {}
                Some(more) = async { Some(source?.next().await) }, if self.deliveries.is_empty() => {
                    let more = more.map_err(|error| self.fail(error))?;
                    self.has_lone_retry = matches!(&more[..], [only] if only.attempt > 1);
                    self.deliveries = more.into();
                }
                message = incoming.message(), if is_heard && self.notices.len() < NOTICES_MAX => match message? {
                    Some(bytes) => self.take(&self.call.decode(bytes)?).await,
                    None => is_heard = false,
                },
                _ = reviews.tick() => {
                    self.extend_unread();
                    self.review().await.map_err(|error| self.fail(error))?;
                }
            }
        }
    }

    fn fail(&self, error: ApiError) -> Status {
        self.call.observe_error(Some(&self.principal), &error);
        status_of(error)
    }

    fn sends_acks(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.sends_acks)
    }

    fn next_message(&mut self) -> Option<Bytes> {
        if let Some(notice) = self.notices.pop_front() {
            return Some(self.encode(&notice));
        }
        let delivery = self.deliveries.pop_front()?;
        let mut message = CloudEvent::of_event(&delivery.topic, &json_of(&delivery)).ok()?;
        message.set(DELIVERY_ID, delivery.id.to_string());
        self.call.server.cx.observe_delivery(&self.principal.caller, &delivery);
        if self.sends_acks() {
            return Some(self.encode(&message));
        }
        let padding_bytes =
            self.unread.padding_bytes(self.window.progress(), message.encoded_len());
        message.padding = vec![0; padding_bytes];
        let (bytes, sent_at) = (self.encode(&message), (!self.has_lone_retry).then(Instant::now));
        self.unread.push(delivery, self.window.progress().sent_bytes, sent_at);
        Some(bytes)
    }

    /// Counts the message as sent.
    fn encode(&self, message: &CloudEvent) -> Bytes {
        let bytes = message.encode_to_vec();
        self.window.note_sent(PREFIX_BYTES + bytes.len() as u64);
        bytes.into()
    }

    fn ack_read(&mut self) {
        let progress = self.window.progress();
        let read = std::iter::from_fn(|| self.unread.pop_read(progress)).map(|it| it.id).collect();
        self.ack(read);
    }

    fn ack(&self, ids: Vec<DeliveryId>) {
        if !ids.is_empty() {
            drop(self.call.server.cx.core.request(&self.principal.caller, Request::Ack(ids)));
        }
    }

    /// A timeout would only send the event again behind itself. Those after the oldest wait for that one.
    fn extend_unread(&self) {
        let oldest =
            self.unread.oldest().or(self.deliveries.front().filter(|_| !self.sends_acks()));
        let Some(&Delivery { id, attempt, .. }) = oldest else { return };
        let update = DeliveryUpdate::Extend { timeout_ms: Some(EXTENSION_MS) };
        let request = Request::UpdateDelivery { id, attempt: Some(attempt), update };
        drop(self.call.server.cx.core.request(&self.principal.caller, request));
    }

    async fn take(&mut self, message: &CloudEvent) {
        let (cx, has) = (&self.call.server.cx, |name| message.text(name).is_some());
        if let Some(id) = message.text(DELIVERY_ID).and_then(|id| id.parse().ok()) {
            let read = self.unread.take_through(|it| it.id == id).into_iter().map(|it| it.id);
            self.ack(read.filter(|other| *other != id).chain([id]).collect());
        }
        if has(CORRELATION_ID) && (has(MESSAGE_TYPE) || !has(DELIVERY_ID)) {
            let reply =
                async { cx.reply(&self.principal, message.to_event(cx.event_bytes_max())?).await };
            match reply.await {
                // The request has timed out, which the core counts.
                Err(error) if error.status() != 404 => {
                    let notice = self.call.refuse(Some(&self.principal), &error, Outcome::Failed);
                    self.notices.push_back(notice.about(&[]));
                }
                _ => {}
            }
        } else if has(DELIVERY_ID) || has(MESSAGE_TYPE) {
            // The SDK answers any event for which its listener returns something.
        } else if has("consumergroup") {
            self.take_subscription(message).await;
        } else {
            cx.stats.grpc_refused.add(1);
        }
        self.call.repay();
    }

    async fn take_subscription(&mut self, message: &CloudEvent) {
        let notice = match self.subscribe(message).await {
            Ok(()) => CloudEvent::success(),
            Err(error) => self.call.refuse(Some(&self.principal), &error, Outcome::SubscribeFailed),
        };
        self.notices.push_back(notice.about(message.bytes()));
        self.call.repay();
    }

    async fn subscribe(&mut self, message: &CloudEvent) -> Result<(), ApiError> {
        let (consumer, items) = (Consumer::of(message)?, Item::list("the data", message.bytes())?);
        let (server, principal) = (&self.call.server, &self.principal);
        let member = match &mut self.member {
            Some(member) if member.family == consumer.family => member,
            Some(_) => {
                return Err(ApiError::parameter("a stream is for one consumergroup, env and idc"));
            }
            none => none.insert(Member::new(self.call, principal, &consumer)?),
        };
        member.sends_acks |=
            message.text("emacks").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let (client, group, process) = (&member.client, &*consumer.group, Some(consumer.process));
        server
            .subscribers
            .subscribe(principal, Application { client, group, items, hook: None, process })
            .await?;
        member.deliveries.get_or_insert_with(|| {
            DeliveryStream::open(&server.cx.core, &principal.caller, client.clone())
        });
        Ok(())
    }

    async fn review(&mut self) -> Result<(), ApiError> {
        let principal = self.call.login(self.credential.clone()).await?;
        if principal.caller.name() != self.principal.caller.name() {
            return Err(ApiError::forbidden(
                "the credential is no longer that of the stream's user",
            ));
        }
        let has_changed =
            principal.caller != std::mem::replace(&mut self.principal, principal.clone()).caller;
        let Some(member) = &self.member else { return Ok(()) };
        member
            .deliveries
            .iter()
            .filter(|_| has_changed)
            .for_each(|it| it.review(&principal.caller));
        // The next review tries again.
        let _ = self.call.server.subscribers.touch(&principal, &member.client).await;
        Ok(())
    }
}
