//! A bounded queue into an event loop.

use std::io;

use crossbeam_queue::ArrayQueue;

use crate::Waker;

/// Any thread may post; the loop that owns the bell takes. One sender's items keep their order.
#[derive(Debug)]
pub struct Mailbox<T> {
    queue: ArrayQueue<T>,
    waker: Waker,
}

impl<T> Mailbox<T> {
    /// A mailbox for so many items.
    pub fn new(capacity: usize) -> io::Result<Self> {
        Ok(Self { queue: ArrayQueue::new(capacity), waker: Waker::new()? })
    }

    /// Never blocks. A full mailbox gives the item back.
    pub fn post(&self, item: T) -> Result<(), T> {
        let result = self.queue.push(item);
        self.waker.ring();
        result
    }

    /// Waits for a free place. Not for event loops.
    pub fn post_patiently(&self, mut item: T) {
        while let Err(refused) = self.post(item) {
            item = refused;
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }

    /// The items that are there now. Later ones ring for another turn.
    pub fn take(&self) -> impl Iterator<Item = T> {
        (0..self.queue.len()).map_while(|_| self.queue.pop())
    }

    /// Whether there is nothing to take.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The bell that [`crate::run`] listens to.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }
}
