//! Carries a call's bodies over `h2`. Hyper would do that, but hides which stream a call has.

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

/// The client may send more as each piece is taken.
pub(super) fn pieces(mut body: RecvStream) -> impl Stream<Item = Result<Bytes, Status>> {
    futures_util::stream::poll_fn(move |cx| {
        let piece = ready!(body.poll_data(cx)).map(|piece| {
            let piece = piece?;
            body.flow_control().release_capacity(piece.len())?;
            Ok(piece)
        });
        piece.map(|it| it.map_err(|error: h2::Error| Status::cancelled(error.to_string()))).into()
    })
}

/// Sends a call's answer. When the client cancels the call, the work on it is dropped.
pub(super) async fn respond(
    mut responder: SendResponse<Bytes>,
    answer: impl Future<Output = http::Response<Body>>,
) -> anyhow::Result<()> {
    let (head, mut body) = tokio::select! {
        answer = answer => answer.into_parts(),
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
        // `h2` would buffer without limit, so the next piece waits until there is room for a byte of it.
        out.reserve_capacity(1);
        while out.capacity() == 0 {
            poll_fn(|cx| out.poll_capacity(cx)).await.context("the call has ended")??;
        }
        out.send_data(data, false)?;
    }
}
