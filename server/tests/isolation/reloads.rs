//! SIGHUP applies the limits, the bandwidth caps and the policy file, or changes nothing.

use std::fs;
use std::time::{Duration, Instant};

use millrace_testkit::*;

use crate::policy_file::assert_has;

const SETTINGS: &str = "broker.properties";
const POLICY: &str = "policy.toml";
const QUOTES: &str = "[[topic]]\nmatch = 'quotes/>'\n";

fn start(settings: &str, policy: Option<&str>) -> Broker {
    let with_file = format!(r#"exec "$0" --config {SETTINGS} "$@""#);
    let launcher = launcher!().under(&["sh", "-c", &with_file]);
    fs::write(launcher.home().join(SETTINGS), settings).unwrap();
    let Some(policy) = policy else { return launcher.start() };
    fs::write(launcher.home().join(POLICY), policy).unwrap();
    launcher.set(format!("millrace.policy.file={POLICY}")).start()
}

/// Rewrites a file and sends SIGHUP. Returns what was logged, as an error if the reload failed.
fn reload(broker: &mut Broker, file: &str, text: &str) -> Result<String, String> {
    fs::write(broker.launcher.home().join(file), text).unwrap();
    let before = broker.process.log().len();
    broker.process.signal(Signal::HUP);
    wait_for("the reload ends", || match broker.process.log().split_off(before) {
        log if log.contains("INFO reloaded") => Some(Ok(log)),
        log => log.contains("cannot reload").then_some(Err(log)),
    })
}

fn policy_of(broker: &Broker, topic: &str) -> Value {
    broker.admin.get(&format!("/admin/topic?topic={topic}")).expect(200).json()["policy"].take()
}

fn bulky(number: u64, subject: &str) -> Value {
    with(tick(number, subject), json!({"data": "x".repeat(8000)}))
}

fn snapshot_len(broker: &Broker, topic: &str) -> usize {
    let snapshot = broker.get(&format!("/snapshot?topic={topic}&partial=true")).expect(200).json();
    snapshot["events"].as_array().unwrap().len()
}

#[test]
fn a_cap_slows_an_open_feed_and_lifting_it_ends_the_wait() {
    let mut broker = start("", None);
    let mut feed = broker.feed("fx");
    for key in ["millrace.bandwidth.client.max", "millrace.bandwidth.max"] {
        reload(&mut broker, SETTINGS, &format!("{key}=200000")).unwrap();
        let began = Instant::now();
        broker.publish_batch("fx", (1..=10).map(|number| bulky(number, "a")));
        assert_eq!(numbers(&feed.values(10)), all(1..=10));
        // A cap allows a burst of a tenth of a second.
        assert!(began.elapsed() >= Duration::from_millis(300), "{key}");
    }
    // Each byte takes a second, and the idle readers' turns put the feed's two minutes ahead.
    let _others = [(); 120].map(|()| broker.feed("other"));
    reload(&mut broker, SETTINGS, "millrace.bandwidth.max=1").unwrap();
    broker.publish("other", &event(1));
    broker.await_metric("millrace_feed_events_total", 140);
    broker.publish("fx", &bulky(11, "a"));
    broker.await_metric("millrace_feed_events_total", 141);
    reload(&mut broker, SETTINGS, "").unwrap();
    assert_eq!(numbers(&feed.values(1)), [11]);
}

#[test]
fn the_limits_on_connections_and_feeds_change_under_an_open_connection() {
    let mut broker = start("millrace.connections.max=1\nmillrace.connection.feeds.max=0", None);
    let (mut socket, feed) = (broker.socket("/ws"), json!({"op": "feed", "id": 1, "topic": "a"}));
    assert_eq!(socket.call(&feed)["code"], "limit_reached");
    broker.raw().reply().refused(503, "overloaded", "millrace.connections.max");
    reload(&mut broker, SETTINGS, "millrace.connections.max=9").unwrap();
    assert_eq!(socket.call(&feed)["op"], "ok");
    broker.publish("a", &event(1));
}

#[test]
fn the_limits_on_topics_subscriptions_and_memory_change() {
    let mut broker = start("millrace.topics.max=1\nmillrace.subscriptions.max=1", None);
    broker.subscribe("c", "a", "BROADCAST");
    broker.post("/events/publish?topic=b", event(1)).refused(429, "topic_limit", "topics.max");
    let subscribe = json!({"clientId": "d", "topic": "a", "mode": "BROADCAST"});
    broker.post("/events/subscribe", &subscribe).refused(429, "limit_reached", "subscriptions.max");
    reload(&mut broker, SETTINGS, "millrace.memory.max=128MiB").unwrap();
    broker.publish("b", &event(1));
    broker.post("/events/subscribe", &subscribe).expect(200);
    assert_eq!(broker.metric("millrace_memory_max_bytes"), 128 << 20);
    assert_eq!(broker.metric("millrace_resource_limit{resource=\"memory\"}"), 80 << 20);
}

#[test]
fn a_setting_that_needs_a_restart_is_named_until_then() {
    let mut broker = start("", None);
    for _ in 0..2 {
        let log = reload(&mut broker, SETTINGS, "millrace.message.size.max=1KiB").unwrap();
        assert_has(
            &log,
            &["WARN millrace.message.size.max has changed, but takes effect only at a restart"],
        );
    }
    broker.publish("t", &bulky(1, "a"));
}

#[test]
fn a_policy_changes_for_the_topics_that_exist() {
    let mut broker = start("", Some(QUOTES));
    broker.publish("quotes/fx", &event(1));
    broker.publish("other", &event(1));
    let log =
        reload(&mut broker, POLICY, &format!("{QUOTES}dedup_window = '1h'\nsync = '1s'")).unwrap();
    assert_has(&log, &["sync of the table for \"quotes/>\" goes from always to 1s"]);
    let is_repeat =
        |topic| [(); 2].map(|()| broker.publish(topic, &event(2)))[1]["duplicate"] == true;
    assert_eq!(["quotes/fx", "other"].map(is_repeat), [true, false]);

    reload(&mut broker, SETTINGS, "millrace.wal.retention.age=1d").unwrap();
    let shown = ["quotes/fx", "other"].map(|topic| policy_of(&broker, topic));
    let shown = shown.map(|policy| json!([policy["sync"], policy["retention_age"]]));
    assert_eq!(shown, [json!(["1s", "1d"]), json!(["always", "1d"])]);
}

#[test]
fn a_mistake_in_either_file_leaves_both_as_they_were() {
    let mut broker = start("", Some(QUOTES));
    broker.publish("quotes/fx", &event(1));
    let before = policy_of(&broker, "quotes/fx");
    fs::write(broker.launcher.home().join(SETTINGS), "millrace.topics.max=1").unwrap();
    let log = reload(&mut broker, POLICY, &format!("{QUOTES}histroy = 1")).unwrap_err();
    assert_has(&log, &["policy.toml:3", "the nearest key is history"]);
    broker.publish("second", &event(1));

    fs::write(broker.launcher.home().join(POLICY), format!("{QUOTES}history = 1")).unwrap();
    let log = reload(&mut broker, SETTINGS, "millrace.topics.max=many").unwrap_err();
    assert_has(&log, &["broker.properties:1"]);
    assert_eq!(policy_of(&broker, "quotes/fx"), before);
    assert_eq!(broker.metric("millrace_reloads_failed_total"), 2);
}

#[test]
fn removing_a_key_never_lowers_what_is_kept_but_writing_a_lower_value_does() {
    let file = |line: &str| format!("{QUOTES}{line}");
    for (key, high, low) in
        [("retention_age", "30d", "7d"), ("sync", "always", "1s"), ("dedup_window", "1h", "0")]
    {
        let mut broker = start("millrace.wal.sync=1s", Some(&file(&format!("{key} = '{high}'"))));
        broker.publish("quotes/fx", &event(1));
        let log = reload(&mut broker, POLICY, QUOTES).unwrap_err();
        assert_has(&log, &[&format!("without {key}"), &format!("from {high} to {low}")]);
        assert_eq!(policy_of(&broker, "quotes/fx")[key], high);
        reload(&mut broker, POLICY, &file(&format!("{key} = '{low}'"))).unwrap();
        reload(&mut broker, POLICY, QUOTES).unwrap();
        assert_eq!(policy_of(&broker, "quotes/fx")[key], low);
    }
    let mut broker = start("millrace.wal.retention.age=30d", None);
    let log = reload(&mut broker, SETTINGS, "").unwrap_err();
    assert_has(&log, &["without millrace.wal.retention.age, the broker would go from 30d to 7d"]);
}

#[test]
fn a_table_with_topics_is_not_lost_to_a_typo_or_an_empty_file() {
    let table = format!("{QUOTES}retention_age = '30d'");
    let mut broker = start("", Some(&table));
    broker.publish("quotes/fx", &event(1));
    for file in [&table.replace("quotes", "qoutes"), ""] {
        assert_has(&reload(&mut broker, POLICY, file).unwrap_err(), &["quotes/"]);
        assert_eq!(policy_of(&broker, "quotes/fx")["retention_age"], "30d");
    }
}

#[test]
fn a_lower_retention_takes_snapshots_only_if_their_size_is_written() {
    let mut broker = start("", Some(QUOTES));
    broker.publish_batch("quotes/fx", (1..=40).map(|number| bulky(number, &number.to_string())));
    assert_eq!(snapshot_len(&broker, "quotes/fx"), 40);
    let lower = format!("{QUOTES}retention_size = '1MB'\n");
    assert_has(
        &reload(&mut broker, POLICY, &lower).unwrap_err(),
        &["of snapshots", "give it a snapshot size"],
    );
    assert_eq!(snapshot_len(&broker, "quotes/fx"), 40);
    reload(&mut broker, POLICY, &format!("{lower}snapshot_size = '100kB'")).unwrap();
    eventually("the snapshot shrinks", || snapshot_len(&broker, "quotes/fx") <= 12);
}

#[test]
fn a_new_table_may_take_only_memory_that_the_others_do_not_use() {
    let in_memory = |name| format!("[[topic]]\nmatch = '{name}'\nstorage = 'memory'\n");
    let mut broker = start("millrace.memory.max=16MiB", Some(&in_memory("a")));
    reload(&mut broker, POLICY, &["a", "b"].map(in_memory).concat()).unwrap();
    for batch in 0..4 {
        broker.publish_batch("a", (0..100).map(|number| bulky(batch * 100 + number, "s")));
    }
    eventually("the log is counted", || broker.metric("millrace_log_bytes") > 3_000_000);
    let three = ["a", "b", "c"].map(in_memory).concat();
    assert_has(
        &reload(&mut broker, POLICY, &three).unwrap_err(),
        &["of events", "raise millrace.memory.max"],
    );
    reload(&mut broker, SETTINGS, "millrace.memory.max=32MiB").unwrap();
    broker.publish("c", &event(1));
    assert_eq!(policy_of(&broker, "c")["storage"], "memory");
}
