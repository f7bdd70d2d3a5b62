//! Reads one channel, and expects each of its events in order.

use std::time::Duration;

use anyhow::Result;

use super::Client;
use crate::driver::{self, FeedDriver, Interest};
use crate::event::subject_name;
use crate::options::Selector;
use crate::order::OrderCheck;
use crate::plan::Plan;
use crate::recorder::Recorder;

pub(super) struct Reader {
    feed: Box<dyn FeedDriver>,
    order: OrderCheck,
}

impl Reader {
    pub(super) fn new(plan: &Plan, index: usize, output: &mut Vec<u8>) -> Self {
        let channel = index as u32 % plan.workload.channels();
        let interest = Interest {
            feed_id: index,
            topic: plan.topic_name(plan.workload.topic_of(channel)),
            subject: plan.workload.subject_of(channel).map(|it| subject_name(it).as_str().into()),
            filter: None,
        };
        Self {
            feed: driver::feed(plan, interest, output),
            order: OrderCheck::new(plan.workload.flows().to_channel(channel)),
        }
    }

    /// A reader whose selection resembles `topic` but matches no published event. Each `number`
    /// gives a different selection.
    pub(super) fn bystander(
        plan: &Plan,
        topic: u32,
        number: usize,
        by: Selector,
        output: &mut Vec<u8>,
    ) -> Self {
        use Selector::{Exact, Mixed, Prefix, Subject, Topic};

        let mut interest = Interest { topic: plan.topic_name(topic), ..Interest::default() };
        match by {
            Topic => interest.topic = plan.name(format_args!("other{number}*")),
            Subject => interest.subject = Some(format!("other{number}/>")),
            Exact => {
                interest.filter = Some(format!(r#"{{"exact":{{"type":"load.other{number}"}}}}"#))
            }
            Prefix => {
                interest.filter = Some(format!(r#"{{"prefix":{{"subject":"other{number}/"}}}}"#))
            }
            Mixed => {
                let by = [Topic, Subject, Exact, Prefix][number % 4];
                return Self::bystander(plan, topic, number, by, output);
            }
        }
        // The reader has no flows, so any event that it gets counts as a stray.
        Self { feed: driver::feed(plan, interest, output), order: OrderCheck::new(0..0) }
    }
}

impl Client for Reader {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        now: Duration,
    ) -> Result<()> {
        self.feed.receive(input, output, &mut |event| {
            recorder.on_reader_event(event, &mut self.order, now)
        })
    }

    fn is_waiting(&self) -> bool {
        !self.feed.is_open()
    }

    fn close(&self, output: &mut Vec<u8>) {
        self.feed.close(output);
    }
}
