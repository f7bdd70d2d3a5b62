//! A JSON Web Key Set that changes while the broker runs: where it is read from, and the logins
//! that wait for it.

use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http::Uri;

use super::Keys;
use crate::settings::read_text;

const BYTES_MAX: u64 = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Anyone can send a token with an unknown `kid`, so such tokens cause at most one read in this
/// time.
const REFRESH_PAUSE: Duration = Duration::from_secs(5);
const WAITING_MAX: usize = 1024;

/// The access file's settings for the key set.
#[derive(Clone)]
pub(crate) struct Jwks {
    pub(crate) source: Source,
    pub(crate) refresh: Duration,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Source {
    File(PathBuf),
    Url(Uri),
}

impl Source {
    /// Reads the keys. This blocks, so no shard may call it.
    pub(crate) fn read(&self) -> Result<Keys> {
        let text = match self {
            Self::File(path) => read_text(path),
            Self::Url(url) => fetch(url),
        };
        text.and_then(|text| Keys::of_jwks(&text)).context("cannot read the keys of [jwt] jwks")
    }
}

fn fetch(url: &Uri) -> Result<String> {
    let request = crate::http_client::agent(FETCH_TIMEOUT).get(url);
    let response = request.header("accept", "application/json, application/jwk-set+json").call()?;
    let status = response.status();
    ensure!(!status.is_redirection(), "its server answers {status}, and no redirect is followed");
    ensure!(status.is_success(), "its server answers {status}");
    Ok(response.into_body().into_with_config().limit(BYTES_MAX).read_to_string()?)
}

/// The logins that wait for the key set to be read again, because it lacks their key.
#[derive(Default)]
pub(crate) struct RefreshRequests {
    state: Mutex<State>,
    requested: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Vec<Box<dyn FnOnce() + Send>>,
    completed_at: Option<Instant>,
}

impl RefreshRequests {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under the lock")
    }

    /// Has `then` called after the next read. Returns false if the last read was too recent, or too
    /// many logins wait.
    pub(crate) fn request(&self, then: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.state();
        let is_too_soon = state.completed_at.is_some_and(|at| at.elapsed() < REFRESH_PAUSE);
        if is_too_soon || state.waiting.len() == WAITING_MAX {
            return false;
        }
        state.waiting.push(Box::new(then));
        self.requested.notify_one();
        true
    }

    /// Waits for a request for up to `time`, and returns whether there is one.
    pub(crate) fn wait(&self, time: Duration) -> bool {
        let waited =
            self.requested.wait_timeout_while(self.state(), time, |it| it.waiting.is_empty());
        !waited.expect("nothing panics under the lock").0.waiting.is_empty()
    }

    /// Resumes the waiting logins. The pause begins first, so that one which still lacks its key is
    /// refused and does not wait again.
    pub(crate) fn complete(&self) {
        let fresh = State { waiting: Vec::new(), completed_at: Some(Instant::now()) };
        let State { waiting, .. } = std::mem::replace(&mut *self.state(), fresh);
        waiting.into_iter().for_each(|then| then());
    }
}
