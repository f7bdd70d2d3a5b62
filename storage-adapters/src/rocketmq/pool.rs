//! The connections to name servers and brokers: at most one for each address and kind of traffic.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::time::sleep;

use super::connection::{Connection, Connector};
use super::error::Result;
use super::task;

/// A server that is down gets one connection attempt in this time, however many tasks need it.
const RECONNECT_DELAY: Duration = Duration::from_millis(100);

/// Writes have a connection of their own, so that the response to a send never waits behind a backlog.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Traffic {
    Writes,
    Reads,
}

/// One attempt to connect. Every task that needs the connection awaits the same attempt.
type Attempt = Shared<LocalBoxFuture<'static, Result<Rc<Connection>>>>;

pub(super) struct ConnectionPool {
    connector: Connector,
    attempts: RefCell<HashMap<(String, Traffic), Attempt>>,
}

impl ConnectionPool {
    pub(super) fn new(connector: Connector) -> Self {
        Self { connector, attempts: RefCell::default() }
    }

    /// Returns the open connection to `address`, and connects first if there is none.
    pub(super) async fn get(&self, address: &str, traffic: Traffic) -> Result<Rc<Connection>> {
        let key = (address.to_owned(), traffic);
        let known = self.attempts.borrow().get(&key).filter(|it| is_usable(it)).cloned();
        known.unwrap_or_else(|| self.start_attempt(key)).await
    }

    fn start_attempt(&self, key: (String, Traffic)) -> Attempt {
        let connecting = self.connector.clone().connect(key.0.clone());
        let attempt = task::spawn_detached(async {
            let result = connecting.await;
            if result.is_err() {
                sleep(RECONNECT_DELAY).await;
            }
            result
        });
        let attempt = attempt.boxed_local().shared();
        let mut attempts = self.attempts.borrow_mut();
        attempts.retain(|_, attempt| is_usable(attempt));
        attempts.insert(key, attempt.clone());
        attempt
    }
}

/// An attempt is usable while it is in progress, and then while its connection stays open.
fn is_usable(attempt: &Attempt) -> bool {
    attempt.peek().is_none_or(|result| result.as_ref().is_ok_and(|connection| connection.is_open()))
}
