//! Creates a topic on one broker, with whatever rights our account has.

use std::time::Instant;

use super::client::Client;
use super::error::{Result, ensure_ok, is_denied, response_error};
use super::lite;
use super::pool::Traffic;
use super::topic::Topic;
use super::wire::{Request, Response, request_code, response_code};

const QUEUES_PER_BROKER: usize = 4;
/// The template from which a broker with `autoCreateTopicEnable` creates topics.
const TEMPLATE_TOPIC: &str = "TBW102";

/// Returns false if our account may not create the topic, and the broker does not auto-create it
/// either.
pub(super) async fn on_broker(
    client: &Client,
    topic: &Topic,
    broker: &str,
    deadline: Instant,
) -> Result<bool> {
    let connection = client.broker(broker, Traffic::Writes).await?;
    // A broker that has lost the topic gets as many queues as it had, so that no key moves.
    let queues = topic.writable().iter().filter(|queue| *queue.broker == *broker).count();
    let queues = if queues == 0 { QUEUES_PER_BROKER } else { queues };
    let plain = Request::new(request_code::CREATE_TOPIC)
        .with("topic", &topic.name)
        .with("defaultTopic", TEMPLATE_TOPIC)
        .with("readQueueNums", queues)
        .with("writeQueueNums", queues)
        .with("perm", 6)
        .with("topicFilterType", "SINGLE_TAG")
        .with("topicSysFlag", 0)
        .with("order", false);
    let typed = topic.is_lite.get().then(|| plain.clone().with("attributes", lite::ATTRIBUTES));
    let mut response = connection.call_until(typed.as_ref().unwrap_or(&plain), deadline).await?;
    if lacks_lite_topics(&response) {
        response = connection.call_until(&plain, deadline).await?;
    }
    if !is_denied(&response) {
        return ensure_ok(response).map(|_| true);
    }

    // Any producer can make the broker auto-create a topic by sending to it. The broker does that
    // before it checks the queue id, so a message to a queue that cannot exist stores nothing.
    let send =
        (Request::send(request_code::SEND, &client.groups.send, &topic.name, i32::MAX as u32))
            .with("c", TEMPLATE_TOPIC)
            .with("d", queues)
            .with_body("-");
    let response = connection.call_until(&send, deadline).await?;
    match response.code {
        response_code::NO_TOPIC => Ok(false),
        _ if response.remark.starts_with("request queueId") => Ok(true),
        _ => Err(response_error(&response)),
    }
}

/// Whether the broker is too old for Lite Topics. It then stores a lite topic's name like any other
/// property, which is all that our readers need.
fn lacks_lite_topics(response: &Response) -> bool {
    response.code == response_code::ERROR && response.remark.contains("value is not in set")
}
