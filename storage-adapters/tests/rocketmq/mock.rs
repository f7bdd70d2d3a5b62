//! A name server and a broker on one loopback port, which answer as a test tells them to.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use millrace_storage_adapters::rocketmq::wire::{ask, said};
use serde_json::{Value, json};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

const HANG_UP: i32 = -1;

pub(crate) struct Asked {
    pub(crate) code: i32,
    pub(crate) body: Vec<u8>,
    fields: Value,
}

impl Asked {
    pub(crate) fn field(&self, name: &str) -> &str {
        self.fields[name].as_str().unwrap()
    }
}

pub(crate) struct Answer {
    code: i32,
    fields: Value,
    body: Vec<u8>,
}

impl Answer {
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

/// Returns its address. Where `script` has no answer, every topic has one queue, which is empty.
pub(crate) fn start(
    tls: Option<ServerConfig>,
    script: impl Fn(&Asked) -> Option<Answer> + Send + Sync + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let own = address.clone();
    let answer = Arc::new(move |asked: &Asked| script(asked).unwrap_or_else(|| usual(asked, &own)));
    let tls = tls.map(Arc::new);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (answer, tls) = (answer.clone(), tls.clone());
            thread::spawn(move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                Some(session) => serve(StreamOwned::new(session, stream), &*answer),
                None => serve(stream, &*answer),
            });
        }
    });
    address
}

/// In Apache's dialect of JSON.
fn usual(asked: &Asked, address: &str) -> Answer {
    let broker = format!(r#"{{"cluster":"c","brokerName":"b","brokerAddrs":{{0:"{address}"}}}}"#);
    let queues = r#"{"brokerName":"b","readQueueNums":1,"writeQueueNums":1,"perm":6}"#;
    let ok = Answer::new(said::OK);
    match asked.code {
        ask::CLUSTERS => ok.with_body(format!(r#"{{"brokerAddrTable":{{"b":{broker}}}}}"#)),
        ask::ROUTE => {
            ok.with_body(format!(r#"{{"brokerDatas":[{broker}],"queueDatas":[{queues}]}}"#))
        }
        ask::SEND | ask::SEND_BATCH => ok.with("queueOffset", 0),
        _ => ok.with("offset", 0),
    }
}

fn serve(mut stream: impl Read + Write, answer: &impl Fn(&Asked) -> Answer) -> io::Result<()> {
    loop {
        let mut lengths = [[0; 4]; 2];
        stream.read_exact(lengths.as_flattened_mut())?;
        let [frame_len, header_len] = lengths.map(|len| u32::from_be_bytes(len) as usize);
        let mut frame = vec![0; frame_len - 4];
        stream.read_exact(&mut frame)?;
        let asked: Value = serde_json::from_slice(&frame[..header_len])?;
        let Answer { code, fields, body } = answer(&Asked {
            code: asked["code"].as_i64().unwrap() as i32,
            fields: asked["extFields"].clone(),
            body: frame.split_off(header_len),
        });
        if code == HANG_UP {
            return Ok(());
        }
        let header =
            json!({ "code": code, "flag": 1, "opaque": asked["opaque"], "extFields": fields });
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
