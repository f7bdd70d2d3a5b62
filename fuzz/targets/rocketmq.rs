//! Whatever a RocketMQ server sends is read or refused: never a panic, and the same however it is cut.

#![no_main]

use bytes::BytesMut;
use libfuzzer_sys::fuzz_target;
use millrace_fuzz::assert_cuts_do_not_matter;
use millrace_storage_adapters::rocketmq::wire::{
    BrokerQueues, Cluster, DecodeError, Message, ReceiptHandle, Response, request_code, topic_list,
};

const BODY_BYTES_MAX: usize = 1 << 16;

fuzz_target!(|input: &[u8]| {
    assert_cuts_do_not_matter(input, responses);
    let (responses, _) = responses(&[input.get(4..).unwrap_or_default()]);
    responses.iter().for_each(read_body);

    // Without a frame around it, a body can change its length freely.
    let fields = ["popTime", "invisibleTime", "reviveQid"].map(|name| (name.into(), "1".into()));
    let fields = fields.into_iter().chain([("startOffsetInfo".into(), "0 0 0;1 0 0".into())]);
    let (fields, body) = (fields.collect(), input.to_vec().into());
    read_body(&Response { id: 0, code: 0, remark: String::new(), fields, body });
});

fn responses(pieces: &[&[u8]]) -> (Vec<Response>, Option<DecodeError>) {
    let (mut input, mut responses) = (BytesMut::new(), Vec::new());
    for piece in pieces {
        input.extend_from_slice(piece);
        loop {
            match Response::decode(&mut input) {
                Ok(Some(response)) => responses.push(response),
                Ok(None) => break,
                Err(error) => return (responses, Some(error)),
            }
        }
    }
    (responses, None)
}

fn read_body(response: &Response) {
    let body = &response.body;
    _ = (BrokerQueues::decode_all(body), Cluster::decode_all(body), topic_list(body));
    for message in Message::decode_all(body.clone()).into_iter().flatten() {
        assert!(message.body(BODY_BYTES_MAX).map_or(0, |body| body.len()) <= BODY_BYTES_MAX);
        assert!(message.properties().all(|(name, _)| !name.contains(['\x01', '\x02'])));
        if let Ok(mut receipt) = ReceiptHandle::of(&message, response, "broker", "g") {
            _ = receipt.renew(response);
            // An ack is a request, so a reader of responses passes over all of it.
            let mut ack =
                BytesMut::from(&receipt.request(request_code::ACK, "g", "t").encode(1, None)[..]);
            assert_eq!((Response::decode(&mut ack), ack.len()), (Ok(None), 0));
        }
    }
}
