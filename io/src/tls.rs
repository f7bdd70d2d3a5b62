//! TLS on one connection: records in and plain bytes out, and the reverse. It touches no socket.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection};

/// What a record that began in an earlier read can add to this one's plain bytes.
pub(crate) const RECORD_BYTES_MAX: usize = 18 << 10;

pub(crate) struct Tls {
    connection: ServerConnection,
    /// Whether the peer has sent `close_notify`.
    pub(crate) has_ended: bool,
}

impl Tls {
    pub(crate) fn new(config: Arc<ServerConfig>) -> Result<Self, rustls::Error> {
        let mut connection = ServerConnection::new(config)?;
        // Its output is taken at once, and bounded as any other is.
        connection.set_buffer_limit(None);
        Ok(Self { connection, has_ended: false })
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub(crate) fn peer_certificate(&self) -> Option<&[u8]> {
        self.connection.peer_certificates()?.first().map(|certificate| &**certificate)
    }

    /// Decrypts `records` into `plain`, and returns how much of that it filled. `plain` must be
    /// [`RECORD_BYTES_MAX`] longer than `records`.
    pub(crate) fn decrypt(
        &mut self,
        mut records: &[u8],
        plain: &mut [u8],
    ) -> std::io::Result<usize> {
        let mut len = 0;
        while !records.is_empty() && !self.has_ended {
            self.connection.read_tls(&mut records)?;
            let state = self.connection.process_new_packets().map_err(std::io::Error::other)?;
            let target = plain.get_mut(len..len + state.plaintext_bytes_to_read());
            self.connection.reader().read_exact(target.ok_or(ErrorKind::InvalidData)?)?;
            len += state.plaintext_bytes_to_read();
            self.has_ended = state.peer_has_closed();
        }
        Ok(len)
    }

    /// Replaces `records` with TLS's own pending records, followed by `plain` encrypted. Returns
    /// false if TLS accepts no more: after any error, and on TLS 1.2 once a key has reached its
    /// usage limit.
    #[must_use]
    pub(crate) fn encrypt(&mut self, plain: &[u8], records: &mut Vec<u8>) -> bool {
        records.clear();
        let is_accepted = self.connection.writer().write_all(plain).is_ok();
        while self.connection.wants_write() {
            self.connection.write_tls(records).expect("writing to a vector cannot fail");
        }
        is_accepted
    }

    /// Queues `close_notify`, which tells the peer that the stream was not truncated.
    pub(crate) fn finish(&mut self) {
        self.connection.send_close_notify();
    }
}
