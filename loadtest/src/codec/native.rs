//! The native protocol, through the core of `millrace-client`.

use anyhow::Result;
use millrace_client::{Incoming, Sender, Session};

/// Begins a session on a connection.
pub(crate) fn open(headers: &str, output: &mut Vec<u8>) -> Session {
    let mut session = Session::default();
    session.on_connected("/native", headers);
    flush(&mut session, output);
    session
}

pub(crate) fn flush(session: &mut Session, output: &mut Vec<u8>) {
    let bytes = session.output();
    output.extend_from_slice(bytes);
    let sent = bytes.len();
    session.on_sent(sent);
}

/// Passes input to the session. The first error of `handle` is returned.
pub(crate) fn receive(
    session: &mut Session,
    input: &[u8],
    mut handle: impl FnMut(&mut Sender, Incoming<'_>) -> Result<()>,
) -> Result<()> {
    let mut first_error = None;
    session.receive(input, |sender, incoming| {
        if let Err(error) = handle(sender, incoming) {
            first_error.get_or_insert(error);
        }
    })?;
    first_error.map_or(Ok(()), Err)
}
