//! Audit lines, and the statistics line.

use crate::access_file::*;

fn lines(text: &str, trail: &str) -> Vec<Value> {
    let all = text
        .lines()
        .filter(|line| line.starts_with('{'))
        .map(|line| line.parse::<Value>().unwrap());
    all.filter(|line| line["audit"] == trail).collect()
}

fn events(lines: &[Value]) -> Vec<&str> {
    let mut found = Vec::from_iter(lines.iter().map(|line| text(&line["event"])));
    found.sort_unstable();
    found
}

#[test]
fn access_is_audited_by_default_and_names_stay_text() {
    let tables = [
        user("al", "tenant = 'acme'"),
        rule("allow", "al", "fx*", "subscribe publish", ""),
        "[tenant.acme]\nsubscriptions = 1\n".into(),
    ];
    let mut broker = start_with_access(&tables);
    let (al, topic) = (login(&broker, "al"), r#"fx"},{"audit":"forged"#);
    al.subscribe("<b>", topic, "BROADCAST");
    al.publish("fx", &event(1));
    try_subscribe(&al, "c", "fx", "BROADCAST").expect(429);
    try_publish(&al, "rates", &event(1)).expect(403);
    al.feed("fx");
    broker.get("/feed?topic=fx&access_token=guess").expect(401);
    broker.admin.call("DELETE", "/admin/topics?topic=fx&tenant=acme", &[], b"").expect(200);

    let log = broker.stop().log;
    let access = lines(&log, "access");
    assert_eq!(
        events(&access),
        ["delete", "denied", "denied", "feed", "login", "quota", "subscribe"]
    );
    let subscribe = access.iter().find(|line| line["event"] == "subscribe").unwrap();
    assert_eq!(
        ["user", "tenant", "clientId", "topic"].map(|key| text(&subscribe[key])),
        ["al", "acme", "<b>", topic]
    );
    assert!(
        text(&subscribe["remote"]).starts_with("127.0.0.1:")
            && text(&subscribe["time"]).ends_with('Z')
    );
    assert!(lines(&log, "message").is_empty() && !log.contains("guess"));
}

#[test]
fn messages_caches_and_statistics_go_to_their_file() {
    let settings = [
        "Extension.Audit.Message=log4j",
        "millrace.audit.cache=on",
        "millrace.audit.stats=true",
        "millrace.audit.file=audit.jsonl",
        "Stats.LogInterval=5",
    ];
    let broker = settings.into_iter().fold(plain(), Launcher::set).start();
    broker.subscribe_broadcast("c", "fx", json!({}));
    let cursor = text(&broker.publish("fx", &tick(1, "EUR"))["cursor"]).to_owned();
    broker.take("c", 1);
    broker.try_publish("fx", &json!({})).expect(400);
    let _open =
        ["fx", "other"].map(|topic| broker.sse(&format!("/feed?topic={topic}&after={cursor}")));

    let file = broker.launcher.home().join("audit.jsonl");
    let total = |lines: &[Value], key: &str| {
        lines.iter().filter_map(|line| line[key].as_u64()).sum::<u64>()
    };
    let written = wait_for("the statistics have it all", || {
        std::fs::read_to_string(&file).ok().filter(|it| {
            it.ends_with('\n')
                && total(&lines(it, "stats"), "recoveries_failed") == 1
                && total(&lines(it, "cache"), "subjects") > 0
        })
    });
    let (messages, stats) = (lines(&written, "message"), lines(&written, "stats"));
    assert_eq!(events(&messages), ["deliver", "publish"]);
    assert_eq!(
        (&messages[0]["offset"], &messages[0]["events"][0]["subject"]),
        (&json!(1), &json!("EUR"))
    );
    assert_eq!(events(&lines(&written, "cache"))[..3], ["feed", "feed", "resync"]);
    for key in ["messages_in", "messages_out", "recoveries", "publishes_refused"] {
        assert_eq!(total(&stats, key), 1, "{key}");
    }
    assert!(
        stats.last().unwrap()["sse"] == 2
            && total(&stats, "bytes_out") > 0
            && lines(&written, "access").is_empty()
    );
    broker.await_log("INFO stats connections=");
}
