//! Waiting for a task's progress and for its end.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use millrace_core::ApiError;
use millrace_frontend::split_key;
use millrace_gateway::Exchange;
use tokio::sync::Notify;

use super::A2aService;
use super::tasks::{Ending, Report};

/// A stream that is further behind loses its oldest progress reports. It never loses the end.
const PROGRESS_BYTES_MAX: usize = 1 << 20;
/// What a report counts for, beside its text.
const REPORT_BYTES: usize = 32;

#[derive(Default)]
pub(super) struct Watcher {
    progress: RefCell<VecDeque<Rc<str>>>,
    bytes: Cell<usize>,
    ending: RefCell<Option<Rc<Ending>>>,
    stirred: Notify,
}

/// Hears of one task until it is dropped.
pub(super) struct Watch<'a> {
    gateway: &'a A2aService,
    report: Report,
    watcher: Rc<Watcher>,
}

impl A2aService {
    /// Is told of each row that changes among the tasks and their endings.
    pub(super) fn on_change(self: &Rc<Self>, key: &str) {
        let ending = self.endings.get(key);
        if let Some(task) = self.tasks.get(key) {
            self.open.borrow_mut().extend(ending.is_none().then(|| (task.created_ms, key.into())));
            self.open_inbox(split_key(key).0);
        }
        for watcher in
            self.watchers.borrow().get(key).into_iter().flatten().filter(|_| ending.is_some())
        {
            watcher.ending.replace(ending.clone());
            watcher.stirred.notify_one();
        }
    }

    pub(super) fn tell_progress(&self, key: &str, text: &str) {
        let text = Rc::<str>::from(text);
        for watcher in self.watchers.borrow().get(key).into_iter().flatten() {
            let mut progress = watcher.progress.borrow_mut();
            while watcher.bytes.get() > PROGRESS_BYTES_MAX
                && let Some(oldest) = progress.pop_front()
            {
                watcher.bytes.update(|bytes| bytes - oldest.len() - REPORT_BYTES);
                self.cx.stats.task_progress_dropped.add(1);
            }
            progress.push_back(Rc::clone(&text));
            watcher.bytes.update(|bytes| bytes + text.len() + REPORT_BYTES);
            watcher.stirred.notify_one();
        }
    }

    pub(super) fn watch(&self, report: &Report) -> Watch<'_> {
        let ending = RefCell::new(report.ending.clone().or_else(|| self.endings.get(&report.key)));
        let watcher = Rc::new(Watcher { ending, ..Watcher::default() });
        self.watchers.borrow_mut().entry(report.key.clone()).or_default().push(Rc::clone(&watcher));
        Watch { gateway: self, report: report.clone(), watcher }
    }
}

impl Watch<'_> {
    fn now(&self) -> Report {
        let report = self.gateway.report(&self.report.key).unwrap_or_else(|| self.report.clone());
        Report { ending: self.watcher.ending.borrow().clone(), ..report }
    }

    /// The task when it has ended, or as it is after `patience`.
    pub(super) async fn end_within(
        &self,
        exchange: &Exchange,
        patience: Duration,
    ) -> Result<Report, ApiError> {
        let end = async {
            while self.watcher.ending.borrow().is_none() {
                self.watcher.stirred.notified().await;
            }
        };
        exchange.while_connected(tokio::time::timeout(patience, end)).await.map(|_| self.now())
    }

    /// Sends each progress report as `line_of` puts it. Returns the task when it has ended.
    pub(super) async fn relay(
        &self,
        exchange: &Exchange,
        line_of: impl Fn(&str) -> String,
    ) -> Result<Report, ApiError> {
        loop {
            self.watcher.bytes.take();
            match self.watcher.progress.take() {
                progress if !progress.is_empty() => {
                    exchange.send(progress.iter().map(|text| line_of(text)).collect()).await?
                }
                _ if self.watcher.ending.borrow().is_some() => return Ok(self.now()),
                _ => exchange.while_connected(self.watcher.stirred.notified()).await?,
            }
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut watchers = self.gateway.watchers.borrow_mut();
        if let Some(of_task) = watchers.get_mut(&self.report.key) {
            of_task.retain(|watcher| !Rc::ptr_eq(watcher, &self.watcher));
            if of_task.is_empty() {
                watchers.remove(&self.report.key);
            }
        }
    }
}
