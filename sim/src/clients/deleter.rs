//! A client that makes topics of its own, reads them, and deletes them, one request at a time.

use millrace_core::{
    Answer, Caller, ConnectionId, EventBuf, FeedId, FeedNotice, FeedRequest, InitialState, Name,
    Offset, Parser, Request, StateOptions,
};

use super::{Client, Context, Phase};
use crate::coverage::Case;
use crate::interest::{COLOURS, SUBJECTS};
use crate::network::Output;
use crate::oracle::{Effect, EventSpec, Oracle, PublishId};
use crate::plan::{self, Plan};
use crate::random::RngExt;

/// Few enough that each is made again, and that its id goes to the others.
const TOPICS: usize = 4;

#[derive(Default)]
pub(super) struct Deleter {
    next_at: u64,
    waiting: Option<Waiting>,
    parser: Parser,
}

enum Waiting {
    Publish(PublishId),
    Delete(Name),
    Read(Name, ConnectionId, FeedId),
}

fn topic(number: usize) -> Name {
    plan::topic(&format!("own{number}"))
}

impl Deleter {
    /// The model of a feed knows no deletions, so no other client may read the deleter's topics.
    pub(super) fn fits(plan: &Plan) -> bool {
        plan.feeds.iter().all(|interest| !interest.topics().covers(&topic(0)))
    }

    fn publish(&mut self, topic: Name, cx: &mut Context<'_>) -> Waiting {
        let spec = EventSpec {
            id: cx.oracle.new_serial(),
            subject: cx.rng.pick(&SUBJECTS).into(),
            colour: COLOURS[0],
            effect: Effect::Replace,
            key: None,
            ttl_ms: None,
            padding: 0,
        };
        let (publish, texts) = cx.oracle.publishes().on_publish(cx.id, &topic, &[spec]);
        let json = self.parser.parse(texts[0].as_bytes()).expect("it is valid");
        let event = EventBuf::new(json, cx.plan.config.event_bytes_max).expect("it is valid");
        cx.request(Request::Publish { topic, events: event.into() });
        Waiting::Publish(publish)
    }

    fn read(topic: Name, cx: &mut Context<'_>) -> Waiting {
        let request = FeedRequest {
            initial: InitialState { snapshot: true, history: 10 },
            state: StateOptions { is_partial: true, resyncs_on_expiry: false },
            ..FeedRequest::new(topic.clone().into())
        };
        let (conn, request_id) = (cx.connect(), cx.process.network.request_id(cx.id));
        cx.process.network.connection(conn).pages_max = 1;
        let shard = cx.process.shard_of(conn);
        Waiting::Read(
            topic,
            conn,
            shard.open_feed(request_id, conn, (), &Caller::default(), request),
        )
    }
}

impl Client for Deleter {
    fn tick(&mut self, cx: &mut Context<'_>) {
        if cx.now < self.next_at || self.waiting.is_some() || cx.phase == Phase::Settling {
            return;
        }
        self.next_at = cx.within(60);
        let topic = topic(cx.rng.usize(..TOPICS));
        self.waiting = Some(match cx.rng.u8(..4) {
            0 => Self::read(topic, cx),
            1 => {
                cx.request(Request::DeleteTopic(topic.clone()));
                Waiting::Delete(topic)
            }
            _ => self.publish(topic, cx),
        });
    }

    fn receive(&mut self, output: Output, cx: &mut Context<'_>) {
        // A feed may have been sent more in the turn in which it went live.
        let Some(waiting) = &self.waiting else { return };
        match (waiting, output) {
            (Waiting::Publish(id), Output::Answer(_, Ok(Answer::Accepted(receipt)))) => {
                cx.oracle.publishes().on_accepted(*id, receipt)
            }
            (Waiting::Publish(id), Output::Answer(_, Err(error))) => {
                cx.oracle.publishes().on_refused(*id, &error)
            }
            (Waiting::Delete(topic), Output::Answer(_, Ok(_))) => cx.oracle.check_deleted(topic),
            (Waiting::Read(topic, ..), Output::Events(events, _)) => {
                let deleted = cx.oracle.deletions.through(topic);
                for (event, _) in events {
                    assert_eq!(
                        event.topic(),
                        topic.as_str(),
                        "a feed is sent another topic's event"
                    );
                    assert!(event.offset() > deleted, "a deleted event of {topic:?} is sent");
                    cx.oracle.coverage.add(Case::ReadAfterDeletion, (deleted > Offset(0)).into());
                }
                return;
            }
            (Waiting::Read(..), Output::Answer(_, Ok(Answer::Opened))) => return,
            (Waiting::Read(..), Output::Notice(FeedNotice::Resync(_))) => return,
            (Waiting::Read(..), Output::Notice(_)) | (_, Output::Answer(_, Err(_))) => {}
            (_, output) => panic!("the deleter is sent {output:?}"),
        }
        self.disconnect(cx);
        self.waiting = None;
    }

    fn disconnect(&mut self, cx: &mut Context<'_>) {
        let read = self.waiting.take_if(|waiting| matches!(waiting, Waiting::Read(..)));
        if let Some(Waiting::Read(_, conn, feed)) = read {
            cx.process.shard_of(conn).close_feed(feed);
            cx.process.network.close(conn);
        }
    }

    fn on_broker_gone(&mut self) {
        self.waiting = None;
    }

    fn unfinished(&self, oracle: &Oracle) -> Option<String> {
        let unremoved = oracle.unremoved_topic().map(|topic| format!("{topic:?} is not removed"));
        self.waiting.as_ref().map(|_| "the deleter has no answer".into()).or(unremoved)
    }
}
