//! EventMesh's other protocols, each step on another instance.

use crate::harness::*;

const LOOPBACK: &str = "millrace.webhook.allow=127.0.0.1";

fn leader_of(cluster: &Cluster) -> usize {
    wait_for("a leader", || status(&cluster[0])["leader"].as_str()?[1..].parse().ok())
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn connectors_and_webhooks_are_shared_and_outlive_the_leader() {
    let mut cluster = Cluster::of(3, &[LOOPBACK, "millrace.connector.worker.liveness=1h"]);
    let (leader, worker, hook) =
        (leader_of(&cluster), Receiver::with_response(200, ""), Receiver::with_response(200, ""));
    cluster[leader + 1].admin.post("/admin/connectors", json!({"id": "c1"})).expect(200);
    cluster[leader + 2]
        .admin
        .post("/admin/connector-workers/register", json!({"id": "w", "address": worker.address}))
        .expect(200);
    cluster[leader]
        .admin
        .post("/connector/offset", json!({"connectorId": "c1", "offset": "42"}))
        .expect(200);
    cluster[leader + 1]
        .post(
            "/eventmesh/subscribe",
            json!({"consumerGroup": "g", "url": hook.url(), "topics": ["fx"]}),
        )
        .expect(200);
    cluster[leader + 2].publish("fx", &spread(1));
    assert_eq!(
        (worker.next().json()["id"].clone(), hook.next().headers["ce-id"].clone()),
        (json!("c1"), "1".into())
    );
    assert!(worker.try_next().is_none() && hook.try_next().is_none(), "only the leader calls");

    cluster.instances[leader].broker.kill();
    assert_eq!(
        cluster[leader + 1].admin.get("/connector/offset?connectorId=c1").json()["offset"],
        "42"
    );
    assert_eq!(cluster[leader + 2].admin.get("/admin/connectors").json()[0]["owner"], "w");
    cluster[leader + 2].admin.call("DELETE", "/admin/connectors?id=c1", &[], b"").expect(200);
    cluster[leader + 2].publish("fx", &spread(2));
    eventually("the connector is stopped", || worker.next().target == "/control/stop");
    eventually("the webhook goes on", || hook.next().headers["ce-id"] == "2");
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_task_in_the_meta_store_is_visible_on_every_instance() {
    let settings =
        ["eventmesh.a2a.enabled=true", "eventmesh.a2a.port=0", "eventmesh.a2a.taskstore=meta"];
    let mut cluster = Cluster::of(3, &settings);
    let gateways = [0, 1, 2].map(|number| cluster[number].gateway.clone().unwrap());
    cluster[1].subscribe("echo", "a2a/v1/agent/request/echo", "LOAD_BALANCE");
    for gateway in &gateways {
        let card = "/a2a/agents/echo/.well-known/agent-card.json";
        eventually("it knows the agent", || gateway.get(card).status == 200);
    }
    gateways[0].post("/a2a/tasks", json!({"targetAgent": "echo", "message": "ping"})).expect(202);
    let id = cluster[1].take("echo", 1)[0]["event"]["id"].clone();
    cluster.instances[0].broker.kill();
    let response = with(event(1), json!({"data": "pong"}));
    cluster[1].publish(&format!("a2a/v1/gateway/response/g/{}", text(&id)), &response);
    let done = gateways[2].get(&format!("/a2a/tasks/{}/wait", text(&id))).expect(200).json();
    assert_eq!(done["output"], "pong");
}

#[test]
#[ignore = "needs Kafka and etcd"]
fn a_client_and_its_agent_may_be_on_different_instances() {
    let cluster = Cluster::of(3, &[]);
    for route in ["/agent/register", "/agent/ready"] {
        cluster[0].post(route, json!({"agentId": "a"})).expect(200);
    }
    let session = cluster[1].post("/session/open", json!({"clientId": "c"})).expect(200).json();
    let id = text(&session["sessionId"]);
    let mut stream =
        cluster[2].post_for_sse(&format!("/session/stream/{id}"), json!({"prompt": "p"}));
    let prompts =
        cluster[0].get("/events/lite/poll-bytes?topic=agents&lite=agent.a&timeoutMs=30000");
    assert_eq!(prompts.json().as_array().unwrap().len(), 1);
    let head = b"\xef\x01\x02\x01\0\0\0\0\0\x01\0\0\0\x02\0\x03sid\0\0\0";
    let chunk = [head, &[id.len() as u8][..], id.as_bytes(), b"hi"].concat();
    cluster[0]
        .call("POST", "/events/lite/publish-bytes?topic=replies&lite=client.c", &[], &chunk)
        .expect(202);
    assert_eq!(stream.event().json()["chunk"], "hi");
}
