//! The topic that followers read: events numbered from 0, published in batches.

use std::time::Duration;

use anyhow::Result;

use crate::batcher::Batcher;
use crate::event::{Stamp, Template};
use crate::plan::Plan;
use crate::recorder::Recorder;

const BATCH_BYTES: usize = 256 * 1024;

pub(crate) struct Backlog {
    pub topic: String,
    pub published: u64,
    /// The cursor of the last event.
    pub cursor: String,
    batcher: Batcher,
    template: Template,
    batch_events: u64,
}

impl Backlog {
    pub(crate) fn new(plan: &Plan) -> Result<Self> {
        let topic = plan.name("backlog");
        Ok(Self {
            batcher: Batcher::connect(&plan.endpoint, &topic, plan.timeout)?,
            topic,
            published: 0,
            cursor: String::new(),
            template: plan.template()?,
            batch_events: BATCH_BYTES.div_ceil(plan.workload.event_bytes) as u64,
        })
    }

    /// Replaces the connection, which the server may have closed during a long pause.
    pub(crate) fn reconnect(self, plan: &Plan) -> Result<Self> {
        Ok(Self { batcher: Batcher::connect(&plan.endpoint, &self.topic, plan.timeout)?, ..self })
    }

    /// Publishes `events` more events, and returns once the server has accepted them all.
    pub(crate) fn append(&mut self, events: u64, recorder: &mut Recorder) -> Result<()> {
        let end = self.published + events;
        while self.published < end {
            let sequences = self.published..end.min(self.published + self.batch_events);
            let mut batch = Vec::new();
            for sequence in sequences.clone() {
                batch.push(if batch.is_empty() { b'[' } else { b',' });
                self.template.write(Stamp { flow: 0, sequence, due: Duration::ZERO }, &mut batch);
            }
            batch.push(b']');
            self.cursor = self.batcher.publish(&batch)?;
            self.published = sequences.end;
        }
        recorder.window.counts.published += events;
        recorder.window.counts.accepted += events;
        Ok(())
    }
}
