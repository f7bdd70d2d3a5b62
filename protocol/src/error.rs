//! The one error type of the API. Each protocol renders it in its own format.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! error_codes {
    ($($(#[$doc:meta])* $variant:ident = ($status:literal, $name:literal),)*) => {
        /// The kind of an [`ApiError`]. `docs/api.md` lists the codes.
        ///
        /// Clients match on a code's name, and instances send each other the variant's name, so
        /// neither ever changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum ErrorCode {
            $($(#[$doc])* $variant,)*
        }

        impl ErrorCode {
            /// The HTTP status, from which other protocols also derive their codes.
            pub fn status(self) -> u16 {
                match self {
                    $(Self::$variant => $status,)*
                }
            }

            /// The name that clients see.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

error_codes! {
    /// The body or message is not JSON.
    InvalidJson = (400, "invalid_json"),
    /// The body or message is JSON, but not a CloudEvent.
    InvalidEvent = (400, "invalid_event"),
    /// A parameter or field is missing or wrong.
    InvalidParameter = (400, "invalid_parameter"),
    /// This version does not have the option.
    Unsupported = (400, "unsupported"),
    /// The caller may not do this.
    Forbidden = (403, "forbidden"),
    /// An event, a batch or a body is over its size limit.
    TooLarge = (413, "too_large"),
    /// No unsettled delivery has this id.
    UnknownDelivery = (404, "unknown_delivery"),
    /// The request contradicts a subscription or request that exists.
    Conflict = (409, "conflict"),
    /// No reply came in time.
    ReplyTimeout = (408, "reply_timeout"),
    /// The broker has as many topics as it may.
    TopicLimit = (429, "topic_limit"),
    /// The user holds too much of the memory that clients share.
    MemoryLimit = (429, "memory_limit"),
    /// Some other count is at its limit.
    LimitReached = (429, "limit_reached"),
    /// A topic is at its rate limit.
    RateLimited = (429, "rate_limited"),
    /// A tenant is at one of its quotas.
    QuotaExceeded = (429, "quota_exceeded"),
    /// A subscription's backlog is at its cap.
    BacklogFull = (429, "backlog_full"),
    /// The disk has no space.
    DiskFull = (507, "disk_full"),
    /// Events that are still needed fill the retention budget.
    RetentionFull = (507, "retention_full"),
    /// The disk failed, for another reason than being full.
    StorageFailed = (500, "storage_failed"),
    /// Stored events cannot be read.
    StorageDamaged = (500, "storage_damaged"),
    /// The backend is unreachable, or did not answer in time.
    BackendUnavailable = (503, "backend_unavailable"),
    /// The backend refuses the broker's credentials.
    BackendDenied = (503, "backend_denied"),
    /// The meta store, or the instance that owns a group, is unreachable.
    ClusterUnavailable = (503, "cluster_unavailable"),
    /// The broker is stopping.
    Draining = (503, "draining"),
    /// The body is not one of EventMesh's binary frames.
    InvalidFrame = (400, "invalid_frame"),
    /// Subjects that a snapshot should have were dropped from the cache for lack of room.
    SnapshotIncomplete = (409, "snapshot_incomplete"),
    /// The attempt that a nack or an extend is about has ended.
    StaleAttempt = (409, "stale_attempt"),

    // Access.

    /// The credential is missing or wrong.
    Unauthorized = (401, "unauthorized"),
    /// The JWT has expired.
    TokenExpired = (401, "token_expired"),
    /// An event's signature is missing or wrong.
    BadSignature = (401, "bad_signature"),
    /// The publisher's or the webhook's address is not on the allowlist.
    AddressNotAllowed = (403, "address_not_allowed"),
    /// The admin port has no token, and `Host` is not a local name.
    HostNotAllowed = (403, "host_not_allowed"),
    /// The request comes from a web page whose origin is not allowed.
    OriginNotAllowed = (403, "origin_not_allowed"),
    /// The admin port needs a token, and none is set.
    AdminLocked = (503, "admin_locked"),
    /// The keys that JWTs are verified with could not be read yet.
    KeysUnavailable = (503, "keys_unavailable"),

    // Things that do not exist.

    /// There is no such route, file, card or task.
    NotFound = (404, "not_found"),
    /// There is no such topic.
    UnknownTopic = (404, "unknown_topic"),
    /// The client has no such subscription.
    UnknownSubscription = (404, "unknown_subscription"),
    /// The connection has no open feed with this id.
    UnknownFeed = (404, "unknown_feed"),
    /// No request waits for a reply with this correlation id.
    UnknownCorrelation = (404, "unknown_correlation"),

    // The broker's condition.

    /// The broker has no room for more connections, input or logins.
    Overloaded = (503, "overloaded"),
    /// The broker would not accept a publish now.
    NotReady = (503, "not_ready"),

    // Agents and A2A.

    /// The agent is not registered.
    UnknownAgent = (404, "unknown_agent"),
    /// The agent that a task is for has neither a card nor a subscription.
    UnknownTargetAgent = (400, "unknown_agent"),
    /// The session is closed or has expired.
    UnknownSession = (404, "unknown_session"),
    /// No live agent has room for another session.
    NoAgent = (429, "no_agent"),
    /// The session's agent has unregistered.
    AgentGone = (503, "agent_gone"),
    /// The agent did not answer in time.
    AgentTimeout = (504, "timeout"),
    /// Retention removed chunks before they were read.
    ChunksGone = (410, "chunks_gone"),
    /// The task is unknown or has ended.
    NotCancellable = (404, "not_cancellable"),

    // HTTP and WebSocket.

    /// The request line is malformed.
    BadRequestLine = (400, "bad_request_line"),
    /// A header is malformed, missing or repeated.
    BadHeader = (400, "bad_header"),
    /// `Content-Length` is malformed or contradicts itself.
    BadContentLength = (400, "bad_content_length"),
    /// `Transfer-Encoding` is not valid in this request.
    BadTransferEncoding = (400, "bad_transfer_encoding"),
    /// A chunk of the body is malformed.
    BadChunk = (400, "bad_chunk"),
    /// A trailer is malformed.
    BadTrailer = (400, "bad_trailer"),
    /// The body cannot be decompressed.
    BadContentEncoding = (400, "bad_content_encoding"),
    /// The WebSocket handshake is malformed.
    InvalidHandshake = (400, "invalid_handshake"),
    /// The route does not take this method.
    MethodNotAllowed = (405, "method_not_allowed"),
    /// The request did not arrive in time, or its client has gone.
    RequestTimeout = (408, "request_timeout"),
    /// The event is in another format than JSON.
    UnsupportedMediaType = (415, "unsupported_media_type"),
    /// The body is compressed in a way that the broker does not support.
    UnsupportedContentEncoding = (415, "unsupported_content_encoding"),
    /// `Expect` is not `100-continue`.
    UnsupportedExpectation = (417, "unsupported_expectation"),
    /// The route needs version 13 of WebSocket.
    UpgradeRequired = (426, "upgrade_required"),
    /// The request's head is over its size limit.
    HeadTooLarge = (431, "head_too_large"),
    /// The request has too many headers.
    TooManyHeaders = (431, "too_many_headers"),
    /// The trailers are over their size limit.
    TrailersTooLarge = (431, "trailers_too_large"),
    /// `Transfer-Encoding` is not `chunked`.
    UnsupportedTransferEncoding = (501, "unsupported_transfer_encoding"),
    /// The version is neither HTTP/1.1 nor HTTP/1.0.
    UnsupportedHttpVersion = (505, "unsupported_http_version"),
}

/// Why a request was refused: a code for programs, and a sentence for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiError {
    /// The kind of error.
    pub code: ErrorCode,
    /// What was wrong. It names the field or the limit.
    pub message: String,
}

impl ApiError {
    /// Creates an error.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Creates the error for a parameter or field that is missing or wrong.
    pub fn parameter(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidParameter, message)
    }

    /// Creates the error for a credential that is missing or wrong.
    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Unauthorized, message)
    }

    /// Creates the error for a caller who lacks a right.
    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Forbidden, message)
    }

    /// Creates the error for a request that arrives while the broker is stopping.
    pub fn draining() -> Self {
        Self::new(ErrorCode::Draining, "the broker is stopping")
    }

    /// The error for a command about a feed that is not open.
    pub fn unknown_feed() -> Self {
        Self::new(ErrorCode::UnknownFeed, "feed names none that is open")
    }

    /// Creates the error for a reply that no request waits for.
    pub fn unknown_correlation() -> Self {
        Self::new(ErrorCode::UnknownCorrelation, "no request is waiting with this correlation id")
    }

    /// The HTTP status of its code.
    pub fn status(&self) -> u16 {
        self.code.status()
    }

    /// Whether the caller was refused for its credential or its rights.
    pub fn is_denial(&self) -> bool {
        matches!(self.status(), 401 | 403)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
