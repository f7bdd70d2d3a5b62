//! A fan-out server without its sockets: Millrace's publish and feed routes, with nothing stored,
//! checked or limited. Each runtime gives a connection a task that reads and a task that writes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};
use std::{env, mem, process};

pub const READ_BYTES: usize = 4096;
const ACCEPTED: &[u8] =
    b"HTTP/1.1 202 Accepted\r\nContent-Length: 21\r\n\r\n{\"status\":\"accepted\"}";

/// The address to listen on. The only argument is a port, or `--version`.
pub fn address(version: &str) -> SocketAddr {
    let argument = env::args().nth(1).unwrap_or_default();
    let Ok(port) = argument.parse() else {
        println!("{version}");
        process::exit((argument != "--version").into());
    };
    SocketAddr::from(([127, 0, 0, 1], port))
}

/// What a connection has yet to send.
#[derive(Default)]
pub struct Outbox {
    bytes: RefCell<Vec<u8>>,
    writer: Cell<Option<Waker>>,
    is_closed: Cell<bool>,
}

impl Outbox {
    fn push(&self, bytes: &[u8]) {
        self.bytes.borrow_mut().extend_from_slice(bytes);
        self.writer.take().into_iter().for_each(Waker::wake);
    }

    /// Waits for bytes, and swaps them for those that were sent. Returns false at the end.
    pub async fn swap(&self, sent: &mut Vec<u8>) -> bool {
        sent.clear();
        poll_fn(|context| {
            if self.bytes.borrow().is_empty() && !self.is_closed.get() {
                self.writer.set(Some(context.waker().clone()));
                return Poll::Pending;
            }
            mem::swap(&mut *self.bytes.borrow_mut(), sent);
            Poll::Ready(!sent.is_empty())
        })
        .await
    }
}

/// The readers of each topic.
pub type Topics = Rc<RefCell<HashMap<String, Vec<Weak<Outbox>>>>>;

pub struct Connection {
    pub outbox: Rc<Outbox>,
    topics: Topics,
    input: Vec<u8>,
    frame: Vec<u8>,
    is_reader: bool,
}

impl Connection {
    pub fn new(topics: &Topics) -> Self {
        let (outbox, input, frame) = Default::default();
        Self { outbox, topics: Rc::clone(topics), input, frame, is_reader: false }
    }

    /// Returns `None` to end the connection. The only message that a reader ever sends is its close
    /// frame.
    pub fn receive(&mut self, bytes: &[u8]) -> Option<()> {
        if bytes.is_empty() || self.is_reader {
            return None;
        }
        self.input.extend_from_slice(bytes);
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(head) = request.parse(&self.input).ok()? else {
            return Some(());
        };
        let (_, topic) = request.path?.split_once("?topic=")?;
        let header = |name| {
            Some(request.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name))?.value)
        };

        if let Some(key) = header("sec-websocket-key") {
            let accept = millrace_proto_ws::accept_key(key)?;
            let upgrade =
                "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket";
            self.outbox
                .push(format!("{upgrade}\r\nSec-WebSocket-Accept: {accept}\r\n\r\n").as_bytes());
            self.topics
                .borrow_mut()
                .entry(topic.to_owned())
                .or_default()
                .push(Rc::downgrade(&self.outbox));
            (self.is_reader, self.input) = (true, Vec::new());
            return Some(());
        }
        let end =
            head.checked_add(str::from_utf8(header("content-length")?).ok()?.parse().ok()?)?;
        let Some(event) = self.input.get(head..end) else { return Some(()) };
        self.frame.clear();
        millrace_proto_ws::write_text(&mut self.frame, |out| out.extend_from_slice(event));
        if let Some(readers) = self.topics.borrow_mut().get_mut(topic) {
            readers.retain(|reader| reader.upgrade().inspect(|it| it.push(&self.frame)).is_some());
        }
        self.outbox.push(ACCEPTED);
        self.input.drain(..end);
        Some(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.outbox.is_closed.set(true);
        self.outbox.push(&[]);
    }
}
