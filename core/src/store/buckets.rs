//! Rate limits: a token bucket for each topic that an operator has given one.

use millrace_wal::record::{Limited, Record};

use super::catalog::{Catalog, TopicId};
use super::{Setback, Store};
use crate::message::Context;
use crate::{Answer, ApiError, ErrorCode, Millis, Name, RateLimit};

/// It starts full, also after a restart.
pub(super) struct Bucket {
    pub(super) limit: RateLimit,
    tokens: f64,
    filled_at: Millis,
}

impl Catalog {
    pub(super) fn apply_limited(&mut self, record: &Limited) {
        let topic = self.topic(&record.topic);
        self.buckets.remove(&topic);
        if let Some(capacity) = record.capacity {
            let limit = RateLimit { capacity, rate: f64::from_bits(record.rate_bits) };
            self.buckets
                .insert(topic, Bucket { limit, tokens: capacity as f64, filled_at: Millis(0) });
        }
    }

    /// Refuses more events than the topic's bucket holds, and takes nothing out.
    pub(super) fn check_rate(
        &mut self,
        topic: TopicId,
        events: usize,
        cx: &Context,
    ) -> Result<(), ApiError> {
        let Some(bucket) = self.buckets.get_mut(&topic) else { return Ok(()) };
        let RateLimit { capacity, rate } = bucket.limit;
        let elapsed_ms =
            cx.now.steady.0 - std::mem::replace(&mut bucket.filled_at, cx.now.steady).0;
        bucket.tokens = (bucket.tokens + rate * elapsed_ms as f64 / 1000.0).min(capacity as f64);
        if events as f64 <= bucket.tokens {
            return Ok(());
        }
        cx.stats.rate_limited.add(events);
        let topic = self.name_of(topic);
        let message =
            format!("topic {topic:?} is limited to {rate} events a second, and {capacity} at once");
        Err(ApiError::new(ErrorCode::RateLimited, message))
    }

    pub(super) fn spend_rate(&mut self, topic: TopicId, events: usize) {
        if let Some(bucket) = self.buckets.get_mut(&topic) {
            bucket.tokens -= events as f64;
        }
    }
}

pub(super) fn limited(topic: &Name, limit: Option<RateLimit>) -> Record {
    Record::Limited(Limited {
        topic: topic.key().to_string(),
        capacity: limit.map(|limit| limit.capacity),
        rate_bits: limit.map_or(0, |limit| limit.rate.to_bits()),
    })
}

impl Store {
    /// The answer counts the limits that the topic had.
    pub(super) fn limit(
        &mut self,
        topic: &Name,
        limit: Option<RateLimit>,
        cx: &mut Context,
    ) -> Result<Answer, Setback> {
        let known = self.catalog.topics.get_index_of(topic);
        let had_one = known.is_some_and(|id| self.catalog.buckets.contains_key(&id));
        if known.is_none() && limit.is_some() {
            self.check_new_topic(topic)?;
        }
        if had_one || limit.is_some() {
            self.commit(vec![limited(topic, limit)], cx)?;
        }
        Ok(Answer::Count(had_one.into()))
    }
}
