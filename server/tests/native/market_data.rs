//! The Rust client's deltas, watch lists, wills and demand.

use millrace_client::{Client, Data, DemandChange, FeedItem, FeedUpdate, WillOptions};
use millrace_testkit::{Value, broker, event, eventually, json, with};

use crate::proxy::Proxy;
use crate::*;

fn publish(broker: &Broker, topic: &str, subject: &str, data: Value) {
    broker.publish(topic, &with(event(1), json!({"subject": subject, "data": data})));
}

fn data(messages: &[OwnedMessage]) -> Value {
    messages.iter().map(|it| serde_json::from_slice::<Value>(it.data().bytes).unwrap()).collect()
}

fn names(entries: &[&str]) -> Vec<String> {
    entries.iter().map(|entry| entry.to_string()).collect()
}

#[test]
fn deltas_are_whole_states_and_an_edited_list_outlives_its_connection() {
    for topic in ["fx", "f*"] {
        let broker = broker!();
        let proxy = Proxy::to(&broker);
        let mut client = PollingClient::connect(proxy.url.as_str()).unwrap();
        ["B", "A"]
            .into_iter()
            .for_each(|subject| publish(&broker, "fx", subject, json!({"bid": 1, "ask": 2})));
        let subjects = Some(["A".into()].into());
        let (feed, _) = open_feed(
            &mut client,
            FeedOptions { subjects, snapshot: true, delta: true, ..FeedOptions::new(topic) },
        );
        publish(&broker, "fx", "A", json!({"bid": 3, "ask": 2}));
        let whole = receive(&mut client, 1);
        assert_eq!(data(&whole), json!([{"bid": 3, "ask": 2}]));
        assert!(whole[0].view().attribute("emreplace").is_some());

        // The snapshot of B is older than what the reader has had of A.
        client
            .update(
                feed,
                FeedUpdate { add: names(&["B"]), remove: names(&["A"]), interval_ms: None },
            )
            .unwrap();
        let mut added = Vec::new();
        poll_until(&mut client, |_, incoming| {
            if let Incoming::Event(_, _, message) = &incoming {
                added.push(message.to_owned());
            }
            matches!(incoming, Incoming::Feed(_, FeedNotice::Live(_)))
        });
        assert_eq!(data(&added), json!([{"bid": 1, "ask": 2}]));

        publish(&broker, "fx", "B", json!({"bid": 4, "ask": 2}));
        receive(&mut client, 1);
        proxy.cut(&broker);
        publish(&broker, "fx", "A", json!({"bid": 0}));
        publish(&broker, "fx", "B", json!({"bid": 4, "size": 5}));
        assert_eq!(data(&receive(&mut client, 1)), json!([{"bid": 4, "size": 5}]), "{topic}");
    }
}

#[test]
fn an_update_without_an_answer_is_sent_again_and_a_list_beyond_a_frame_is_refused() {
    let broker = broker!();
    let proxy = Proxy::to(&broker);
    let mut client = PollingClient::connect(proxy.url.as_str()).unwrap();
    publish(&broker, "fx", "A", json!(1));
    let options =
        FeedOptions { subjects: Some([].into()), snapshot: true, ..FeedOptions::new("fx") };
    let (feed, _) = open_feed(&mut client, options.clone());
    proxy.lose_output();
    client.update(feed, FeedUpdate { add: names(&["A"]), ..Default::default() }).unwrap();
    client.flush();
    proxy.cut(&broker);
    assert_eq!(data(&receive(&mut client, 1)), json!([1]));

    let long = Vec::from_iter((0..30_000).map(|n| format!("{n:0100}")));
    assert!(matches!(
        client.update(feed, FeedUpdate { add: long.clone(), ..Default::default() }),
        Err(Error::Invalid(_))
    ));
    let refused =
        client.feed(FeedOptions { subjects: Some(long.into_iter().collect()), ..options });
    poll_until(
        &mut client,
        |_, it| matches!(it, Incoming::Feed(id, FeedNotice::Ended(Error::Invalid(_))) if id == refused),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn wills_and_demand_are_renewed_after_a_crash() {
    let mut broker = broker!("millrace.will.grace=1h");
    let proxy = Proxy::to(&broker);
    let (publisher, quotes) = (Client::connect(proxy.url.as_str()).await.unwrap(), template());
    for topic in ["fx", "withdrawn"] {
        let options = WillOptions { stale: true, ..Default::default() };
        publisher
            .will(topic, quotes.event(Data::json("0")).subject("status"), options)
            .await
            .unwrap();
        publisher.publish(topic, quotes.event(Data::json("1.10")).subject("A")).await.unwrap();
    }
    let mut demand = publisher.demand("fx").unwrap();
    let reader = Client::connect(proxy.url.as_str()).await.unwrap();
    let mut feed = reader.feed(FeedOptions { subjects: Some([].into()), ..FeedOptions::new("fx") });
    feed.update(FeedUpdate { add: names(&["A"]), ..Default::default() }).await.unwrap();
    assert_eq!(demand.next().await, Ok(DemandChange::Wanted("A".into())));

    broker.kill();
    broker.restart();
    proxy.cut(&broker);
    assert_eq!(demand.next().await, Ok(DemandChange::Unwanted("A".into())));
    assert_eq!(demand.next().await, Ok(DemandChange::Wanted("A".into())));
    publisher.withdraw("withdrawn").await.unwrap();
    drop((publisher, demand));
    let mark = loop {
        if let FeedItem::Event(_, message) = feed.next().await.unwrap() {
            break message;
        }
    };
    assert!(mark.view().is_stale() && mark.data() == Data::json("1.10"));
    eventually("the will", || broker.metric("millrace_wills_published_total") == 1);
    assert_eq!(
        broker.get("/snapshot?topic=withdrawn").json()["events"].as_array().unwrap().len(),
        1
    );
}
