//! The Rust client, with cursors and deliveries that cross between instances.

use millrace_client::{Client, Data, FeedItem, FeedOptions, SubscribeOptions, Template};

use crate::harness::*;

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, test).await.unwrap() });
}

async fn connect(broker: &Broker) -> Client {
    Client::connect(broker.url("").as_str()).await.unwrap()
}

async fn publish(client: &Client, numbers: std::ops::Range<u8>) {
    let template = Template::new("/test", "test");
    for number in numbers {
        client.publish("fx", template.event(Data::bytes(&[0xff, number]))).await.unwrap();
    }
}

/// The number that [`publish`] has put into an event's data.
fn number(data: Data<'_>) -> u8 {
    (0..20)
        .find(|number| data == Data::bytes(&[0xff, *number]))
        .unwrap_or_else(|| panic!("{data:?}"))
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_native_worker_gets_bytes_from_the_owner_of_its_group_and_acks_them() {
    let cluster = Cluster::of(2, &[]);
    cluster[0].subscribe("worker", "fx", "BROADCAST");
    let other = &cluster[cluster.owner_of("worker") + 1];
    run(async {
        let client = connect(other).await;
        let options = SubscribeOptions {
            mode: millrace_client::Mode::Broadcast,
            ..SubscribeOptions::new("worker", "fx")
        };
        let mut worker = client.subscribe(options).await.unwrap();
        publish(&client, 0..20).await;
        let mut numbers = Vec::new();
        for _ in 0..20 {
            let delivery = worker.next().await.unwrap();
            numbers.push(number(delivery.message().data()));
            assert_eq!(delivery.ack_and_confirm().await, Ok(true));
        }
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..20));
    });
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_native_cursor_resumes_on_another_instance() {
    let cluster = Cluster::of(2, &[]);
    run(async {
        let (first, second) = (connect(&cluster[0]).await, connect(&cluster[1]).await);
        let mut feed = first.feed(FeedOptions::new("fx"));
        assert!(matches!(feed.next().await, Ok(FeedItem::Notice(_))));
        publish(&first, 0..20).await;
        let (mut numbers, mut after) = (Vec::new(), None);
        while numbers.len() < 20 {
            if let FeedItem::Event(_, message) = feed.next().await.unwrap() {
                numbers.push(number(message.data()));
                after = message.view().cursor().map(|cursor| cursor.to_string());
            }
            if numbers.len() == 7 && after.is_some() {
                feed = second.feed(FeedOptions { after: after.take(), ..FeedOptions::new("fx") });
            }
        }
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..20));
    });
}
