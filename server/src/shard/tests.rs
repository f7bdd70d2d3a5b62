//! Counts what a shard allocates, on its real sockets, under the load generator.

use std::net::TcpListener;
use std::sync::mpsc;
use std::thread::{self, ScopedJoinHandle};

use allocation_counter::measure;
use millrace_core::{LogId, LogSet, Placement, ShardId, Store};
use millrace_io::{Driver, LoopConfig, Mailbox, Shaping};
use millrace_load::{Options, Report, Scenario, Transport};
use millrace_wal::MemoryDisk;

use super::*;

const READERS: u32 = 20;
/// The events that are not counted, because buffers still grow during them.
const FIRST_EVENTS: u64 = 200;
const STEADY_EVENTS: u64 = 2000;

struct Counted<'a> {
    shard: ShardLoop,
    state: Arc<ServerState>,
    listener: TcpListener,
    load: ScopedJoinHandle<'a, Report>,
    /// For each turn that delivered an event: allocations in taking input, and in all that follows.
    turns: Vec<(u64, u64)>,
}

impl Service for Counted<'_> {
    fn turn(&mut self, net: &mut Net) -> NextTurn {
        while let Ok((stream, _)) = self.listener.accept() {
            stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
            open(&mut self.shard.frontend, net, &self.shard.security, Port::Traffic, stream.into())
                .unwrap();
        }
        let delivered = || self.state.metrics.core_sum(|stats| &stats.feed_events);
        let (before, now, mut next) = (delivered(), self.shard.begin_turn(), NextTurn::Now);
        let input = measure(|| self.shard.take_input(net, now)).count_total;
        let rest = measure(|| next = self.shard.respond(net, now)).count_total;
        self.turns.extend((delivered() > before).then_some((input, rest)));
        match next {
            _ if self.load.is_finished() => NextTurn::Stop,
            NextTurn::At(due) => NextTurn::At(due.min(Instant::now() + Duration::from_millis(5))),
            next => next,
        }
    }
}

/// Returns the allocations of the steady turns, each of which delivers one event to all readers.
fn allocations(driver: Driver, transport: Transport) -> Vec<(u64, u64)> {
    let (state, listener) = (ServerState::for_tests(), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let stores = vec![
        Store::open(LogId(0), Arc::new(MemoryDisk), &LogSet::default_of(&state.broker), 1).unwrap(),
    ];
    let placement = Arc::new(Placement::new(stores.iter().map(Store::topic_names), 1, Vec::new()));
    let mailboxes: Arc<[_]> = Arc::new([Mailbox::new(64).unwrap()]);
    let logs = [LogId(0)].into_iter();
    let channels =
        Channels::new(ShardId(0), &mailboxes, logs, &state.metrics.syncs, mpsc::channel().0);
    let core = Shard::new(
        ShardId(0),
        placement,
        stores,
        Arc::clone(&state.metrics.shards[0].core),
        [0; 32],
    );
    let shard =
        ShardLoop::new(core, channels.unwrap(), Arc::clone(&state), Arc::default(), Instant::now());
    let options = Options {
        url: format!("http://{}", listener.local_addr().unwrap()),
        readers: Some(READERS),
        events: Some(FIRST_EVENTS + STEADY_EVENTS),
        transport: Some(transport),
        timeout: Duration::from_secs(60),
        quiet: true,
        ..Options::new(Scenario::Tick)
    };
    thread::scope(|scope| {
        let load = scope.spawn(|| millrace_load::run(&options).unwrap());
        let mut counted = Counted { shard, state, listener, load, turns: Vec::new() };
        let style = LoopConfig { driver, spin: Duration::ZERO, shaping: Shaping::default() };
        millrace_io::run(style, mailboxes[0].waker(), &mut counted).unwrap();
        let report = counted.load.join().unwrap();
        assert!(!report.faults.any(), "{report}");
        counted.turns.split_off(FIRST_EVENTS as usize)
    })
}

#[test]
fn steady_delivery_allocates_nothing() {
    let drivers = [Some(Driver::Epoll), Driver::probe_uring().ok().map(|()| Driver::Uring)];
    for driver in drivers.into_iter().flatten() {
        for transport in [Transport::Websocket, Transport::Sse, Transport::Multiplexed] {
            let turns = allocations(driver, transport);
            assert_eq!(turns.len(), STEADY_EVENTS as usize);
            let unusual: Vec<_> = turns.iter().filter(|turn| **turn != (0, 0)).collect();
            // The log's index and the cache grow by doubling, and a sync is a job.
            assert!(unusual.len() < turns.len() / 20, "{driver}, {transport:?}: {unusual:?}");
        }
    }
}
