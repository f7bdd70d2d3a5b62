//! What name servers know: the brokers of each cluster, and the queues of each topic.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::DecodeError;

const MAY_WRITE: u32 = 2;
const MAY_READ: u32 = 4;

/// The queues that a topic has on one broker. Their ids count from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerQueues {
    /// The broker's name, which a master shares with its replicas.
    pub broker: String,
    /// The master's `host:port`, unless the master is down.
    pub master: Option<String>,
    /// How many queues may be read.
    pub readable: u32,
    /// How many queues may be written.
    pub writable: u32,
}

/// Brokers that belong together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// Each broker's name, and the `host:port` of its master unless that is down.
    pub brokers: BTreeMap<String, Option<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Broker {
    #[serde(default)]
    cluster: String,
    broker_name: String,
    broker_addrs: BTreeMap<String, String>,
}

impl Broker {
    fn master(&self) -> Option<String> {
        self.broker_addrs.get("0").cloned()
    }
}

impl BrokerQueues {
    /// Reads a topic's route.
    pub fn decode_all(body: &[u8]) -> Result<Vec<Self>, DecodeError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Route {
            queue_datas: Vec<Queues>,
            broker_datas: Vec<Broker>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Queues {
            broker_name: String,
            read_queue_nums: u32,
            write_queue_nums: u32,
            perm: u32,
        }
        let route: Route = parse(body)?;
        let masters: BTreeMap<_, _> =
            route.broker_datas.iter().map(|it| (&it.broker_name, it.master())).collect();
        let entry = |queues: Queues| {
            let if_allowed = |right, count| if queues.perm & right == 0 { 0 } else { count };
            Self {
                master: masters.get(&queues.broker_name).cloned().flatten(),
                readable: if_allowed(MAY_READ, queues.read_queue_nums),
                writable: if_allowed(MAY_WRITE, queues.write_queue_nums),
                broker: queues.broker_name,
            }
        };
        Ok(route.queue_datas.into_iter().map(entry).collect())
    }
}

impl Cluster {
    /// Reads all clusters, by name.
    pub fn decode_all(body: &[u8]) -> Result<BTreeMap<String, Self>, DecodeError> {
        #[derive(Deserialize)]
        struct Clusters {
            #[serde(rename = "brokerAddrTable")]
            brokers: Option<BTreeMap<String, Broker>>,
        }
        let mut clusters = BTreeMap::<String, Self>::new();
        for broker in parse::<Clusters>(body)?.brokers.unwrap_or_default().into_values() {
            let master = broker.master();
            clusters.entry(broker.cluster).or_default().brokers.insert(broker.broker_name, master);
        }
        Ok(clusters)
    }
}

/// Reads the names of all topics.
pub fn topic_list(body: &[u8]) -> Result<Vec<String>, DecodeError> {
    #[derive(Deserialize)]
    struct Topics {
        #[serde(default, rename = "topicList")]
        names: Vec<String>,
    }
    parse(body).map(|topics: Topics| topics.names)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    serde_json::from_slice(&quote_keys(body)).map_err(|_| DecodeError("a body is not valid JSON"))
}

/// Converts RocketMQ's dialect, in which integer keys are bare (`{0:"host:10911"}`), to JSON.
fn quote_keys(dialect: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(dialect.len());
    let (mut in_string, mut is_escaped) = (false, false);
    for &byte in dialect {
        if byte == b':' && !in_string {
            let is_numeric = |byte: &&u8| byte.is_ascii_digit() || **byte == b'-';
            let digits = json.iter().rev().take_while(is_numeric).count();
            if digits > 0 {
                json.insert(json.len() - digits, b'"');
                json.push(b'"');
            }
        }
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = in_string && byte == b'\\' && !is_escaped;
        json.push(byte);
    }
    json
}
