//! Reads one queue from a position of ours.

use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use millrace_core::BackendOffset;
use tokio::time::sleep;

use super::link::Link;
use super::parcel::{Courier, HOLD, Parcel};
use super::seek::{Correction, Position, Seeker, Start, bounds};
use super::topic::Queue;
use super::wire::{Message, Response, said};
use crate::Fault;

/// Apache's brokers stop at 32 unless they are told otherwise.
const MESSAGES_MAX: u32 = 256;
/// After so long without a message, the topic may have been deleted, created and filled again.
const SILENCE: Duration = Duration::from_secs(2);

pub(super) async fn read(courier: Courier, reader: u32, start: Start) {
    let Start { queue, position, end, not_before, .. } = start;
    let mut puller = Puller {
        courier: &courier,
        reader,
        queue: &queue,
        position,
        goal: end,
        end,
        not_before,
        heard: (Weak::new(), Instant::now()),
    };
    loop {
        courier.insist(reader, async |has_failed| puller.step(has_failed).await).await;
    }
}

struct Puller<'a> {
    courier: &'a Courier,
    reader: u32,
    queue: &'a Queue,
    position: Position,
    /// The end when the tail began.
    goal: u64,
    /// The end as the broker last gave it.
    end: u64,
    not_before: u64,
    /// On which connection, and when, the position was last known to hold.
    heard: (Weak<Link>, Instant),
}

impl Puller<'_> {
    async fn step(&mut self, has_failed: bool) -> Result<(), Fault> {
        let Courier { client, topic, .. } = self.courier;
        if !topic.is_readable(self.queue) {
            let changed = topic.changed.notified();
            // A queue that has left the topic holds its tail back no longer.
            (self.end, self.goal) = (self.position.next, 0);
            self.deliver(Parcel::default()).await;
            changed.await;
            return Ok(());
        }
        let seeker = Seeker::new(self.courier, self.queue).await?;
        let is_checkable = self.position.stored_at.is_some();
        // The broker may have restarted with fewer messages, and been filled again past our offset.
        if is_checkable && !self.heard.0.ptr_eq(&Rc::downgrade(&seeker.link)) {
            self.correct(&seeker).await?;
        }

        let (began, before) = (Instant::now(), self.position.next);
        let hold = if has_failed { Duration::ZERO } else { HOLD };
        let response = seeker.pull(&client.groups.pull, before, MESSAGES_MAX, hold).await?;
        let (first, end) = bounds(&response)?;
        self.end = end;
        let has_messages = !response.body.is_empty();
        let is_doubtful = !(first..=end).contains(&before)
            || is_checkable && has_messages && self.heard.1.elapsed() > SILENCE;
        if is_doubtful && self.correct(&seeker).await? {
            return Ok(());
        }
        if has_messages {
            self.heard = (Rc::downgrade(&seeker.link), Instant::now());
        }
        let is_whole = self.take(&response).await;
        // Offsets that hold nothing for readers, as in a compacted topic.
        let after = response.number("nextBeginOffset").unwrap_or(0);
        if is_whole && after > self.position.next && response.code != said::OFFSET_MOVED {
            self.position = Position { next: after, stored_at: None };
            self.deliver(Parcel::default()).await;
        }
        if self.position.next == before {
            if has_failed {
                self.deliver(Parcel::default()).await;
            }
            sleep(self.courier.idle_pause(&response).saturating_sub(began.elapsed())).await;
        }
        Ok(())
    }

    /// Moves the position if the broker no longer has what it had there, and returns whether it did.
    async fn correct(&mut self, seeker: &Seeker<'_>) -> Result<bool, Fault> {
        let correction = seeker.correct(self.position).await?;
        self.heard = (Rc::downgrade(&seeker.link), Instant::now());
        let Some(Correction { position, end, gone }) = correction else { return Ok(false) };
        (self.position, self.end, self.goal) = (position, end, self.goal.min(end));
        let mut parcel = Parcel::default();
        parcel.fetched.gone = gone;
        self.deliver(parcel).await;
        Ok(true)
    }

    /// Delivers a response's messages. Returns false if it may have held more than could be told apart.
    async fn take(&mut self, response: &Response) -> bool {
        let messages = Message::decode_all(response.body.clone());
        let is_whole = messages.last().is_none_or(Result::is_ok);
        let (mut parcel, mut delivered) = (Parcel::default(), self.position.next);
        for message in messages {
            match message {
                // A batch that is stored as one message comes whole, wherever in it we stand.
                Ok(message) if message.offset < self.position.next => {}
                Ok(message) => {
                    let Message { offset, stored_at, .. } = message;
                    if stored_at >= self.not_before || offset >= self.goal {
                        self.not_before = 0;
                        let origin = BackendOffset { partition: self.reader, offset };
                        self.courier.pack(&mut parcel, &message, origin);
                    }
                    self.position = Position { next: offset + 1, stored_at: Some(stored_at) };
                }
                Err(_) => {
                    parcel.fetched.unreadable += 1;
                    self.position = Position { next: self.position.next + 1, stored_at: None };
                }
            }
            if parcel.is_full() {
                self.deliver(std::mem::take(&mut parcel)).await;
                delivered = self.position.next;
            }
        }
        if self.position.next != delivered {
            self.deliver(parcel).await;
        }
        is_whole
    }

    async fn deliver(&self, mut parcel: Parcel) {
        let Position { next, .. } = self.position;
        self.position.note(self.reader, &mut parcel.fetched);
        parcel.fetched.lag = self.end.saturating_sub(next);
        parcel.fetched.is_caught_up = next >= self.goal;
        self.courier.deliver(self.reader, parcel).await;
    }
}
