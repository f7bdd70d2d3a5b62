//! The thread that reads `[jwt] jwks` again: periodically, and when a token names a key that is unknown.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::state::ServerState;

/// How often the thread checks whether a read is due. A reload may have changed the period.
const STEP: Duration = Duration::from_millis(500);

pub(super) fn start_refreshing(state: Arc<ServerState>) -> io::Result<()> {
    if state.settings.access_file.is_none() {
        return Ok(());
    }
    let run = move || {
        let (security, mut read_at) = (&state.security, Instant::now());
        loop {
            let is_requested = security.key_refreshes.wait(STEP);
            let is_due = security.get().jwks().is_some_and(|it| read_at.elapsed() >= it.refresh);
            if is_requested || is_due {
                if let Err(error) = security.reread_keys() {
                    state.metrics.reloads_failed.count_shared();
                    tracing::error!(error = ?format!("{error:#}"), "the keys in force stay");
                }
                read_at = Instant::now();
            }
            if is_requested {
                security.key_refreshes.complete();
            }
        }
    };
    thread::Builder::new().name("jwks".into()).spawn(run).map(drop)
}
