//! Shows which topics refuse publishes, and because of which subscription.

use std::collections::BTreeMap;

use millrace_core::{ErrorCode, Refusal};
use millrace_telemetry::{Attributes, Metric, Samples};
use serde_json::{Map, Value};

use crate::state::ServerState;

/// The reasons that always have a series, so that an alert sees them return to zero.
const REASONS: [ErrorCode; 3] =
    [ErrorCode::BacklogFull, ErrorCode::RetentionFull, ErrorCode::DiskFull];

/// Under access rules and without an admin token, any local user can read readiness and the metrics,
/// and must not learn the names of other users' topics and clients.
fn shows_names(state: &ServerState) -> bool {
    let config = &state.frontend_config;
    config.admin_token.is_some()
        || (state.settings.access_file.is_none() && !(config.has_shared_rules)())
}

fn describe(refusal: &Refusal, shows_names: bool) -> Attributes {
    let Refusal { topic, code, subscription } = refusal;
    let names = [
        ("tenant", topic.tenant()),
        ("topic", Some(topic.as_str())),
        ("subscription", subscription.as_deref()),
    ];
    let names = names.into_iter().filter_map(|(key, name)| Some((key, name?)));
    let all = [("reason", code.name())].into_iter().chain(names.filter(|_| shows_names));
    all.map(|(key, value)| (key, value.to_owned())).collect()
}

/// The list for `/admin/ready`.
pub(super) fn list(state: &ServerState) -> Vec<Value> {
    let shows_names = shows_names(state);
    let object = |refusal| {
        let members = describe(refusal, shows_names).into_iter();
        Map::from_iter(members.map(|(key, value)| (key.to_owned(), value.into()))).into()
    };
    state.broker.refusals.list().iter().map(object).collect()
}

pub(super) fn metric(state: &ServerState) -> Metric {
    let shows_names = shows_names(state);
    let mut series = BTreeMap::from(REASONS.map(|it| (vec![("reason", it.name().into())], 0.0)));
    for refusal in state.broker.refusals.list() {
        *series.entry(describe(&refusal, shows_names)).or_default() += 1.0;
    }
    let help = "Topics that refuse publishes, by the reason and the subscription. At most 100 are counted.";
    let samples = Samples::Gauge(series.into_iter().collect());
    Metric { name: "millrace_topics_refusing", help, samples }
}
