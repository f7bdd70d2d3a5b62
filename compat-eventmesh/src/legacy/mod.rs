//! The legacy HTTP protocols: the JSON routes under `/eventmesh`, and the 1.x SDK's protocol in
//! `form`.

mod errors;
mod form;
mod message;

use std::borrow::Cow;
use std::rc::Rc;

use millrace_core::{ApiError, Fields, Json, Mode, Name, Parser, Topics, missing};
use millrace_frontend::{Port, Principal, Response, RouteKind};
use millrace_gateway::{Context, Exchange, Routes, Service};
use serde_json::json;

use self::errors::RetCode;
use self::message::Message;
use crate::subscribers::{
    PushFormat, SubscribeRequest, Subscribers, SubscriptionItem, Webhook, webhook_client_id,
};

/// The service for legacy HTTP and gRPC clients, which share one table of subscribers.
pub struct LegacyService {
    cx: Rc<Context>,
    subscribers: Rc<Subscribers>,
}

/// Builds a success response with the members that either generation of clients expects.
fn success(removed: Option<usize>) -> Response {
    let mut body = RetCode::Success.with_message("success");
    body["status"] = json!("ok");
    removed.into_iter().for_each(|removed| body["removed"] = json!(removed));
    Response::ok(body)
}

fn field_or_alias<'a>(
    fields: &Fields<'a>,
    name: &str,
    alias: &str,
) -> Result<Cow<'a, str>, ApiError> {
    fields.filled(name)?.or(fields.filled(alias)?).ok_or_else(|| missing(name))
}

/// A 1.x client's request to subscribe or unsubscribe. Each URL is one member of its group.
struct WebhookRequest<'a> {
    group: Cow<'a, str>,
    url: Cow<'a, str>,
    secret: Option<Cow<'a, str>>,
    items: Vec<SubscriptionItem>,
}

impl<'a> WebhookRequest<'a> {
    fn parse(fields: Fields<'a>) -> Result<Self, ApiError> {
        let fields = fields.in_lower_case();
        let array = fields.json("topic").map(Json::raw).filter(|raw| raw.starts_with('['));
        let items = array.map_or_else(|| fields.required("topic"), |raw| Ok(raw.into()))?;
        Ok(Self {
            group: fields.filled("consumergroup")?.ok_or_else(|| missing("consumerGroup"))?,
            url: fields.required("url")?,
            secret: fields.filled("secret")?,
            items: SubscriptionItem::parse_list("topic", items.as_bytes())?,
        })
    }
}

impl Service for LegacyService {
    #[rustfmt::skip]
    fn routes(routes: &mut Routes<'_, Self>) {
        use {Port::*, RouteKind::*};
        routes.add(Traffic, "POST", "/eventmesh/publish",           Batch,   Self::publish).errors(|error| RetCode::PublishFailed.json_error(error));
        routes.add(Traffic, "POST", "/eventmesh/subscribe",         Control, Self::subscribe).errors(|error| RetCode::SubscribeFailed.json_error(error));
        routes.add(Traffic, "POST", "/eventmesh/unsubscribe",       Control, Self::unsubscribe).errors(|error| RetCode::UnsubscribeFailed.json_error(error));
        routes.add(Traffic, "POST", "/eventmesh/subscribe/local",   Control, Self::subscribe_local).errors(|error| RetCode::SubscribeFailed.json_error(error));
        routes.add(Traffic, "POST", "/eventmesh/unsubscribe/local", Control, Self::unsubscribe_local).errors(|error| RetCode::UnsubscribeFailed.json_error(error));
        routes.add(Traffic, "POST", "/",                            Batch,   Self::serve_form).errors(|error| RetCode::Internal.form_error(error));
    }

    fn start(cx: &Rc<Context>) -> Rc<Self> {
        let subscribers = Subscribers::start(cx);
        #[cfg(feature = "grpc")]
        crate::grpc::Server::start(cx, &subscribers);
        Rc::new(Self { cx: Rc::clone(cx), subscribers })
    }
}

impl LegacyService {
    pub(super) async fn publish(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let (mut parser, bytes_max) = (Parser::default(), self.cx.event_bytes_max());
        let body = parser.parse(&exchange.request.body)?;
        // EventMesh 1.x accepted any JSON as the data, and took the topic from a header.
        if let Some(topic) = exchange.header("subject") {
            let message = Message::from_data(topic, body.raw(), exchange.header("id"));
            self.cx
                .publish_all(&exchange.principal(), [message.to_event(bytes_max)].into_iter())
                .await?;
            return Ok(success(None));
        }
        let is_array = body.elements().is_some();
        let messages = body.elements().into_iter().flatten().chain((!is_array).then_some(body));
        let event = |json| match Fields::of_object(json)? {
            fields if fields.has("specversion") => {
                message::parse_cloud_event(json, None, bytes_max)
            }
            fields => {
                Message::parse(&fields.in_lower_case(), "topic", "content")?.to_event(bytes_max)
            }
        };
        self.cx.publish_all(&exchange.principal(), messages.map(event)).await?;
        Ok(success(None))
    }

    pub(super) async fn subscribe(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let mut parser = Parser::default();
        let fields = exchange.fields(&mut parser)?;
        let group = field_or_alias(&fields, "consumerGroup", "groupName")?;
        let url = field_or_alias(&fields, "url", "callbackUrl")?.into();
        let item = |name: Cow<'_, str>| {
            Ok(SubscriptionItem {
                topics: Topics::parse(&name)?,
                mode: Mode::Broadcast,
                is_sync: false,
            })
        };
        let request = SubscribeRequest {
            client: &Name::new("consumerGroup", &group)?,
            group: &group,
            items: fields
                .texts("topics")?
                .into_iter()
                .map(item)
                .collect::<Result<_, ApiError>>()?,
            webhook: Some(Webhook {
                url,
                secret: fields.filled("secret")?.map(Into::into),
                format: PushFormat::Binary,
            }),
            process: None,
        };
        self.subscribers.subscribe(&exchange.principal(), request).await?;
        Ok(success(None))
    }

    pub(super) async fn unsubscribe(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let mut parser = Parser::default();
        let group = field_or_alias(&exchange.fields(&mut parser)?, "consumerGroup", "groupName")?;
        let client = Name::new("consumerGroup", &group)?;
        Ok(success(Some(self.subscribers.unsubscribe(&exchange.principal(), &client, &[]).await?)))
    }

    pub(super) async fn subscribe_local(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        self.subscribe_webhook(&exchange.principal(), exchange.fields(&mut Parser::default())?)
            .await?;
        Ok(success(None))
    }

    pub(super) async fn unsubscribe_local(
        &self,
        exchange: &Exchange,
    ) -> Result<Response, ApiError> {
        let removed = self
            .unsubscribe_webhook(&exchange.principal(), exchange.fields(&mut Parser::default())?)
            .await?;
        Ok(success(Some(removed)))
    }

    async fn subscribe_webhook(
        &self,
        principal: &Principal,
        fields: Fields<'_>,
    ) -> Result<(), ApiError> {
        let WebhookRequest { group, url, secret, items } = WebhookRequest::parse(fields)?;
        let client = &webhook_client_id(&group, &url)?;
        let webhook = Some(Webhook {
            url: url.into(),
            secret: secret.map(Into::into),
            format: PushFormat::Form,
        });
        let request = SubscribeRequest { client, group: &group, items, webhook, process: None };
        self.subscribers.subscribe(principal, request).await
    }

    async fn unsubscribe_webhook(
        &self,
        principal: &Principal,
        fields: Fields<'_>,
    ) -> Result<usize, ApiError> {
        let WebhookRequest { group, url, items, .. } = WebhookRequest::parse(fields)?;
        self.subscribers.unsubscribe(principal, &webhook_client_id(&group, &url)?, &items).await
    }
}
