//! The native protocol and the Rust client, through the real binary with two shards.

mod clients;
mod crossing;
mod frames;
mod golden;
mod market_data;
mod proxy;
mod resuming;
mod shared_memory;

use std::time::{Duration, Instant};

use millrace_client::{
    Error, FeedId, FeedNotice, FeedOptions, Incoming, OwnedMessage, PollingClient, Sender, Template,
};
use millrace_testkit::{Broker, TIMEOUT};

fn connect(broker: &Broker) -> PollingClient {
    PollingClient::connect(broker.url("").as_str()).unwrap()
}

fn template() -> Template {
    Template::new("/test", "test")
}

/// Polls until `handle` returns true.
#[track_caller]
fn poll_until(
    client: &mut PollingClient,
    mut handle: impl FnMut(&mut Sender, Incoming<'_>) -> bool,
) {
    let (deadline, mut is_done) = (Instant::now() + TIMEOUT, false);
    while !is_done {
        assert!(Instant::now() < deadline, "gave up waiting");
        client.wait(Duration::from_millis(50));
        client.poll(|sender, incoming| is_done |= handle(sender, incoming));
    }
}

/// The outcome of each event that has none yet.
#[track_caller]
fn outcomes(client: &mut PollingClient) -> Vec<Result<(), Error>> {
    let mut all = Vec::new();
    poll_until(client, |sender, incoming| {
        if let Incoming::Published(numbers, result) = incoming {
            all.extend(numbers.map(|_| result.clone()));
        }
        sender.unanswered().is_empty()
    });
    all
}

#[track_caller]
fn assert_stored(client: &mut PollingClient) {
    assert_eq!(outcomes(client).into_iter().find(Result::is_err), None);
}

/// Opens a feed, and returns it with the events that came before it was live.
#[track_caller]
fn open_feed(client: &mut PollingClient, options: FeedOptions) -> (FeedId, Vec<OwnedMessage>) {
    let (feed, mut events) = (client.feed(options), Vec::new());
    poll_until(client, |_, incoming| {
        if let Incoming::Event(_, _, message) = &incoming {
            events.push(message.to_owned());
        }
        matches!(incoming, Incoming::Feed(id, FeedNotice::Live(_)) if id == feed)
    });
    (feed, events)
}

/// The next events of any feed or subscription, of which there must be no more than `count`.
#[track_caller]
fn receive(client: &mut PollingClient, count: usize) -> Vec<OwnedMessage> {
    let mut events = Vec::new();
    poll_until(client, |_, incoming| {
        if let Incoming::Event(_, _, message) | Incoming::Delivery(_, _, message) = incoming {
            events.push(message.to_owned());
        }
        events.len() >= count
    });
    assert_eq!(events.len(), count);
    events
}

fn ids(events: &[OwnedMessage]) -> Vec<&str> {
    events.iter().map(|event| event.view().id()).collect()
}
