//! A server on loopback for the broker to call, as a webhook or as a connector's worker.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::{TIMEOUT, Value, parse};

/// A request that the broker has made.
#[derive(Clone, Debug)]
pub struct Received {
    /// The path and query.
    pub target: String,
    /// The headers, by their names in lower case.
    pub headers: HashMap<String, String>,
    /// The request body.
    pub body: Vec<u8>,
}

impl Received {
    /// The body, which must be JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        parse(str::from_utf8(&self.body).unwrap())
    }

    /// The body as a form.
    pub fn form(&self) -> HashMap<String, String> {
        form_urlencoded::parse(&self.body).into_owned().collect()
    }
}

/// Answers every request, and keeps the POSTs for the test.
pub struct Receiver {
    /// The address that the server listens on.
    pub address: SocketAddr,
    posts: mpsc::Receiver<Received>,
}

impl Receiver {
    /// Starts a server. `answer` returns the status, optionally followed by header lines, and the
    /// body.
    pub fn new(answer: impl Fn(&Received) -> (String, String) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, answer, (keep, posts)) =
            (listener.local_addr().unwrap(), Arc::new(answer), mpsc::channel());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (answer, keep) = (Arc::clone(&answer), keep.clone());
                thread::spawn(move || serve(&stream, &*answer, &keep));
            }
        });
        Self { address, posts }
    }

    /// Starts a server that always gives this answer.
    pub fn with_response(status: u16, body: &'static str) -> Self {
        Self::new(move |_| (status.to_string(), body.into()))
    }

    /// The URL for the broker to call.
    pub fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    /// The next POST.
    #[track_caller]
    pub fn next(&self) -> Received {
        self.posts.recv_timeout(TIMEOUT).expect("the broker has not called")
    }

    /// The next POST, if one comes within 400 ms.
    pub fn try_next(&self) -> Option<Received> {
        self.posts.recv_timeout(Duration::from_millis(400)).ok()
    }
}

fn serve(
    mut stream: &TcpStream,
    answer: &dyn Fn(&Received) -> (String, String),
    keep: &mpsc::Sender<Received>,
) -> Option<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let mut lines =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let header =
            |line: String| line.split_once(": ").map(|(name, it)| (name.to_lowercase(), it.into()));
        let headers: HashMap<_, String> = lines.filter_map(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |it| it.parse().unwrap())];
        reader.read_exact(&mut body).ok()?;
        let request = Received { target: first.split(' ').nth(1)?.into(), headers, body };
        if first.starts_with("POST") {
            keep.send(request.clone()).ok()?;
        }
        let (status, body) = answer(&request);
        let (status, more) = status.split_at(3);
        let response =
            format!("HTTP/1.1 {status} X{more}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(response.as_bytes()).ok()?;
    }
}
