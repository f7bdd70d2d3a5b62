//! RocketMQ 4 and 5, over the remoting protocol.
//!
//! One thread runs everything as tokio tasks, so that a waiting tail costs a few kilobytes:
//!
//! - `client` reaches name servers and brokers through a `pool` of `connection`s, and `health` probes them;
//! - `topic` keeps each topic's route, and `create` creates a missing topic on a broker;
//! - `writer` keeps one batch in flight for each queue;
//! - `tail` merges the batches of its `pull` or `pop` readers into one report at a time;
//! - `seek` finds the offsets at which those readers start.

mod batch;
mod client;
mod connection;
mod create;
mod error;
mod health;
mod lite;
mod pool;
mod pop;
mod pull;
mod saved_routes;
mod seek;
mod tail;
mod task;
mod tls;
mod topic;
#[doc(hidden)] // Public for the fuzzer and the tests.
pub mod wire;
mod writer;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use millrace_core::{Name, TailFrom};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::spawn_local;

use self::client::{Client, Groups};
use self::connection::Connector;
use self::tail::Tail;
pub use self::wire::Keys;
use self::writer::Writer;
use crate::names::{NameMapper, NamingRules};
use crate::{Backend, BackendOptions, OutgoingEvent, ProduceId, Reporter, TailId};

/// The name that a cluster has unless its operator gives it another.
pub const DEFAULT_CLUSTER: &str = "DefaultCluster";

const NAMING_RULES: NamingRules = NamingRules {
    punctuation: "%|-",
    // As in RocketMQ's own namespaces.
    separator: '%',
    bytes_max: 127,
    is_reserved: |name| {
        let prefixes = ["rmq_sys_", "RMQ_SYS_", "%RETRY%", "%DLQ%", "%LMQ%"];
        prefixes.iter().any(|prefix| name.starts_with(prefix))
            || matches!(name, "TBW102" | "SCHEDULE_TOPIC_XXXX" | "SELF_TEST_TOPIC")
            || matches!(name, "OFFSET_MOVED_EVENT" | "BenchmarkTest" | "CHECKPOINT_TOPIC")
            || name == "TRANS_CHECK_MAX_TIME_TOPIC"
    },
};

/// The settings that only RocketMQ has.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The name servers, each as `host:port`. The next is tried when one fails.
    pub name_servers: Vec<String>,
    /// Where topics are created. By default `DefaultCluster`, or else the only cluster.
    pub cluster: Option<String>,
    /// How shared tails consume. Other tails, and those of lite topics, always pull.
    pub consume: Consume,
    /// Whether lite topics are stored as RocketMQ's own Lite Topics, which needs version 5.
    pub has_lite_topics: bool,
    /// The account's keys, which sign every request.
    pub keys: Option<Keys>,
    /// Whether name servers and brokers are reached over TLS.
    pub tls: bool,
    /// The folder that keeps the queues of each topic that is written to, across restarts.
    pub routes_dir: Option<PathBuf>,
}

/// A way to read a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Consume {
    /// The caller keeps the position.
    #[default]
    Pull,
    /// The broker keeps the position. This needs version 5.
    Pop,
}

/// Why a client cannot be created. It never contains a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The list of name servers is empty.
    #[error("RocketMQ needs the address of a name server")]
    NoNameServer,
    /// This name server's address is malformed.
    #[error("the RocketMQ name server {0:?} must be given as host:port")]
    Address(String),
    /// The namespace and the suffix give no legal group name.
    #[error("the namespace and the group suffix make no legal name for a RocketMQ group")]
    Group,
    /// No certificate authority was found, so no server could be verified.
    #[error("{} holds no certificate authority: {problem}", path.as_deref().unwrap_or("the system".as_ref()).display())]
    Authorities {
        /// Where they were looked for, if not in the system's store.
        path: Option<PathBuf>,
        /// What was wrong there.
        problem: String,
    },
    /// The client's thread or its runtime cannot be started.
    #[error("the RocketMQ client cannot start a thread: {0}")]
    Thread(#[from] io::Error),
}

/// Checks the settings, and reads the files that they name. It connects to nothing.
pub fn check(config: &Config, options: &BackendOptions) -> Result<(), Error> {
    prepare(config, options).map(drop)
}

/// Starts a client, and does not wait for the server.
pub fn connect(
    config: Config,
    options: BackendOptions,
    report: Reporter,
) -> Result<Box<dyn Backend>, Error> {
    let (connector, groups) = prepare(&config, &options)?;
    let (commands, inbox) = mpsc::unbounded_channel();
    task::start_thread(async move || {
        serve(Rc::new(Client::new(config, options, report, connector, groups)), inbox).await;
    })?;
    Ok(Box::new(RocketMq(commands)))
}

fn prepare(config: &Config, options: &BackendOptions) -> Result<(Connector, Groups), Error> {
    if config.name_servers.is_empty() {
        return Err(Error::NoNameServer);
    }
    if let Some(address) = config.name_servers.iter().find(|it| connection::host(it).is_none()) {
        return Err(Error::Address(address.clone()));
    }
    let names = NameMapper::new(
        NamingRules { bytes_max: 120, ..NAMING_RULES },
        options.namespace.as_deref(),
    );
    let group = |role| {
        let name = Name::topic(&format!("millrace-{role}{}", options.group_suffix)).ok();
        name.and_then(|name| names.to_backend(&name).ok()).ok_or(Error::Group)
    };
    let groups = Groups { send: group("send")?, pull: group("pull")?, pop: group("pop")? };
    let tls = config.tls.then(|| tls::connector(&options.tls)).transpose()?;
    Ok((Connector { tls, keys: config.keys.clone() }, groups))
}

enum Command {
    Produce { id: ProduceId, topic: Name, events: Vec<OutgoingEvent>, started_at: Instant },
    Tail { id: TailId, topic: Name, from: TailFrom, is_shared: bool },
    Advance(TailId),
    Untail(TailId),
    ListTopics,
}

async fn serve(client: Rc<Client>, mut inbox: UnboundedReceiver<Command>) {
    let _health = task::spawn(health::watch(client.clone()));
    let writer = Rc::new(Writer::new(client.clone()));
    let mut tails = HashMap::new();
    while let Some(command) = inbox.recv().await {
        match command {
            Command::Produce { id, topic, events, started_at } => {
                writer.write(id, &topic, events, started_at);
            }
            Command::Tail { id, topic, from, is_shared } => {
                // POP may reorder, and a lite topic keeps its order.
                let may_pop = is_shared && !topic.is_lite();
                let consume = if may_pop { client.config.consume } else { Consume::Pull };
                tails.insert(id, Tail::start(client.clone(), id, &topic, from, consume));
            }
            Command::Advance(id) => {
                if let Some(tail) = tails.get(&id) {
                    tail.advance();
                }
            }
            Command::Untail(id) => drop(tails.remove(&id)),
            Command::ListTopics => drop(spawn_local(topic::list(client.clone()))),
        }
    }
}

/// The handle to the client's thread. Dropping it closes the channel, which ends the thread and all
/// its connections.
struct RocketMq(UnboundedSender<Command>);

impl RocketMq {
    fn send(&self, command: Command) {
        self.0.send(command).expect("the thread runs until this sender is dropped");
    }
}

impl Backend for RocketMq {
    fn produce(&mut self, id: ProduceId, topic: &Name, events: Vec<OutgoingEvent>) {
        self.send(Command::Produce {
            id,
            topic: topic.clone(),
            events,
            started_at: Instant::now(),
        });
    }

    fn tail(&mut self, id: TailId, topic: &Name, from: TailFrom, is_shared: bool) {
        self.send(Command::Tail { id, topic: topic.clone(), from, is_shared });
    }

    fn advance(&mut self, id: TailId) {
        self.send(Command::Advance(id));
    }

    fn untail(&mut self, id: TailId) {
        self.send(Command::Untail(id));
    }

    fn list_topics(&mut self) {
        self.send(Command::ListTopics);
    }
}
