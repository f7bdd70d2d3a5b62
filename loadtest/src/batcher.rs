//! Publishes batches over HTTP and waits for each answer, for traffic whose timing is not measured.

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::codec::http::{self, Response};
use crate::endpoint::Endpoint;
use crate::stream::Stream;

pub(crate) struct Batcher {
    stream: Stream,
    headers: String,
    topic: String,
}

#[derive(Deserialize)]
struct Receipt {
    cursor: String,
}

impl Batcher {
    pub(crate) fn connect(endpoint: &Endpoint, topic: &str, timeout: Duration) -> Result<Self> {
        let stream = endpoint.connect(timeout)?;
        Ok(Self { stream, headers: endpoint.headers.clone(), topic: topic.to_owned() })
    }

    /// Takes a JSON array of events, and returns the cursor of the last.
    pub(crate) fn publish(&mut self, events: &[u8]) -> Result<String> {
        let head = http::batch_head(&self.headers, &self.topic, events.len());
        self.stream.write_all(&[head.as_bytes(), events].concat()).context("cannot publish")?;
        let (mut received, mut buffer) = (Vec::new(), [0; 1024]);
        loop {
            let bytes = self.stream.read(&mut buffer).context("no answer to a publish")?;
            ensure!(bytes > 0, "the server closed the connection");
            received.extend_from_slice(&buffer[..bytes]);
            if let Some(response) = Response::parse(&received)? {
                ensure!(response.status == 202, "the server refused a publish: {response}");
                let receipt: Receipt = serde_json::from_slice(response.body)
                    .with_context(|| format!("cannot read the answer {response}"))?;
                return Ok(receipt.cursor);
            }
        }
    }
}
