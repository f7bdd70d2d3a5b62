//! Asks a question and answers it, over plain HTTP: `cargo run --example request_reply [URL]`.

use std::{env, thread};

use anyhow::Result;
use serde_json::{Value, json};

fn main() -> Result<()> {
    let broker = env::args().nth(1).unwrap_or("http://localhost:10105".into());
    let post = |target: &str, body: Value| -> Result<Value> {
        let mut answer = ureq::post(format!("{broker}{target}")).send(body.to_string())?;
        Ok(serde_json::from_reader(answer.body_mut().as_reader())?)
    };
    let event = |kind: &str, data: Value| json!({"specversion": "1.0", "id": "1", "source": "/example", "type": kind, "data": data});

    let answer_one = || -> Result<Value> {
        let mut poll =
            ureq::get(format!("{broker}/events/poll?clientId=doubler&max=1&timeoutMs=30000"))
                .call()?;
        let [delivery]: [Value; 1] = serde_json::from_reader(poll.body_mut().as_reader())?;
        let question = &delivery["event"];
        let answer = event("answer", json!(question["data"].as_i64().map(|number| 2 * number)));
        post(
            "/events/reply",
            json!({"correlationId": question["emcorrelationid"], "event": answer}),
        )?;
        post("/events/ack", json!({"deliveryId": delivery["deliveryId"]}))
    };

    post(
        "/events/subscribe",
        json!({"clientId": "doubler", "topic": "double", "mode": "LOAD_BALANCE"}),
    )?;
    thread::scope(|scope| {
        let responder = scope.spawn(answer_one);
        let reply = post("/events/request?topic=double", event("question", json!(21)))?;
        println!("twice 21 is {}", reply["data"]);
        responder.join().expect("it does not panic").map(drop)
    })
}
