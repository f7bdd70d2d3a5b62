//! The same gate, for the other protocols.

use crate::mesh::*;

fn everyone() -> Vec<String> {
    vec![
        user("al", "password = 'pw'"),
        user("bo", ""),
        user("cy", "tenant = 'acme'"),
        allow_all("*"),
    ]
}

#[test]
fn a_session_and_an_agent_are_their_owners_alone() {
    let broker = guarded(&everyone());
    let [al, bo, cy] = ["al", "bo", "cy"].map(|name| login(&broker, name));
    enlist(&al, json!({"agentId": "a1"}));
    for route in ["register", "ready", "heartbeat", "unregister"] {
        bo.post(&format!("/agent/{route}"), json!({"agentId": "a1"})).refused(
            403,
            "forbidden",
            "agentId",
        );
    }
    let session = encode(&open_session(&al, "c"));
    for route in ["stream", "close", "publish"] {
        bo.post(&format!("/session/{route}/{session}"), json!({"prompt": "p"})).refused(
            403,
            "forbidden",
            "sessionId",
        );
    }
    bo.get(&format!("/session/subscribe/{session}")).expect(403);
    cy.post(&format!("/session/close/{session}"), "").expect(404);
    cy.post("/session/open", json!({"clientId": "c"})).expect(429);
    al.post(&format!("/session/close/{session}"), "").expect(200);
}

#[test]
fn to_the_rules_a_lite_topic_is_a_subject_of_its_parent() {
    let own = rule("allow", "al", "chat", "publish subscribe", "subject = 'al/>'");
    let broker = guarded(&[user("al", ""), user("cy", "tenant = 'acme'"), own, allow_all("cy")]);
    let (al, cy) = (login(&broker, "al"), login(&broker, "cy"));
    al.post(&lite_target("publish", "chat", "al/1"), event(1)).expect(202);
    al.post(&lite_target("publish", "chat", "bo/1"), event(1)).refused(403, "forbidden", "bo/1");
    al.get(&lite_target("poll", "chat", "bo/1")).refused(403, "forbidden", "bo/1");
    assert_eq!(poll_lite(&cy, "poll", ("chat", "al/1"), 0), [] as [Value; 0]);
    assert_eq!(poll_lite(&al, "poll", ("chat", "al/1"), 0), [event(1)]);
}

#[test]
fn a_task_is_its_submitters_and_the_gateways_token_is_a_user() {
    let launcher = guard(with_gateway().set("eventmesh.a2a.token=gate"), &everyone());
    let broker = launcher.start();
    login(&broker, "bo").subscribe("echo", "a2a/v1/agent/request/echo", "LOAD_BALANCE");
    let [al, token] = ["al-token", "gate"].map(|token| gateway(&broker).bearing(token));
    let id = submit(&al, "ping");
    submit(&token, "ping");
    token.get(&format!("/a2a/tasks/{id}")).expect(404);
    token.call("DELETE", &format!("/a2a/tasks/{id}"), &[], b"").expect(404);
    assert_eq!(al.get("/a2a/tasks").json()["totalListed"], 1);
    broker.bearing("gate").get("/session/recommend").expect(401);

    say(&login(&broker, "cy"), "response", &id, json!({"data": "from another tenant"}));
    say(&login(&broker, "bo"), "response", &id, json!({"data": "pong"}));
    assert_eq!(ended_task(&al, &id)["output"], "pong");
}

#[test]
fn without_an_access_file_the_gateways_token_still_counts() {
    let broker = with_gateway().set("eventmesh.a2a.token=gate").start();
    assert_eq!(
        gateway(&broker).bearing("gatE").get("/a2a/health").expect(401).json()["error"],
        "unauthorized"
    );
    gateway(&broker).bearing("gate").get("/a2a/health").expect(200);
}

#[test]
fn a_1x_client_logs_in_with_its_own_headers() {
    let broker = guarded(&everyone());
    for (name, password, wanted) in
        [("al", "pw", 0), ("", "bo-token", 0), ("al", "pW", 22), ("al", "", 22)]
    {
        let headers = [("code", "104"), ("username", name), ("passwd", password)];
        assert_eq!(
            form(&broker, &headers, &[("topic", "t")])["retCode"],
            wanted,
            "{name}:{password}"
        );
    }
}

#[test]
fn a_webhook_is_its_users_and_pauses_with_their_rights() {
    let (mut broker, receiver) =
        (guard(plain().set(LOOPBACK), &everyone()).start(), Receiver::saying(200, ""));
    let (al, bo) = (login(&broker, "al"), login(&broker, "bo"));
    hook(&al, "g", &receiver.url(), TOPIC).expect(200);
    hook(&bo, "g", &receiver.url(), "other").refused(403, "forbidden", "another user");
    bo.post("/eventmesh/unsubscribe", json!({"consumerGroup": "g"})).expect(403);

    reload(&mut broker, &everyone()[1..]);
    broker.await_log("a webhook is paused");
    bo.publish(TOPIC, &event(1));
    assert!(receiver.try_next().is_none());
    reload(&mut broker, &everyone());
    assert_eq!(receiver.next().headers["ce-id"], "1");
}

#[test]
fn a_batch_with_one_forbidden_topic_stores_nothing_and_a_card_cannot_take_anothers_name() {
    let rules = ["own", "a2a/v1/agent/request/own"]
        .map(|topic| rule("allow", "al", topic, "publish subscribe", ""));
    let broker = guard(with_gateway(), &[user("al", ""), rules.concat()]).start();
    login(&broker, "al")
        .post("/eventmesh/publish", json!([{"topic": "own"}, {"topic": "zoo"}]))
        .expect(403);
    assert_eq!(offset(&login(&broker, "al").publish("own", &event(1))), 1);
    let post = |card: Value| {
        gateway(&broker).bearing("al-token").post("/a2a/cards/card/o/u/own", card).status
    };
    assert_eq!([post(json!({"name": "echo"})), post(json!({"name": "My own"}))], [403, 204]);
}
