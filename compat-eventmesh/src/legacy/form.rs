//! The protocol of the 1.x SDK: a form, posted to `/`, with a header `code` for the operation.

use std::collections::BTreeMap;

use millrace_core::{ApiError, ErrorCode, EventBuf, Fields, Name, Parser, Parts, missing};
use millrace_frontend::Response;
use millrace_gateway::Exchange;
use serde_json::json;

use super::LegacyService;
use super::errors::RetCode;
use super::message::{Message, parse_cloud_event};
use crate::common::reply_timeout_ms;

const FIELDS_MAX: usize = 256;

/// On success, this holds the `retMsg` if it differs from the default.
type FormResult = Result<Option<String>, ApiError>;

impl LegacyService {
    pub(super) async fn serve_form(&self, exchange: &Exchange) -> Result<Response, ApiError> {
        let text = str::from_utf8(&exchange.request.body).ok();
        let text =
            text.filter(|text| text.split('&').nth(FIELDS_MAX).is_none()).ok_or_else(|| {
                ApiError::parameter(format!(
                    "the body must be a form in UTF-8, of up to {FIELDS_MAX} fields"
                ))
            })?;
        let (form, principal) = (Fields::of_query(text).in_lower_case(), exchange.principal());
        let (error_code, outcome) = match exchange.header("code").unwrap_or_default() {
            "101" => (RetCode::RequestFailed, self.request(exchange, &form).await),
            "102" => (RetCode::PublishFailed, self.publish_contents(exchange, &form).await),
            "104" => (RetCode::PublishFailed, self.publish_form(exchange, &form, "content").await),
            "107" => (RetCode::PublishFailed, self.publish_form(exchange, &form, "msg").await),
            "203" => (RetCode::HeartbeatFailed, self.heartbeat(exchange, &form).await),
            "206" => (
                RetCode::SubscribeFailed,
                self.subscribe_webhook(&principal, form).await.map(|()| None),
            ),
            "207" => (
                RetCode::UnsubscribeFailed,
                self.unsubscribe_webhook(&principal, form).await.map(|_| None),
            ),
            "301" => (RetCode::RequestFailed, self.reply(exchange, &form).await),
            _ => {
                let message = "the header code must be 101, 102, 104, 107, 203, 206, 207 or 301";
                (RetCode::BadCode, Err(ApiError::parameter(message)))
            }
        };
        Ok(match outcome {
            Ok(message) => {
                Response::ok(RetCode::Success.with_message(message.as_deref().unwrap_or("success")))
            }
            Err(error) => error_code.form_error(error),
        })
    }

    fn parse_event(
        &self,
        exchange: &Exchange,
        form: &Fields<'_>,
        content: &str,
    ) -> Result<(Name, EventBuf), ApiError> {
        let bytes_max = self.cx.event_bytes_max();
        if exchange.header("protocoltype").is_some_and(|it| it.eq_ignore_ascii_case("cloudevents"))
        {
            let (json, topic) = (form.required(content)?, form.filled("topic")?);
            return parse_cloud_event(
                Parser::default().parse(json.as_bytes())?,
                topic.as_deref(),
                bytes_max,
            );
        }
        Message::parse(form, "topic", content)?.to_event(bytes_max)
    }

    async fn publish_form(
        &self,
        exchange: &Exchange,
        form: &Fields<'_>,
        content: &str,
    ) -> FormResult {
        let events = [self.parse_event(exchange, form, content)].into_iter();
        self.cx.publish_all(&exchange.principal(), events).await.map(|()| None)
    }

    async fn publish_contents(&self, exchange: &Exchange, form: &Fields<'_>) -> FormResult {
        let (contents, mut parser) = (form.required("contents")?, Parser::default());
        let messages = parser.parse(contents.as_bytes())?.elements();
        let messages =
            messages.ok_or_else(|| ApiError::parameter("contents must be a JSON array"))?;
        let event = |json| {
            let fields = Fields::of_object(json)?.in_lower_case();
            Message::parse(&fields, "topic", "msg")?.to_event(self.cx.event_bytes_max())
        };
        self.cx.publish_all(&exchange.principal(), messages.map(event)).await.map(|()| None)
    }

    async fn request(&self, exchange: &Exchange, form: &Fields<'_>) -> FormResult {
        let (topic, event) = self.parse_event(exchange, form, "content")?;
        let ttl = form.filled("ttl")?.or(event.attribute("ttl").map(|ttl| ttl.to_text()));
        let timeout_ms = reply_timeout_ms(ttl.as_deref());
        let reply = self
            .cx
            .request_reply(&exchange.principal(), (topic.clone(), event), timeout_ms)
            .await?;
        let mut parser = Parser::default();
        let mut buffer = Vec::new();
        let parts = Parts::of(reply.view(), &mut parser, &mut buffer);
        let (body, properties) =
            (String::from_utf8_lossy(parts.bytes()), BTreeMap::from_iter(parts.attributes.clone()));
        Ok(Some(
            json!({"topic": topic.as_str(), "body": body, "properties": properties}).to_string(),
        ))
    }

    async fn reply(&self, exchange: &Exchange, form: &Fields<'_>) -> FormResult {
        let (_, event) =
            Message::parse(form, "origtopic", "content")?.to_event(self.cx.event_bytes_max())?;
        self.cx.reply(&exchange.principal(), event).await.map(|()| None)
    }

    /// Webhooks do not expire, so a heartbeat only reports whether the group has any.
    async fn heartbeat(&self, exchange: &Exchange, form: &Fields<'_>) -> FormResult {
        if form.text("clienttype")?.is_some_and(|kind| kind.eq_ignore_ascii_case("PUB")) {
            return Ok(None);
        }
        let group = form.filled("consumergroup")?.ok_or_else(|| missing("consumerGroup"))?;
        if self.subscribers.members(&exchange.principal(), &group, |_| true).await?.is_empty() {
            return Err(ApiError::new(
                ErrorCode::UnknownSubscription,
                "consumerGroup has no subscription",
            ));
        }
        Ok(None)
    }
}
