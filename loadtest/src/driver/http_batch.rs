//! `POST /events/publish-batch`, pipelined.

use std::collections::VecDeque;

use anyhow::{Context, Result};

use super::{OnAnswer, PublishDriver};
use crate::codec::Reassembly;
use crate::codec::http::{self, Response};
use crate::plan::Plan;

pub(super) struct Publish {
    headers: String,
    topic: String,
    events_max: usize,
    /// The array that is being gathered, without its end, and the ids of its events.
    body: Vec<u8>,
    ids: Vec<usize>,
    unanswered: VecDeque<Vec<usize>>,
    input: Reassembly,
}

impl Publish {
    pub(super) fn new(plan: &Plan, events_max: u32) -> Self {
        let (headers, topic) = (plan.endpoint.headers.clone(), plan.topic_name(0));
        let (body, ids, unanswered, input) = Default::default();
        Self { headers, topic, events_max: events_max as usize, body, ids, unanswered, input }
    }

    fn end_batch(&mut self, output: &mut Vec<u8>) {
        self.body.push(b']');
        output.extend_from_slice(
            http::batch_head(&self.headers, &self.topic, self.body.len()).as_bytes(),
        );
        output.append(&mut self.body);
        self.unanswered.push_back(std::mem::take(&mut self.ids));
    }
}

impl PublishDriver for Publish {
    fn route(&self, _: &str) -> String {
        String::new()
    }

    fn write(&mut self, _: &str, id: usize, event: &[u8], output: &mut Vec<u8>) {
        self.body.push(if self.ids.is_empty() { b'[' } else { b',' });
        self.body.extend_from_slice(event);
        self.ids.push(id);
        if self.ids.len() == self.events_max {
            self.end_batch(output);
        }
    }

    /// A batch that is not full is sent only when nothing else is under way.
    fn flush(&mut self, output: &mut Vec<u8>) {
        if self.unanswered.is_empty() && !self.ids.is_empty() {
            self.end_batch(output);
        }
    }

    fn receive(&mut self, input: &mut [u8], _: &mut Vec<u8>, on: OnAnswer) -> Result<()> {
        self.input.feed(input, |bytes| {
            let Some(response) = Response::parse(bytes)? else { return Ok(None) };
            let error = (response.status != 202).then(|| response.to_string());
            let ids = self.unanswered.pop_front().context("the server answered no request")?;
            ids.into_iter().try_for_each(|id| on(id, error.clone()))?;
            Ok(Some(response.length))
        })
    }
}
