//! Authentication and access rules on EventMesh's other protocols.

use crate::helpers::*;

fn everyone() -> Vec<String> {
    vec![
        user("al", "password = 'pw'"),
        user("bo", ""),
        user("cy", "tenant = 'acme'"),
        allow_all("*"),
    ]
}

#[test]
fn only_its_owner_may_use_a_session_or_an_agent() {
    let broker = start_with_access(&everyone());
    let [al, bo, cy] = ["al", "bo", "cy"].map(|name| login(&broker, name));
    register_agent(&al, json!({"agentId": "a1"}));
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

/// The table in docs/agents.md, for the agents `a1` and `a2` and their client `al`.
fn least_rights() -> Vec<String> {
    let mut tables = vec![
        user("al", ""),
        rule("allow", "al", "agents", "publish", "subject = 'agent.a1'"),
        rule("allow", "al", "a2a/v1/agent/request/echo", "publish", ""),
    ];
    for (name, agent) in [("a1", "echo"), ("a2", "other-echo")] {
        tables.extend([
            user(name, ""),
            rule("allow", name, "replies", "publish", ""),
            rule("allow", name, "agents", "subscribe", &format!("subject = 'agent.{name}'")),
            rule("allow", name, "a2a/v1/gateway/>", "publish", ""),
            rule("allow", name, &format!("a2a/v1/agent/*/{agent}"), "subscribe", ""),
        ]);
    }
    tables
}

fn chunks(stream: Sse) -> Vec<Value> {
    stream.map(|event| event.json()["chunk"].clone()).collect()
}

#[test]
fn a_chunk_from_one_who_may_not_be_the_agent_is_refused() {
    let broker = start_with_access(&least_rights());
    let [al, a1, a2] = ["al", "a1", "a2"].map(|name| login(&broker, name));
    register_agent(&a1, json!({"agentId": "a1"}));
    let stream = start_turn(&al, &open_session(&al, "c"), json!({"prompt": "p"}));
    let prompt = Prompt::take(&a1, "a1");
    let (target, forged) = prompt.chunk(0, "forged", true);
    a2.call("POST", &target, &[], &forged).refused(403, "forbidden", "the session's agent");
    prompt.answer(&a1, 0, "own", true);
    assert_eq!(chunks(stream), ["own"]);
}

#[test]
fn with_every_right_another_user_still_cannot_prompt_answer_or_read_in_a_session() {
    let broker = start_with_access(&[everyone(), vec![user("a1", "")]].concat());
    let [al, bo, a1] = ["al", "bo", "a1"].map(|name| login(&broker, name));
    register_agent(&a1, json!({"agentId": "a1"}));
    let session = open_session(&al, "c");
    let forged = frame(1, 0, 0, &[("sid", &session), ("replyTo", "replies#client.c")], b"forged");
    post_frame(&bo, "agents", "agent.a1", &forged).refused(403, "forbidden", "/session/stream");
    bo.post(&lite_target("publish", "agents", "agent.a1"), event(1)).expect(403);

    let stream = start_turn(&al, &session, json!({"prompt": "p"}));
    let prompt = Prompt::take(&a1, "a1");
    let claim = [("sid", &*session), ("emowner", "a1")];
    post_frame(&bo, "replies", "client.c", &frame(2, 1, 0, &claim, b"forged")).expect(202);
    prompt.answer(&a1, 0, "own", true);
    assert_eq!(chunks(stream), ["own"]);
    broker.await_metric("millrace_chunks_ignored_total", 1);

    let published = format!("session.{session}");
    post_frame(&bo, "sessions", &published, &frame(2, 1, 0, &claim, b"forged")).expect(403);
    for route in ["poll", "poll-bytes"] {
        for (parent, lite) in [("replies", "client.c"), ("sessions", &published)] {
            bo.get(&lite_target(route, parent, lite)).refused(403, "forbidden", "/session/");
        }
    }
    bo.post(&lite_target("publish", "replies", "mine"), event(1)).expect(202);
    assert_eq!(poll_lite(&bo, "poll", ("replies", "mine"), 0), [event(1)]);
}

#[test]
fn the_unread_chunks_of_a_closed_session_stay_its_owners() {
    let broker = start_with_access(&[everyone(), vec![user("a1", "")]].concat());
    let [al, bo, a1] = ["al", "bo", "a1"].map(|name| login(&broker, name));
    register_agent(&a1, json!({"agentId": "a1"}));
    let session = encode(&open_session(&al, "c"));
    let last = json!({"chunk": "secret", "done": true});
    a1.post(&format!("/session/publish/{session}"), &last).expect(201);
    al.post(&format!("/session/close/{session}"), "").expect(200);
    let target = format!("/session/subscribe/{session}");
    assert_eq!(bo.sse(&target).event().json()["error"], "sessionId belongs to another user");
    assert_eq!(chunks(al.sse(&target)), ["secret"]);

    al.post("/session/publish/shared", &last).expect(201);
    assert_eq!(chunks(bo.sse("/session/subscribe/shared")), ["secret"]);
}

#[test]
fn what_was_stored_without_rules_has_no_owner_and_is_still_read() {
    let mut broker = plain().start();
    register_agent(&broker, json!({"agentId": "a1"}));
    let session = open_session(&broker, "c");
    let last = json!({"chunk": "old", "done": true});
    broker.post(&format!("/session/publish/{session}"), last).expect(201);
    broker.stop();
    let broker = with_access(broker.launcher.clone(), &everyone()).start();
    let al = login(&broker, "al");
    assert_eq!(chunks(al.sse(&format!("/session/subscribe/{session}"))), ["old"]);
    let stream = start_turn(&al, &session, json!({"prompt": "p"}));
    Prompt::take(&al, "a1").answer(&al, 0, "new", true);
    assert_eq!(chunks(stream), ["new"]);
}

#[test]
fn only_the_agent_of_a_task_reports_on_it_or_ends_it() {
    let broker = with_access(with_gateway(), &least_rights()).start();
    let [echo, other] = ["a1", "a2"].map(|name| login(&broker, name));
    echo.subscribe("echo", "a2a/v1/agent/request/echo", "LOAD_BALANCE");
    let al = gateway(&broker).with_token("al-token");
    let id = submit(&al, "ping");
    for kind in ["status", "response"] {
        let path = format!("a2a/v1/gateway/{kind}/gateway-1/{id}");
        let forged = with(event(1), json!({"subject": path, "data": "forged"}));
        for topic in [&*path, "a2a/v1/gateway/response/gateway-1/+"] {
            try_publish(&other, topic, &forged).refused(403, "forbidden", "the task's agent");
        }
    }
    // An id that names the other agent is not this task's.
    update_task(&other, "response", &id.replace("echo", "other-echo"), json!({"data": "forged"}));
    broker.await_metric("millrace_task_replies_ignored_total", 1);
    assert_eq!(task(&al, &id)["state"], "SUBMITTED");
    update_task(&echo, "response", &id, json!({"data": "pong"}));
    assert_eq!(ended_task(&al, &id)["output"], "pong");
}

#[test]
fn access_rules_treat_a_lite_topic_as_a_subject_of_its_parent() {
    let own = rule("allow", "al", "chat", "publish subscribe", "subject = 'al/>'");
    let broker =
        start_with_access(&[user("al", ""), user("cy", "tenant = 'acme'"), own, allow_all("cy")]);
    let (al, cy) = (login(&broker, "al"), login(&broker, "cy"));
    al.post(&lite_target("publish", "chat", "al/1"), event(1)).expect(202);
    al.post(&lite_target("publish", "chat", "bo/1"), event(1)).refused(403, "forbidden", "bo/1");
    al.get(&lite_target("poll", "chat", "bo/1")).refused(403, "forbidden", "bo/1");
    assert_eq!(poll_lite(&cy, "poll", ("chat", "al/1"), 0), [] as [Value; 0]);
    assert_eq!(poll_lite(&al, "poll", ("chat", "al/1"), 0), [event(1)]);
}

#[test]
fn a_task_belongs_to_its_submitter_and_the_gateways_token_is_a_user() {
    let launcher = with_access(with_gateway().set("eventmesh.a2a.token=gate"), &everyone());
    let broker = launcher.start();
    login(&broker, "bo").subscribe("echo", "a2a/v1/agent/request/echo", "LOAD_BALANCE");
    let [al, token] = ["al-token", "gate"].map(|token| gateway(&broker).with_token(token));
    let id = submit(&al, "ping");
    submit(&token, "ping");
    token.get(&format!("/a2a/tasks/{id}")).expect(404);
    token.call("DELETE", &format!("/a2a/tasks/{id}"), &[], b"").expect(404);
    assert_eq!(al.get("/a2a/tasks").json()["totalListed"], 1);
    broker.with_token("gate").get("/session/recommend").expect(401);

    update_task(&login(&broker, "cy"), "response", &id, json!({"data": "from another tenant"}));
    update_task(&login(&broker, "bo"), "response", &id, json!({"data": "pong"}));
    assert_eq!(ended_task(&al, &id)["output"], "pong");
}

#[test]
fn without_an_access_file_the_gateways_token_still_counts() {
    let broker = with_gateway().set("eventmesh.a2a.token=gate").start();
    assert_eq!(
        gateway(&broker).with_token("gatE").get("/a2a/health").expect(401).json()["error"],
        "unauthorized"
    );
    gateway(&broker).with_token("gate").get("/a2a/health").expect(200);
}

#[test]
fn a_1x_client_logs_in_with_its_own_headers() {
    let broker = start_with_access(&everyone());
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
fn a_webhook_belongs_to_its_user_and_pauses_with_their_rights() {
    let (mut broker, receiver) =
        (with_access(plain().set(LOOPBACK), &everyone()).start(), Receiver::with_response(200, ""));
    let (al, bo) = (login(&broker, "al"), login(&broker, "bo"));
    add_webhook(&al, "g", &receiver.url(), TOPIC).expect(200);
    add_webhook(&bo, "g", &receiver.url(), "other").refused(403, "forbidden", "another user");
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
    let broker = with_access(with_gateway(), &[user("al", ""), rules.concat()]).start();
    login(&broker, "al")
        .post("/eventmesh/publish", json!([{"topic": "own"}, {"topic": "zoo"}]))
        .expect(403);
    assert_eq!(offset(&login(&broker, "al").publish("own", &event(1))), 1);
    let post = |card: Value| {
        gateway(&broker).with_token("al-token").post("/a2a/cards/card/o/u/own", card).status
    };
    assert_eq!([post(json!({"name": "echo"})), post(json!({"name": "My own"}))], [403, 204]);
}
