//! `traceparent`, and the spans in `traces.topic`.

use crate::access_file::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn parent(flags: &str) -> String {
    format!("00-{TRACE}-00f067aa0ba902b7-{flags}")
}

#[test]
fn a_requests_trace_is_carried_on_unless_the_event_has_its_own() {
    let broker = plain().start();
    let mut feed = broker.socket("/feed?topic=fx");
    let own = with(event(1), json!({"traceparent": parent("00")}));
    let carried = with(event(1), json!({"traceparent": parent("01"), "tracestate": "a=b"}));
    for (header, sent, expected) in [
        (parent("01"), event(1), carried),
        (parent("01"), own.clone(), own),
        (parent("1"), event(1), event(1)),
    ] {
        let headers = [("traceparent", &*header), ("tracestate", "a=b")];
        broker
            .call("POST", "/events/publish?topic=fx", &headers, sent.to_string().as_bytes())
            .expect(202);
        assert_eq!(feed.json(), expected);
    }
}

#[test]
fn a_sampled_event_has_a_span_for_its_publish_and_for_its_delivery() {
    let broker = plain().set("tracesTopic=spans").start();
    broker.subscribe_broadcast("tracer", "spans", json!({}));
    broker.subscribe_broadcast("c", "fx", json!({}));
    let traced = |number, flags| with(event(number), json!({"traceparent": parent(flags)}));
    broker.publish_batch("fx", [traced(1, "00"), traced(2, "01"), event(3)]);
    let published = broker.consume("tracer", 1);
    broker.consume("c", 3);
    for (delivery, name) in
        [(&published[0], "publish fx"), (&broker.consume("tracer", 1)[0], "deliver fx")]
    {
        let span = &delivery["event"]["data"];
        assert_eq!(
            ["name", "traceId", "parentSpanId"].map(|key| text(&span[key])),
            [name, TRACE, "00f067aa0ba902b7"]
        );
        assert_eq!(span["attributes"]["messaging.message.id"], "2");
    }
}
