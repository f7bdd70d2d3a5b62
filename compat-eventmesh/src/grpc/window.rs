//! What a client's HTTP/2 flow control shows of how much it has read.
//!
//! A gRPC client gives a call's window back as its program reads the messages. `h2` does not tell of
//! that, so the frames are looked at on their way to it.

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
const HEAD_BYTES: usize = 9;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const DEFAULT_WINDOW_BYTES: u64 = 65_535;
/// Updates for calls that have not begun are noted only while there are fewer calls than this.
const CALLS_MAX: usize = 1024;

/// Where a call's client stands.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) sent_bytes: u64,
    /// It has reported that it has read so many.
    pub(super) read_bytes: u64,
    /// The same, one report earlier. gRPC's C core, as in Python, can include in a report all that has
    /// come since its program last read, but makes no further one until the program reads on.
    pub(super) confirmed_bytes: u64,
    /// How far it lets the broker send beyond those.
    pub(super) window_bytes: u64,
    /// When the last ping that it has answered was sent.
    pub(super) alive_at: Option<Instant>,
}

/// The windows of one connection's calls.
#[derive(Default)]
pub(super) struct Windows {
    initial_bytes: Cell<Option<u32>>,
    pub(super) alive_at: Cell<Option<Instant>>,
    calls: RefCell<HashMap<u32, Rc<Counts>>>,
    last_call: Cell<u32>,
}

#[derive(Default)]
struct Counts {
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
    counts: Rc<Counts>,
}

impl Windows {
    /// Calls begin in the order of their numbers.
    pub(super) fn open(self: &Rc<Self>, call: u32) -> Window {
        let mut calls = self.calls.borrow_mut();
        self.last_call.set(call);
        calls.retain(|number, counts| *number >= call || Rc::strong_count(counts) > 1);
        Window { connection: Rc::clone(self), counts: Rc::clone(calls.entry(call).or_default()) }
    }

    fn update(&self, call: u32, bytes: u64) {
        let mut calls = self.calls.borrow_mut();
        if call > self.last_call.get() && calls.len() < CALLS_MAX {
            calls.entry(call).or_default();
        }
        let Some(counts) = calls.get(&call) else { return };
        let read = bytes.min(counts.sent_bytes.get() - counts.read_bytes.get());
        counts.confirmed_bytes.set(counts.read_bytes.get());
        counts.read_bytes.update(|it| it + read);
        counts.extra_bytes.update(|it| it.saturating_add(bytes - read));
        counts.updated.notify_one();
    }
}

impl Window {
    pub(super) fn note_sent(&self, bytes: u64) {
        self.counts.sent_bytes.update(|it| it + bytes);
    }

    pub(super) fn progress(&self) -> Progress {
        let initial = self.connection.initial_bytes.get().map_or(DEFAULT_WINDOW_BYTES, u64::from);
        Progress {
            sent_bytes: self.counts.sent_bytes.get(),
            read_bytes: self.counts.read_bytes.get(),
            confirmed_bytes: self.counts.confirmed_bytes.get(),
            window_bytes: initial.saturating_add(self.counts.extra_bytes.get()),
            alive_at: self.connection.alive_at.get(),
        }
    }

    pub(super) async fn updated(&self) {
        self.counts.updated.notified().await;
    }
}

/// Finds the settings and the window updates in what a client sends. Judging it is left to `h2`.
struct Scanner {
    windows: Rc<Windows>,
    /// The type and the stream of the present frame, and how much of it is still to come.
    kind: u8,
    stream: u32,
    bytes_left: usize,
    /// As much as has come of a frame's head, a setting or an increment.
    field: Vec<u8>,
}

impl Scanner {
    fn new(windows: Rc<Windows>) -> Self {
        Self { windows, kind: 0, stream: 0, bytes_left: PREFACE_BYTES, field: Vec::new() }
    }

    fn scan(&mut self, mut input: &[u8]) {
        while !input.is_empty() {
            let field_bytes = match (self.bytes_left, self.kind) {
                (0, _) => HEAD_BYTES,
                (6.., SETTINGS) => 6,
                (4, WINDOW_UPDATE) => 4,
                _ => {
                    let skipped = self.bytes_left.min(input.len());
                    (self.kind, self.bytes_left) = (0, self.bytes_left - skipped);
                    input = &input[skipped..];
                    continue;
                }
            };
            let (piece, rest) = input.split_at(input.len().min(field_bytes - self.field.len()));
            self.field.extend_from_slice(piece);
            input = rest;
            if self.field.len() == field_bytes {
                self.bytes_left = self.bytes_left.saturating_sub(field_bytes);
                self.take_field();
                self.field.clear();
            }
        }
    }

    fn take_field(&mut self) {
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
pub(super) struct Scanned<T> {
    socket: T,
    scanner: Scanner,
}

impl<T> Scanned<T> {
    pub(super) fn new(socket: T, windows: &Rc<Windows>) -> Self {
        Self { socket, scanner: Scanner::new(Rc::clone(windows)) }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Scanned<T> {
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

impl<T: AsyncWrite + Unpin> AsyncWrite for Scanned<T> {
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
            first.note_sent(100);
            scanner.scan(&wire[..cut]);
            scanner.scan(&wire[cut..]);
            let found = [first.progress(), windows.open(3).progress()];
            let found = found.map(|it| (it.read_bytes, it.window_bytes));
            assert_eq!(found, [(60, 256), (0, 1256)], "cut at {cut}");
        }
    }
}
