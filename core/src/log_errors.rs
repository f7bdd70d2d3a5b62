//! The errors that a client gets when a log cannot be written or read.

use std::io;

use millrace_wal::{AppendError, Corruption};

use crate::{ApiError, ErrorCode};

/// Returns `None` if the request should wait for room instead of failing.
pub(crate) fn for_append_error(append_error: AppendError) -> Option<ApiError> {
    match append_error {
        AppendError::WouldBlock => None,
        AppendError::DiskFull => {
            Some(ApiError::new(ErrorCode::DiskFull, "the broker's disk is full"))
        }
        AppendError::CannotGrow(errno) => Some(ApiError::new(
            ErrorCode::StorageFailed,
            format!("the broker cannot grow its log: {}", io::Error::from_raw_os_error(errno)),
        )),
        AppendError::Failed => Some(storage_failed()),
    }
}

pub(crate) fn storage_failed() -> ApiError {
    let message = "the disk failed a write or a sync; the broker must be restarted";
    ApiError::new(ErrorCode::StorageFailed, message)
}

/// Logs the file and position, which are the operator's business and not the client's.
pub(crate) fn damaged(damage: &Corruption) -> ApiError {
    tracing::error!(%damage, "cannot read stored events; stop the broker and run `millrace wal verify`");
    let message = "stored events are damaged; the broker's log names the file";
    ApiError::new(ErrorCode::StorageDamaged, message)
}
