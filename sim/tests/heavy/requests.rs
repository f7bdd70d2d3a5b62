//! Short ways to write requests.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use millrace_core::{
    Caller, EventBuf, FeedRequest, Filter, Mode, Name, Options, Parser, Request, Rule, Rules,
    Start, Subscription, Topics, Verb,
};

pub(crate) fn name(text: impl Display) -> Name {
    Name::topic(&text.to_string()).expect("the name is valid")
}

pub(crate) fn topics(text: impl Display) -> Topics {
    Topics::parse(&text.to_string()).expect("the pattern is valid")
}

pub(crate) fn filter(text: impl Display) -> Option<Filter> {
    Some(Filter::parse(&text.to_string()).expect("the filter is valid"))
}

pub(crate) fn heavy() -> Caller {
    user("heavy")
}

/// A user who may do anything with any topic.
pub(crate) fn user(user: &str) -> Caller {
    user_who_may(user, &[Verb::Publish, Verb::Subscribe, Verb::Request])
}

pub(crate) fn user_who_may(user: &str, verbs: &[Verb]) -> Caller {
    let rule = |&verb| Rule { verb, topics: topics(">"), subject: None, allows: true, priority: 0 };
    Caller::user(&name(user), None, vec![Arc::new(Rules::from_iter(verbs.iter().map(rule)))])
}

/// `attributes` are members of a JSON object, each after a comma.
pub(crate) fn event(id: usize, attributes: &str) -> EventBuf {
    let text =
        format!(r#"{{"specversion":"1.0","id":"{id}","source":"/","type":"t"{attributes}}}"#);
    let mut parser = Parser::default();
    let event = parser.parse(text.as_bytes()).and_then(|json| EventBuf::new(json, 1 << 20));
    event.expect("the event is valid")
}

pub(crate) fn no_attributes(_: usize) -> String {
    String::new()
}

pub(crate) fn subject(text: impl Display) -> String {
    format!(r#","subject":"{text}""#)
}

pub(crate) fn data(bytes: usize) -> String {
    format!(r#","data":"{}""#, "x".repeat(bytes))
}

pub(crate) fn publish(topic: impl Display, id: usize, attributes: &str) -> Request {
    Request::Publish { topic: name(topic), events: event(id, attributes).into() }
}

pub(crate) fn publish_batch(
    topic: impl Display,
    ids: Range<usize>,
    attributes: impl Fn(usize) -> String,
) -> Request {
    let events = ids.map(|id| event(id, &attributes(id))).collect();
    Request::Publish { topic: name(topic), events }
}

/// A broadcast subscription, with whatever `change` makes of it.
pub(crate) fn subscribe(
    client: impl Display,
    to: impl Display,
    change: impl FnOnce(&mut Subscription),
) -> Request {
    let mut subscription = Subscription {
        client: name(client),
        topics: topics(to),
        filter: None,
        mode: Mode::Broadcast,
        group: String::new(),
        start: None,
        options: Options::default(),
    };
    change(&mut subscription);
    Request::Subscribe(subscription.into())
}

/// Makes a subscription start at the oldest event, with as many in flight as there may be.
pub(crate) fn all_at_once(subscription: &mut Subscription) {
    subscription.start = Some(Start::Earliest);
    subscription.options.inflight_max = Some(100_000);
}

pub(crate) fn in_a_group(subscription: &mut Subscription) {
    subscription.mode = Mode::LoadBalance;
}

pub(crate) fn unsubscribe(client: impl Display, from: impl Display) -> Request {
    Request::Unsubscribe { client: name(client), topics: Some(topics(from)) }
}

/// A feed, with whatever `change` makes of it.
pub(crate) fn feed(of: impl Display, change: impl FnOnce(&mut FeedRequest)) -> FeedRequest {
    let mut request = FeedRequest::new(topics(of));
    change(&mut request);
    request
}
