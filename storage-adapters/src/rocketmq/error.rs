//! Converts RocketMQ's response codes to errors.

use super::wire::{DecodeError, Response, response_code};
use crate::{BackendError, ErrorKind};

pub(super) type Result<T, E = BackendError> = std::result::Result<T, E>;

pub(super) fn unavailable(message: impl Into<String>) -> BackendError {
    BackendError { kind: ErrorKind::Unavailable, message: message.into() }
}

pub(super) fn denied(message: String) -> BackendError {
    BackendError { kind: ErrorKind::Denied, message }
}

/// Returns the response if its code means success, and otherwise the error.
pub(super) fn ensure_ok(response: Response) -> Result<Response> {
    if response.code == response_code::OK { Ok(response) } else { Err(response_error(&response)) }
}

/// Whether access was denied. ACL 1.0 has no code for that: the broker reports the exception that
/// it threw.
pub(super) fn is_denied(response: &Response) -> bool {
    response.code == response_code::NO_PERMISSION
        || response.code == response_code::ERROR && response.remark.contains("AclException")
}

pub(super) fn response_error(response: &Response) -> BackendError {
    let code = response.code;
    // A remark can continue with a stack trace.
    let line = response.remark.chars().take_while(|char| !char.is_control());
    let remark: String = line.take(200).collect();
    let (kind, message) = match code {
        // The remark is left out, since a broker may quote the keys or the expected signature in
        // it.
        _ if is_denied(response) => (
            ErrorKind::Denied,
            "RocketMQ refuses the access key or the secret key, or grants no right to this".into(),
        ),
        // Of the reasons for this code, only size can apply to what we send.
        response_code::MESSAGE_REFUSED => {
            (ErrorKind::TooLarge, format!("RocketMQ refuses so large a message: {remark}"))
        }
        response_code::UNKNOWN_REQUEST => {
            (ErrorKind::Invalid, format!("this RocketMQ is too old (POP needs 5.0): {remark}"))
        }
        _ => (ErrorKind::Unavailable, format!("RocketMQ answers with code {code}: {remark}")),
    };
    BackendError { kind, message }
}

impl From<DecodeError> for BackendError {
    fn from(error: DecodeError) -> Self {
        unavailable(format!("RocketMQ's answer cannot be read: {error}"))
    }
}
