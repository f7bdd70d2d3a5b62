//! The errors that a client gets when a log cannot be written or read.

use std::io;

use millrace_wal::{Damage, NoRoom};

use crate::{ApiError, ErrorCode};

/// Returns `None` if the request should wait for room instead of failing.
pub(crate) fn for_no_room(no_room: NoRoom) -> Option<ApiError> {
    match no_room {
        NoRoom::Wait => None,
        NoRoom::DiskFull => Some(ApiError::new(ErrorCode::DiskFull, "the broker's disk is full")),
        NoRoom::CannotGrow(errno) => Some(ApiError::new(
            ErrorCode::StorageFailed,
            format!("the broker cannot grow its log: {}", io::Error::from_raw_os_error(errno)),
        )),
        NoRoom::BudgetFull => Some(ApiError::new(
            ErrorCode::RetentionFull,
            "events that subscriptions still need fill millrace.wal.retention.size",
        )),
        NoRoom::Failed => Some(storage_failed()),
    }
}

pub(crate) fn storage_failed() -> ApiError {
    ApiError::new(
        ErrorCode::StorageFailed,
        "the disk failed a write or a sync; the broker must be restarted",
    )
}

/// Logs the file and position, which are the operator's business and not the client's.
pub(crate) fn damaged(damage: &Damage) -> ApiError {
    tracing::error!(%damage, "cannot read stored events; stop the broker and run `millrace wal verify`");
    ApiError::new(
        ErrorCode::StorageDamaged,
        "stored events are damaged; the broker's log names the file",
    )
}
