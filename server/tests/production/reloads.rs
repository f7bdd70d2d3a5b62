//! Rights that change under open connections.

use crate::access_file::*;

fn reading(subjects: &str) -> Vec<String> {
    let rule = rule("allow", "*", "fx", "subscribe", &format!("subject = {subjects:?}"));
    vec![user("all", ""), user("al", ""), user("bo", ""), allow_all("all"), rule]
}

#[test]
fn a_feed_whose_rights_change_resyncs_and_one_that_loses_them_ends() {
    let mut broker = start_with_access(&reading("EUR"));
    let (all, al) = (login(&broker, "all"), login(&broker, "al"));
    let (mut feed, mut untouched) = (al.feed("fx"), all.feed("fx"));
    all.publish_batch("fx", [tick(1, "EUR"), tick(2, "GBP")]);
    assert_eq!(feed.event().json(), tick(1, "EUR"));

    reload(&mut broker, &reading("GBP"));
    assert_eq!(feed.values(2), [json!({"reason": "rights_changed"}), tick(2, "GBP")]);
    assert_eq!(feed.event().name.as_deref(), Some("live"));
    all.publish_batch("fx", [tick(3, "EUR"), tick(4, "GBP")]);
    assert_eq!(feed.event().json(), tick(4, "GBP"));

    let (mut bare, mut socket) = (al.socket("/feed?topic=fx"), al.socket("/ws"));
    socket.call(json!({"op": "feed", "id": 1, "topic": "fx"}));
    assert_eq!(socket.json()["op"], "live");
    reload(&mut broker, &reading("GBP")[..4]);
    assert_eq!((&feed.event().json()["code"], feed.next()), (&json!("forbidden"), None));
    assert_eq!(bare.closed().0, 4403);
    assert_eq!(socket.json()["code"], "forbidden");
    assert_eq!(numbers(&untouched.values(4)), [1, 2, 3, 4]);

    reload(&mut broker, &[user("all", "")]);
    assert_eq!(socket.closed().0, 4401);
}

#[test]
fn a_subscription_that_loses_its_rights_is_refused_and_keeps_its_backlog() {
    let mut broker = start_with_access(&reading("*"));
    let (all, al) = (login(&broker, "all"), login(&broker, "al"));
    al.subscribe("c", "fx", "BROADCAST");
    let mut stream = al.sse("/events/stream?clientId=c");
    reload(&mut broker, &reading("*")[..4]);
    assert_eq!(stream.event().json()["code"], "forbidden");
    all.publish_batch("fx", [tick(1, "EUR"), tick(2, "GBP")]);
    al.get("/events/poll?clientId=c").refused(403, "forbidden", "fx");

    reload(&mut broker, &reading("GBP"));
    assert_eq!(numbers(&al.take("c", 1)), [2]);
    al.assert_drained("c");
}

#[test]
fn a_group_takes_on_new_rights_only_when_all_its_members_have_them() {
    let mut broker = start_with_access(&reading("*"));
    let (all, al, bo) = (login(&broker, "all"), login(&broker, "al"), login(&broker, "bo"));
    al.subscribe("a", "fx", "LOAD_BALANCE");
    bo.subscribe("b", "fx", "LOAD_BALANCE");
    let deny = |user| rule("deny", user, "fx", "subscribe", "subject = 'GBP'");
    reload(&mut broker, &[reading("*").concat(), deny("al")]);
    al.get("/events/poll?clientId=a&timeoutMs=0").refused(403, "forbidden", "group");
    // Otherwise the refused member would hold its share of the events until its ack timeout.
    all.publish_batch("fx", [tick(1, "GBP"), tick(2, "GBP")]);
    assert_eq!(bo.ack(&bo.take("b", 2)), 2);

    reload(&mut broker, &[reading("*").concat(), deny("*")]);
    bo.assert_drained("b");
    al.assert_drained("a");
    all.publish_batch("fx", [tick(3, "GBP"), tick(4, "EUR"), tick(5, "EUR")]);
    assert_eq!(sorted(&[al.take("a", 1), bo.take("b", 1)].concat()), [4, 5]);
}

#[test]
fn a_broken_file_keeps_the_old_rules_and_says_why() {
    let mut broker = start_with_access(&reading("EUR"));
    std::fs::write(broker.launcher.home().join("access.toml"), user("al", "tennant = 'acme'"))
        .unwrap();
    send_sighup(&mut broker, "cannot reload");
    assert_contains(&broker.process.log(), &["access.toml:1", "tennant"]);
    login(&broker, "all").publish("fx", &event(1));
    assert_eq!(broker.metric("millrace_reloads_failed_total"), 1);
    broker.stop();
    let exit = broker.launcher.fail();
    assert!(exit.code == Some(2) && exit.log.contains("tennant"), "{exit:?}");
}

#[test]
fn a_token_that_expires_closes_its_connections_unless_it_was_swapped() {
    let broker = start_with_access(&[with_jwt()]);
    let token = |user: &str, seconds: f64, topic: &str| {
        jwt(json!({"sub": user, "exp": unix_seconds() + seconds, "permissions": {"all": [topic]}}))
    };
    let brief = broker.with_token(&token("al", 4.0, "fx"));
    let (mut sse, mut bare, mut socket) =
        (brief.feed("fx"), brief.socket("/feed?topic=fx"), brief.socket("/ws"));
    assert_eq!(socket.json()["op"], "expiring");
    let mut auth = |token: String| socket.call(json!({"op": "auth", "id": 1, "token": token}));
    assert_eq!(auth("wrong".into())["code"], "unauthorized");
    assert_eq!(auth(token("bo", 600.0, "fx"))["code"], "forbidden");
    assert_eq!(auth(token("al", 600.0, "rates"))["op"], "ok");

    assert_eq!(sse.event().json()["code"], "token_expired");
    assert_eq!(bare.closed().0, 4401);
    try_publish(&brief, "fx", &event(1)).refused(401, "token_expired", "");
    let mut publish =
        |topic| socket.call(json!({"op": "publish", "id": 2, "topic": topic, "event": event(1)}));
    assert_eq!(
        (&publish("rates")["op"], &publish("fx")["code"]),
        (&json!("ok"), &json!("forbidden"))
    );
}

#[test]
fn the_rust_client_is_held_to_the_rules_and_renews_its_token_before_it_expires() {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::time::{Duration, Instant};

    use millrace_client::{ConnectOptions, Data, Incoming, PollingClient, Template};

    let (broker, calls) = (start_with_access(&[with_jwt()]), AtomicU32::new(0));
    let refusal = PollingClient::connect(broker.url("").as_str()).err().unwrap();
    assert_eq!(refusal.code(), Some("unauthorized"));
    let token = move || {
        let seconds = if calls.fetch_add(1, Ordering::Relaxed) == 0 { 4.0 } else { 600.0 };
        jwt(json!({"sub": "al", "exp": unix_seconds() + seconds, "permissions": {"all": ["fx"]}}))
    };
    let options = ConnectOptions {
        token: Some(std::sync::Arc::new(token)),
        ..ConnectOptions::new(&broker.url(""))
    };
    let (mut client, template) =
        (PollingClient::connect(options).unwrap(), Template::new("/test", "test"));
    let (expired, mut outcomes) = (Instant::now() + Duration::from_secs(6), Vec::new());
    let mut topics = ["fx", "rates"].into_iter();
    while outcomes.len() < 2 {
        for topic in topics.by_ref().take(if Instant::now() > expired { 2 } else { 0 }) {
            client.publish(topic, template.event(Data::NONE)).unwrap();
        }
        client.wait(Duration::from_millis(50));
        client.poll(|_, incoming| match incoming {
            Incoming::Published(_, result) => {
                outcomes.push(result.err().map(|it| it.code().map(str::to_owned)))
            }
            other => panic!("{other:?}"),
        });
    }
    assert_eq!(outcomes, [None, Some(Some("forbidden".into()))]);
}
