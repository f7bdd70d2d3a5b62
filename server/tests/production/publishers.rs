//! Wills and demand need the right to publish.

use crate::access_file::*;

#[test]
fn a_will_and_a_demand_have_the_rights_that_their_user_has_now() {
    let users = [
        user("all", ""),
        user("desk", ""),
        user("screen", ""),
        allow_all("all"),
        rule("allow", "screen", ">", "subscribe", ""),
    ];
    let mut broker = start_with_access(&[&users[..], &[allow_all("desk")]].concat());
    let will =
        json!({"op": "will", "id": 1, "topic": "fx", "event": event("dead"), "heartbeat": 60_000});
    let demand = json!({"op": "demand", "id": 2, "topic": "fx"});
    let [mut screen, mut desk] = ["screen", "desk"].map(|name| login(&broker, name).socket("/ws"));
    for command in [&will, &demand] {
        assert_eq!(screen.call(command)["code"], "forbidden");
        assert_eq!(desk.call(command)["op"], "ok");
    }

    reload(&mut broker, &users);
    assert_eq!(desk.json()["code"], "forbidden");
    drop(desk);
    broker.await_metric("millrace_wills_dropped_total", 1);
    assert_eq!(
        login(&broker, "all").get("/snapshot?topic=fx").expect(200).json()["events"],
        json!([])
    );
}
