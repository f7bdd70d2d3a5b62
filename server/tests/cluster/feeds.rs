//! A cursor from one instance resumes a feed on another.

use crate::harness::*;

/// The events before `live`, and that notice's cursor.
fn recover(broker: &Broker, query: &str) -> (Vec<Value>, String) {
    let (mut feed, mut events) = (broker.sse(&format!("/feed?{query}")), Vec::new());
    loop {
        let found = feed.event();
        match found.name.as_deref() {
            None => events.push(found.json()),
            Some("live") => return (events, found.id.unwrap()),
            Some(other) => panic!("{other}: {}", found.data),
        }
    }
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn every_cursor_of_a_topic_resumes_exactly_on_an_instance_that_never_had_it() {
    let cluster = Cluster::of(2, &[]);
    let mut feed = cluster[0].feed("fx");
    cluster[0].publish_batch("fx", (0..30).map(spread));
    let seen: Vec<_> = (0..30).map(|_| feed.event()).collect();
    for (index, last) in seen.iter().enumerate() {
        let rest: Vec<_> = seen[index + 1..].iter().map(SseEvent::json).collect();
        let (found, live) =
            recover(&cluster[1], &format!("topic=fx&after={}", last.id.as_ref().unwrap()));
        assert_eq!(sorted(&found), sorted(&rest), "after {index}");
        assert_eq!(recover(&cluster[0], &format!("topic=fx&after={live}")).0, Vec::<Value>::new());
    }
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_patterns_snapshot_cursor_resumes_on_another_instance() {
    let cluster = Cluster::of(2, &[]);
    cluster[0].publish_batch("fx/a", (0..7).map(spread));
    let snapshot = cluster[1].get("/snapshot?topic=fx/%3E").expect(200).json();
    assert_eq!(sorted(snapshot["events"].as_array().unwrap()), all(0..7));

    cluster[0].publish_batch("fx/a", (7..10).map(spread));
    cluster[0].publish_batch("fx/b", (10..20).map(spread));
    let (found, _) =
        recover(&cluster[0], &format!("topic=fx/%3E&after={}", text(&snapshot["cursor"])));
    assert_eq!(sorted(&found), all(7..20));
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_cursor_from_before_an_instances_mirror_gets_resync() {
    let cluster = Cluster::of(2, &["millrace.cache.expiry=1s"]);
    let cursor = cluster[0].sse("/feed?topic=fx").event().id.unwrap();
    cluster[0].publish("fx", &spread(0));
    // A mirror always begins at least 5 s back.
    std::thread::sleep(std::time::Duration::from_secs(6));
    let notice = cluster[1].sse(&format!("/feed?topic=fx&after={cursor}")).event();
    assert_eq!(
        (notice.name.as_deref(), notice.json()),
        (Some("resync"), json!({"reason": "retention"}))
    );
    // Only the first instance has all subjects.
    cluster[0].get("/snapshot?topic=fx").expect(200);
    cluster[1].get("/snapshot?topic=fx").refused(409, "snapshot_incomplete", "lookback");
}
