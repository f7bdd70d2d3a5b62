//! Just enough HTTP to pipeline prepared bytes, on sockets that never block.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};

/// The most that one system call moves. The kernel may finish a call before it lets the bystander
/// have the core.
const PIECE_BYTES: usize = 32 << 10;

/// A request from the user with this token. An empty body makes no difference to a GET.
pub(crate) fn request(token: &str, method: &str, target: &str, body: &str) -> Vec<u8> {
    let length = body.len();
    format!(
        "{method} {target} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n{body}"
    )
    .into()
}

/// A response. The body of a stream is not part of it.
pub(crate) struct Reply<'a> {
    pub status: u16,
    pub body: &'a [u8],
}

impl Reply<'_> {
    pub(crate) fn is_success(&self) -> bool {
        self.status < 300
    }

    /// The status, with the error's code if there is one.
    pub(crate) fn outcome(&self) -> String {
        let error = (!self.is_success()).then(|| serde_json::from_slice(self.body).ok());
        match error.flatten().unwrap_or(serde_json::Value::Null)["code"].as_str() {
            Some(code) => format!("{} {code}", self.status),
            None => self.status.to_string(),
        }
    }
}

pub(crate) struct Connection {
    stream: TcpStream,
    input: Vec<u8>,
    /// How much of `input` has been handed out.
    taken: usize,
    has_ended: bool,
}

impl Connection {
    pub(crate) fn open(port: u16) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port)).context("cannot reach the broker")?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, input: Vec::new(), taken: 0, has_ended: false })
    }

    /// Writes some of `bytes`, and returns how many.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        match self.stream.write(&bytes[..bytes.len().min(PIECE_BYTES)]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            written => written.context("cannot write to the broker"),
        }
    }

    /// Takes in some of what has arrived.
    pub(crate) fn read(&mut self) -> Result<()> {
        ensure!(!self.has_ended, "the broker closed a connection");
        self.input.drain(..std::mem::take(&mut self.taken));
        let mut piece = [0; PIECE_BYTES];
        match self.stream.read(&mut piece) {
            Ok(0) => self.has_ended = true,
            Ok(length) => self.input.extend_from_slice(&piece[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => bail!("cannot read from the broker: {error}"),
        }
        Ok(())
    }

    /// The next response, if all of it has been read.
    pub(crate) fn next_reply(&mut self) -> Result<Option<Reply<'_>>> {
        let (mut headers, input) = ([httparse::EMPTY_HEADER; 16], &self.input[self.taken..]);
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(head) = response.parse(input)? else { return Ok(None) };
        let length = response.headers.iter().find(|it| it.name == "Content-Length");
        let length: usize = str::from_utf8(length.map_or(b"0", |it| it.value))?.parse()?;
        let Some(body) = input.get(head..head + length) else { return Ok(None) };
        self.taken += head + length;
        Ok(response.code.map(|status| Reply { status, body }))
    }

    /// The next whole line of a stream. The broker begins a chunk only between two events.
    pub(crate) fn next_line(&mut self) -> Option<&str> {
        let input = &self.input[self.taken..];
        let length = input.iter().position(|byte| *byte == b'\n')?;
        self.taken += length + 1;
        Some(str::from_utf8(&input[..length]).unwrap_or_default())
    }

    /// Sends `requests` and hands `count` responses to `on_reply`. Returns whether they all came
    /// before the deadline.
    pub(crate) fn exchange(
        &mut self,
        mut requests: &[u8],
        mut count: usize,
        deadline: Instant,
        mut on_reply: impl FnMut(Reply<'_>),
    ) -> Result<bool> {
        while count > 0 {
            if let Some(reply) = self.next_reply()? {
                on_reply(reply);
                count -= 1;
            } else if Instant::now() < deadline {
                requests = &requests[self.write(requests)?..];
                wait([(self, !requests.is_empty())], deadline)?;
                self.read()?;
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Sends one request. Returns the body of a success, and the outcome of anything else.
    pub(crate) fn call(&mut self, request: &[u8]) -> Result<Result<String, String>> {
        let mut answer = Err("no answer".to_owned());
        self.exchange(request, 1, Instant::now() + Duration::from_secs(10), |reply| {
            answer = match reply.is_success() {
                true => Ok(String::from_utf8_lossy(reply.body).into_owned()),
                false => Err(reply.outcome()),
            };
        })?;
        Ok(answer)
    }

    /// Reads until the broker closes the connection.
    pub(crate) fn rest(mut self) -> Result<String> {
        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.has_ended {
            ensure!(Instant::now() < deadline, "a response does not end");
            wait([(&self, false)], deadline)?;
            self.read()?;
        }
        Ok(String::from_utf8_lossy(&self.input[self.taken..]).into_owned())
    }
}

/// Waits until a connection has input, or has room if it is paired with `true`. Returns which of
/// them are ready.
pub(crate) fn wait<const N: usize>(
    connections: [(&Connection, bool); N],
    deadline: Instant,
) -> Result<[bool; N]> {
    let mut polled = connections.map(|(connection, has_output)| {
        let output = if has_output { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::new(&connection.stream, PollFlags::IN | output)
    });
    poll(&mut polled, Some(&deadline.saturating_duration_since(Instant::now()).try_into()?))?;
    Ok(polled.map(|it| !it.revents().is_empty()))
}
