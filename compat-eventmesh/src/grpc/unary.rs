//! The methods that take one message and give one. A failure travels in an envelope, where there is one.

use std::borrow::Cow;

use bytes::Bytes;
use millrace_core::{ApiError, ErrorCode, Name, missing};
use millrace_frontend::Principal;
use millrace_gateway::payload::reply_timeout_ms;
use prost::Message;
use tonic::Status;

use super::Server;
use super::call::{Call, status_of};
use super::proto::{Batch, CloudEvent, Outcome};
use crate::subscribers::{Application, Hook, Item, Subscriber, member_at};

/// The `url` that the SDKs give for a stream.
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
    pub(super) fn at(path: &str) -> Option<Self> {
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

    /// Absent if it answers with `Empty`.
    fn failed(self) -> Option<Outcome> {
        Some(match self {
            Self::Publish { is_one_way: true, .. } => return None,
            Self::Publish { is_batch: true, .. } => Outcome::BatchFailed,
            Self::Publish { .. } => Outcome::PublishFailed,
            Self::RequestReply => Outcome::RequestFailed,
            Self::Subscribe => Outcome::SubscribeFailed,
            Self::Unsubscribe => Outcome::UnsubscribeFailed,
            Self::Heartbeat => Outcome::HeartbeatFailed,
        })
    }
}

/// Who a subscriber says it is.
pub(super) struct Consumer {
    pub(super) group: String,
    /// `<group>-<env>-<idc>`, with which the `clientId` of each of its members begins.
    pub(super) family: String,
    /// `<ip>:<pid>`.
    pub(super) process: String,
}

impl Consumer {
    pub(super) fn of(message: &CloudEvent) -> Result<Self, ApiError> {
        let group = message.text("consumergroup").ok_or_else(|| missing("consumergroup"))?;
        let [env, idc, ip, pid] =
            ["env", "idc", "ip", "pid"].map(|it| message.text(it).unwrap_or_default());
        let process = Name::new("ip", &format!("{ip}:{pid}"))?.as_str().into();
        Ok(Self { family: format!("{group}-{env}-{idc}"), process, group: group.into() })
    }

    /// One that names no process speaks for all of its family.
    fn has(&self, row: &Subscriber) -> bool {
        row.process.as_ref().is_some_and(|process| self.process == ":" || *process == self.process)
    }
}

fn url_in(message: &CloudEvent) -> Option<Cow<'_, str>> {
    message.text("url").filter(|url| url != NO_URL)
}

impl Call {
    pub(super) async fn answer(&self, method: Method, bytes: Bytes) -> Result<Vec<u8>, Status> {
        let events =
            if method.takes_batch() { self.decode::<Batch>(bytes)?.events } else { vec![bytes] };
        // Decoding one that is too large to store would only take long.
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
        match (outcome, method.failed()) {
            (Ok(answer), Some(_)) => Ok(answer.encode_to_vec()),
            (Ok(_), None) => Ok(Vec::new()),
            (Err(error), Some(failed)) => {
                Ok(self.refuse(principal.ok().as_ref(), &error, failed).encode_to_vec())
            }
            (Err(error), None) => {
                self.observe_error(principal.ok().as_ref(), &error);
                Err(status_of(error))
            }
        }
    }
}

impl Server {
    /// An event without a subject goes where the first one does.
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
        Ok(CloudEvent::of_event(&topic, reply.json().as_bytes())?)
    }

    async fn subscribe(
        &self,
        principal: &Principal,
        message: &CloudEvent,
    ) -> Result<CloudEvent, ApiError> {
        let Consumer { group, family, process } = Consumer::of(message)?;
        let url = url_in(message).ok_or_else(|| missing("url"))?;
        let application = Application {
            client: &member_at(&family, &url)?,
            group: &group,
            items: Item::list("the data", message.bytes())?,
            hook: Some(Hook::of_grpc(url.into())),
            process: Some(process),
        };
        self.subscribers.subscribe(principal, application).await?;
        Ok(CloudEvent::success())
    }

    async fn unsubscribe(
        &self,
        principal: &Principal,
        message: &CloudEvent,
    ) -> Result<CloudEvent, ApiError> {
        let (consumer, items) = (Consumer::of(message)?, Item::list("the data", message.bytes())?);
        let clients = match url_in(message) {
            Some(url) => vec![member_at(&consumer.family, &url)?],
            None => {
                self.subscribers
                    .members(principal, &consumer.family, |row| consumer.has(row))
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
        let consumer = Consumer::of(message)?;
        let clients =
            self.subscribers.members(principal, &consumer.family, |row| consumer.has(row)).await?;
        for client in &clients {
            self.subscribers.touch(principal, client).await?;
        }
        let unknown =
            || ApiError::new(ErrorCode::UnknownSubscription, "the client has no subscription");
        clients.first().map(|_| CloudEvent::success()).ok_or_else(unknown)
    }
}
