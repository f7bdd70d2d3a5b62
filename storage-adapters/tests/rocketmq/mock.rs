//! A mock name server and broker on one loopback port, whose responses a test scripts.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use millrace_storage_adapters::rocketmq::wire::{request_code, response_code};
use serde_json::{Value, json};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

const HANG_UP: i32 = -1;

pub(crate) struct MockRequest {
    pub(crate) code: i32,
    pub(crate) body: Vec<u8>,
    fields: Value,
}

impl MockRequest {
    pub(crate) fn field(&self, name: &str) -> &str {
        self.fields[name].as_str().unwrap()
    }
}

pub(crate) struct MockResponse {
    code: i32,
    fields: Value,
    body: Vec<u8>,
}

impl MockResponse {
    pub(crate) fn new(code: i32) -> Self {
        Self { code, fields: json!({}), body: Vec::new() }
    }

    pub(crate) fn hang_up() -> Self {
        Self::new(HANG_UP)
    }

    pub(crate) fn with(mut self, name: &str, value: u64) -> Self {
        self.fields[name] = value.to_string().into();
        self
    }

    pub(crate) fn with_body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }
}

/// Starts the mock and returns its address. Where `script` gives no response, every topic has one
/// empty queue.
pub(crate) fn start(
    tls: Option<ServerConfig>,
    script: impl Fn(&MockRequest) -> Option<MockResponse> + Send + Sync + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let own = address.clone();
    let respond = Arc::new(move |request: &MockRequest| {
        script(request).unwrap_or_else(|| default_response(request, &own))
    });
    let tls = tls.map(Arc::new);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (respond, tls) = (respond.clone(), tls.clone());
            thread::spawn(move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                Some(session) => serve(StreamOwned::new(session, stream), &*respond),
                None => serve(stream, &*respond),
            });
        }
    });
    address
}

/// The default responses, in RocketMQ's dialect of JSON.
fn default_response(request: &MockRequest, address: &str) -> MockResponse {
    let broker = format!(r#"{{"cluster":"c","brokerName":"b","brokerAddrs":{{0:"{address}"}}}}"#);
    let queues = r#"{"brokerName":"b","readQueueNums":1,"writeQueueNums":1,"perm":6}"#;
    let ok = MockResponse::new(response_code::OK);
    match request.code {
        request_code::CLUSTERS => {
            ok.with_body(format!(r#"{{"brokerAddrTable":{{"b":{broker}}}}}"#))
        }
        request_code::ROUTE => {
            ok.with_body(format!(r#"{{"brokerDatas":[{broker}],"queueDatas":[{queues}]}}"#))
        }
        request_code::SEND | request_code::SEND_BATCH => ok.with("queueOffset", 0),
        _ => ok.with("offset", 0),
    }
}

fn serve(
    mut stream: impl Read + Write,
    respond: &impl Fn(&MockRequest) -> MockResponse,
) -> io::Result<()> {
    loop {
        let mut lengths = [[0; 4]; 2];
        stream.read_exact(lengths.as_flattened_mut())?;
        let [frame_len, header_len] = lengths.map(|len| u32::from_be_bytes(len) as usize);
        let mut frame = vec![0; frame_len - 4];
        stream.read_exact(&mut frame)?;
        let request_header: Value = serde_json::from_slice(&frame[..header_len])?;
        let MockResponse { code, fields, body } = respond(&MockRequest {
            code: request_header["code"].as_i64().unwrap() as i32,
            fields: request_header["extFields"].clone(),
            body: frame.split_off(header_len),
        });
        if code == HANG_UP {
            return Ok(());
        }
        let header = json!({ "code": code, "flag": 1, "opaque": request_header["opaque"], "extFields": fields });
        let header = header.to_string().into_bytes();
        let lengths =
            [4 + header.len() + body.len(), header.len()].map(|it| (it as u32).to_be_bytes());
        stream.write_all(&[lengths.as_flattened(), &header, &body].concat())?;
        stream.flush()?;
    }
}

/// A message as a broker stores it, without a checksum.
pub(crate) fn stored(offset: u64, stored_at: u64, body: &str) -> Vec<u8> {
    let fields: [&[u8]; 10] = [
        &(91 + body.len() as u32).to_be_bytes(),
        &0xDAA3_20A7_u32.to_be_bytes(),
        &[0; 12],
        &offset.to_be_bytes(),
        &[0; 28],
        &stored_at.to_be_bytes(),
        &[0; 20],
        &(body.len() as u32).to_be_bytes(),
        body.as_bytes(),
        &[0; 3],
    ];
    fields.concat()
}
