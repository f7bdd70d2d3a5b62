//! `millrace-load` against the broker, with each way of splitting its work.

use std::thread;
use std::time::{Duration, SystemTime};

use millrace_load::{Options, Report, Scenario, Transport, run};
use millrace_testkit::{Broker, TIMEOUT, broker, eventually};

fn options(broker: &Broker, scenario: Scenario) -> Options {
    let pid = Some(broker.process.pid());
    Options { url: broker.url(""), pid, timeout: TIMEOUT, quiet: true, ..Options::new(scenario) }
}

#[track_caller]
fn run_without_faults(options: &Options) -> Report {
    let report = run(options).unwrap();
    assert!(!report.faults.any(), "{report}");
    report
}

#[test]
fn threads_account_for_every_delivery_on_every_transport() {
    let broker = broker!("millrace.io.spin=50");
    for transport in
        [Transport::Websocket, Transport::Sse, Transport::Multiplexed, Transport::Native]
    {
        let (topics, readers, publishers, events) = (Some(2), Some(7), Some(2), Some(301));
        let defaults = options(&broker, Scenario::Burst);
        let report = run_without_faults(&Options {
            threads: 3,
            transport: Some(transport),
            topics,
            readers,
            publishers,
            events,
            ..defaults
        });
        assert_eq!((report.counts.accepted, report.counts.delivered), (301, 301 * 7));
        assert_eq!(report.generator.threads, 3);
    }
    let report = run_without_faults(&Options {
        threads: 2,
        events: Some(500),
        ..options(&broker, Scenario::Queue)
    });
    assert_eq!(report.counts.acked, 500);
}

#[test]
fn every_way_to_stream_and_to_work_accounts_for_every_event() {
    let broker = broker!();
    let native =
        |scenario| Options { transport: Some(Transport::Native), ..options(&broker, scenario) };
    let batched = Options { batch: Some(250), ..options(&broker, Scenario::Ingest) };
    for options in [
        batched,
        options(&broker, Scenario::Ingest),
        native(Scenario::Stream),
        native(Scenario::Queue),
    ] {
        let counts = run_without_faults(&Options { events: Some(3001), ..options }).counts;
        assert!(counts.accepted == 3001 && [0, 3001].contains(&counts.delivered), "{counts:?}");
    }
}

#[test]
fn a_reader_of_one_subject_gets_only_that() {
    let broker = broker!();
    let (topics, subjects, readers, events) = (Some(2), Some(10), Some(19), Some(100));
    let defaults = options(&broker, Scenario::Market);
    let report = run_without_faults(&Options {
        topics,
        subjects,
        readers,
        events,
        rate: Some(1000),
        ..defaults
    });
    assert_eq!(report.counts.delivered, 2 * 19 * 5);
}

#[test]
fn connections_come_from_each_source_address() {
    let broker = broker!();
    let source = vec!["127.7.0.0/30".parse().unwrap(), "127.8.0.1/32".parse().unwrap()];
    let (readers, duration) = (Some(6), Some(Duration::from_secs(2)));
    let options = Options { source, readers, duration, ..options(&broker, Scenario::Idle) };
    thread::scope(|scope| {
        scope.spawn(|| run_without_faults(&options));
        eventually("all three addresses are connected", || {
            let list = broker.admin.get("/admin/connections").expect(200).text;
            ["127.7.0.1:", "127.7.0.2:", "127.8.0.1:"].iter().all(|source| list.contains(source))
        });
    });
}

#[test]
fn results_merge_only_if_they_are_of_one_load_at_one_time() {
    let broker = broker!();
    let defaults = Options {
        topics: Some(3),
        publishers: Some(2),
        rate: Some(500),
        events: Some(50),
        ..options(&broker, Scenario::Topics)
    };
    let start = SystemTime::now() + Duration::from_secs(3);
    let (first, second) = (
        run_without_faults(&Options { start_at: Some(start), ..defaults.clone() }),
        run_without_faults(&defaults),
    );
    assert!(first.began >= start.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64());
    let error =
        |other: &Report| Report::merge(vec![first.clone(), other.clone()]).unwrap_err().to_string();
    assert!(error(&second).contains("--start-at"));

    let file = serde_json::to_string(&Report {
        began: first.began,
        seconds: first.seconds,
        ..second.clone()
    })
    .unwrap();
    let mut other: Report = serde_json::from_str(&file).unwrap();
    let merged = Report::merge(vec![first.clone(), other.clone()]).unwrap();
    assert_eq!((merged.workload.topics, merged.counts.delivered), (6, 100));
    let slowest = |report: &Report| report.latency_us.delivery.unwrap().max;
    assert_eq!(slowest(&merged), slowest(&first).max(slowest(&second)));

    other.workload.event_bytes += 1;
    assert!(error(&other).contains("257-byte"));
}

#[test]
fn an_overloaded_broker_holds_its_publishers_back_and_loses_nothing() {
    let broker = broker!();
    let (duration, warm_up) = (Some(Duration::from_secs(2)), Some(Duration::ZERO));
    let report =
        run_without_faults(&Options { duration, warm_up, ..options(&broker, Scenario::Overload) });
    assert_eq!((report.timeline.len(), report.counts.delivered), (20, report.counts.published));
}
