//! One HTTP response that goes on: server-sent events, or a snapshot as one long JSON document.

use std::time::Duration;

use millrace_core::ApiError;

use super::{Attachment, Context, Core, Flow, Push, Session};
use crate::api::Format;
use crate::forward::{ResponsePart, Signal};
use crate::transport::Transport;

pub(crate) struct EventStreamSession {
    format: Format,
    /// The feed, the stream of deliveries or the forwarded request that the events come from.
    source: Attachment,
}

impl EventStreamSession {
    pub(super) fn new(format: Format, source: Attachment) -> Self {
        Self { format, source }
    }

    /// Returns the format for the next write. A document's changes after its first.
    fn next_format(&mut self) -> Format {
        let format = self.format;
        if let Format::Document { has_begun, .. } = &mut self.format {
            *has_begun = true;
        }
        format
    }

    fn is_forwarded(&self) -> bool {
        matches!(self.source, Attachment::Forwarded { .. })
    }

    /// Asks the gateway for more events if there is room. If not, [`Push::Drained`] follows.
    fn request_more(&self, cx: &mut Context<'_, impl Transport>) {
        if self.is_forwarded() && cx.transport.has_room(cx.conn.id) {
            cx.shard.signal_gateway(cx.conn.id, Signal::HasRoom);
        }
    }
}

impl Session for EventStreamSession {
    fn on_bytes(
        &mut self,
        input: &mut [u8],
        _: &mut Context<'_, impl Transport>,
        _: &mut Core,
    ) -> (usize, Flow) {
        (input.len(), Flow::NeedsInput)
    }

    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>) {
        match push {
            Push::Notice(_, notice) => {
                let (format, mut is_over) = (self.next_format(), false);
                cx.write(|out| is_over = format.write_feed_notice(out, notice));
                if is_over {
                    cx.finish();
                }
            }
            Push::Events(batch, skip) => {
                let format = self.next_format();
                let bytes = cx.transport.share(|out| format.write_events(out, batch, skip));
                cx.transport.write_shared(cx.conn.id, bytes);
            }
            Push::StreamFailed(error) => self.on_error(error.clone(), cx),
            Push::Forwarded(ResponsePart::Events(events)) => {
                cx.write(|out| self.format.write_encoded(out, &events));
                self.request_more(cx);
            }
            Push::Forwarded(_) => {
                cx.write(|out| self.format.write_end(out));
                cx.finish();
            }
            Push::Drained => self.request_more(cx),
            Push::Block { .. } | Push::Response(..) | Push::LoginExpires(_) => {}
        }
    }

    fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>) {
        cx.write(|out| self.format.write_error(out, &error));
        cx.finish();
    }

    fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>) {
        if waited >= cx.config.keepalive_interval {
            cx.restart_wait();
            cx.write(|out| self.format.write_keep_alive(out));
        }
    }

    fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>) {
        // A document ends by itself, and the gateway ends its own streams when the broker stops.
        if matches!(self.format, Format::Document { .. }) {
            return;
        }
        if cx.conn.has_input_ended {
            cx.finish();
        } else if !self.is_forwarded() {
            cx.write(|out| self.format.write_end(out));
            cx.finish();
        }
    }

    fn attachments(&self) -> Vec<Attachment> {
        vec![self.source]
    }

    fn is_waiting(&self) -> bool {
        self.source.only_waits()
    }
}
