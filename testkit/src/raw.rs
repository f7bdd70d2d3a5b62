//! Plain TCP, for what no well-behaved client would send.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use ureq::http::HeaderName;

use crate::{Client, Reply, TIMEOUT};

/// A connection on which the test writes the bytes.
pub struct Raw {
    /// The socket, with its read buffer.
    pub stream: BufReader<TcpStream>,
}

impl Client {
    /// Opens a connection.
    #[track_caller]
    pub fn raw(&self) -> Raw {
        Raw { stream: BufReader::new(self.connect()) }
    }

    #[track_caller]
    pub(crate) fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        stream
    }
}

impl Raw {
    /// Writes all the bytes.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.stream.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// Writes a whole HTTP/1.1 request.
    #[track_caller]
    pub fn request(&mut self, method: &str, target: &str, body: impl ToString) -> &mut Self {
        let body = body.to_string();
        let length = body.len();
        self.send(format!("{method} {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"))
    }

    /// Reads one response, with its body if it has a `Content-Length`.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let read = self.stream.read_until(b'\n', &mut head).unwrap();
            assert!(read > 0, "closed after {:?}", String::from_utf8_lossy(&head));
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        response.parse(&head).unwrap();
        let headers = response.headers.iter().map(|header| {
            (HeaderName::try_from(header.name).unwrap(), header.value.try_into().unwrap())
        });
        let mut reply = Reply {
            status: response.code.unwrap(),
            headers: headers.collect(),
            text: String::new(),
        };
        let mut body =
            vec![0; reply.header("content-length").map_or(0, |length| length.parse().unwrap())];
        self.stream.read_exact(&mut body).unwrap();
        reply.text = String::from_utf8(body).unwrap();
        reply
    }

    /// Reads until the broker closes the connection.
    #[track_caller]
    pub fn rest(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        self.stream.read_to_end(&mut rest).expect("the connection was reset or stayed open");
        rest
    }
}
