//! Why a request was not carried out.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The kind of a refusal. Programs match on these, so a name never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorCode {
    /// The body or message is not JSON.
    InvalidJson,
    /// It is JSON, but no CloudEvent.
    InvalidEvent,
    /// A parameter or field is missing or wrong.
    InvalidParameter,
    /// An option that this version does not have.
    Unsupported,
    /// The caller may not do this.
    Forbidden,
    /// An event or batch is over its limit.
    TooLarge,
    /// No unsettled delivery has this id.
    UnknownDelivery,
    /// The request contradicts a subscription or request that exists.
    Conflict,
    /// No reply came in time.
    ReplyTimeout,
    /// The broker has as many topics as it may.
    TopicLimit,
    /// Some other count is at its limit.
    LimitReached,
    /// A topic's rate limit lets no more through for now.
    RateLimited,
    /// A tenant is at one of its quotas.
    QuotaExceeded,
    /// A subscription's backlog is at its cap.
    BacklogFull,
    /// The disk has no space.
    DiskFull,
    /// Events that are still needed fill the retention budget.
    RetentionFull,
    /// The disk failed, for another reason than being full.
    StorageFailed,
    /// Stored events cannot be read.
    StorageDamaged,
    /// The backend is away, or did not answer in time.
    BackendUnavailable,
    /// The backend refuses the broker's credentials.
    BackendDenied,
    /// The meta store, or the instance that owns a group, is away.
    ClusterUnavailable,
    /// The broker is stopping.
    Draining,
    /// The body is not one of EventMesh's binary frames.
    InvalidFrame,
    /// Subjects that a snapshot should have were dropped from the cache for lack of room.
    SnapshotIncomplete,
    /// The attempt that a nack or an extend is about has ended.
    StaleAttempt,
}

impl ErrorCode {
    /// The HTTP status and the name by which clients know it. `docs/api.md` lists them.
    pub fn status_and_name(self) -> (u16, &'static str) {
        match self {
            Self::InvalidJson => (400, "invalid_json"),
            Self::InvalidEvent => (400, "invalid_event"),
            Self::InvalidFrame => (400, "invalid_frame"),
            Self::InvalidParameter => (400, "invalid_parameter"),
            Self::Unsupported => (400, "unsupported"),
            Self::Forbidden => (403, "forbidden"),
            Self::UnknownDelivery => (404, "unknown_delivery"),
            Self::ReplyTimeout => (408, "reply_timeout"),
            Self::Conflict => (409, "conflict"),
            Self::SnapshotIncomplete => (409, "snapshot_incomplete"),
            Self::StaleAttempt => (409, "stale_attempt"),
            Self::TooLarge => (413, "too_large"),
            Self::TopicLimit => (429, "topic_limit"),
            Self::LimitReached => (429, "limit_reached"),
            Self::RateLimited => (429, "rate_limited"),
            Self::QuotaExceeded => (429, "quota_exceeded"),
            Self::BacklogFull => (429, "backlog_full"),
            Self::StorageFailed => (500, "storage_failed"),
            Self::StorageDamaged => (500, "storage_damaged"),
            Self::BackendUnavailable => (503, "backend_unavailable"),
            Self::BackendDenied => (503, "backend_denied"),
            Self::ClusterUnavailable => (503, "cluster_unavailable"),
            Self::Draining => (503, "draining"),
            Self::DiskFull => (507, "disk_full"),
            Self::RetentionFull => (507, "retention_full"),
        }
    }
}

/// A code for programs, and a sentence for people that names the field or limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiError {
    /// Its kind.
    pub code: ErrorCode,
    /// What was wrong.
    pub message: String,
}

impl ApiError {
    /// A refusal of this kind.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// A parameter or field is missing or wrong.
    pub fn parameter(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidParameter, message)
    }

    /// The broker is stopping.
    pub fn draining() -> Self {
        Self::new(ErrorCode::Draining, "the broker is stopping")
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
