//! Tracks whether Kafka is reachable, and if not, why.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use super::client::unavailable;
use crate::{BackendError, ErrorKind, Report, Reporter};

/// The source of every [`Report::Up`] and [`Report::Down`].
pub(super) struct Health {
    report: Reporter,
    retry_interval: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_up: bool,
    /// When `Down` was last reported. `None` unless there is an outage.
    reported_down_at: Option<Instant>,
    /// Why a connection last failed. librdkafka does not repeat an error, so this stays valid until
    /// it reports another.
    cause: Option<BackendError>,
    cluster_id: Option<String>,
    cluster_generation: u64,
}

impl Health {
    pub(super) fn new(report: Reporter, retry_interval: Duration) -> Self {
        Self { report, retry_interval, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    pub(super) fn on_response(&self, cluster_id: Option<String>) {
        let mut state = self.state();
        if let Some(id) = cluster_id {
            let is_other = state.cluster_id.replace(id.clone()).is_some_and(|known| known != id);
            state.cluster_generation += u64::from(is_other);
        }
        (state.reported_down_at, state.cause) = (None, None);
        if !std::mem::replace(&mut state.is_up, true) {
            (self.report)(Report::Up);
        }
    }

    /// Records that a request got no response.
    pub(super) fn on_no_response(&self) {
        let mut state = self.state();
        if state.reported_down_at.is_none() {
            self.report_down(&mut state);
        }
    }

    /// Handles one of librdkafka's errors, most of which concern a single broker.
    pub(super) fn on_client_error(&self, code: Code, reason: &str) {
        if code == Code::AllBrokersDown {
            return self.on_no_response();
        }
        if let Some(error) = connection_error(code, reason) {
            self.set_cause(error);
        }
    }

    /// Records why a connection has failed, or is about to fail.
    pub(super) fn set_cause(&self, error: BackendError) {
        let mut state = self.state();
        let is_new_kind = state.cause.replace(error.clone()).is_none_or(|it| it.kind != error.kind);
        if is_new_kind && error.kind == ErrorKind::Denied && !state.is_up {
            self.report_down(&mut state);
        }
    }

    /// Repeats `Down` when that is due.
    pub(super) fn tick(&self) {
        let mut state = self.state();
        if state.reported_down_at.is_some_and(|said| said.elapsed() >= self.retry_interval) {
            self.report_down(&mut state);
        }
    }

    /// Why Kafka is unreachable, if it is.
    pub(super) fn outage(&self) -> Option<BackendError> {
        let state = self.state();
        state.reported_down_at.map(|_| state.error())
    }

    /// Counts how often the cluster id has changed. A new cluster has none of the old one's data.
    pub(super) fn cluster_generation(&self) -> u64 {
        self.state().cluster_generation
    }

    fn report_down(&self, state: &mut State) {
        (state.is_up, state.reported_down_at) = (false, Some(Instant::now()));
        (self.report)(Report::Down(state.error()));
    }
}

impl State {
    fn error(&self) -> BackendError {
        self.cause.clone().unwrap_or_else(|| unavailable("Kafka does not answer"))
    }
}

fn connection_error(code: Code, reason: &str) -> Option<BackendError> {
    let denied =
        |what| BackendError { kind: ErrorKind::Denied, message: format!("{what}: {reason}") };
    // These two codes also stand for a connection that merely broke during its handshake.
    let has_broken = ["Disconnected", "transport failure", "Timed out", "reset by peer"]
        .iter()
        .any(|marker| reason.contains(marker));
    let is_about_tls = ["certificate", "alert"].iter().any(|marker| reason.contains(marker));
    match code {
        Code::Authentication if !has_broken => {
            Some(denied("Kafka refuses the user name, the password or the SASL mechanism"))
        }
        Code::SSL | Code::BrokerTransportFailure if is_about_tls && !has_broken => {
            Some(denied("a certificate is refused, by Kafka or by us"))
        }
        Code::Authentication | Code::SSL | Code::BrokerTransportFailure | Code::Resolve => {
            Some(unavailable(format!("Kafka cannot be reached: {reason}")))
        }
        _ => None,
    }
}
