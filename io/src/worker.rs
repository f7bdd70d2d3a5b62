//! A thread for work that blocks.

use std::io;
use std::sync::Arc;
use std::thread::{self, Thread};

use crossbeam_queue::ArrayQueue;

/// Does its items in order, until the process ends.
#[derive(Debug)]
pub struct Worker<T> {
    queue: Arc<ArrayQueue<T>>,
    thread: Thread,
}

impl<T: Send + 'static> Worker<T> {
    /// Starts the thread. It may run on any core that the calling thread may.
    pub fn spawn(
        name: String,
        capacity: usize,
        mut work: impl FnMut(T) + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Arc::new(ArrayQueue::new(capacity));
        let items = Arc::clone(&queue);
        let handle = thread::Builder::new().name(name).spawn(move || {
            crate::thread::defer_to_event_loops();
            loop {
                items.pop().map_or_else(thread::park, &mut work);
            }
        })?;
        Ok(Self { queue, thread: handle.thread().clone() })
    }

    /// Never blocks. A full queue gives the item back.
    pub fn offer(&self, item: T) -> Result<(), T> {
        let result = self.queue.push(item);
        self.thread.unpark();
        result
    }
}
