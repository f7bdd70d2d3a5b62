//! Lets requests wait for a task's progress reports and for its result.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use millrace_core::ApiError;
use millrace_gateway::{Context, Exchange};
use tokio::sync::Notify;

use super::task::{TaskResult, TaskSnapshot};
use super::tasks::Tasks;

/// A stream that is further behind than this loses its oldest progress reports, but never the
/// result.
const PROGRESS_BYTES_MAX: usize = 1 << 20;
/// What each progress report counts against that limit, in addition to its text.
const PROGRESS_OVERHEAD_BYTES: usize = 32;

/// What one waiting request has not read yet.
#[derive(Default)]
struct Watcher {
    progress: RefCell<VecDeque<Rc<str>>>,
    bytes: Cell<usize>,
    result: RefCell<Option<Rc<TaskResult>>>,
    changed: Notify,
}

/// Receives the updates of one task until it is dropped.
pub(super) struct Watch<'a> {
    watchers: &'a Watchers,
    snapshot: TaskSnapshot,
    watcher: Rc<Watcher>,
}

pub(super) struct Watchers {
    cx: Rc<Context>,
    tasks: Rc<Tasks>,
    by_task: RefCell<HashMap<String, Vec<Rc<Watcher>>>>,
}

impl Watchers {
    pub(super) fn new(cx: &Rc<Context>, tasks: &Rc<Tasks>) -> Self {
        Self { cx: Rc::clone(cx), tasks: Rc::clone(tasks), by_task: RefCell::default() }
    }

    pub(super) fn notify_if_ended(&self, key: &str) {
        let Some(result) = self.tasks.result(key) else { return };
        for watcher in self.by_task.borrow().get(key).into_iter().flatten() {
            watcher.result.replace(Some(Rc::clone(&result)));
            watcher.changed.notify_one();
        }
    }

    pub(super) fn notify_progress(&self, key: &str, text: &str) {
        let text = Rc::<str>::from(text);
        for watcher in self.by_task.borrow().get(key).into_iter().flatten() {
            let mut progress = watcher.progress.borrow_mut();
            while watcher.bytes.get() > PROGRESS_BYTES_MAX
                && let Some(oldest) = progress.pop_front()
            {
                watcher.bytes.update(|bytes| bytes - oldest.len() - PROGRESS_OVERHEAD_BYTES);
                self.cx.stats.task_progress_dropped.add(1);
            }
            progress.push_back(Rc::clone(&text));
            watcher.bytes.update(|bytes| bytes + text.len() + PROGRESS_OVERHEAD_BYTES);
            watcher.changed.notify_one();
        }
    }

    pub(super) fn watch(&self, snapshot: &TaskSnapshot) -> Watch<'_> {
        let result =
            RefCell::new(snapshot.result.clone().or_else(|| self.tasks.result(&snapshot.key)));
        let watcher = Rc::new(Watcher { result, ..Watcher::default() });
        self.by_task
            .borrow_mut()
            .entry(snapshot.key.clone())
            .or_default()
            .push(Rc::clone(&watcher));
        Watch { watchers: self, snapshot: snapshot.clone(), watcher }
    }
}

impl Watch<'_> {
    fn current(&self) -> TaskSnapshot {
        let snapshot = self
            .watchers
            .tasks
            .snapshot(&self.snapshot.key)
            .unwrap_or_else(|| self.snapshot.clone());
        TaskSnapshot { result: self.watcher.result.borrow().clone(), ..snapshot }
    }

    /// Waits up to `timeout` for the task to end, and returns the task as it is then.
    pub(super) async fn wait_for_end(
        &self,
        exchange: &Exchange,
        timeout: Duration,
    ) -> Result<TaskSnapshot, ApiError> {
        let end = async {
            while self.watcher.result.borrow().is_none() {
                self.watcher.changed.notified().await;
            }
        };
        exchange.while_connected(tokio::time::timeout(timeout, end)).await.map(|_| self.current())
    }

    /// Sends each progress report to the client, formatted by `format_line`, until the task ends.
    /// Returns the ended task.
    pub(super) async fn relay(
        &self,
        exchange: &Exchange,
        format_line: impl Fn(&str) -> String,
    ) -> Result<TaskSnapshot, ApiError> {
        loop {
            self.watcher.bytes.take();
            match self.watcher.progress.take() {
                progress if !progress.is_empty() => {
                    exchange.send(progress.iter().map(|text| format_line(text)).collect()).await?
                }
                _ if self.watcher.result.borrow().is_some() => return Ok(self.current()),
                _ => exchange.while_connected(self.watcher.changed.notified()).await?,
            }
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut watchers = self.watchers.by_task.borrow_mut();
        if let Some(of_task) = watchers.get_mut(&self.snapshot.key) {
            of_task.retain(|watcher| !Rc::ptr_eq(watcher, &self.watcher));
            if of_task.is_empty() {
                watchers.remove(&self.snapshot.key);
            }
        }
    }
}
