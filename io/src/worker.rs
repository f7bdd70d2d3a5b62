//! A thread for work that blocks.

use std::io;
use std::sync::Arc;
use std::thread::{self, Thread};

use crossbeam_queue::ArrayQueue;

/// A thread that processes queued items in order, until the process ends.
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
            crate::thread::set_helper_policy();
            loop {
                match items.pop() {
                    Some(item) => work(item),
                    None => thread::park(),
                }
            }
        })?;
        Ok(Self { queue, thread: handle.thread().clone() })
    }

    /// Queues an item without blocking. A full queue returns it.
    pub fn offer(&self, item: T) -> Result<(), T> {
        let result = self.queue.push(item);
        self.thread.unpark();
        result
    }
}
