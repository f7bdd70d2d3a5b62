//! What a client is told when a log cannot be written or read.

use std::io;

use millrace_wal::{Damage, NoRoom};

use crate::{Code, Refusal};

/// `None` where the request should wait instead.
pub(crate) fn for_no_room(no_room: NoRoom) -> Option<Refusal> {
    match no_room {
        NoRoom::Wait => None,
        NoRoom::DiskFull => Some(Refusal::new(Code::DiskFull, "the broker's disk is full")),
        NoRoom::CannotGrow(errno) => Some(Refusal::new(
            Code::StorageFailed,
            format!("the broker cannot grow its log: {}", io::Error::from_raw_os_error(errno)),
        )),
        NoRoom::BudgetFull => Some(Refusal::new(
            Code::RetentionFull,
            "events that subscriptions still need fill millrace.wal.retention.size",
        )),
        NoRoom::Failed => Some(storage_failed()),
    }
}

pub(crate) fn storage_failed() -> Refusal {
    Refusal::new(
        Code::StorageFailed,
        "the disk failed a write or a sync; the broker must be restarted",
    )
}

/// Logs the file and position, which are the operator's business and not the client's.
pub(crate) fn damaged(damage: &Damage) -> Refusal {
    tracing::error!(%damage, "cannot read stored events; stop the broker and run `millrace wal verify`");
    Refusal::new(Code::StorageDamaged, "stored events are damaged; the broker's log names the file")
}
