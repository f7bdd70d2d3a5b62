//! Paging through dead letters, Solace's name for `respectTtl`, and the built-in example.

use crate::helpers::*;

#[test]
fn next_after_pages_through_the_dead_letters() {
    let broker = plain().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    broker.fill(TOPIC, 11..=15);
    broker.reject(&broker.take("c", 5));
    broker.dead_letters(TOPIC, 5);
    assert_eq!(broker.replay("topic=orders&max=1"), (1, 0));
    let (mut after, mut pages) = (Some("0".to_owned()), Vec::new());
    while let Some(offset) = after.filter(|_| pages.len() < 5) {
        let reply =
            broker.admin.get(&format!("/admin/dlq/browse?topic=orders&max=3&after={offset}"));
        after = reply.header("next-after").map(String::from);
        pages.push(reply.expect(200).json());
    }
    assert_eq!(pages, [json!(["12", "13", "14"]), json!(["15"]), json!([])]);
}

#[test]
fn respect_message_ttl_is_the_default_of_respect_ttl_and_feeds_ignore_it() {
    let broker = plain().set("respect_message_ttl=false").start();
    broker.subscribe_broadcast("default", FX, json!({}));
    broker.subscribe_broadcast("strict", FX, json!({"respectTtl": true}));
    let stale = with(tick(1, "a"), json!({"time": "2020-01-01T00:00:00Z", "emttl": 1}));
    broker.publish_batch(FX, [stale, event(2)]);
    assert_eq!(numbers(&broker.consume("default", 2)), [1, 2]);
    assert_eq!(numbers(&broker.consume("strict", 1)), [2]);
    assert_eq!(broker.snapshot("topic=fx"), [1, 2]);
}

#[test]
fn the_price_board_is_served_only_when_asked_for() {
    let (off, on) = (broker!(), broker!("millrace.examples=true"));
    for (path, content_type) in [
        ("/examples/price-board/", "text/html"),
        ("/examples/price-board/board.js", "text/javascript"),
        ("/examples/price-board/board.css", "text/css"),
        ("/clients/js/millrace.js", "text/javascript"),
    ] {
        off.get(path).refused(404, "not_found", "millrace.examples");
        let reply = on.get(path).expect(200);
        assert!(reply.header("content-type").unwrap().starts_with(content_type), "{path}");
        assert!(!reply.text.is_empty(), "{path}");
        on.admin.get(path).expect(404);
    }
    let redirect = on.raw().request("GET", "/examples/price-board", "").reply().expect(302);
    assert_eq!(redirect.header("location"), Some("price-board/"));
    on.get("/examples/price-board/README.md").expect(404);
}
