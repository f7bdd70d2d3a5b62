//! Pushes a webhook's events, one at a time. Each webhook has a task and a position of its own, so a
//! slow one delays nobody else. Attempts and dead letters are the core's.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{Caller, Delivery, DeliveryUpdate, Request};
use millrace_frontend::split_key;
use tokio::time::Instant;

use super::envelope::{self, Verdict};
use super::{Hook, Subscriber, Subscribers, client_in};

/// Each poll is judged by the rights of its time.
const POLL_TIME: Duration = Duration::from_secs(1);
/// The pause before a retry doubles so many times.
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
        let current = || self.rows.get_if(key, |row, _| row.hook.is_some() && !row.is_retired);
        let Ok(client) = client_in(key) else { return };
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
                // Its address may have changed during the poll.
                Ok(Some(delivery)) => {
                    self.push(key, &current().unwrap_or(row), &caller, &delivery).await
                }
                Ok(None) => {}
                Err(_) => tokio::time::sleep(POLL_TIME).await,
            }
        }
    }

    /// Returns when the webhook may be called again.
    async fn push(&self, key: &str, row: &Subscriber, caller: &Caller, delivery: &Delivery) {
        let (cx, id, Some(hook)) = (&self.cx, delivery.id, &row.hook) else { return };
        // A stored row of a gRPC client may have another style, and a secret that is public.
        let of_grpc = row.process.as_ref().map(|_| Hook::of_grpc(hook.url.clone()));
        let (hook, shutdown_delay) = (of_grpc.as_ref().unwrap_or(hook), cx.delay_shutdown());
        cx.observe_delivery(caller, delivery);
        let is_sync = row.topics.get(delivery.topic.as_str()) == Some(&true);
        let verdict = self.call(hook, delivery, is_sync).await.unwrap_or_else(|error| {
            let (topic, error) = (&delivery.topic, format!("{error:#}"));
            tracing::debug!(?topic, ?error, "a push has failed");
            Verdict::Retry(Duration::ZERO)
        });
        let nack = |update| {
            let attempt = Some(delivery.attempt);
            (&cx.stats.pushes_failed, Request::UpdateDelivery { id, attempt, update })
        };
        let retry =
            |delay: Duration| nack(DeliveryUpdate::Retry { delay_ms: delay.as_millis() as u64 });
        let (count, request) = match verdict {
            Verdict::Done => (&cx.stats.pushes, Request::Ack(vec![id])),
            Verdict::Retry(Duration::ZERO) => retry(self.pause_after(delivery.attempt)),
            // It is due before this webhook goes on, and so comes first. The delay keeps the other
            // members of a group from using up its attempts at once.
            Verdict::Retry(asked) => retry(self.pause_after(delivery.attempt).min(asked / 2)),
            Verdict::Gone => retry(Duration::ZERO),
            Verdict::Hopeless => nack(DeliveryUpdate::Reject),
        };
        count.add(1);
        // If this is lost, the ack timeout brings the event again.
        let _ = cx.core.request(caller, request).await;
        drop(shutdown_delay);
        match verdict {
            Verdict::Retry(asked) => self.wait(key, hook, asked).await,
            Verdict::Gone => self.retire(key, hook).await,
            Verdict::Done | Verdict::Hopeless => {}
        }
    }

    /// The row, unless it has got another URL than this.
    fn row_at(&self, key: &str, hook: &Hook) -> Option<Rc<Subscriber>> {
        self.rows.get_if(key, |row, _| row.hook.as_ref().is_some_and(|it| it.url == hook.url))
    }

    async fn wait(&self, key: &str, hook: &Hook, pause: Duration) {
        let end = Instant::now() + pause;
        while Instant::now() < end && self.row_at(key, hook).is_some() {
            tokio::time::sleep_until(end.min(Instant::now() + POLL_TIME)).await;
        }
    }

    async fn retire(&self, key: &str, hook: &Hook) {
        let _lock = self.lock(key).await;
        let Some(row) = self.row_at(key, hook) else { return };
        let client = split_key(key).1;
        tracing::warn!(
            ?client,
            "a webhook has answered 410, and is paused until it subscribes again"
        );
        // If this fails, the next push gets the same answer.
        if self.rows.put(key, &Subscriber { is_retired: true, ..(*row).clone() }).await.is_err() {
            tokio::time::sleep(POLL_TIME).await;
        }
    }

    async fn call(
        &self,
        hook: &Hook,
        delivery: &Delivery,
        is_sync: bool,
    ) -> anyhow::Result<Verdict> {
        let config = &self.cx.config;
        let secret = hook.secret.as_ref().or(config.webhook_secret.as_ref());
        let request = envelope::request(hook, secret.map(String::as_bytes), delivery, is_sync)?;
        let answer = self.cx.http.call(request, config.webhook_timeout).await?;
        Ok(envelope::verdict(hook.style, &answer))
    }

    /// Within a fifth either way, so that retries do not come in step.
    fn pause_after(&self, attempt: u32) -> Duration {
        let factor = f64::from(1 << attempt.saturating_sub(1).min(DOUBLINGS_MAX));
        self.cx.config.webhook_retry_interval.mul_f64(factor * (0.8 + 0.4 * fastrand::f64()))
    }
}
