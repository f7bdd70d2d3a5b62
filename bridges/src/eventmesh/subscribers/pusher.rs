//! Pushes a webhook's events, one at a time. Each webhook has a task and a position of its own, so a
//! slow one delays nobody else. Attempts and dead letters are the core's.

use std::rc::Rc;
use std::time::Duration;

use millrace_core::{Caller, Delivery, Request};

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
        let (common, mut had_rights) = (&self.common, true);
        let current = || self.rows.get_if(key, |row, _| row.hook.is_some());
        let Ok(client) = client_in(key) else { return };
        while let Some(row) = current().filter(|_| common.is_in_charge()) {
            let caller = common.gate.recall(&row.badge);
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
            match common.link.poll_one(&caller, client.clone(), POLL_TIME).await {
                // Its address may have changed during the poll.
                Ok(Some(delivery)) => {
                    self.push(&current().unwrap_or(row), &caller, &delivery).await
                }
                Ok(None) => {}
                Err(_) => tokio::time::sleep(POLL_TIME).await,
            }
        }
    }

    async fn push(&self, row: &Subscriber, caller: &Caller, delivery: &Delivery) {
        let (common, id, Some(hook)) = (&self.common, delivery.id, &row.hook) else { return };
        let _chore = common.chore();
        common.gate.witness_delivery(caller, delivery);
        let is_sync = row.topics.get(delivery.topic.as_str()) == Some(&true);
        let verdict = self.call(hook, delivery, is_sync).await.unwrap_or_else(|error| {
            let (topic, error) = (&delivery.topic, format!("{error:#}"));
            tracing::debug!(?topic, ?error, "a push has failed");
            Verdict::Retry(None)
        });
        let (count, request) = match verdict {
            Verdict::Done => (&common.stats.pushes, Request::Ack(vec![id])),
            Verdict::Retry(asked) => {
                let delay_ms =
                    asked.unwrap_or(self.pause_after(delivery.attempt)).as_millis() as u64;
                (&common.stats.pushes_failed, Request::Nack { id, delay_ms, requeue: true })
            }
            Verdict::Hopeless => {
                (&common.stats.pushes_failed, Request::Nack { id, delay_ms: 0, requeue: false })
            }
        };
        count.add(1);
        // If this is lost, the ack timeout brings the event again.
        let _ = common.link.request(caller, request).await;
    }

    async fn call(
        &self,
        hook: &Hook,
        delivery: &Delivery,
        is_sync: bool,
    ) -> anyhow::Result<Verdict> {
        let config = &self.common.config;
        let secret = hook.secret.as_ref().or(config.webhook_secret.as_ref());
        let request = envelope::request(hook, secret.map(String::as_bytes), delivery, is_sync)?;
        let answer = self.common.outbound.call(request, config.webhook_timeout).await?;
        Ok(envelope::verdict(hook.style, &answer))
    }

    /// Within a fifth either way, so that retries do not come in step.
    fn pause_after(&self, attempt: u32) -> Duration {
        let factor = f64::from(1 << attempt.saturating_sub(1).min(DOUBLINGS_MAX));
        self.common.config.webhook_retry_interval.mul_f64(factor * (0.8 + 0.4 * fastrand::f64()))
    }
}
