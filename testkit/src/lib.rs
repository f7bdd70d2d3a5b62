//! Starts the real broker for a test, and talks to it from outside.
//!
//! Whatever is not the expected outcome panics, except in the `try_` calls. Every wait ends after
//! [`TIMEOUT`].
//!
//! ```text
//! let broker = broker!("millrace.wal.sync=50ms");
//! broker.subscribe("billing", "sales", "BROADCAST");
//! broker.publish("sales", &event("a1"));
//! assert_eq!(ids(&broker.take("billing", 1)), ["a1"]);
//! ```

mod broker;
mod calls;
mod folders;
mod http;
mod numbered;
mod process;
mod raw;
mod receiver;
mod servers;
mod socket;
mod sse;

use std::thread;
use std::time::{Duration, Instant};

pub use broker::{Broker, Launcher};
pub use folders::{copy_folder, keep_if_asked};
pub use http::{Client, Reply, encode};
pub use numbered::{all, numbers, sorted, tick};
pub use process::{Exit, Process, command};
pub use raw::Raw;
pub use receiver::{Received, Receiver};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use servers::{control_server, variable};
pub use socket::Socket;
pub use sse::{Sse, SseEvent};
pub use tungstenite;

/// How long anything may take: long enough for a machine that is busy with other work.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The path of the binary under test: `MILLRACE_TEST_BINARY` if that is set, else the one that Cargo built.
#[macro_export]
macro_rules! binary {
    () => {
        $crate::binary_or(env!("CARGO_BIN_EXE_millrace"))
    };
}

#[doc(hidden)]
pub fn binary_or(built: &str) -> String {
    let Ok(path) = std::env::var("MILLRACE_TEST_BINARY") else { return built.into() };
    // Cargo runs a test in its package's folder, and the broker runs in yet another.
    assert!(path.starts_with('/'), "MILLRACE_TEST_BINARY must be an absolute path, not {path}");
    path
}

/// A [`Launcher`] for the binary under test, with these `key=value` settings.
#[macro_export]
macro_rules! launcher {
    ($($setting:expr),* $(,)?) => {
        $crate::Launcher::new(&$crate::binary!())$(.set($setting))*
    };
}

/// A running [`Broker`] with these `key=value` settings.
#[macro_export]
macro_rules! broker {
    ($($setting:expr),* $(,)?) => {
        $crate::launcher!($($setting),*).start()
    };
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Waits until `find` has a result.
#[track_caller]
pub fn wait_for<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A valid event with nothing but this id.
pub fn event(id: impl ToString) -> Value {
    json!({"specversion": "1.0", "id": id.to_string(), "source": "/test", "type": "test"})
}

/// `object`, with the members of `more` added or replaced.
pub fn with(mut object: Value, more: Value) -> Value {
    let Value::Object(more) = more else { panic!("{more} is not an object") };
    object.as_object_mut().expect("an object").extend(more);
    object
}

/// The ids of some events, which may be bare or in envelopes.
pub fn ids(events: &[Value]) -> Vec<&str> {
    events.iter().map(|found| text(&found.get("event").unwrap_or(found)["id"])).collect()
}

/// The value, which must be a string.
#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

#[track_caller]
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in {text}"))
}
