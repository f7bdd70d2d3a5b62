//! The unary methods. An error is returned in an envelope, or as a gRPC status if the method's
//! response is `Empty`.

use std::borrow::Cow;

use bytes::Bytes;
use millrace_core::{ApiError, ErrorCode, Name, missing};
use millrace_frontend::Principal;
use prost::Message;
use tonic::Status;

use super::Server;
use super::call::{Call, to_status};
use super::proto::{Batch, CloudEvent, StatusCode};
use crate::common::reply_timeout_ms;
use crate::subscribers::{
    SubscribeRequest, Subscriber, SubscriptionItem, Webhook, webhook_client_id,
};

/// The `url` that the SDKs send for a stream subscription.
const NO_URL: &str = "grpc_stream";
const PUBLISHER: &str = "1";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Publish { is_batch: bool, is_one_way: bool },
    RequestReply,
    Subscribe,
    Unsubscribe,
    Heartbeat,
}

impl Method {
    pub(super) fn from_path(path: &str) -> Option<Self> {
        let publish = |is_batch, is_one_way| Self::Publish { is_batch, is_one_way };
        Some(match path {
            "PublisherService/publish" => publish(false, false),
            "PublisherService/publishOneWay" => publish(false, true),
            "PublisherService/batchPublish" => publish(true, false),
            "PublisherService/batchPublishOneWay" => publish(true, true),
            "PublisherService/requestReply" => Self::RequestReply,
            "ConsumerService/subscribe" => Self::Subscribe,
            "ConsumerService/unsubscribe" => Self::Unsubscribe,
            "HeartbeatService/heartbeat" => Self::Heartbeat,
            _ => return None,
        })
    }

    pub(super) fn takes_batch(self) -> bool {
        matches!(self, Self::Publish { is_batch: true, .. })
    }

    /// The status code for an error, or `None` if the method responds with `Empty`.
    fn error_code(self) -> Option<StatusCode> {
        Some(match self {
            Self::Publish { is_one_way: true, .. } => return None,
            Self::Publish { is_batch: true, .. } => StatusCode::BatchFailed,
            Self::Publish { .. } => StatusCode::PublishFailed,
            Self::RequestReply => StatusCode::RequestFailed,
            Self::Subscribe => StatusCode::SubscribeFailed,
            Self::Unsubscribe => StatusCode::UnsubscribeFailed,
            Self::Heartbeat => StatusCode::HeartbeatFailed,
        })
    }
}

/// The identity that a subscriber states in its attributes.
pub(super) struct Consumer {
    pub(super) group: String,
    /// `<group>-<env>-<idc>`. The `clientId` of each member of the group starts with this.
    pub(super) client_prefix: String,
    /// The client's process, as `<ip>:<pid>`.
    pub(super) process: String,
}

impl Consumer {
    pub(super) fn parse(message: &CloudEvent) -> Result<Self, ApiError> {
        let group = message.text("consumergroup").ok_or_else(|| missing("consumergroup"))?;
        let [env, idc, ip, pid] =
            ["env", "idc", "ip", "pid"].map(|it| message.text(it).unwrap_or_default());
        let process = Name::new("ip", &format!("{ip}:{pid}"))?.as_str().into();
        Ok(Self { client_prefix: format!("{group}-{env}-{idc}"), process, group: group.into() })
    }

    /// Whether `row` belongs to this consumer. A consumer that names no process matches every gRPC
    /// subscriber with its prefix.
    fn matches(&self, row: &Subscriber) -> bool {
        row.process.as_ref().is_some_and(|process| self.process == ":" || *process == self.process)
    }
}

fn webhook_url(message: &CloudEvent) -> Option<Cow<'_, str>> {
    message.text("url").filter(|url| url != NO_URL)
}

impl Call {
    pub(super) async fn handle_unary(
        &self,
        method: Method,
        bytes: Bytes,
    ) -> Result<Vec<u8>, Status> {
        let events =
            if method.takes_batch() { self.decode::<Batch>(bytes)?.events } else { vec![bytes] };
        // An event that is too large to store is refused before any time is spent on decoding it.
        if events.iter().any(|event| event.len() > self.server.message_bytes_max()) {
            return Err(Status::out_of_range("an event is larger than millrace.message.size.max"));
        }
        let first: CloudEvent = self.decode(events.first().cloned().unwrap_or_default())?;
        let (server, principal) = (&self.server, self.login(self.credential(&first)).await);
        let outcome = match (&principal, method) {
            (Err(error), _) => Err(error.clone()),
            (Ok(principal), Method::Publish { .. }) => {
                server.publish(principal, &first, events).await
            }
            (Ok(principal), Method::RequestReply) => server.request(principal, &first).await,
            (Ok(principal), Method::Subscribe) => server.subscribe(principal, &first).await,
            (Ok(principal), Method::Unsubscribe) => server.unsubscribe(principal, &first).await,
            (Ok(principal), Method::Heartbeat) => server.heartbeat(principal, &first).await,
        };
        match (outcome, method.error_code()) {
            (Ok(response), Some(_)) => Ok(response.encode_to_vec()),
            (Ok(_), None) => Ok(Vec::new()),
            (Err(error), Some(error_code)) => {
                Ok(self.error_envelope(principal.ok().as_ref(), &error, error_code).encode_to_vec())
            }
            (Err(error), None) => {
                self.observe_error(principal.ok().as_ref(), &error);
                Err(to_status(error))
            }
        }
    }
}

impl Server {
    /// Publishes a batch. An event without a subject goes to the topic of the first event.
    async fn publish(
        &self,
        principal: &Principal,
        first: &CloudEvent,
        all: Vec<Bytes>,
    ) -> Result<CloudEvent, ApiError> {
        let first_topic = first.topic()?;
        let event = |bytes| {
            let message =
                CloudEvent::decode(bytes).map_err(|it| ApiError::parameter(it.to_string()))?;
            let topic =
                message.text("subject").map_or(Ok(first_topic.clone()), |_| message.topic())?;
            Ok((topic, message.to_event(self.cx.event_bytes_max())?))
        };
        self.cx.publish_all(principal, all.into_iter().map(event)).await?;
        Ok(CloudEvent::success())
    }

    async fn request(
        &self,
        principal: &Principal,
        message: &CloudEvent,
    ) -> Result<CloudEvent, ApiError> {
        let (topic, event) = (message.topic()?, message.to_event(self.cx.event_bytes_max())?);
        let timeout_ms = reply_timeout_ms(message.text("ttl").as_deref());
        let reply = self.cx.request_reply(principal, (topic.clone(), event), timeout_ms).await?;
        Ok(CloudEvent::from_event(&topic, reply.view()))
    }

    async fn subscribe(
        &self,
        principal: &Principal,
        message: &CloudEvent,
    ) -> Result<CloudEvent, ApiError> {
        let Consumer { group, client_prefix, process } = Consumer::parse(message)?;
        let url = webhook_url(message).ok_or_else(|| missing("url"))?;
        let request = SubscribeRequest {
            client: &webhook_client_id(&client_prefix, &url)?,
            group: &group,
            items: SubscriptionItem::parse_list("the data", message.bytes())?,
            webhook: Some(Webhook::for_grpc(url.into())),
            process: Some(process),
        };
        self.subscribers.subscribe(principal, request).await?;
        Ok(CloudEvent::success())
    }

    async fn unsubscribe(
        &self,
        principal: &Principal,
        message: &CloudEvent,
    ) -> Result<CloudEvent, ApiError> {
        let (consumer, items) =
            (Consumer::parse(message)?, SubscriptionItem::parse_list("the data", message.bytes())?);
        let clients = match webhook_url(message) {
            Some(url) => vec![webhook_client_id(&consumer.client_prefix, &url)?],
            None => {
                self.subscribers
                    .members(principal, &consumer.client_prefix, |row| consumer.matches(row))
                    .await?
            }
        };
        for client in &clients {
            self.subscribers.unsubscribe(principal, client, &items).await?;
        }
        Ok(CloudEvent::success())
    }

    async fn heartbeat(
        &self,
        principal: &Principal,
        message: &CloudEvent,
    ) -> Result<CloudEvent, ApiError> {
        if message.text("clienttype").is_some_and(|kind| kind == PUBLISHER) {
            return Ok(CloudEvent::success());
        }
        let consumer = Consumer::parse(message)?;
        let clients = self
            .subscribers
            .members(principal, &consumer.client_prefix, |row| consumer.matches(row))
            .await?;
        for client in &clients {
            self.subscribers.touch(principal, client).await?;
        }
        let unknown =
            || ApiError::new(ErrorCode::UnknownSubscription, "the client has no subscription");
        clients.first().map(|_| CloudEvent::success()).ok_or_else(unknown)
    }
}
