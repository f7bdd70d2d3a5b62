//! The least that a broker with a log could do, on Millrace's own rings.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::Result;
use millrace_shm::{LocalStream, Rings};

use crate::measure::{EVENT_BYTES, Event, Path, Spinner};

const LOG_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 64 << 10;

/// Every read and write is of whole events, since the size of a ring is a multiple of theirs.
pub struct Relayed {
    _relay: Spinner,
    stream: LocalStream,
    unsent: Vec<u8>,
    buffer: Vec<u8>,
    /// The clock stands still, so that the stream never looks at its socket.
    now: Instant,
}

pub fn start() -> Result<Relayed> {
    let (socket, client) = UnixStream::pair()?;
    let (mut rings, mut stream) = (Rings::offer(socket.as_fd(), b"!")?, LocalStream::from(client));
    stream.read(&mut [0], Instant::now())?;
    let (mut log, mut checksums) = (vec![1; LOG_BYTES], vec![0; LOG_BYTES / EVENT_BYTES]);
    let (mut sent, mut logged) = (0, 0);
    let step = move || {
        if sent == logged {
            sent = if logged + READ_BYTES > LOG_BYTES { 0 } else { logged };
            logged = sent + rings.read(socket.as_fd(), &mut log[sent..][..READ_BYTES])?;
            let events = log[sent..logged].chunks(EVENT_BYTES);
            for (checksum, event) in checksums[sent / EVENT_BYTES..].iter_mut().zip(events) {
                *checksum = std::hint::black_box(crc_fast::crc32_iscsi(event));
            }
        }
        sent += rings.write(socket.as_fd(), &log[sent..logged])?;
        Ok(())
    };
    let (unsent, buffer) = (Vec::new(), vec![0; READ_BYTES]);
    Ok(Relayed { _relay: Spinner::start(|| Ok(step)), stream, unsent, buffer, now: Instant::now() })
}

impl Path for Relayed {
    fn publish(&mut self, event: &Event) -> Result<bool> {
        self.unsent.extend_from_slice(event);
        Ok(true)
    }

    fn poll(&mut self, on_event: impl FnMut(&[u8])) -> Result<()> {
        let or_none = |result: std::io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            result => result,
        };
        self.unsent.drain(..or_none(self.stream.write(&self.unsent))?);
        let len = or_none(self.stream.read(&mut self.buffer, self.now))?;
        self.buffer[..len].chunks(EVENT_BYTES).for_each(on_event);
        Ok(())
    }
}
