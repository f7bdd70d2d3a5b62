//! Carries a call's request and response bodies over `h2`. Hyper could do that, but it hides a
//! call's stream id.

use std::future::poll_fn;
use std::task::ready;

use anyhow::Context;
use bytes::Bytes;
use futures_util::Stream;
use h2::RecvStream;
use h2::server::SendResponse;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use tonic::Status;
use tonic::body::Body;

/// Streams the request body. Each chunk that is read releases its flow-control capacity.
pub(super) fn chunks(mut body: RecvStream) -> impl Stream<Item = Result<Bytes, Status>> {
    futures_util::stream::poll_fn(move |cx| {
        let chunk = ready!(body.poll_data(cx)).map(|chunk| {
            let chunk = chunk?;
            body.flow_control().release_capacity(chunk.len())?;
            Ok(chunk)
        });
        chunk.map(|it| it.map_err(|error: h2::Error| Status::cancelled(error.to_string()))).into()
    })
}

/// Sends a call's response. If the client cancels the call, the `response` future is dropped.
pub(super) async fn respond(
    mut responder: SendResponse<Bytes>,
    response: impl Future<Output = http::Response<Body>>,
) -> anyhow::Result<()> {
    let (head, mut body) = tokio::select! {
        response = response => response.into_parts(),
        _ = poll_fn(|cx| responder.poll_reset(cx)) => return Ok(()),
    };
    let is_empty = body.is_end_stream();
    let mut out = responder.send_response(http::Response::from_parts(head, ()), is_empty)?;
    if is_empty {
        return Ok(());
    }
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame.transpose()?,
            _ = poll_fn(|cx| out.poll_reset(cx)) => return Ok(()),
        };
        let data = match frame.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(end)) => {
                return Ok(out.send_trailers(end.into_trailers().unwrap_or_default())?);
            }
            None => return Ok(out.send_data(Bytes::new(), true)?),
        };
        // `h2` would buffer without limit, so wait until there is capacity for at least one byte.
        out.reserve_capacity(1);
        while out.capacity() == 0 {
            poll_fn(|cx| out.poll_capacity(cx)).await.context("the call has ended")??;
        }
        out.send_data(data, false)?;
    }
}
