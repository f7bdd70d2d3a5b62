//! The action `watch`, and denials that cover more than their own action.

use std::thread;

use crate::access_file::*;

/// The statuses of a snapshot and of a subscription.
fn reads(client: &Client, topic: &str) -> [u16; 2] {
    let snapshot = client.get(&format!("/snapshot?topic={topic}"));
    [snapshot.status, try_subscribe(client, topic, topic, "BROADCAST").status]
}

#[test]
fn a_watcher_has_feeds_and_snapshots_and_nothing_that_holds_or_answers_events() {
    let tables = [user("all", ""), user("screen", ""), allow_all("all"), with_jwt()];
    let broker = start_with_access(&[tables.concat(), rule("allow", "screen", "fx", "watch", "")]);
    let all = login(&broker, "all");
    let by_jwt = broker.with_token(&jwt(json!({"sub": "page", "permissions": {"watch": ["fx"]}})));
    for screen in [login(&broker, "screen"), by_jwt] {
        assert_eq!([reads(&screen, "fx"), reads(&screen, "rates")], [[200, 403], [403, 403]]);
        let (mut stream, mut bare) = (screen.feed("fx"), screen.socket("/feed?topic=fx"));
        let mut socket = screen.socket("/ws");
        let subscribe = json!({"op": "subscribe", "id": 1, "clientId": "c", "topic": "fx", "mode": "BROADCAST"});
        assert_eq!(socket.call(subscribe)["code"], "forbidden");
        assert_eq!(socket.call(json!({"op": "feed", "id": 2, "topic": "fx"}))["op"], "ok");
        screen.get("/events/lite/poll?topic=fx&lite=a&timeoutMs=0").expect(403);

        thread::scope(|scope| {
            let pending_request = scope.spawn(|| all.post("/events/request?topic=fx", event(1)));
            let request = stream.event().json();
            assert_eq!(bare.json(), request);
            let reply = |number| json!({"correlationId": request["emcorrelationid"], "event": event(number)});
            screen.post("/events/reply", reply(2)).expect(404);
            all.post("/events/reply", reply(3)).expect(200);
            assert_eq!(pending_request.join().unwrap().json()["id"], "3");
        });
    }
}

#[test]
fn a_denial_of_either_way_to_read_holds_for_both_unless_it_is_outranked() {
    let broker = start_with_access(&[
        user("al", ""),
        allow_all("al"),
        rule("allow", "al", ">", "watch", ""),
        rule("deny", "al", "unwatched", "watch", ""),
        rule("deny", "al", "unsubscribed*", "subscribe", ""),
        rule("allow", "al", "unsubscribed-but-watched", "watch", "priority = 1"),
        rule("deny", "al", "fx", "watch", "subject = 'RUB'"),
    ]);
    let al = login(&broker, "al");
    let topics = ["fx", "unwatched", "unsubscribed", "unsubscribed-but-watched"];
    assert_eq!(topics.map(|it| reads(&al, it)), [[200, 200], [403, 403], [403, 403], [200, 403]]);
    al.publish_batch("fx", [tick(1, "RUB"), tick(2, "EUR")]);
    assert_eq!((snapshot(&al, "fx"), numbers(&al.take("fx", 1))), (vec![2], vec![2]));
}

#[test]
fn a_feed_goes_on_when_subscribe_is_narrowed_to_watch() {
    let tables = |action| [user("al", ""), rule("allow", "al", "fx", action, "subject = 'EUR'")];
    let mut broker = start_with_access(&tables("publish subscribe"));
    let al = login(&broker, "al");
    al.subscribe("c", "fx", "BROADCAST");
    let (mut feed, mut stream) = (al.feed("fx"), al.sse("/events/stream?clientId=c"));
    reload(&mut broker, &tables("publish watch"));
    assert_eq!(stream.event().json()["code"], "forbidden");
    al.publish("fx", &tick(1, "EUR"));
    assert_eq!(feed.event().json(), tick(1, "EUR"));
}

#[test]
fn a_denied_publish_cannot_be_sent_as_a_request() {
    let broker = start_with_access(&[with_jwt(), rule("deny", "*", "orders", "publish", "")]);
    let al = broker.with_token(&jwt(json!({"sub": "al", "permissions": {"pub": [">"]}})));
    al.post("/events/request?topic=orders&timeoutMs=1", event(1)).refused(
        403,
        "forbidden",
        "orders",
    );
    al.post("/events/request?topic=quotes&timeoutMs=1", event(1)).expect(408);
}
