//! A blocking reader of either server, which counts events and bytes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use millrace_client::{FeedNotice, FeedOptions, Incoming, Session};
use millrace_proto_http::Decompressor;
use millrace_proto_ws::{Decoder, Message, Role, client};

use crate::servers::Kind;

pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
const MESSAGE_BYTES_MAX: usize = 1 << 20;

/// How readers get the quotes. Centrifugo's always use its WebSocket.
#[derive(Clone, Copy)]
pub(super) struct Way {
    is_native: bool,
    has_deltas: bool,
    is_compressed: bool,
}

impl Way {
    const WHOLE: Self = Self { is_native: false, has_deltas: false, is_compressed: false };
    pub(super) const ALL: [Self; 5] = [
        Self::WHOLE,
        Self { has_deltas: true, ..Self::WHOLE },
        Self { is_compressed: true, ..Self::WHOLE },
        Self { is_native: true, ..Self::WHOLE },
        Self { is_native: true, has_deltas: true, ..Self::WHOLE },
    ];

    pub(super) fn title(self) -> String {
        let what = if self.has_deltas {
            "deltas"
        } else if self.is_compressed {
            "compressed quotes"
        } else {
            "whole quotes"
        };
        format!("{what}, {}", if self.is_native { "native" } else { "`/ws`" })
    }

    pub(super) fn topic(self, server: Kind) -> &'static str {
        if server == Kind::Centrifugo && self.has_deltas { "delta:fx" } else { "fx" }
    }
}

fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn read_some<'a>(stream: &mut TcpStream, buffer: &'a mut [u8]) -> Result<&'a mut [u8]> {
    let bytes = stream.read(buffer)?;
    ensure!(bytes > 0, "the server has closed a connection");
    Ok(&mut buffer[..bytes])
}

pub(super) struct WebSocket {
    stream: TcpStream,
    decoder: Decoder,
}

impl WebSocket {
    pub(super) fn open(server: Kind, is_compressed: bool, port: u16) -> Result<Self> {
        let (mut stream, mut head) = (connect(port)?, Vec::new());
        let path = if server == Kind::Centrifugo { "/connection/websocket" } else { "/ws" };
        let offer =
            if is_compressed { "Sec-WebSocket-Extensions: permessage-deflate\r\n" } else { "" };
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n{offer}\
             Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        );
        stream.write_all(request.as_bytes())?;
        while !head.ends_with(b"\r\n\r\n") {
            head.extend_from_slice(read_some(&mut stream, &mut [0; 512])?);
        }
        let head = String::from_utf8(head)?;
        ensure!(
            head.contains(" 101 ") && head.contains("permessage-deflate") == is_compressed,
            head
        );
        let mut socket = Self {
            stream,
            decoder: Decoder::new(Role::Client, MESSAGE_BYTES_MAX).with_compression(is_compressed),
        };
        if server == Kind::Centrifugo {
            socket.send([r#"{"id":1,"connect":{}}"#.into()])?;
            socket.read(1, r#""connect""#)?;
        }
        Ok(socket)
    }

    pub(super) fn send(&mut self, messages: impl IntoIterator<Item = String>) -> Result<()> {
        let mut bytes = Vec::new();
        messages
            .into_iter()
            .for_each(|text| client::write_text(&mut bytes, [1; 4], text.as_bytes()));
        Ok(self.stream.write_all(&bytes)?)
    }

    /// Reads until so many lines have had `mark`, and returns how many bytes that took.
    fn read(&mut self, mut count: usize, mark: &str) -> Result<usize> {
        let (mut buffer, mut bytes) = ([0; 16 << 10], 0);
        while count > 0 {
            let mut input = read_some(&mut self.stream, &mut buffer)?;
            bytes += input.len();
            while let Some(message) = self.decoder.decode(&mut input)? {
                let text = match message {
                    Message::Text(text) => text,
                    Message::Compressed { payload, .. } => {
                        String::from_utf8(inflate(payload.into())?)?.into()
                    }
                    Message::Ping(_) => continue,
                    other => bail!("{other:?} came in place of an event"),
                };
                ensure!(!text.contains(r#""error""#), "{text}");
                count -= text.lines().filter(|line| line.contains(mark)).count();
            }
        }
        Ok(bytes)
    }
}

fn inflate(payload: Vec<u8>) -> Result<Vec<u8>> {
    let mut decompressor = Decompressor::of_message(payload, MESSAGE_BYTES_MAX);
    loop {
        if let Some(plain) = decompressor.step()? {
            return Ok(plain);
        }
    }
}

pub(super) enum Reader {
    Web(WebSocket),
    Native(TcpStream, Box<Session>),
}

impl Reader {
    /// Returns once the reader is live.
    pub(super) fn open(server: Kind, way: Way, port: u16) -> Result<Self> {
        let (topic, delta) = (way.topic(server), way.has_deltas);
        if way.is_native && server == Kind::Millrace {
            let mut session = Box::<Session>::default();
            session.feed(FeedOptions { delta, ..FeedOptions::new(topic) });
            session.on_connected("/native", "Host: localhost\r\n");
            let mut reader = Self::Native(connect(port)?, session);
            return reader.read(1).map(|_| reader);
        }
        let mut socket = WebSocket::open(server, way.is_compressed, port)?;
        let (command, mark) = match (server, if delta { "fossil" } else { "" }) {
            (Kind::Centrifugo, delta) => (
                format!(r#"{{"id":2,"subscribe":{{"channel":"{topic}","delta":"{delta}"}}}}"#),
                r#""subscribe""#,
            ),
            _ => (
                format!(r#"{{"op":"feed","id":1,"topic":"{topic}","delta":{delta}}}"#),
                r#""live""#,
            ),
        };
        socket.send([command])?;
        socket.read(1, mark).map(|_| Self::Web(socket))
    }

    /// Reads so many events, and returns how many bytes they took.
    pub(super) fn read(&mut self, mut count: usize) -> Result<usize> {
        let (stream, session) = match self {
            Self::Web(socket) => return socket.read(count, r#""data""#),
            Self::Native(stream, session) => (stream, session),
        };
        let (mut buffer, mut bytes) = ([0; 16 << 10], 0);
        while count > 0 {
            let sent = session.output().len();
            stream.write_all(session.output())?;
            session.on_sent(sent);
            let input = read_some(stream, &mut buffer)?;
            bytes += input.len();
            session.receive(input, |_, incoming| {
                count -= usize::from(matches!(
                    incoming,
                    Incoming::Event(..) | Incoming::Feed(_, FeedNotice::Live(_))
                ))
            })?;
        }
        Ok(bytes)
    }
}
