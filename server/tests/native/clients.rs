//! The two APIs of the Rust client.

use std::time::Duration;

use millrace_client::{
    Client, Data, Error, FeedItem, FeedNotice, FeedOptions, Incoming, Nack, SubscribeOptions,
    Template,
};
use millrace_testkit::{TIMEOUT, broker, event};

use crate::*;

fn codes(outcomes: Vec<Result<(), Error>>) -> Vec<String> {
    outcomes
        .into_iter()
        .map(|it| it.err().map_or("ok".into(), |error| error.code().unwrap().into()))
        .collect()
}

#[test]
fn an_invalid_event_fails_alone_unless_its_batch_is_atomic() {
    let broker = broker!("millrace.message.size.max=1KiB");
    let (mut client, good, bad) = (connect(&broker), template(), Template::new("", "test"));
    let events = [
        good.event(Data::NONE),
        bad.event(Data::NONE),
        good.event(Data::json("{")),
        good.event(Data::bytes(&[0; 1024])),
        good.event(Data::text("a")),
        good.event(Data::NONE),
    ];
    events.into_iter().for_each(|event| _ = client.publish("fx", event).unwrap());
    client.publish("f*", events[0]).unwrap();
    assert_eq!(
        codes(outcomes(&mut client)),
        [
            "ok",
            "invalid_event",
            "invalid_json",
            "too_large",
            "invalid_event",
            "ok",
            "invalid_parameter"
        ]
    );
    client.publish_atomic("fx", &events[..2]).unwrap();
    client.publish_atomic("fx", &[events[0]; 3]).unwrap();
    assert_eq!(codes(outcomes(&mut client)), ["invalid_event", "invalid_event", "ok", "ok", "ok"]);
    assert_eq!(broker.publish("fx", &event(1))["offset"], 6);
    assert!(matches!(
        client.publish("fx", good.event(Data::bytes(&vec![0; 3 << 20]))),
        Err(Error::Invalid(_))
    ));
}

#[test]
fn a_publisher_without_credit_is_told_so_and_goes_on_after_the_answers() {
    let broker = broker!();
    let (mut client, template, data) = (connect(&broker), template(), [1; 100_000]);
    let sent = (0..1000)
        .take_while(|_| client.publish("fx", template.event(Data::bytes(&data))).is_ok())
        .count();
    assert_eq!(
        (sent, client.publish("fx", template.event(Data::bytes(&data)))),
        (41, Err(Error::Full))
    );
    assert_stored(&mut client);
    assert_eq!(client.publish("fx", template.event(Data::bytes(&data))), Ok(41));
}

#[test]
fn steady_publishing_and_reading_allocate_nothing() {
    let broker = broker!("millrace.wal.sync=1s");
    let (mut client, template) = (connect(&broker), template());
    open_feed(&mut client, FeedOptions::new("fx"));
    client.subscribe(SubscribeOptions::new("worker", "fx")).unwrap();
    poll_until(&mut client, |_, incoming| matches!(incoming, Incoming::Subscribed(_, Ok(()))));
    let mut round = || {
        let event = template
            .event(Data::bytes(&[7; 40]))
            .subject("EUR/USD")
            .time(std::time::SystemTime::now());
        client.publish("fx", event).unwrap();
        let mut awaited = 3;
        poll_until(&mut client, |sender, incoming| {
            if let Incoming::Delivery(_, tag, _) = incoming {
                sender.ack(tag);
            }
            awaited -= 1;
            awaited == 0
        });
    };
    (0..200).for_each(|_| round());
    assert_eq!(allocation_counter::measure(|| (0..200).for_each(|_| round())).count_total, 0);
}

async fn in_time(test: impl Future<Output = Result<(), Error>>) {
    tokio::time::timeout(TIMEOUT, test).await.unwrap().unwrap();
}

#[tokio::test]
async fn with_tokio_a_feed_that_is_read_late_still_gets_everything() {
    let broker = broker!("millrace.wal.sync=1s");
    in_time(async {
        let (client, template, data) =
            (Client::connect(broker.url("").as_str()).await?, template(), [1; 20_000]);
        let mut feed = client.feed(FeedOptions::new("fx"));
        assert!(matches!(feed.next().await?, FeedItem::Notice(FeedNotice::Live(_))));
        let mut pending = Vec::new();
        for _ in 0..1000 {
            pending.push(client.send("fx", template.event(Data::bytes(&data))).await?);
        }
        for outcome in pending {
            outcome.await?;
        }
        for offset in 1..=1000 {
            let FeedItem::Event(_, message) = feed.next().await? else { panic!("a notice came") };
            assert_eq!((message.view().offset(), message.data().bytes), (offset, &data[..]));
        }
        let refused = client.feed(FeedOptions::new("")).next().await.unwrap_err();
        assert_eq!(refused.code(), Some("invalid_parameter"));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn with_tokio_deliveries_are_extended_retried_and_acked() {
    let broker = broker!();
    in_time(async {
        let (client, template) = (Client::connect(broker.url("").as_str()).await?, template());
        let mut orders = client.subscribe(SubscribeOptions::new("worker", "orders")).await?;
        assert!(matches!(
            client.subscribe(SubscribeOptions::new("worker", "other")).await,
            Err(Error::Invalid(_))
        ));
        client
            .publish_atomic("orders", &["1", "2"].map(|id| template.event(Data::NONE).id(id)))
            .await?;
        let (first, second) = (orders.next().await?, orders.next().await?);
        first.extend(Some(Duration::from_secs(60))).await?;
        first.nack(Nack::Retry(Duration::from_millis(10))).await?;
        assert!(second.ack_and_confirm().await?);
        let again = orders.next().await?;
        assert_eq!((again.message().id(), again.message().attempt()), ("1", 2));

        // A subscription that is dropped hands back what it holds.
        drop((again, orders));
        let mut orders = client.subscribe(SubscribeOptions::new("worker", "orders")).await?;
        let again = orders.next().await?;
        assert_eq!(again.message().id(), "1");
        again.ack();
        orders.unsubscribe().await
    })
    .await;
    broker.await_metric("millrace_subscriptions", 0);
}

#[tokio::test]
async fn with_tokio_a_request_gets_its_reply_or_times_out() {
    let broker = broker!();
    in_time(async {
        let (client, template) = (Client::connect(broker.url("").as_str()).await?, template());
        let mut questions = client.subscribe(SubscribeOptions::new("echo", "questions")).await?;
        let answer = async {
            let question = questions.next().await?;
            let message = question.message();
            client
                .reply(
                    message.correlation_id().unwrap(),
                    template.event(message.data()).subject("re"),
                )
                .await
        };
        let (reply, ()) = tokio::try_join!(
            client.request("questions", template.event(Data::bytes(&[0xff, 0])), TIMEOUT),
            answer
        )?;
        assert_eq!((reply.data(), reply.view().subject()), (Data::bytes(&[0xff, 0]), Some("re")));
        let late =
            client.request("nobody", template.event(Data::NONE), Duration::from_millis(20)).await;
        assert_eq!(late.unwrap_err().code(), Some("reply_timeout"));
        Ok(())
    })
    .await;
}
