//! WebSockets, through `tungstenite`.

use std::net::TcpStream;
use std::time::Instant;

use tungstenite::handshake::HandshakeError;
use tungstenite::http::HeaderMap;
use tungstenite::{ClientRequestBuilder, Error, Message, WebSocket};

use crate::{Client, TIMEOUT, Value, parse};

/// An open WebSocket. Dropping it closes the connection without a handshake.
pub struct Socket {
    /// The headers of the 101.
    pub headers: HeaderMap,
    /// The underlying socket, for frames other than text.
    pub inner: WebSocket<TcpStream>,
}

impl Client {
    /// Opens a WebSocket.
    #[track_caller]
    pub fn socket(&self, target: &str) -> Socket {
        self.try_socket(target, &[]).unwrap_or_else(|status| panic!("{target} answered {status}"))
    }

    /// Opens a WebSocket with these request headers, or returns the status that refused it.
    #[track_caller]
    pub fn try_socket(&self, target: &str, headers: &[(&str, &str)]) -> Result<Socket, u16> {
        let request =
            ClientRequestBuilder::new(format!("ws://{}{target}", self.address).parse().unwrap());
        let request = headers
            .iter()
            .fold(request, |request, (name, value)| request.with_header(*name, *value));
        let request = self
            .authorization
            .iter()
            .fold(request, |it, value| it.with_header("authorization", value));
        match tungstenite::client(request, self.connect()) {
            Ok((inner, response)) => Ok(Socket { headers: response.into_parts().0.headers, inner }),
            Err(HandshakeError::Failure(Error::Http(response))) => Err(response.status().as_u16()),
            Err(error) => panic!("{target}: {error}"),
        }
    }
}

impl Socket {
    /// Sends some text or JSON.
    #[track_caller]
    pub fn send(&mut self, message: impl ToString) {
        self.inner.send(Message::text(message.to_string())).unwrap();
    }

    /// The next message that is not one of the broker's pings.
    #[track_caller]
    pub fn message(&mut self) -> Message {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.inner.read().expect("the socket broke or fell silent") {
                Message::Ping(_) => assert!(Instant::now() < deadline, "only pings come"),
                message => return message,
            }
        }
    }

    /// The next message, which must be text.
    #[track_caller]
    pub fn text(&mut self) -> String {
        match self.message() {
            Message::Text(text) => text.as_str().into(),
            other => panic!("expected text, got {other:?}"),
        }
    }

    /// The next message, which must be JSON.
    #[track_caller]
    pub fn json(&mut self) -> Value {
        parse(&self.text())
    }

    /// The next `count` messages.
    #[track_caller]
    pub fn values(&mut self, count: usize) -> Vec<Value> {
        (0..count).map(|_| self.json()).collect()
    }

    /// Sends a message, and returns the next that comes.
    #[track_caller]
    pub fn call(&mut self, message: impl ToString) -> Value {
        self.send(message);
        self.json()
    }

    /// The code and reason of the next message, which must be a close.
    #[track_caller]
    pub fn closed(&mut self) -> (u16, String) {
        match self.message() {
            Message::Close(Some(frame)) => (frame.code.into(), frame.reason.as_str().into()),
            other => panic!("expected a close with a code, got {other:?}"),
        }
    }
}
