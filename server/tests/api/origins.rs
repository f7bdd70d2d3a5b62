//! Checks of the `Origin` and `Host` headers, and the admin token.

use millrace_testkit::{broker, event};

use crate::assert_untouched;

const PUBLISH: &str = "/events/publish?topic=t";
const APP: &str = "https://app.example";

#[test]
fn a_page_of_another_origin_is_refused() {
    let broker = broker!(format!("millrace.cors.origins={APP}"));
    let body = event(1).to_string();
    for header in
        [("origin", "https://other.example"), ("origin", "null"), ("sec-fetch-site", "cross-site")]
    {
        let reply = broker.call("POST", PUBLISH, &[header], body.as_bytes());
        reply.refused(403, "origin_not_allowed", "millrace.cors.origins");
        assert_eq!(reply.header("access-control-allow-origin"), None);
        assert_eq!(broker.try_socket("/ws", &[header]).err(), Some(403));
    }
    broker.admin.call("GET", "/metrics", &[("origin", APP)], b"").expect(403);
    assert_untouched(&broker, "t");
}

#[test]
fn a_listed_origin_and_the_brokers_own_are_served() {
    let broker = broker!(format!("millrace.cors.origins={APP}"));
    let preflight = broker.call("OPTIONS", PUBLISH, &[("origin", APP)], b"").expect(200);
    assert_eq!(preflight.header("access-control-allow-origin"), Some(APP));
    assert_eq!(preflight.header("access-control-allow-methods"), Some("GET, POST, DELETE"));
    let feed = broker.sse_with("/feed?topic=t", &[("origin", APP)]);
    assert_eq!(feed.headers["access-control-allow-origin"], APP);
    for origin in [APP, &broker.url("")] {
        assert!(broker.try_socket("/ws", &[("origin", origin)]).is_ok(), "{origin}");
    }
}

#[test]
fn with_a_token_only_health_is_open() {
    let broker = broker!("eventmesh.admin.token=sesame");
    let metrics =
        |credential| broker.admin.call("GET", "/metrics", &[("authorization", credential)], b"");
    for reply in [broker.admin.get("/metrics"), metrics("Bearer sesam"), metrics("Basic sesame")] {
        reply.refused(401, "unauthorized", "eventmesh.admin.token");
    }
    metrics("Bearer sesame").expect(200);
    broker.admin.get("/admin/health").expect(200);
    assert!(!broker.process.log().contains("sesame"));
}

#[test]
fn without_a_token_the_admin_port_answers_only_to_local_names() {
    let broker = broker!();
    let metrics = |host| {
        broker.admin.raw().send(format!("GET /metrics HTTP/1.1\r\nHost: {host}\r\n\r\n")).reply()
    };
    metrics("other.example").refused(403, "host_not_allowed", "Host");
    metrics("localhost").expect(200);
}
