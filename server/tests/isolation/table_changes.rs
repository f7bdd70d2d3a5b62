//! SIGHUP adds, removes and reorders tables, as long as no topic has to move.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use millrace_testkit::*;

use crate::policies::*;

/// Returns whether the tables were taken.
fn reload_with(broker: &mut Broker, tables: &[&str]) -> bool {
    let counts = |broker: &Broker| {
        let log = broker.process.log();
        (log.matches("reloaded on SIGHUP").count(), log.matches("cannot reload").count())
    };
    let before = counts(broker);
    write_tables(&broker.launcher, tables);
    broker.process.signal(Signal::HUP);
    eventually("the reload ends", || counts(broker) != before);
    counts(broker).0 > before.0
}

fn next_events(feed: &mut Sse, count: usize) -> Vec<u64> {
    let events = feed.filter(|it| it.name.as_deref() != Some("position")).take(count);
    sorted(&Vec::from_iter(events.map(|event| event.json())))
}

#[test]
fn readers_follow_a_new_table_and_its_removal_without_a_gap() {
    let mut broker = with_tables(&[]).start();
    broker.subscribe("all", ">", "BROADCAST");
    broker.publish("orders", &event(0));
    let cursor = cursor_of(&broker, ">");
    let [mut wide, mut narrow, mut single, mut returning] =
        [">", "q/>", "q/a", "r/a"].map(|topics| broker.feed(topics));

    assert!(reload_with(&mut broker, &["q/>", "r/>"]));
    broker.publish("q/a", &event(1));
    assert!(reload_with(&mut broker, &["q/>"]));
    broker.publish("r/a", &event(2));
    broker.publish("orders", &event(3));
    assert_eq!(["q/a", "r/a"].map(|topic| set_of(&broker, topic)), [1, 0]);
    assert_eq!(next_events(&mut wide, 3), [1, 2, 3]);
    assert_eq!(
        [&mut narrow, &mut single, &mut returning].map(|it| next_events(it, 1)),
        [[1], [1], [2]]
    );
    assert_eq!(resume(&broker, ">", &cursor), Ok(all(1..=3)));
    assert_eq!(sorted(&broker.take("all", 4)), all(0..=3));

    broker.kill();
    broker.restart();
    assert_eq!(sorted(&broker.take("all", 4)), all(0..=3));
    assert!(!broker.launcher.data_dir().join("set-02").exists());
}

#[test]
fn a_change_that_would_move_a_topic_is_refused_and_changes_nothing() {
    let mut broker = with_tables(&["q/>"]).start();
    broker.publish("q/a", &event(1));
    broker.publish("ticks/a", &event(2));
    let manifest = broker.launcher.data_dir().join("manifest");
    let before = std::fs::read(&manifest).unwrap();
    for tables in [&[][..], &["q/a", "q/>"], &["q/>", "new", TICKS_IN_MEMORY]] {
        assert!(!reload_with(&mut broker, tables), "{tables:?}");
    }
    let log = broker.process.log();
    assert!(["q/a", "ticks/a", "a restart moves it"].iter().all(|it| log.contains(it)), "{log}");
    assert_eq!(std::fs::read(&manifest).unwrap(), before);
    broker.subscribe("all", ">", "BROADCAST");
    broker.publish("new", &event(3));
    assert_eq!(["q/a", "ticks/a", "new"].map(|topic| set_of(&broker, topic)), [1, 0, 0]);
}

/// Each new table races with the first publish to its topic, and with a new subscription. Whichever
/// wins, the topic must end up in one log, and every reader must get all of it.
#[test]
fn no_topic_and_no_subscription_slips_through_a_change() {
    let mut broker = with_tables(&[]).start();
    let mut feed = broker.feed(">");
    let mut tables = Vec::new();
    for round in 0..12u64 {
        let (topic, client) = (format!("t{round}"), format!("c{round}"));
        tables.push(topic.clone());
        let traffic = broker.traffic.clone();
        let is_taken = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(std::time::Duration::from_micros(500 * round * round));
                traffic.subscribe(&client, &format!("{topic}*"), "BROADCAST");
                (0..3).for_each(|n| _ = traffic.publish(&topic, &event(3 * round + n)));
            });
            reload_with(&mut broker, &Vec::from_iter(tables.iter().map(String::as_str)))
        });
        tables.pop_if(|_| !is_taken);
        assert_eq!(set_of(&broker, &topic) > 0, is_taken);
        assert_eq!(numbers(&broker.take(&client, 3)), all(3 * round..3 * round + 3));
        broker.unsubscribe(&client, &format!("{topic}*"));
    }
    assert_eq!(next_events(&mut feed, 36), all(0..36));
    write_tables(&broker.launcher, &Vec::from_iter(tables.iter().map(String::as_str)));
    broker.restart();
    assert!(!broker.process.log().contains("moving topics"));
}

#[test]
fn sync_changes_either_way_while_publishes_are_in_flight() {
    let mut broker = with_tables(&["q/>"]).start();
    broker.subscribe_with("reader", "q/a", "BROADCAST", json!({"maxInFlight": 100_000}));
    let (traffic, is_over) = (broker.traffic.clone(), AtomicBool::new(false));
    let published: usize = thread::scope(|scope| {
        let publish = || {
            let numbers = (0..500).take_while(|_| !is_over.load(Ordering::Relaxed));
            numbers.inspect(|number| _ = traffic.publish("q/a", &event(number))).count()
        };
        let publishers = [(); 3].map(|()| scope.spawn(publish));
        for sync in ["1s", "always", "1s", "always", "1s"] {
            assert!(reload_with(&mut broker, &[&format!("q/>\nsync = {sync:?}")]));
        }
        is_over.store(true, Ordering::Relaxed);
        publishers.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    let offsets =
        broker.take("reader", published).into_iter().map(|it| it["offset"].as_u64().unwrap());
    assert_eq!(all(offsets), all(1..=published as u64));
}
