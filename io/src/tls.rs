//! TLS on one connection: records in and plain bytes out, and the reverse. It touches no socket.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection};

/// What a record that began in an earlier read can add to this one's plain bytes.
pub(crate) const RECORD_BYTES_MAX: usize = 18 << 10;

pub(crate) struct Tls {
    connection: ServerConnection,
    /// The peer has said that it will send nothing more.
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

    /// Returns how much of `plain` it filled, which must be [`RECORD_BYTES_MAX`] longer than `records`.
    pub(crate) fn open(&mut self, mut records: &[u8], plain: &mut [u8]) -> std::io::Result<usize> {
        let mut len = 0;
        while !records.is_empty() && !self.has_ended {
            self.connection.read_tls(&mut records)?;
            let state = self.connection.process_new_packets().map_err(std::io::Error::other)?;
            let room = plain.get_mut(len..len + state.plaintext_bytes_to_read());
            self.connection.reader().read_exact(room.ok_or(ErrorKind::InvalidData)?)?;
            len += state.plaintext_bytes_to_read();
            self.has_ended = state.peer_has_closed();
        }
        Ok(len)
    }

    /// Sets `records` to whatever the protocol itself has to say, and then `plain`. Returns false if it
    /// takes no more: after any error, and on TLS 1.2 once a key has sealed all that it safely can.
    #[must_use]
    pub(crate) fn seal(&mut self, plain: &[u8], records: &mut Vec<u8>) -> bool {
        records.clear();
        let is_sealed = self.connection.writer().write_all(plain).is_ok();
        while self.connection.wants_write() {
            self.connection.write_tls(records).expect("writing to a vector cannot fail");
        }
        is_sealed
    }

    /// Has the next records say that nothing was cut off.
    pub(crate) fn finish(&mut self) {
        self.connection.send_close_notify();
    }
}
