//! Reads one queue with pull requests, for which we keep the position.

use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use millrace_core::BackendOffset;
use tokio::time::sleep;

use super::batch::{Batch, LONG_POLL, TailContext};
use super::connection::Connection;
use super::error::Result;
use super::seek::{Correction, Position, QueueClient, Start, bounds};
use super::topic::Queue;
use super::wire::{Message, Response, response_code};

/// The most messages to request in one pull. A broker returns at most 32 unless it is configured
/// otherwise.
const MESSAGES_MAX: u32 = 256;
/// After this long without a message, the topic may have been deleted, created and filled again, so
/// the position is verified.
const VERIFY_AFTER: Duration = Duration::from_secs(2);

pub(super) async fn read(cx: TailContext, reader: u32, start: Start) {
    let Start { queue, position, end, not_before, .. } = start;
    let mut pull_reader = PullReader {
        cx: &cx,
        reader,
        queue: &queue,
        position,
        catch_up_offset: end,
        end,
        not_before,
        verified: (Weak::new(), Instant::now()),
    };
    loop {
        cx.retry(reader, async |has_failed| pull_reader.step(has_failed).await).await;
    }
}

struct PullReader<'a> {
    cx: &'a TailContext,
    reader: u32,
    queue: &'a Queue,
    position: Position,
    /// The queue's end when the tail started.
    catch_up_offset: u64,
    /// The queue's end in the broker's last response.
    end: u64,
    not_before: u64,
    /// On which connection, and when, the position was last known to be valid.
    verified: (Weak<Connection>, Instant),
}

impl PullReader<'_> {
    async fn step(&mut self, has_failed: bool) -> Result<()> {
        let TailContext { client, topic, .. } = self.cx;
        if !topic.is_readable(self.queue) {
            let changed = topic.changed.notified();
            // A queue that has left the route does not keep its tail from catching up.
            (self.end, self.catch_up_offset) = (self.position.next, 0);
            self.submit(Batch::default()).await;
            changed.await;
            return Ok(());
        }
        let queue_client = QueueClient::new(self.cx, self.queue).await?;
        let is_checkable = self.position.stored_at.is_some();
        // The broker may have restarted with fewer messages, and been filled again past our offset.
        if is_checkable && !self.verified.0.ptr_eq(&Rc::downgrade(&queue_client.connection)) {
            self.correct(&queue_client).await?;
        }

        let (started_at, before) = (Instant::now(), self.position.next);
        let poll_time = if has_failed { Duration::ZERO } else { LONG_POLL };
        let response =
            queue_client.pull(&client.groups.pull, before, MESSAGES_MAX, poll_time).await?;
        let (first, end) = bounds(&response)?;
        self.end = end;
        let has_messages = !response.body.is_empty();
        let must_verify = !(first..=end).contains(&before)
            || is_checkable && has_messages && self.verified.1.elapsed() > VERIFY_AFTER;
        if must_verify && self.correct(&queue_client).await? {
            return Ok(());
        }
        if has_messages {
            self.verified = (Rc::downgrade(&queue_client.connection), Instant::now());
        }
        let is_complete = self.process(&response).await;
        // Skip offsets that hold no message, as in a compacted topic.
        let after = response.number("nextBeginOffset").unwrap_or(0);
        if is_complete && after > self.position.next && response.code != response_code::OFFSET_MOVED
        {
            self.position = Position { next: after, stored_at: None };
            self.submit(Batch::default()).await;
        }
        if self.position.next == before {
            if has_failed {
                self.submit(Batch::default()).await;
            }
            sleep(self.cx.idle_delay(&response).saturating_sub(started_at.elapsed())).await;
        }
        Ok(())
    }

    /// Moves the position if the broker no longer has the message before it. Returns whether it
    /// moved.
    async fn correct(&mut self, queue_client: &QueueClient<'_>) -> Result<bool> {
        let correction = queue_client.correct(self.position).await?;
        self.verified = (Rc::downgrade(&queue_client.connection), Instant::now());
        let Some(Correction { position, end, lost }) = correction else { return Ok(false) };
        (self.position, self.end, self.catch_up_offset) =
            (position, end, self.catch_up_offset.min(end));
        let mut batch = Batch::default();
        batch.fetched.lost = lost;
        self.submit(batch).await;
        Ok(true)
    }

    /// Submits a response's messages. Returns false if its end was malformed, so that it may have
    /// held more messages than were counted.
    async fn process(&mut self, response: &Response) -> bool {
        let messages = Message::decode_all(response.body.clone());
        let is_complete = messages.last().is_none_or(Result::is_ok);
        let (mut batch, mut submitted) = (Batch::default(), self.position.next);
        for message in messages {
            match message {
                // A batch that is stored as one message is returned whole, even if our offset is
                // inside it.
                Ok(message) if message.offset < self.position.next => {}
                Ok(message) => {
                    let Message { offset, stored_at, .. } = message;
                    if stored_at >= self.not_before || offset >= self.catch_up_offset {
                        self.not_before = 0;
                        let backend_offset = BackendOffset { partition: self.reader, offset };
                        self.cx.add_message(&mut batch, &message, backend_offset);
                    }
                    self.position = Position { next: offset + 1, stored_at: Some(stored_at) };
                }
                Err(_) => {
                    batch.fetched.unreadable += 1;
                    self.position = Position { next: self.position.next + 1, stored_at: None };
                }
            }
            if batch.is_full() {
                self.submit(std::mem::take(&mut batch)).await;
                submitted = self.position.next;
            }
        }
        if self.position.next != submitted {
            self.submit(batch).await;
        }
        is_complete
    }

    async fn submit(&self, mut batch: Batch) {
        let Position { next, .. } = self.position;
        self.position.add_to(self.reader, &mut batch.fetched);
        batch.fetched.lag = self.end.saturating_sub(next);
        batch.fetched.is_caught_up = next >= self.catch_up_offset;
        self.cx.submit(self.reader, batch).await;
    }
}
