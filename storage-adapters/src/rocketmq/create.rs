//! Creates a topic on one broker, with whatever rights our account has.

use std::time::Instant;

use super::client::Client;
use super::fault::{accepted, is_denied, refusal};
use super::lite;
use super::pool::Traffic;
use super::topic::Topic;
use super::wire::{Request, Response, ask, said};
use crate::Fault;

const QUEUES: usize = 4;
/// The topic on whose model a broker with `autoCreateTopicEnable` creates others.
const MODEL: &str = "TBW102";

/// Returns false if neither our account nor the broker by itself may create it.
pub(super) async fn on_broker(
    client: &Client,
    topic: &Topic,
    broker: &str,
    due: Instant,
) -> Result<bool, Fault> {
    let link = client.broker(broker, Traffic::Writes).await?;
    // A broker that has lost the topic gets as many queues as it had, so that no key moves.
    let queues = topic.writable().iter().filter(|queue| *queue.broker == *broker).count();
    let queues = if queues == 0 { QUEUES } else { queues };
    let plain = Request::new(ask::CREATE_TOPIC)
        .with("topic", &topic.name)
        .with("defaultTopic", MODEL)
        .with("readQueueNums", queues)
        .with("writeQueueNums", queues)
        .with("perm", 6)
        .with("topicFilterType", "SINGLE_TAG")
        .with("topicSysFlag", 0)
        .with("order", false);
    let typed = topic.is_lite.get().then(|| plain.clone().with("attributes", lite::ATTRIBUTES));
    let mut response = link.call(typed.as_ref().unwrap_or(&plain), due).await?;
    if lacks_lite_topics(&response) {
        response = link.call(&plain, due).await?;
    }
    if !is_denied(&response) {
        return accepted(response).map(|_| true);
    }

    // Any producer may have the broker create a topic, by sending to it. A broker does that before it
    // looks at the queue's id, so a message to a queue that cannot exist stores nothing.
    let send = (Request::send(ask::SEND, &client.groups.send, &topic.name, i32::MAX as u32))
        .with("c", MODEL)
        .with("d", queues)
        .with_body("-");
    let response = link.call(&send, due).await?;
    match response.code {
        said::NO_TOPIC => Ok(false),
        _ if response.remark.starts_with("request queueId") => Ok(true),
        _ => Err(refusal(&response)),
    }
}

/// Such a broker keeps a lite topic's name as any other property, which is all that our readers need.
fn lacks_lite_topics(response: &Response) -> bool {
    response.code == said::ERROR && response.remark.contains("value is not in set")
}
