//! What can go wrong.

use millrace_protocol::native::{Failure, Malformed};

/// Why a call, a publish or a connection has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker said no.
    #[error("the broker refused: {message} ({code})")]
    Refused {
        /// The name that programs go by, such as `rate_limited`.
        code: String,
        /// The explanation for people.
        message: String,
    },
    /// Too much is unanswered. Nothing was sent; try again after the next answers.
    #[error("too much waits for the broker's answer")]
    Full,
    /// It was sent, and may or may not have been carried out.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
    /// The client cannot send this, or cannot use these options.
    #[error("{0}")]
    Invalid(String),
    /// A connection could not be made, or has broken.
    #[error("{0}")]
    Connection(String),
    /// The client has been closed.
    #[error("the client is closed")]
    Closed,
}

impl Error {
    /// The broker's name for the error, if it is the broker's.
    pub fn code(&self) -> Option<&str> {
        let Self::Refused { code, .. } = self else { return None };
        Some(code)
    }

    /// Whether another server, a later try or a fresh token may help.
    pub(crate) fn calls_for_reconnect(&self) -> bool {
        matches!(
            self.code(),
            Some(
                "draining"
                    | "overloaded"
                    | "cluster_unavailable"
                    | "unauthorized"
                    | "token_expired"
            )
        )
    }

    pub(crate) fn unreadable(problem: impl std::fmt::Display) -> Self {
        Self::Connection(format!("cannot read what the broker sent: {problem}"))
    }
}

impl From<Failure<'_>> for Error {
    fn from(Failure { code, message, .. }: Failure<'_>) -> Self {
        Self::Refused { code: code.into(), message: message.into() }
    }
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Self::unreadable(malformed)
    }
}
