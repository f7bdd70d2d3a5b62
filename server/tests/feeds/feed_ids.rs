//! Readers on `/ws` share the bytes of a batch, and each must find its own feed's id in them.

use millrace_testkit::{broker, event, json, with};

#[test]
fn each_feed_gets_its_own_id_whatever_its_length_and_the_size_of_the_message() {
    let broker = broker!("millrace.shards=1");
    let ids_by_socket: [&[i64]; 5] =
        [&[1], &[2], &[3, 4, 10], &[11, -5, i64::MAX], &[i64::MAX - 1, i64::MIN]];
    let mut sockets = ids_by_socket.map(|ids| {
        let mut socket = broker.socket("/ws");
        for id in ids {
            socket.send(json!({"op": "feed", "id": id, "topic": "fx"}));
            while socket.json()["op"] != "live" {}
        }
        socket
    });
    // Around 64 KiB, the id's length decides how long the header of the WebSocket frame is.
    let sizes = [0, 300].into_iter().chain((65_300..65_460).step_by(10));
    let events =
        Vec::from_iter(sizes.map(|size| with(event(size), json!({"data": "x".repeat(size)}))));
    for batch in events.chunks(2) {
        assert_eq!(broker.post("/events/publish-batch?topic=fx", json!(batch)).status, 202);
        for (socket, ids) in sockets.iter_mut().zip(ids_by_socket) {
            let messages = socket.values(batch.len() * ids.len());
            for id in ids {
                let own = messages.iter().filter(|it| it["feed"] == *id).map(|it| &it["event"]);
                assert!(own.eq(batch), "feed {id}");
            }
        }
    }
}
