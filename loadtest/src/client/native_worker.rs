//! A member of a `LOAD_BALANCE` group on the native protocol. It acks all the deliveries of one read
//! in one frame.

use std::time::Duration;

use anyhow::Result;
use millrace_client::{CommandId, Incoming, Session, SubscribeOptions, SubscriptionId};

use super::Client;
use crate::codec::native;
use crate::plan::Plan;
use crate::recorder::Recorder;

pub(super) struct NativeWorker {
    session: Session,
    subscription: SubscriptionId,
    is_subscribed: bool,
    unsubscribe: Option<CommandId>,
}

impl NativeWorker {
    pub(super) fn new(plan: &Plan, topic: u32, client_id: String, output: &mut Vec<u8>) -> Self {
        let mut session = native::open(&plan.feeds.headers, output);
        let options = SubscribeOptions {
            group: Some("workers".into()),
            ..SubscribeOptions::new(client_id, plan.topic_name(topic))
        };
        let subscription = session.subscribe(options).expect("it is the session's first");
        Self { session, subscription, is_subscribed: false, unsubscribe: None }
    }
}

impl Client for NativeWorker {
    fn receive(
        &mut self,
        input: &mut [u8],
        _: &mut Vec<u8>,
        recorder: &mut Recorder,
        now: Duration,
    ) -> Result<()> {
        let mut has_acks = false;
        native::receive(&mut self.session, input, |sender, incoming| {
            match incoming {
                Incoming::Delivery(_, tag, message) => {
                    recorder.on_worker_event(message.data().bytes, now);
                    has_acks |= sender.ack(tag);
                }
                Incoming::Subscribed(_, result) => self.is_subscribed = result.map(|()| true)?,
                Incoming::Answer(id, answer) => {
                    recorder.on_acked(answer?.count.unwrap_or(0));
                    self.unsubscribe.take_if(|it| *it == id);
                }
                _ => {}
            }
            Ok(())
        })?;
        if has_acks {
            self.session.confirm_acks()?;
        }
        Ok(())
    }

    fn flush(&mut self, output: &mut Vec<u8>) {
        native::flush(&mut self.session, output);
    }

    fn is_waiting(&self) -> bool {
        !self.is_subscribed || self.unsubscribe.is_some()
    }

    fn leave(&mut self, _: &mut Vec<u8>) {
        self.unsubscribe = self.session.unsubscribe(self.subscription).ok();
    }

    fn close(&self, _: &mut Vec<u8>) {}
}
