//! Agents, sessions and their streams.

use std::thread;

use crate::helpers::*;

fn with_agent(launcher: Launcher) -> (Broker, String) {
    let broker = launcher.start();
    register_agent(&broker, json!({"agentId": "a1"}));
    let session = open_session(&broker, "c1");
    (broker, session)
}

fn texts(stream: Sse) -> Vec<String> {
    stream.map(|event| text(&event.json()["chunk"]).into()).collect()
}

#[test]
fn a_turn_carries_the_prompt_out_and_the_chunks_back() {
    let (broker, session) = with_agent(plain());
    assert!(session.starts_with("a1:") && session.len() == 35, "{session}");
    let mut stream = start_turn(&broker, &session, json!({"prompt": "héllo", "model": "m"}));
    let prompt = Prompt::take(&broker, "a1");
    assert_eq!(
        [&prompt.0[""], &prompt.0["sid"], &prompt.0["model"], &prompt.0["replyTo"]],
        ["héllo", &session, "m", "replies#client.c1"]
    );
    let attributes =
        [("sid", &*session), ("etype", "tool"), ("meta", "{\n\"n\": 1.10}"), ("err", "boom")];
    prompt.answer(&broker, 0, "a\nb", false);
    post_frame(&broker, "replies", "client.c1", &frame(2, 7, 1, &attributes, b"")).expect(202);
    let rest = [
        r#"0,"chunk":"a\nb","done":false,"error":null,"eventType":null,"meta":null"#,
        r#"1,"chunk":"","done":true,"error":"boom","eventType":"tool","meta":{"n":1.10}"#,
    ];
    for rest in rest {
        assert_eq!(stream.event().data, format!(r#"{{"sessionId":"{session}","seq":{rest}}}"#));
    }
    assert_eq!(stream.next(), None);

    let close = format!("/session/close/{}", encode(&session));
    broker.post(&close, "").expect(200);
    broker.post(&close, "").refused(404, "unknown_session", "");
}

#[test]
fn ten_thousand_chunks_arrive_whole_and_in_order_at_a_client_that_reads_late() {
    let (broker, session) = with_agent(plain());
    let stream = start_turn(&broker, &session, json!({"prompt": "go"}));
    let (prompt, mut raw) = (Prompt::take(&broker, "a1"), broker.raw());
    let wanted = Vec::from_iter((0..10_000).map(|seq| format!("{seq:0500}")));
    for first in (0..10_000).step_by(250) {
        for seq in first..first + 250 {
            let (target, body) = prompt.chunk(seq, &wanted[seq as usize], seq == 9999);
            raw.send(
                [
                    format!(
                        "POST {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n",
                        body.len()
                    )
                    .into_bytes(),
                    body,
                ]
                .concat(),
            );
        }
        (0..250).for_each(|_| _ = raw.reply().expect(202));
    }
    assert!(texts(stream) == wanted);
}

#[test]
fn late_chunks_and_those_of_another_session_stay_out_of_a_turn() {
    let (broker, session) = with_agent(plain());
    let mut timed_out = start_turn(&broker, &session, json!({"prompt": "1", "timeoutMs": 1}));
    let late = Prompt::take(&broker, "a1");
    let last = timed_out.event().json();
    assert_eq!(
        [&last["seq"], &last["done"], &last["error"]],
        [&json!(-1), &json!(true), &json!("timeout")]
    );

    let abandoned = start_turn(&broker, &session, json!({"prompt": "2"}));
    let unread = Prompt::take(&broker, "a1");
    let target = format!("/session/stream/{}", encode(&session));
    broker.post(&target, json!({"prompt": "x"})).refused(409, "conflict", "turn");
    drop(abandoned);
    broker.await_metric("millrace_turns_unfinished_total", 2);

    let stream = start_turn(&broker, &session, json!({"prompt": "3"}));
    let current = Prompt::take(&broker, "a1");
    let other = start_turn(&broker, &open_session(&broker, "c1"), json!({"prompt": "4"}));
    let others = Prompt::take(&broker, "a1");
    for (prompt, text) in [(late, "late"), (unread, "unheard"), (others, "other"), (current, "own")]
    {
        prompt.answer(&broker, 0, text, true);
    }
    assert_eq!([texts(stream), texts(other)], [["own"], ["other"]]);
}

#[test]
fn an_agent_is_chosen_by_readiness_model_load_and_the_earlier_agent() {
    let broker = plain().start();
    let open = |client: &str, model: &str| {
        broker.post("/session/open", json!({"clientId": client, "model": model}))
    };
    let agent_of = |client, model| open(client, model).expect(200).json()["agentId"].clone();
    broker.post("/agent/ready", json!({"agentId": "small"})).expect(404);
    broker.post("/agent/register", json!({"agentId": "pending"})).expect(200);
    open("c", "").refused(429, "no_agent", "");
    register_agent(&broker, json!({"agentId": "small", "capabilities": ["m1"], "capacity": 2}));
    register_agent(&broker, json!({"agentId": "busy", "capabilities": ["m1", "m2"]}));
    broker.post("/agent/heartbeat", json!({"agentId": "busy", "activeSessions": 50})).expect(200);
    open("c", "m3").expect(429);
    assert_eq!([agent_of("c", "m2"), agent_of("c", "m1")], ["busy", "busy"]);
    assert_eq!(
        [agent_of("d", "m1"), agent_of("e", ""), agent_of("f", "m1")],
        ["small", "small", "busy"]
    );
    broker.post("/agent/unregister", json!({"agentId": "busy"})).expect(200);
    open("c", "m1").expect(429);
    broker.post("/session/open", "{").refused(400, "invalid_json", "");
    broker.post("/agent/register", "").refused(400, "invalid_parameter", "agentId");
    assert_eq!(broker.get("/session/recommend").json(), json!({"instanceUrl": ""}));
}

#[test]
fn a_silent_agent_gets_no_sessions_and_an_idle_session_expires() {
    let (broker, session) = with_agent(
        plain().set("millrace.agent.liveness=2s").set("millrace.session.idle.expiry=200ms"),
    );
    broker.await_metric("millrace_sessions_expired_total", 1);
    broker
        .post(&format!("/session/stream/{}", encode(&session)), json!({"prompt": "p"}))
        .expect(404);
    eventually("the agent is not live", || {
        broker.post("/session/open", json!({"clientId": "c1"})).status == 429
    });
    broker.post("/agent/heartbeat", json!({"agentId": "a1"})).expect(200);
    open_session(&broker, "c1");
}

#[test]
fn a_session_outlives_the_broker() {
    let (mut broker, session) = with_agent(plain());
    broker.kill();
    broker.restart();
    let stream = start_turn(&broker, &session, json!({"prompt": "p"}));
    Prompt::take(&broker, "a1").answer(&broker, 0, "again", true);
    assert_eq!(texts(stream), ["again"]);
}

#[test]
fn published_chunks_reach_one_subscriber_from_the_start_of_the_answer() {
    let broker = plain().start();
    let publish = |chunk: Value| broker.post("/session/publish/s%3A1", chunk).expect(201);
    publish(json!({"seq": 0, "chunk": "a", "sessionId": "other"}));
    let mut first = broker.sse("/session/subscribe/s:1");
    assert_eq!(first.event().json()["sessionId"], "s:1");
    broker.get("/session/subscribe/s:1").refused(409, "conflict", "subscriber");
    drop(first);
    thread::sleep(SHORT_WAIT);
    let second = broker.sse("/session/subscribe/s:1");
    publish(json!({"seq": 1, "chunk": "b", "done": true}));
    publish(json!({"chunk": "next", "done": true}));
    assert_eq!(texts(second), ["a", "b"]);
    assert_eq!(texts(broker.sse("/session/subscribe/s:1")), ["next"]);
}

#[test]
fn a_subscriber_that_leaves_at_the_last_chunk_does_not_get_it_again() {
    let broker = plain().start();
    for round in 0..30 {
        broker.post("/session/publish/s", json!({"seq": round, "done": true})).expect(201);
        assert_eq!(broker.sse("/session/subscribe/s").event().json()["seq"], round);
    }
}

#[test]
fn a_close_wins_over_a_concurrent_turn_and_ends_it() {
    let (broker, _) = with_agent(plain());
    for _ in 0..5 {
        let (session, mut turn) = (open_session(&broker, "c1"), broker.raw());
        turn.request("POST", &format!("/session/stream/{session}"), r#"{"prompt":"p"}"#);
        broker.post(&format!("/session/close/{session}"), "").expect(200);
        broker.post(&format!("/session/close/{session}"), "").expect(404);
    }
    let session = open_session(&broker, "c1");
    let mut stream = start_turn(&broker, &session, json!({"prompt": "p"}));
    broker.post(&format!("/session/close/{session}"), "").expect(200);
    assert_contains(text(&stream.event().json()["error"]), &["closed"]);
}

#[test]
fn a_stop_ends_a_turn_with_a_last_chunk() {
    let (mut broker, session) = with_agent(plain());
    let mut stream = start_turn(&broker, &session, json!({"prompt": "p"}));
    broker.stop();
    assert_eq!(stream.event().json()["error"], "the broker is stopping");
}
