//! A bounded queue into an event loop.

use std::io;

use crossbeam_queue::ArrayQueue;

use crate::Waker;

/// Any thread may post, and one event loop takes the items. One sender's items keep their order.
#[derive(Debug)]
pub struct Mailbox<T> {
    queue: ArrayQueue<T>,
    waker: Waker,
}

impl<T> Mailbox<T> {
    /// Creates a mailbox that holds up to `capacity` items.
    pub fn new(capacity: usize) -> io::Result<Self> {
        Ok(Self { queue: ArrayQueue::new(capacity), waker: Waker::new()? })
    }

    /// Queues an item and wakes the loop, without blocking. A full mailbox returns the item.
    pub fn post(&self, item: T) -> Result<(), T> {
        let result = self.queue.push(item);
        self.waker.wake();
        result
    }

    /// As [`Self::post`], but blocks while the mailbox is full. An event loop must not call it.
    pub fn post_blocking(&self, mut item: T) {
        while let Err(refused) = self.post(item) {
            item = refused;
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }

    /// Takes the items that are queued now. Later ones wake the loop for another turn.
    pub fn take(&self) -> impl Iterator<Item = T> {
        (0..self.queue.len()).map_while(|_| self.queue.pop())
    }

    /// Whether there is nothing to take.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The waker to pass to [`crate::run`].
    pub fn waker(&self) -> &Waker {
        &self.waker
    }
}
