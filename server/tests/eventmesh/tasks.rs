//! The A2A gateway.

use std::thread;

use crate::helpers::*;

const CARD: &str = "/a2a/cards/card/acme/desk/echo";

fn with_agent(launcher: Launcher) -> Broker {
    let broker = launcher.start();
    broker.subscribe("echo", "a2a/v1/agent/request/echo", "LOAD_BALANCE");
    broker
}

fn rpc(broker: &Broker, body: impl ToString) -> Value {
    gateway(broker).post("/a2a/agents/echo", body).expect(200).json()
}

#[test]
fn a_task_goes_to_its_agent_and_its_stream_follows_it_to_the_end() {
    let broker = with_agent(with_gateway());
    let body = json!({"targetAgent": "echo", "message": "a \"ping\"", "parentTaskId": "p", "contextId": "c"});
    let id = gateway(&broker).post("/a2a/tasks", body).expect(202).json()["taskId"].clone();
    let (request, id) = (&broker.take("echo", 1)[0]["event"], text(&id));
    let source =
        format!("gateway/{}", text(&gateway(&broker).get("/a2a/health").json()["gatewayId"]));
    for (name, value) in [
        ("id", id),
        ("source", &source),
        ("data", "a \"ping\""),
        ("collaborationid", "p"),
        ("a2acontextid", "c"),
    ] {
        assert_eq!(request[name], value);
    }

    let mut stream = gateway(&broker).sse(&format!("/a2a/tasks/{id}/stream?x=1"));
    assert_eq!(stream.event().json()["state"], "SUBMITTED");
    update_task(&broker, "status", id, json!({"data": "40%"}));
    assert_eq!(stream.event().json(), json!({"taskId": id, "state": "working", "data": "40%"}));
    assert_eq!(
        gateway(&broker).get(&format!("/a2a/tasks/{id}/wait?timeout=1")).expect(202).json()["state"],
        "WORKING"
    );
    update_task(&broker, "response", id, json!({"data": {"pong": 1}}));
    assert_eq!(
        stream.event().json(),
        json!({"taskId": id, "state": "completed", "data": r#"{"pong":1}"#})
    );
    assert_eq!(stream.next(), None);

    let done = task(gateway(&broker), id);
    assert_eq!(
        [&done["output"], &done["result"], &done["parentTaskId"]],
        [r#"{"pong":1}"#, r#"{"pong":1}"#, "p"]
    );
    let names = gateway(&broker).sse(&format!("/a2a/tasks/{id}/stream")).map(|event| event.name);
    assert_eq!(Vec::from_iter(names), [None, Some("end".into())]);
    let listed =
        |query| gateway(&broker).get(&format!("/a2a/tasks?{query}")).json()["totalListed"].clone();
    assert_eq!([listed("state=completed"), listed("state=WORKING"), listed("offset=1")], [1, 0, 0]);
}

#[test]
fn both_forms_of_a_sync_task_wait_for_the_response() {
    let broker = with_agent(with_gateway());
    for (target, sync, kind, state, member) in [
        ("/a2a/tasks", true, "response", "COMPLETED", "data"),
        ("/a2a/tasks?mode=sync", false, "response", "COMPLETED", "data"),
        ("/a2a/tasks", true, "failure", "FAILED", "errorMessage"),
    ] {
        thread::scope(|scope| {
            let body = json!({"targetAgent": "echo", "message": "ping", "sync": sync});
            let answer = scope.spawn(|| gateway(&broker).post(target, body).expect(200).json());
            let id = broker.take("echo", 1)[0]["event"]["id"].clone();
            update_task(
                &broker,
                "response",
                text(&id),
                json!({"type": format!("org.apache.eventmesh.a2a.task.{kind}"), "data": "pöng"}),
            );
            let answer = answer.join().unwrap();
            assert_eq!(
                [&answer["taskId"], &answer["state"], &answer[member]],
                [text(&id), state, "pöng"]
            );
        });
    }
}

#[test]
fn a_cancel_is_final_and_the_agent_is_notified() {
    let broker = with_agent(with_gateway());
    let (mut notices, id) =
        (broker.feed("a2a/v1/agent/cancel/echo"), submit(gateway(&broker), "ping"));
    let cancel = || gateway(&broker).call("DELETE", &format!("/a2a/tasks/{id}"), &[], b"");
    assert_eq!(cancel().expect(200).json(), json!({"taskId": id, "state": "CANCELLED"}));
    assert_eq!(notices.event().json()["id"], id);
    update_task(&broker, "response", &id, json!({"data": "late"}));
    broker.await_metric("millrace_task_replies_ignored_total", 1);
    assert_eq!(task(gateway(&broker), &id)["state"], "CANCELLED");
    assert_eq!(cancel().expect(404).json()["error"], "not_cancellable");
}

#[test]
fn tasks_and_accepted_responses_survive_a_kill_and_open_ones_go_on() {
    let mut broker = with_agent(with_gateway());
    let [answered, later, forgotten] =
        ["1", "2", "3"].map(|message| submit(gateway(&broker), message));
    update_task(&broker, "response", &answered, json!({"data": "just in time"}));
    broker.kill();
    broker.restart();
    assert_eq!(ended_task(gateway(&broker), &answered)["output"], "just in time");
    update_task(&broker, "response", &later, json!({"data": "after it"}));
    assert_eq!(ended_task(gateway(&broker), &later)["output"], "after it");

    broker.kill();
    let broker = broker.launcher.clone().set("millrace.a2a.task.timeout=100ms").start();
    assert_eq!(ended_task(gateway(&broker), &forgotten)["state"], "FAILED");
    assert_eq!(task(gateway(&broker), &later)["state"], "COMPLETED");
}

#[test]
fn a_card_makes_an_agent_known_until_it_lapses() {
    let broker = with_gateway().set("millrace.agent.liveness=1s").start();
    let gateway = gateway(&broker);
    let try_submit = || gateway.post("/a2a/tasks", json!({"targetAgent": "echo", "message": "m"}));
    let beat = || {
        gateway
            .post("/a2a/heartbeat", json!({"orgId": "acme", "unitId": "desk", "agentId": "echo"}))
            .json()
    };
    assert_eq!(
        (try_submit().expect(400).json()["error"].clone(), beat()["ok"].clone()),
        (json!("bad_request"), json!(false))
    );
    gateway.post(CARD, "[]").expect(400);
    let card = json!({"name": "Echo", "version": "2", "skills": [{"id": "s"}]});
    assert_eq!(gateway.post(CARD, &card).expect(204).header("content-length"), None);
    assert_eq!(gateway.get(CARD).json(), card);
    assert_eq!(gateway.get("/a2a/agents").json()[0]["id"], "echo");
    let public = gateway.get("/a2a/agents/echo/.well-known/agent-card.json").json();
    assert_eq!(public["supportedInterfaces"][0]["url"], gateway.url("/a2a/agents/echo"));
    try_submit().expect(202);

    eventually("the card lapses", || gateway.get(CARD).status == 404);
    try_submit().expect(400);
    assert_eq!(beat(), json!({"ok": true}));
    gateway.call("DELETE", CARD, &[], b"").expect(204);
    assert_eq!(gateway.get("/a2a/cards/list").json(), json!([]));
}

#[test]
fn bad_input_gets_the_error_of_its_protocol() {
    let broker = with_agent(with_gateway());
    for (body, status) in
        [("{".into(), 400), (r#"{"message":"m"}"#.into(), 400), ("x".repeat(70_000), 413)]
    {
        let error = gateway(&broker).post("/a2a/tasks", body as String).expect(status).json();
        assert!(error["error"].is_string() && error["message"].is_string(), "{error}");
    }
    assert_eq!(gateway(&broker).get("/nothing").expect(404).json()["error"], "not_found");

    let call = |method: &str, params: Value| {
        json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).to_string()
    };
    for (body, code, id) in [
        ("{".into(), -32700, json!(null)),
        ("[]".into(), -32600, json!(null)),
        (r#"{"id":"a","method":"GetTask"}"#.into(), -32600, json!("a")),
        (call("message/send", json!({})), -32601, json!(7)),
        (call("GetTask", json!([])), -32602, json!(7)),
        (call("SendMessage", json!({"message": {"parts": 1}})), -32602, json!(7)),
        (call("SendMessage", json!({"message": {"parts": [{"url": "u"}]}})), -32005, json!(7)),
        (call("CancelTask", json!({"id": "t"})), -32001, json!(7)),
        (call("CreateTaskPushNotificationConfig", json!({})), -32003, json!(7)),
    ] {
        let answer = rpc(&broker, &body);
        assert_eq!((&answer["error"]["code"], &answer["id"]), (&json!(code), &id), "{body}");
    }
}

#[test]
fn the_public_protocol_lists_tasks_a_page_at_a_time() {
    let broker = with_agent(with_gateway());
    let mut unseen = Vec::from_iter((0..5).map(|_| submit(gateway(&broker), "m")));
    let mut token = json!("");
    for size in [2, 2, 1] {
        let params = json!({"pageSize": 2, "pageToken": token});
        let page = &rpc(
            &broker,
            json!({"jsonrpc": "2.0", "id": "1", "method": "ListTasks", "params": params}),
        )["result"];
        let tasks = page["tasks"].as_array().unwrap();
        assert_eq!((tasks.len(), &page["totalSize"]), (size, &json!(5)));
        unseen.retain(|id| !ids(tasks).contains(&&**id));
        token = page["nextPageToken"].clone();
    }
    assert_eq!((unseen, token), (vec![], json!("")));
}
