//! Infers from HTTP/2 flow control how much a client has read.
//!
//! A gRPC client sends window updates for a call as its application reads the messages. `h2` does
//! not expose them, so the frames are scanned on their way to it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

const PREFACE_BYTES: usize = 24;
// | length u24 | type u8 | flags u8 | stream u32 |
const FRAME_HEADER_BYTES: usize = 9;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const DEFAULT_WINDOW_BYTES: u64 = 65_535;
/// Window updates for calls that have not begun are recorded only while fewer calls than this are
/// tracked.
const CALLS_MAX: usize = 1024;

/// How far the client of one call has read.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) sent_bytes: u64,
    /// The bytes that the client has reported as read.
    pub(super) read_bytes: u64,
    /// The value of `read_bytes` one update earlier. gRPC's C core, which Python uses, can include
    /// in an update all that has arrived since the application last read. But it sends no further
    /// update until the application reads again.
    pub(super) confirmed_bytes: u64,
    /// How many bytes the broker may send beyond `read_bytes`.
    pub(super) window_bytes: u64,
    /// When the broker sent the last ping that the client has acked.
    pub(super) alive_at: Option<Instant>,
}

/// The windows of one connection's calls.
#[derive(Default)]
pub(super) struct Windows {
    initial_bytes: Cell<Option<u32>>,
    pub(super) alive_at: Cell<Option<Instant>>,
    calls: RefCell<HashMap<u32, Rc<CallWindow>>>,
    last_stream_id: Cell<u32>,
}

#[derive(Default)]
struct CallWindow {
    sent_bytes: Cell<u64>,
    read_bytes: Cell<u64>,
    confirmed_bytes: Cell<u64>,
    /// What the client has granted beyond all that was sent, which widens its window.
    extra_bytes: Cell<u64>,
    updated: Notify,
}

/// The window of one call.
pub(super) struct Window {
    connection: Rc<Windows>,
    call: Rc<CallWindow>,
}

impl Windows {
    /// Starts tracking a call. Calls begin in the order of their stream ids.
    pub(super) fn open(self: &Rc<Self>, stream_id: u32) -> Window {
        let mut calls = self.calls.borrow_mut();
        self.last_stream_id.set(stream_id);
        calls.retain(|number, call| *number >= stream_id || Rc::strong_count(call) > 1);
        Window { connection: Rc::clone(self), call: Rc::clone(calls.entry(stream_id).or_default()) }
    }

    fn update(&self, stream_id: u32, bytes: u64) {
        let mut calls = self.calls.borrow_mut();
        if stream_id > self.last_stream_id.get() && calls.len() < CALLS_MAX {
            calls.entry(stream_id).or_default();
        }
        let Some(call) = calls.get(&stream_id) else { return };
        let read = bytes.min(call.sent_bytes.get() - call.read_bytes.get());
        call.confirmed_bytes.set(call.read_bytes.get());
        call.read_bytes.update(|it| it + read);
        call.extra_bytes.update(|it| it.saturating_add(bytes - read));
        call.updated.notify_one();
    }
}

impl Window {
    pub(super) fn add_sent(&self, bytes: u64) {
        self.call.sent_bytes.update(|it| it + bytes);
    }

    pub(super) fn progress(&self) -> Progress {
        let initial = self.connection.initial_bytes.get().map_or(DEFAULT_WINDOW_BYTES, u64::from);
        Progress {
            sent_bytes: self.call.sent_bytes.get(),
            read_bytes: self.call.read_bytes.get(),
            confirmed_bytes: self.call.confirmed_bytes.get(),
            window_bytes: initial.saturating_add(self.call.extra_bytes.get()),
            alive_at: self.connection.alive_at.get(),
        }
    }

    pub(super) async fn updated(&self) {
        self.call.updated.notified().await;
    }
}

/// Finds the SETTINGS and WINDOW_UPDATE frames in a client's input. Validation is left to `h2`.
struct Scanner {
    windows: Rc<Windows>,
    /// The type of the current frame. The next two fields are its stream and its remaining length.
    kind: u8,
    stream: u32,
    bytes_left: usize,
    /// The bytes received so far of a frame header, a setting or a window increment.
    field: Vec<u8>,
}

impl Scanner {
    fn new(windows: Rc<Windows>) -> Self {
        Self { windows, kind: 0, stream: 0, bytes_left: PREFACE_BYTES, field: Vec::new() }
    }

    fn scan(&mut self, mut input: &[u8]) {
        while !input.is_empty() {
            let field_bytes = match (self.bytes_left, self.kind) {
                (0, _) => FRAME_HEADER_BYTES,
                (6.., SETTINGS) => 6,
                (4, WINDOW_UPDATE) => 4,
                _ => {
                    let skipped = self.bytes_left.min(input.len());
                    (self.kind, self.bytes_left) = (0, self.bytes_left - skipped);
                    input = &input[skipped..];
                    continue;
                }
            };
            let (chunk, rest) = input.split_at(input.len().min(field_bytes - self.field.len()));
            self.field.extend_from_slice(chunk);
            input = rest;
            if self.field.len() == field_bytes {
                self.bytes_left = self.bytes_left.saturating_sub(field_bytes);
                self.handle_field();
                self.field.clear();
            }
        }
    }

    fn handle_field(&mut self) {
        // Each field ends with a number of 31 bits.
        let number = self.field.last_chunk().map_or(0, |it| u32::from_be_bytes(*it) << 1 >> 1);
        match self.field[..] {
            [high, middle, low, kind, _, _, _, _, _] => {
                let bytes = u32::from_be_bytes([0, high, middle, low]) as usize;
                (self.kind, self.stream, self.bytes_left) = (kind, number, bytes);
            }
            [high, low, _, _, _, _] if [high, low] == INITIAL_WINDOW_SIZE => {
                self.windows.initial_bytes.set(Some(number));
            }
            [_, _, _, _] => self.windows.update(self.stream, number.into()),
            _ => {}
        }
    }
}

/// A connection whose input is scanned.
pub(super) struct ScannedSocket<T> {
    socket: T,
    scanner: Scanner,
}

impl<T> ScannedSocket<T> {
    pub(super) fn new(socket: T, windows: &Rc<Windows>) -> Self {
        Self { socket, scanner: Scanner::new(Rc::clone(windows)) }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ScannedSocket<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.scanner.scan(&buffer.filled()[start..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ScannedSocket<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, stream], payload].concat()
    }

    #[test]
    fn updates_are_found_wherever_the_input_is_cut() {
        let update = |stream, bytes: u32| frame(WINDOW_UPDATE, stream, &bytes.to_be_bytes());
        let wire = [
            vec![WINDOW_UPDATE; PREFACE_BYTES],
            frame(SETTINGS, 0, &[0, 4, 0, 0, 1, 0, 0, 3, 0, 0, 0, 9]),
            frame(SETTINGS, 0, &[]),
            frame(0, 1, &update(1, 7)),
            frame(WINDOW_UPDATE, 1, &[0, 0, 0, 0, 0, 1]),
            update(0, 500),
            update(1, 60),
            update(3, 1000),
        ]
        .concat();
        for cut in 0..=wire.len() {
            let windows = Rc::<Windows>::default();
            let (first, mut scanner) = (windows.open(1), Scanner::new(Rc::clone(&windows)));
            first.add_sent(100);
            scanner.scan(&wire[..cut]);
            scanner.scan(&wire[cut..]);
            let found = [first.progress(), windows.open(3).progress()];
            let found = found.map(|it| (it.read_bytes, it.window_bytes));
            assert_eq!(found, [(60, 256), (0, 1256)], "cut at {cut}");
        }
    }
}
