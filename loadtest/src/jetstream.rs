//! Creates and deletes the JetStream streams of a run: one file stream for each topic.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::codec::Reassembly;
use crate::codec::nats::{self, Operation};
use crate::options::Scenario;
use crate::plan::Plan;
use crate::stream::Stream;

const CONSUMER: &str = "workers";
/// The same limit as Millrace's default for a worker.
pub(crate) const WORKER_IN_FLIGHT: usize = 1000;

pub(crate) fn pull_subject(topic: &str) -> String {
    format!("$JS.API.CONSUMER.MSG.NEXT.{topic}.{CONSUMER}")
}

pub(crate) fn create_streams(plan: &Plan) -> Result<()> {
    let mut api = Api::connect(plan)?;
    for name in (0..plan.workload.topics).map(|topic| plan.topic_name(topic)) {
        let mut stream = json!({"name": name, "subjects": [name], "storage": "file"});
        if plan.workload.batch.is_some() {
            // At its fastest, a stream answers before it has even written the events to its file.
            (stream["allow_batched"], stream["persist_mode"]) = (true.into(), "async".into());
        }
        api.call(&format!("STREAM.CREATE.{name}"), &stream.to_string())?;
        if plan.scenario == Scenario::Queue {
            let pending = WORKER_IN_FLIGHT * plan.workload.readers as usize;
            let config = json!({"durable_name": CONSUMER, "ack_policy": "explicit", "max_ack_pending": pending});
            let consumer = json!({"stream_name": name, "config": config});
            api.call(&format!("CONSUMER.DURABLE.CREATE.{name}.{CONSUMER}"), &consumer.to_string())?;
        }
    }
    Ok(())
}

pub(crate) fn delete_streams(plan: &Plan) -> Result<()> {
    let mut api = Api::connect(plan)?;
    (0..plan.workload.topics)
        .try_for_each(|topic| api.call(&format!("STREAM.DELETE.{}", plan.topic_name(topic)), ""))
}

struct Api {
    stream: Stream,
    inbox: String,
    input: Reassembly,
}

impl Api {
    fn connect(plan: &Plan) -> Result<Self> {
        let (mut stream, inbox) = (plan.endpoint.connect(plan.timeout)?, plan.name("api"));
        stream.write_all(&nats::opening(Some(&format!("{inbox}.*"))))?;
        Ok(Self { stream, inbox, input: Reassembly::default() })
    }

    fn call(&mut self, name: &str, body: &str) -> Result<()> {
        let (subject, mut request) = (format!("$JS.API.{name}"), Vec::new());
        nats::write_publish(
            subject.as_bytes(),
            Some((&self.inbox, 0)),
            body.as_bytes(),
            &mut request,
        );
        self.stream.write_all(&request)?;
        let (mut answer, mut buffer) = (Value::Null, [0; 4096]);
        while answer.is_null() {
            let bytes = self.stream.read(&mut buffer).context("no answer: is JetStream on?")?;
            ensure!(bytes > 0, "the server closed the connection");
            self.input.feed(&buffer[..bytes], |bytes| {
                let (operation, length) = nats::parse(bytes)?.unzip();
                if let Some(Operation::Message { payload, .. }) = operation {
                    answer = serde_json::from_slice(payload)?;
                }
                Ok(length)
            })?;
        }
        ensure!(answer["error"].is_null(), "JetStream refused {name}: {}", answer["error"]);
        Ok(())
    }
}
