//! The `subscribeStream` method. The client sends subscriptions, acks and replies, and receives
//! events.
//!
//! The 1.x SDK never acks. So an event is acked when it counts as read, unless the client has
//! subscribed with `emacks` set to `true`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_core::{
    ApiError, ConnectionPermit, Delivery, DeliveryId, DeliveryUpdate, Name, Request,
};
use millrace_frontend::Principal;
use millrace_gateway::DeliveryStream;
use millrace_gateway::payload::CORRELATION_ID;
use prost::Message;
use tokio::sync::mpsc::Sender;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tonic::{Status, Streaming};

use super::call::{Call, to_status};
use super::proto::{CloudEvent, DELIVERY_ID, SUB_MESSAGE_TYPE, StatusCode};
use super::unary::Consumer;
use super::unread::{PREFIX_BYTES, Unread};
use super::window::Window;
use crate::subscribers::{SubscribeRequest, SubscriptionItem};

/// The broker stops reading from a client that leaves this many responses unread.
const RESPONSES_MAX: usize = 16;
/// How often a stream's rights are checked again and its subscriptions are kept from expiring.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// Each refresh extends the ack timeout of the oldest unread event by this much.
const EXTENSION_MS: u64 = 10_000;

type MessageSender = Sender<Result<Bytes, Status>>;

struct Stream<'a> {
    call: &'a Call,
    credential: Option<Vec<u8>>,
    principal: Principal,
    member: Option<Member<'a>>,
    responses: VecDeque<CloudEvent>,
    deliveries: VecDeque<Delivery>,
    /// Whether the last fetch returned a single redelivered event. If the core has isolated that
    /// event as a suspect, it delivers nothing more until the ack, so the client would never read
    /// enough to send a window update.
    is_single_redelivery: bool,
    window: Window,
    unread: Unread<Delivery>,
    /// Whether a half-close ends the stream. The Java SDK's `close` only half-closes, and leaves
    /// the rest to the broker.
    ends_on_half_close: bool,
}

/// A stream's membership in its group. Each stream of a process is a separate member.
struct Member<'a> {
    call: &'a Call,
    client: Name,
    key: String,
    client_prefix: String,
    sends_acks: bool,
    /// Set by the first subscription that succeeds.
    deliveries: Option<DeliveryStream<'a>>,
    _permit: Option<ConnectionPermit>,
}

impl Call {
    pub(super) async fn handle_stream(
        &self,
        mut incoming: Streaming<Bytes>,
        out: MessageSender,
        window: Window,
    ) {
        let cx = &self.server.cx;
        let serve = async {
            let first = timeout(cx.config.request_timeout, incoming.message()).await;
            let first =
                first.map_err(|_| Status::deadline_exceeded("no subscription came in time"))?;
            let Some(first) = first?.map(|bytes| self.decode(bytes)).transpose()? else {
                return Ok(());
            };
            let credential = self.credential(&first);
            let principal = self.login(credential.clone()).await.map_err(|error| {
                let envelope =
                    self.error_envelope(None, &error, StatusCode::SubscribeFailed).with_items(&[]);
                drop(out.try_send(Ok(envelope.encode_to_vec().into())));
                to_status(error)
            })?;
            let config = &cx.broker.config;
            let ack_timeout = Duration::from_millis(config.ack_timeout_ms.into());
            let mut stream = Stream {
                call: self,
                credential,
                principal,
                member: None,
                responses: VecDeque::new(),
                deliveries: VecDeque::new(),
                is_single_redelivery: false,
                window,
                unread: Unread::new(config.inflight_max, ack_timeout),
                ends_on_half_close: first.text("language").is_some_and(|it| it == "JAVA"),
            };
            stream.handle_subscribe(&first).await;
            stream.run(incoming, &out).await
        };
        let outcome = cx.unless_draining(serve).await;
        if let Err(status) = outcome.unwrap_or_else(|error| Err(to_status(error))) {
            drop(out.send(Err(status)).await);
        }
    }
}

impl<'a> Member<'a> {
    fn new(call: &'a Call, principal: &Principal, consumer: &Consumer) -> Result<Self, ApiError> {
        let _permit = principal.caller.tenant().map(|tenant| tenant.connect()).transpose()?;
        let (mut streaming, client_prefix) =
            (call.server.streaming.borrow_mut(), consumer.client_prefix.clone());
        let first = format!("{client_prefix}@{}", consumer.process);
        let mut names =
            [first.clone()].into_iter().chain((2..).map(|it: u64| format!("{first}#{it}")));
        let name = names.find(|name| !streaming.contains(&principal.key(name))).unwrap_or_default();
        let (client, key) =
            (Name::new("consumergroup, with env, idc, ip and pid,", &name)?, principal.key(&name));
        streaming.insert(key.clone());
        Ok(Self { call, client, key, client_prefix, sends_acks: false, deliveries: None, _permit })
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
        self.member.iter().flat_map(|it| &it.deliveries).for_each(|it| it.unfetch(&unread));
    }
}

impl Stream<'_> {
    /// Serves the stream until it ends. A client that half-closes still gets its events, unless it
    /// is the Java SDK.
    async fn run(
        &mut self,
        mut incoming: Streaming<Bytes>,
        out: &MessageSender,
    ) -> Result<(), Status> {
        let (mut refresh_timer, mut is_input_open) = (interval(REFRESH_INTERVAL), true);
        refresh_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.ack_read();
            let source = self.member.as_ref().and_then(|member| member.deliveries.as_ref());
            let has_output = !(self.responses.is_empty() && self.deliveries.is_empty());
            if !is_input_open && (self.ends_on_half_close || (!has_output && source.is_none())) {
                return Ok(());
            }
            tokio::select! {
                () = out.closed() => return Ok(()),
                Ok(permit) = out.reserve(), if has_output => {
                    if let Some(message) = self.next_message() {
                        permit.send(Ok(message));
                    }
                }
                () = self.window.updated() => {}
                Some(batch) = async { Some(source?.next().await) }, if self.deliveries.is_empty() => {
                    let batch = batch.map_err(|error| self.fail(error))?;
                    self.is_single_redelivery = matches!(&batch[..], [only] if only.attempt > 1);
                    self.deliveries = batch.into();
                }
                message = incoming.message(), if is_input_open && self.responses.len() < RESPONSES_MAX => match message? {
                    Some(bytes) => self.handle_message(&self.call.decode(bytes)?).await,
                    None => is_input_open = false,
                },
                _ = refresh_timer.tick() => {
                    self.extend_unread();
                    self.refresh().await.map_err(|error| self.fail(error))?;
                }
            }
        }
    }

    fn fail(&self, error: ApiError) -> Status {
        self.call.observe_error(Some(&self.principal), &error);
        to_status(error)
    }

    fn sends_acks(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.sends_acks)
    }

    fn next_message(&mut self) -> Option<Bytes> {
        if let Some(response) = self.responses.pop_front() {
            return Some(self.encode(&response));
        }
        let delivery = self.deliveries.pop_front()?;
        let mut message = CloudEvent::from_event(&delivery.topic, delivery.content(&mut None));
        message.set(DELIVERY_ID, delivery.id.to_string());
        self.call.server.cx.observe_delivery(&self.principal.caller, &delivery);
        if self.sends_acks() {
            return Some(self.encode(&message));
        }
        let padding_bytes =
            self.unread.padding_bytes(self.window.progress(), message.encoded_len());
        message.padding = vec![0; padding_bytes];
        let (bytes, sent_at) =
            (self.encode(&message), (!self.is_single_redelivery).then(Instant::now));
        self.unread.push(delivery, self.window.progress().sent_bytes, sent_at);
        Some(bytes)
    }

    /// Encodes a message and counts its bytes as sent.
    fn encode(&self, message: &CloudEvent) -> Bytes {
        let bytes = message.encode_to_vec();
        self.window.add_sent(PREFIX_BYTES + bytes.len() as u64);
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

    /// Extends the ack timeout of the oldest unread event, since a redelivery would only queue
    /// behind the first copy. The later events wait for the oldest one.
    fn extend_unread(&self) {
        let oldest =
            self.unread.oldest().or(self.deliveries.front().filter(|_| !self.sends_acks()));
        let Some(&Delivery { id, attempt, .. }) = oldest else { return };
        let update = DeliveryUpdate::Extend { timeout_ms: Some(EXTENSION_MS) };
        let request = Request::UpdateDelivery { id, attempt: Some(attempt), update };
        drop(self.call.server.cx.core.request(&self.principal.caller, request));
    }

    async fn handle_message(&mut self, message: &CloudEvent) {
        let (cx, has) = (&self.call.server.cx, |name| message.text(name).is_some());
        if let Some(id) = message.text(DELIVERY_ID).and_then(|id| id.parse().ok()) {
            let read = self.unread.take_through(|it| it.id == id).into_iter().map(|it| it.id);
            self.ack(read.filter(|other| *other != id).chain([id]).collect());
        }
        if has(CORRELATION_ID) && (has(SUB_MESSAGE_TYPE) || !has(DELIVERY_ID)) {
            let reply =
                async { cx.reply(&self.principal, message.to_event(cx.event_bytes_max())?).await };
            match reply.await {
                // A 404 means that the request has timed out, which the core counts.
                Err(error) if error.status() != 404 => {
                    let response =
                        self.call.error_envelope(Some(&self.principal), &error, StatusCode::Failed);
                    self.responses.push_back(response.with_items(&[]));
                }
                _ => {}
            }
        } else if has(DELIVERY_ID) || has(SUB_MESSAGE_TYPE) {
            // The SDK sends this for any event whose listener returns a value. It needs no
            // response.
        } else if has("consumergroup") {
            self.handle_subscribe(message).await;
        } else {
            cx.stats.grpc_refused.add(1);
        }
        self.call.release_buffer();
    }

    async fn handle_subscribe(&mut self, message: &CloudEvent) {
        let response = match self.subscribe(message).await {
            Ok(()) => CloudEvent::success(),
            Err(error) => {
                self.call.error_envelope(Some(&self.principal), &error, StatusCode::SubscribeFailed)
            }
        };
        self.responses.push_back(response.with_items(message.bytes()));
        self.call.release_buffer();
    }

    async fn subscribe(&mut self, message: &CloudEvent) -> Result<(), ApiError> {
        let (consumer, items) =
            (Consumer::parse(message)?, SubscriptionItem::parse_list("the data", message.bytes())?);
        let (server, principal) = (&self.call.server, &self.principal);
        let member = match &mut self.member {
            Some(member) if member.client_prefix == consumer.client_prefix => member,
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
            .subscribe(principal, SubscribeRequest { client, group, items, webhook: None, process })
            .await?;
        member.deliveries.get_or_insert_with(|| {
            DeliveryStream::open(&server.cx.core, &principal.caller, client.clone())
        });
        Ok(())
    }

    /// Authenticates the client again, applies any change of its rights, and keeps its
    /// subscriptions alive.
    async fn refresh(&mut self) -> Result<(), ApiError> {
        let principal = self.call.login(self.credential.clone()).await?;
        if principal.caller.name() != self.principal.caller.name() {
            return Err(ApiError::forbidden(
                "the credential is no longer that of the stream's user",
            ));
        }
        let has_changed =
            principal.caller != std::mem::replace(&mut self.principal, principal.clone()).caller;
        let Some(member) = &self.member else { return Ok(()) };
        if has_changed {
            member.deliveries.iter().for_each(|it| it.reauthorize(&principal.caller));
        }
        // If this fails, the next refresh tries again.
        let _ = self.call.server.subscribers.touch(&principal, &member.client).await;
        Ok(())
    }
}
