//! Helpers that act as EventMesh's clients and agents, written from its wire formats alone.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub(crate) use crate::access_file::*;

pub(crate) const LOOPBACK: &str = "millrace.webhook.allow=127.0.0.1";

pub(crate) fn with_gateway() -> Launcher {
    plain().set("eventmesh.a2a.enabled=true").set("eventmesh.a2a.port=0")
}

pub(crate) fn gateway(broker: &Broker) -> &Client {
    broker.gateway.as_ref().unwrap()
}

pub(crate) fn frame(
    kind: u8,
    flags: u8,
    seq: i32,
    attributes: &[(&str, &str)],
    data: &[u8],
) -> Vec<u8> {
    let (count, len) = (attributes.len() as u16, data.len() as u32);
    let mut frame =
        [&[0xEF, 1, kind, flags][..], &seq.to_be_bytes(), &count.to_be_bytes(), &len.to_be_bytes()]
            .concat();
    for (name, value) in attributes {
        frame.extend((name.len() as u16).to_be_bytes().iter().chain(name.as_bytes()));
        frame.extend((value.len() as u32).to_be_bytes().iter().chain(value.as_bytes()));
    }
    [&frame, data].concat()
}

/// The attributes of a frame, with its data under the empty name.
pub(crate) fn parse_frame(frame: &[u8]) -> HashMap<String, String> {
    let (mut rest, mut parts) = (&frame[14..], HashMap::new());
    let mut take = |width: usize| {
        let len =
            rest.split_off(..width).unwrap().iter().fold(0, |len, byte| len << 8 | *byte as usize);
        String::from_utf8(rest.split_off(..len).unwrap().into()).unwrap()
    };
    parts.extend((0..frame[9]).map(|_| (take(2), take(4))));
    parts.insert(String::new(), String::from_utf8(rest.into()).unwrap());
    parts
}

pub(crate) fn lite_target(route: &str, parent: &str, lite: &str) -> String {
    format!("/events/lite/{route}?topic={}&lite={}", encode(parent), encode(lite))
}

pub(crate) fn post_frame(client: &Client, parent: &str, lite: &str, frame: &[u8]) -> Reply {
    client.call("POST", &lite_target("publish-bytes", parent, lite), &[], frame)
}

pub(crate) fn poll_lite(
    client: &Client,
    route: &str,
    (parent, lite): (&str, &str),
    ms: u64,
) -> Vec<Value> {
    let reply = client.get(&format!("{}&timeoutMs={ms}", lite_target(route, parent, lite)));
    serde_json::from_str(&reply.expect(200).text).unwrap()
}

pub(crate) fn poll_frames(client: &Client, parent: &str, lite: &str) -> Vec<Vec<u8>> {
    let frames = poll_lite(client, "poll-bytes", (parent, lite), 30_000);
    frames.iter().map(|frame| STANDARD.decode(text(frame)).unwrap()).collect()
}

pub(crate) fn register_agent(client: &Client, agent: Value) {
    client.post("/agent/register", &agent).expect(200);
    client.post("/agent/ready", &agent).expect(200);
}

pub(crate) fn open_session(client: &Client, id: &str) -> String {
    text(&client.post("/session/open", json!({"clientId": id})).expect(200).json()["sessionId"])
        .into()
}

pub(crate) fn start_turn(client: &Client, session: &str, body: Value) -> Sse {
    client.post_for_sse(&format!("/session/stream/{}", encode(session)), body)
}

/// A prompt, as its agent receives it.
pub(crate) struct Prompt(pub(crate) HashMap<String, String>);

impl Prompt {
    pub(crate) fn take(client: &Client, agent: &str) -> Self {
        let frames = poll_frames(client, "agents", &format!("agent.{agent}"));
        assert_eq!((frames.len(), frames[0][2]), (1, 1));
        Self(parse_frame(&frames[0]))
    }

    /// The target and the body of the request that answers it with a chunk.
    pub(crate) fn chunk(&self, seq: i32, text: &str, is_last: bool) -> (String, Vec<u8>) {
        let (parent, lite) = self.0["replyTo"].split_once('#').unwrap();
        let chunk = frame(2, is_last.into(), seq, &[("sid", &self.0["sid"])], text.as_bytes());
        (lite_target("publish-bytes", parent, lite), chunk)
    }

    pub(crate) fn answer(&self, client: &Client, seq: i32, text: &str, is_last: bool) {
        let (target, chunk) = self.chunk(seq, text, is_last);
        client.call("POST", &target, &[], &chunk).expect(202);
    }
}

/// Posts a form, as the 1.x SDK does.
pub(crate) fn form(client: &Client, headers: &[(&str, &str)], fields: &[(&str, &str)]) -> Value {
    let body =
        Vec::from_iter(fields.iter().map(|(name, value)| format!("{name}={}", encode(value))));
    client.call("POST", "/", headers, body.join("&").as_bytes()).json()
}

pub(crate) fn add_webhook(client: &Client, group: &str, url: &str, topic: &str) -> Reply {
    let body = json!({"consumerGroup": group, "url": url, "topics": [topic], "secret": "s3"});
    client.post("/eventmesh/subscribe", body)
}

pub(crate) fn submit(gateway: &Client, message: &str) -> String {
    let reply = gateway.post("/a2a/tasks", json!({"targetAgent": "echo", "message": message}));
    text(&reply.expect(202).json()["taskId"]).into()
}

/// Publishes an agent's update of a task. `kind` is `status` or `response`.
pub(crate) fn update_task(client: &Client, kind: &str, task: &str, more: Value) {
    client.publish(&format!("a2a/v1/gateway/{kind}/gateway-1/{task}"), &with(event(1), more));
}

pub(crate) fn task(gateway: &Client, id: &str) -> Value {
    gateway.get(&format!("/a2a/tasks/{id}")).expect(200).json()
}

pub(crate) fn ended_task(gateway: &Client, id: &str) -> Value {
    gateway.get(&format!("/a2a/tasks/{id}/wait")).expect(200).json()
}
