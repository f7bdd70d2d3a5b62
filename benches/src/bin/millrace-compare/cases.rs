//! The benchmark cases, the servers that each runs on, and the targets for their results.

use serde::{Deserialize, Serialize};

use crate::servers::Kind::{
    self, Bun, Centrifugo, Glommio, Jetstream, Millrace, Monoio, Nats, Nchan, Valkey,
};
use crate::servers::Setup;

const FAN_OUT: &[Kind] = &[Millrace, Bun, Nats, Nchan, Centrifugo, Valkey, Monoio, Glommio];
const COMPETITORS: &[Kind] = &[Bun, Nats, Nchan, Centrifugo];
const LOAD_CURVE: &[Kind] = &[Millrace, Bun, Nats, Nchan];
const MILLRACE_ONLY: &[Kind] = &[Millrace];

/// The offered loads for the chart of latency against load, in events a second.
const OFFERED: [u32; 5] = [5_000, 10_000, 20_000, 40_000, 80_000];

pub(crate) struct Case {
    pub name: String,
    /// The arguments for `millrace-load`.
    pub arguments: String,
    /// More of them, each for one server.
    pub own_arguments: &'static [(Kind, &'static str)],
    pub servers: &'static [Kind],
    pub setup: Setup,
    /// This many events are published first. The server is then killed, and its next start is
    /// timed.
    pub stored_events: u64,
}

impl Case {
    pub(crate) fn arguments_for(&self, kind: Kind) -> String {
        let own = self.own_arguments.iter().filter(|(server, _)| *server == kind);
        own.fold(self.arguments.clone(), |all, (_, more)| format!("{all} {more}"))
    }

    fn with(self, own_arguments: &'static [(Kind, &'static str)]) -> Self {
        Self { own_arguments, ..self }
    }
}

pub(crate) fn all() -> Vec<Case> {
    const NATIVE: &[(Kind, &str)] = &[(Millrace, "--transport native")];
    // A log that is as large as it may be frees memory as fast as it takes some.
    const BATCHED: &[(Kind, &str)] =
        &[(Millrace, "--transport native"), (Jetstream, "--batch 500")];
    let case = |name: &str, arguments: &str, servers, setup| Case {
        name: name.to_owned(),
        arguments: arguments.to_owned(),
        own_arguments: &[],
        servers,
        setup,
        stored_events: 0,
    };
    let (usual, synced) = (Setup::default(), Setup { syncs_first: true, ..Setup::default() });
    let in_memory = Setup { more: " -Deventmesh.storage.type=memory", ..usual };
    let local = Setup { spins: true, is_local: true, ..in_memory };
    let mut cases = vec![
        case("burst", "burst", FAN_OUT, synced),
        case("burst-feed-ids", "burst --transport multiplexed", MILLRACE_ONLY, synced),
        case("burst-native", "burst", MILLRACE_ONLY, synced).with(NATIVE),
        case("burst-two-shards", "burst", MILLRACE_ONLY, Setup { has_two_shards: true, ..synced }),
        case("burst-more-readers", "burst --readers 10000", MILLRACE_ONLY, synced),
        case("tick", "tick", FAN_OUT, usual),
        case("topics", "topics", FAN_OUT, usual),
        case("topics-native", "topics", MILLRACE_ONLY, usual).with(NATIVE),
        case("topics-two-shards", "topics", MILLRACE_ONLY, Setup { has_two_shards: true, ..usual }),
        case("topics-more", "topics --topics 10000", MILLRACE_ONLY, usual),
        case("latency", "latency", FAN_OUT, usual),
        case("latency-spin", "latency", MILLRACE_ONLY, Setup { spins: true, ..usual }),
        case("idle", "idle", FAN_OUT, usual),
        case("durable", "durable", &[Millrace, Valkey, Jetstream], synced),
        case("durable-native", "durable", MILLRACE_ONLY, synced).with(NATIVE),
        case("ingest", "ingest", &[Millrace, Valkey, Jetstream], synced),
        case("ingest-http", "ingest --batch 250", MILLRACE_ONLY, synced),
        case("ingest-native", "ingest", &[Millrace, Jetstream], synced).with(BATCHED),
        case("stream", "stream", &[Millrace, Nats, Valkey, Centrifugo], usual).with(NATIVE),
        case("stream-memory", "stream", MILLRACE_ONLY, in_memory).with(NATIVE),
        case("stream-shared-memory", "stream", MILLRACE_ONLY, local),
        case("latency-shared-memory", "latency", MILLRACE_ONLY, local),
        case("queue", "queue", &[Millrace, Jetstream], usual),
        case("queue-native", "queue", MILLRACE_ONLY, usual).with(NATIVE),
        case("stalled-readers", "isolation", MILLRACE_ONLY, usual),
        case("subjects", "subjects", MILLRACE_ONLY, usual),
        case("subjects-more", "subjects --subjects 1000000", MILLRACE_ONLY, usual),
        Case { stored_events: 200_000, ..case("stored", "topics", MILLRACE_ONLY, usual) },
        Case { stored_events: 2_000_000, ..case("stored-more", "topics", MILLRACE_ONLY, usual) },
    ];
    let offering =
        |rate| case(&format!("load-{rate}"), &format!("topics --rate {rate}"), LOAD_CURVE, usual);
    cases.extend(OFFERED.map(offering));
    cases
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

/// Millrace's figure in one case, as a ratio to the best of some others.
pub(crate) struct Target {
    pub title: &'static str,
    pub case: &'static str,
    /// A case and its servers. Without servers, the bound applies to the figure itself.
    pub against: (&'static str, &'static [Kind]),
    pub bound: Bound,
}

#[rustfmt::skip]
pub(crate) const TARGETS: &[Target] = {
    use Bound::{AtLeast, AtMost};

    const fn target(title: &'static str, case: &'static str, against: (&'static str, &'static [Kind]), bound: Bound) -> Target {
        Target { title, case, against, bound }
    }
    &[
        target("burst: CPU, to Bun's", "burst", ("burst", &[Bun]), AtMost(0.85)),
        target("burst: CPU, to NATS's", "burst", ("burst", &[Nats]), AtMost(0.25)),
        target("burst with a feed id for each reader: CPU, to Bun's", "burst-feed-ids", ("burst", &[Bun]), AtMost(0.5)),
        target("tick: CPU, to Bun's", "tick", ("tick", &[Bun]), AtMost(0.9)),
        target("topics: CPU, to the best peer on WebSocket", "topics", ("topics", COMPETITORS), AtMost(0.85)),
        target("topics, native: the same", "topics-native", ("topics", COMPETITORS), AtMost(0.7)),
        target("latency: median, to the best of those", "latency", ("latency", COMPETITORS), AtMost(0.9)),
        target("latency: the same, with io.spin=200", "latency-spin", ("latency", COMPETITORS), AtMost(0.6)),
        target("idle: bytes for each connection", "idle", ("", &[]), AtMost(1500.0)),
        target("idle: memory, to Bun's", "idle", ("idle", &[Bun]), AtMost(1.0)),
        target("durable: rate, to Valkey's", "durable", ("durable", &[Valkey]), AtLeast(1.5)),
        target("durable, native: the same", "durable-native", ("durable", &[Valkey]), AtLeast(1.5)),
        target("ingest on /ws: CPU, to JetStream's", "ingest", ("ingest", &[Jetstream]), AtMost(0.4)),
        target("ingest in HTTP batches: the same", "ingest-http", ("ingest", &[Jetstream]), AtMost(0.25)),
        target("ingest, native: the same", "ingest-native", ("ingest", &[Jetstream]), AtMost(0.1)),
        target("ingest, native: CPU, to JetStream's fast batches", "ingest-native", ("ingest-native", &[Jetstream]), AtMost(0.1)),
        target("stream: rate, to core NATS's", "stream", ("stream", &[Nats]), AtLeast(1.0)),
        target("stream in memory: the same", "stream-memory", ("stream", &[Nats]), AtLeast(2.0)),
        target("stream in shared memory: the same", "stream-shared-memory", ("stream", &[Nats]), AtLeast(3.0)),
        target("latency in shared memory: median, to the best peer's", "latency-shared-memory", ("latency", COMPETITORS), AtMost(0.05)),
        target("queue: rate, to JetStream's", "queue", ("queue", &[Jetstream]), AtLeast(2.0)),
        target("queue, native: the same", "queue-native", ("queue", &[Jetstream]), AtLeast(5.0)),
        target("stalled readers: median, to that without them", "stalled-readers", ("", &[]), AtMost(1.2)),
        target("ten times the readers: CPU", "burst-more-readers", ("burst", MILLRACE_ONLY), AtMost(1.2)),
        target("ten times the topics: CPU", "topics-more", ("topics", MILLRACE_ONLY), AtMost(1.2)),
        target("ten times the subjects: CPU", "subjects-more", ("subjects", MILLRACE_ONLY), AtMost(1.2)),
        target("ten times the stored events: CPU", "stored-more", ("stored", MILLRACE_ONLY), AtMost(1.2)),
        target("two shards, to one: CPU in burst", "burst-two-shards", ("burst", MILLRACE_ONLY), AtMost(1.25)),
        target("two shards, to one: CPU in topics", "topics-two-shards", ("topics", MILLRACE_ONLY), AtMost(1.25)),
    ]
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_is_about_servers_that_run_in_its_cases() {
        let cases = all();
        let runs = |name, kind| cases.iter().any(|it| it.name == name && it.servers.contains(kind));
        for Target { title, case, against: (other, servers), .. } in TARGETS {
            assert!(
                runs(*case, &Millrace) && servers.iter().all(|kind| runs(*other, kind)),
                "{title}"
            );
        }
    }
}
