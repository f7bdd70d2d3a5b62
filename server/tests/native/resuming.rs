//! What a client does when its connection breaks, and what the broker makes of that.

use std::time::Duration;

use millrace_client::{
    ConnectOptions, Data, Error, FeedNotice, FeedOptions, Incoming, PollingClient, SubscribeOptions,
};
use millrace_testkit::{Broker, broker, event, eventually, tick};

use crate::proxy::Proxy;
use crate::*;

fn through(proxy: &Proxy) -> PollingClient {
    let options = ConnectOptions {
        reconnect_pause_max: Duration::from_millis(50),
        ..ConnectOptions::new(&proxy.url)
    };
    PollingClient::connect(options).unwrap()
}

/// Has 600 events stored in each of two logs, in many batches, and loses their answers.
fn publish_unanswered(client: &mut PollingClient, proxy: &Proxy, broker: &Broker) {
    proxy.lose_output();
    for number in 0..1200 {
        let topic = ["left", "right"][number / 7 % 2];
        client.publish(topic, template().event(Data::NONE).id(&number.to_string())).unwrap();
        if number % 100 == 0 {
            client.flush();
        }
    }
    client.flush();
    eventually("all are stored", || {
        broker.admin.get("/admin/metrics").json()["publishCount"] == 1200
    });
}

#[track_caller]
fn assert_each_stored_once(broker: &Broker, count: usize) {
    let stored = ["left", "right"]
        .map(|topic| broker.publish(topic, &event("last"))["offset"].as_u64().unwrap() - 1);
    assert_eq!(stored.iter().sum::<u64>(), count as u64);
}

fn split_broker() -> Broker {
    broker!(
        "millrace.wal.logs=2",
        "millrace.topic.pins=left=0,right=1",
        "millrace.wal.segment.size=64KiB"
    )
}

#[test]
fn events_that_are_resent_after_a_lost_connection_are_stored_once() {
    let broker = split_broker();
    let proxy = Proxy::to(&broker);
    let mut client = through(&proxy);
    publish_unanswered(&mut client, &proxy, &broker);
    proxy.cut(&broker);
    client.publish("left", template().event(Data::NONE)).unwrap();
    assert_eq!(outcomes(&mut client), vec![Ok(()); 1201]);
    assert_each_stored_once(&broker, 1201);
}

#[test]
fn events_that_are_resent_after_a_kill_are_stored_once_also_beyond_a_checkpoint() {
    let mut broker = split_broker();
    let proxy = Proxy::to(&broker);
    let mut client = through(&proxy);
    publish_unanswered(&mut client, &proxy, &broker);
    for _ in 0..2 {
        broker.kill();
        broker.restart();
        for _ in 0..40 {
            broker.publish_batch("other", (0..100).map(event));
            broker.publish_batch("another", (0..100).map(event));
        }
    }
    proxy.cut(&broker);
    assert_eq!(outcomes(&mut client), vec![Ok(()); 1200]);
    assert_each_stored_once(&broker, 1200);
}

#[test]
fn two_publishers_with_the_same_numbers_are_told_apart() {
    let broker = split_broker();
    for _ in 0..2 {
        let mut client = connect(&broker);
        client.publish("left", template().event(Data::NONE).id("1")).unwrap();
        assert_stored(&mut client);
    }
    assert_each_stored_once(&broker, 2);
}

#[test]
fn a_feed_resumes_with_no_gap_and_no_repeat_on_a_topic_and_under_a_pattern() {
    for followed in ["fx/a", "fx/*"] {
        let mut broker = broker!();
        let proxy = Proxy::to(&broker);
        let mut client = through(&proxy);
        open_feed(&mut client, FeedOptions::new(followed));
        let publish = |broker: &Broker, number| broker.publish("fx/a", &tick(number, "s"));
        publish(&broker, 1);
        assert_eq!(ids(&receive(&mut client, 1)), ["1"]);
        proxy.lose_output();
        publish(&broker, 2);
        broker.kill();
        broker.restart();
        publish(&broker, 3);
        proxy.cut(&broker);
        let mut seen = Vec::new();
        poll_until(&mut client, |_, incoming| {
            match incoming {
                Incoming::Event(_, _, message) => seen.push(message.id().to_owned()),
                Incoming::Feed(_, FeedNotice::Live(_)) => return true,
                Incoming::Feed(_, notice) => seen.push(format!("{notice:?}")),
                _ => {}
            }
            false
        });
        assert_eq!(seen, ["Stale", "2", "3"], "{followed}");
    }
}

#[test]
fn a_feed_that_cannot_resume_says_so_and_starts_with_a_snapshot() {
    let (first, second) = (broker!(), broker!());
    second.publish("fx", &tick(7, "s"));
    let proxy = Proxy::to(&first);
    let mut client = through(&proxy);
    first.publish("fx", &tick(1, "s"));
    open_feed(&mut client, FeedOptions::new("fx"));
    proxy.cut(&second);
    let mut seen = Vec::new();
    poll_until(&mut client, |_, incoming| {
        match &incoming {
            Incoming::Event(_, kind, message) => seen.push(format!("{kind:?} {}", message.id())),
            Incoming::Feed(_, FeedNotice::Resync(reason)) => seen.push(reason.clone()),
            _ => {}
        }
        matches!(incoming, Incoming::Feed(_, FeedNotice::Live(_)))
    });
    assert_eq!(seen, ["other_history", "Snapshot 7"]);
}

#[test]
fn deliveries_without_an_ack_come_again_and_a_request_fails_as_unknown() {
    let broker = broker!();
    let proxy = Proxy::to(&broker);
    let mut client = through(&proxy);
    client.subscribe(SubscribeOptions::new("worker", "orders")).unwrap();
    poll_until(&mut client, |_, incoming| matches!(incoming, Incoming::Subscribed(_, Ok(()))));
    broker.publish("orders", &event(1));
    let mut old_tag = None;
    poll_until(&mut client, |_, incoming| {
        let Incoming::Delivery(_, tag, _) = incoming else { return false };
        old_tag.replace(tag).is_none()
    });
    client.request("nobody", template().event(Data::NONE), Duration::from_secs(60)).unwrap();
    client.flush();
    proxy.cut(&broker);
    poll_until(&mut client, |_, incoming| {
        matches!(incoming, Incoming::Answer(_, Err(Error::OutcomeUnknown(_))))
    });
    assert_eq!(ids(&receive(&mut client, 1)), ["1"]);
    assert!(!client.ack(old_tag.unwrap()));
}

#[test]
fn a_client_goes_on_to_the_next_server() {
    let (mut first, second) = (broker!(), broker!());
    let mut client =
        PollingClient::connect(format!("{}, {}", first.url(""), second.url("")).as_str()).unwrap();
    first.stop();
    poll_until(
        &mut client,
        |_, incoming| matches!(incoming, Incoming::Disconnected(error) if error.code() == Some("draining")),
    );
    client.publish("fx", template().event(Data::NONE)).unwrap();
    assert_stored(&mut client);
    assert_eq!(second.publish("fx", &event(2))["offset"], 2);
    assert!(matches!(PollingClient::connect(first.url("").as_str()), Err(Error::Connection(_))));
}

#[test]
fn a_connection_on_which_nothing_comes_is_given_up() {
    let broker = broker!();
    let proxy = Proxy::to(&broker);
    let options =
        ConnectOptions { heartbeat: Duration::from_millis(200), ..ConnectOptions::new(&proxy.url) };
    let mut client = PollingClient::new(options).unwrap();
    eventually("it connects", || {
        client.poll(|_, _| {});
        client.is_connected()
    });
    proxy.lose_output();
    poll_until(
        &mut client,
        |_, incoming| matches!(incoming, Incoming::Disconnected(error) if error.to_string().contains("nothing came")),
    );
}
