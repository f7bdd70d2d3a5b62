//! A WebSocket client that handles its own handshake and pongs.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_proto_ws::{Decoder, Message, Role, accept_key, client};

use super::http::Response;

const MESSAGE_BYTES_MAX: usize = 64 * 1024 * 1024;
const NORMAL_CLOSURE: u16 = 1000;
const NO_STATUS: u16 = 1005;

pub(crate) enum WebSocket {
    Opening { key: String, response: Vec<u8> },
    Open(Decoder),
}

impl WebSocket {
    pub(crate) fn open(headers: &str, target: &str, output: &mut Vec<u8>) -> Self {
        let key = BASE64_STANDARD.encode(fastrand::u128(..).to_ne_bytes());
        let request = format!(
            "GET {target} HTTP/1.1\r\n\
             {headers}\
             Connection: Upgrade\r\n\
             Upgrade: websocket\r\n\
             Sec-WebSocket-Version: 13\r\n\
             Sec-WebSocket-Key: {key}\r\n\r\n"
        );
        output.extend_from_slice(request.as_bytes());
        Self::Opening { key, response: Vec::new() }
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self, Self::Open(_))
    }

    /// Consumes `input`, and calls `on_message` with each message that it completes.
    pub(crate) fn receive(
        &mut self,
        mut input: &mut [u8],
        output: &mut Vec<u8>,
        mut on_message: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if let Self::Opening { key, response } = self {
            let earlier_bytes = response.len();
            response.extend_from_slice(input);
            let Some(response) = Response::parse(response)? else { return Ok(()) };
            check_upgrade(&response, key)?;
            input = &mut input[response.length - earlier_bytes..];
            *self = Self::Open(Decoder::new(Role::Client, MESSAGE_BYTES_MAX));
        }
        while let Self::Open(decoder) = self
            && let Some(message) =
                decoder.decode(&mut input).context("the server sent a bad frame")?
        {
            match message {
                Message::Text(text) => on_message(text.as_bytes())?,
                Message::Binary(bytes) => on_message(&bytes)?,
                Message::Ping(payload) => client::write_pong(output, mask(), &payload),
                Message::Pong(_) => {}
                Message::Compressed { .. } => unreachable!("the decoder allows no compression"),

                Message::Close { code, reason } => {
                    let code = code.unwrap_or(NO_STATUS);
                    bail!("the server closed the WebSocket with code {code} {reason:?}")
                }
            }
        }
        Ok(())
    }

    pub(crate) fn send(&self, text: &[u8], output: &mut Vec<u8>) {
        assert!(self.is_open(), "a message must wait for the upgrade");
        client::write_text(output, mask(), text);
    }

    pub(crate) fn close(&self, output: &mut Vec<u8>) {
        if self.is_open() {
            client::write_close(output, mask(), NORMAL_CLOSURE);
        }
    }
}

fn check_upgrade(response: &Response, key: &str) -> Result<()> {
    ensure!(response.status == 101, "the server refused the upgrade: {response}");
    let expected = accept_key(key.as_bytes()).expect("our key is well formed");
    ensure!(
        response.websocket_accept == Some(expected.as_bytes()),
        "the server's Sec-WebSocket-Accept does not match our key"
    );
    Ok(())
}

/// A zero mask would be cheaper, but would spare the server work that real clients cause.
fn mask() -> [u8; 4] {
    fastrand::u32(1..).to_ne_bytes()
}
