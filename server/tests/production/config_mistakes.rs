//! Mistakes in the settings and in the access file that would otherwise leave the broker open.

use crate::access_file::*;

#[test]
fn a_misspelt_key_stops_the_start_and_a_misspelt_variable_warns() {
    let exit = plain().set("millrace.acces.file=access.toml").fail();
    assert_eq!(exit.code, Some(2));
    assert_contains(&exit.log, &["millrace.acces.file", "the nearest key is millrace.access.file"]);

    let variables = ["env", "MILLRACE_WAL_SNYC=1s", "MILLRACE_DESK_TOKEN=t", "MILLRACE_TOKEN=t"];
    let desk = "[[user]]\nname = 'desk'\ntoken = '${MILLRACE_DESK_TOKEN}'\n".to_owned();
    let log = with_access(plain(), &[desk]).under(&variables).start().stop().log;
    assert_contains(&log, &["MILLRACE_WAL_SNYC is unknown; the nearest is MILLRACE_WAL_SYNC"]);
    assert!(!log.contains("TOKEN"), "{log}");
}

#[test]
fn a_denial_that_would_deny_nothing_stops_the_start_and_fails_a_reload() {
    let tables =
        |topic| [user("al", ""), allow_all("al"), rule("deny", "al", topic, "publish", "")];
    let mut broker = start_with_access(&tables("hr/>"));
    for (topic, cause) in [("hr/#", "MQTT's wildcard #"), (" hr/>", "with a blank")] {
        let launcher = with_access(broker.launcher.clone(), &tables(topic));
        send_sighup(&mut broker, cause);
        try_publish(&login(&broker, "al"), "hr/pay", &event(1)).expect(403);
        assert_contains(&launcher.fail().log, &["access.toml:", cause]);
    }
}

#[test]
fn a_name_that_looks_like_a_mistake_can_be_written_with_a_backslash() {
    let cases = [
        (r"chat/\#", "chat/#"),
        (r"*/\+", "keys/+"),
        (r"padded\ ", "padded "),
        (r"\$SYS", "$SYS"),
        (r"a\,b\/", "a,b/"),
        ("C#/room 5/a+b", "C#/room 5/a+b"),
        (r"c:\temp", r"c:\temp"),
    ];
    let denials = cases.map(|(written, _)| rule("deny", "*", written, "publish", "")).concat();
    let broker = start_with_access(&[user("al", ""), allow_all("al"), with_jwt(), denials]);
    let al = login(&broker, "al");
    al.publish("chat/all", &event(1));
    for (written, topic) in cases {
        try_publish(&al, topic, &event(1)).expect(403);
        snapshot(
            &broker.with_token(&jwt(json!({"sub": "bo", "permissions": {"sub": [written]}}))),
            topic,
        );
    }
}

#[test]
fn a_token_with_a_mistake_is_refused_by_name() {
    let broker = start_with_access(&[with_jwt(), allow_all("*")]);
    for (claims, cause) in [
        (json!({"permissions": {"sub": ["fx/#"]}}), "permissions.sub has MQTT's"),
        (json!({"permissions": {"pub": ["fx "]}}), "permissions.pub begins or ends with a blank"),
        (json!({"permissions": {"deny": ["fx"]}}), "unknown field `deny`"),
        (json!({"sub": "al "}), "sub begins or ends with a blank"),
    ] {
        let token = jwt(with(json!({"sub": "al"}), claims));
        broker.with_token(&token).get("/snapshot?topic=fx").refused(401, "unauthorized", cause);
    }
}

#[test]
fn an_origin_with_its_schemes_own_port_is_the_one_that_browsers_send() {
    let broker =
        plain().set("millrace.cors.origins=https://a.example:443/, http://b.example:443").start();
    let status =
        |origin| broker.call("GET", "/snapshot?topic=fx", &[("origin", origin)], b"").status;
    assert_eq!(
        ["https://a.example", "http://b.example:443", "http://b.example"].map(status),
        [200, 200, 403]
    );
}
