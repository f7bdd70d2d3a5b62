//! The rate limits of the topics of one log.

use millrace_wal::record::{Record, TopicRateLimit};

use super::{TopicCatalog, TopicId};
use crate::message::Context;
use crate::{ApiError, ErrorCode, Millis, Name, RateLimit};

/// A rate limit. It starts full, also after a restart.
pub(super) struct TokenBucket {
    limit: RateLimit,
    tokens: f64,
    filled_at: Millis,
}

impl TopicCatalog {
    pub(crate) fn rate_limit(&self, id: TopicId) -> Option<RateLimit> {
        self.rate_limits.get(&id).map(|bucket| bucket.limit)
    }

    pub(crate) fn rate_limited_topics(&self, from: TopicId) -> impl Iterator<Item = TopicId> {
        self.rate_limits.range(from..).map(|(id, _)| *id)
    }

    pub(crate) fn apply_rate_limit(&mut self, id: TopicId, record: &TopicRateLimit) {
        self.rate_limits.remove(&id);
        self.mark_maybe_unused(id);
        if let Some(capacity) = record.capacity {
            let limit = RateLimit { capacity, rate: f64::from_bits(record.rate_bits) };
            let bucket = TokenBucket { limit, tokens: capacity as f64, filled_at: Millis(0) };
            self.rate_limits.insert(id, bucket);
        }
    }

    pub(crate) fn clear_rate_limits(&mut self) {
        self.rate_limits.clear();
    }

    /// Refuses more events than the topic has tokens for. It spends none.
    pub(crate) fn check_rate(
        &mut self,
        id: TopicId,
        events: usize,
        cx: &Context,
    ) -> Result<(), ApiError> {
        let Some(bucket) = self.rate_limits.get_mut(&id) else { return Ok(()) };
        let (RateLimit { capacity, rate }, now) = (bucket.limit, cx.now.steady);
        let elapsed_ms = now.0 - std::mem::replace(&mut bucket.filled_at, now).0;
        bucket.tokens = (bucket.tokens + rate * elapsed_ms as f64 / 1000.0).min(capacity as f64);
        if events as f64 <= bucket.tokens {
            return Ok(());
        }
        cx.stats.rate_limited.add(events);
        let topic = self.name(id);
        let message =
            format!("topic {topic:?} is limited to {rate} events a second, and {capacity} at once");
        Err(ApiError::new(ErrorCode::RateLimited, message))
    }

    pub(crate) fn spend_rate(&mut self, id: TopicId, events: usize) {
        if let Some(bucket) = self.rate_limits.get_mut(&id) {
            bucket.tokens -= events as f64;
        }
    }
}

pub(crate) fn rate_limit_record(topic: &Name, limit: Option<RateLimit>) -> Record {
    Record::TopicRateLimit(TopicRateLimit {
        topic: topic.key().to_string(),
        capacity: limit.map(|limit| limit.capacity),
        rate_bits: limit.map_or(0, |limit| limit.rate.to_bits()),
    })
}
