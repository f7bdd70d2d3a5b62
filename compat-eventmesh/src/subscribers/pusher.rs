//! Pushes a webhook's events, one at a time. Each webhook has its own task and position, so a slow
//! one delays no other. The core counts the attempts and creates the dead letters.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{Caller, Delivery, DeliveryUpdate, Request};
use millrace_frontend::split_key;
use tokio::time::Instant;

use super::webhook::{PushResult, build_request, parse_response};
use super::{Subscriber, Subscribers, Webhook, client_from_key};

/// Polls are short, so that the subscriber's rights are checked again often.
const POLL_TIME: Duration = Duration::from_secs(1);
/// The delay before a retry doubles at most this many times.
const DOUBLINGS_MAX: u32 = 4;

impl Subscribers {
    pub(super) fn start_pusher(self: &Rc<Self>, key: String) {
        if self.pushing.borrow_mut().insert(key.clone()) {
            let this = Rc::clone(self);
            tokio::task::spawn_local(async move {
                this.push_all(&key).await;
                this.pushing.borrow_mut().remove(&key);
            });
        }
    }

    async fn push_all(&self, key: &str) {
        let (cx, mut had_rights) = (&self.cx, true);
        let current = || self.rows.get_if(key, |row, _| row.webhook.is_some() && !row.is_disabled);
        let Ok(client) = client_from_key(key) else { return };
        while let Some(row) = current().filter(|_| cx.is_leader()) {
            let caller = cx.restore(&row.identity);
            if std::mem::replace(&mut had_rights, caller.is_some()) && caller.is_none() {
                tracing::warn!(
                    ?client,
                    "a webhook is paused: its user or token is no longer valid"
                );
            }
            let Some(caller) = caller else {
                tokio::time::sleep(POLL_TIME).await;
                continue;
            };
            match cx.core.poll_one(&caller, client.clone(), POLL_TIME).await {
                // The webhook's URL may have changed during the poll.
                Ok(Some(delivery)) => {
                    self.push(key, &current().unwrap_or(row), &caller, &delivery).await
                }
                Ok(None) => {}
                Err(_) => tokio::time::sleep(POLL_TIME).await,
            }
        }
    }

    /// Pushes one event, and acks or nacks it. Returns when the webhook may be called again.
    async fn push(&self, key: &str, row: &Subscriber, caller: &Caller, delivery: &Delivery) {
        let (cx, id, Some(webhook)) = (&self.cx, delivery.id, &row.webhook) else { return };
        // A gRPC client's stored row may have another format and a publicly known secret. Neither
        // is used.
        let for_grpc = row.process.as_ref().map(|_| Webhook::for_grpc(webhook.url.clone()));
        let (webhook, shutdown_delay) = (for_grpc.as_ref().unwrap_or(webhook), cx.delay_shutdown());
        cx.observe_delivery(caller, delivery);
        let is_sync = row.topics.get(delivery.topic.as_str()) == Some(&true);
        let result = self.call(webhook, delivery, is_sync).await.unwrap_or_else(|error| {
            let (topic, error) = (&delivery.topic, format!("{error:#}"));
            tracing::debug!(?topic, ?error, "a push has failed");
            PushResult::Retry(Duration::ZERO)
        });
        let nack = |update| {
            let attempt = Some(delivery.attempt);
            (&cx.stats.pushes_failed, Request::UpdateDelivery { id, attempt, update })
        };
        let retry =
            |delay: Duration| nack(DeliveryUpdate::Retry { delay_ms: delay.as_millis() as u64 });
        let (counter, request) = match result {
            PushResult::Delivered => (&cx.stats.pushes, Request::Ack(vec![id])),
            PushResult::Retry(Duration::ZERO) => retry(self.retry_delay(delivery.attempt)),
            // The event is due again before this webhook resumes, so it is delivered first. The
            // delay keeps the other members of a group from using up its attempts at once.
            PushResult::Retry(retry_after) => {
                retry(self.retry_delay(delivery.attempt).min(retry_after / 2))
            }
            PushResult::Gone => retry(Duration::ZERO),
            PushResult::Rejected => nack(DeliveryUpdate::Reject),
        };
        counter.add(1);
        // If this request is lost, the event is redelivered after the ack timeout.
        let _ = cx.core.request(caller, request).await;
        drop(shutdown_delay);
        match result {
            PushResult::Retry(retry_after) => self.wait(key, webhook, retry_after).await,
            PushResult::Gone => self.disable(key, webhook).await,
            PushResult::Delivered | PushResult::Rejected => {}
        }
    }

    /// Returns the row, unless its URL is no longer that of `webhook`.
    fn row_with_url(&self, key: &str, webhook: &Webhook) -> Option<Rc<Subscriber>> {
        self.rows.get_if(key, |row, _| row.webhook.as_ref().is_some_and(|it| it.url == webhook.url))
    }

    async fn wait(&self, key: &str, webhook: &Webhook, pause: Duration) {
        let end = Instant::now() + pause;
        while Instant::now() < end && self.row_with_url(key, webhook).is_some() {
            tokio::time::sleep_until(end.min(Instant::now() + POLL_TIME)).await;
        }
    }

    async fn disable(&self, key: &str, webhook: &Webhook) {
        let _lock = self.lock(key).await;
        let Some(row) = self.row_with_url(key, webhook) else { return };
        let client = split_key(key).1;
        tracing::warn!(
            ?client,
            "a webhook has answered 410, and is paused until it subscribes again"
        );
        // If this write fails, the next push gets the same response and tries again.
        if self.rows.put(key, &Subscriber { is_disabled: true, ..(*row).clone() }).await.is_err() {
            tokio::time::sleep(POLL_TIME).await;
        }
    }

    async fn call(
        &self,
        webhook: &Webhook,
        delivery: &Delivery,
        is_sync: bool,
    ) -> anyhow::Result<PushResult> {
        let config = &self.cx.config;
        let secret = webhook.secret.as_ref().or(config.webhook_secret.as_ref());
        let request = build_request(webhook, secret.map(String::as_bytes), delivery, is_sync)?;
        let response = self.cx.http.call(request, config.webhook_timeout).await?;
        Ok(parse_response(webhook.format, &response))
    }

    /// Returns the retry delay, with 20% of jitter either way so that retries do not synchronize.
    fn retry_delay(&self, attempt: u32) -> Duration {
        let factor = f64::from(1 << attempt.saturating_sub(1).min(DOUBLINGS_MAX));
        self.cx.config.webhook_retry_interval.mul_f64(factor * (0.8 + 0.4 * fastrand::f64()))
    }
}
