//! A `[[multicast]]` table of the policy file.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Error, Result, bail, ensure};
use ipnet::IpNet;
use itertools::Itertools;
use millrace_core::Name;
use millrace_multicast::{LineConfig, Payload};
use serde_json::{Value, json};

use super::entry::Entry;
use crate::settings::{Settings, lint, one_of, shared};

pub(super) const KEYS: [&str; 11] = [
    "topic",
    "tenant",
    "address",
    "interface",
    "ttl",
    "packet_size",
    "rate",
    "request_port",
    "request_allow",
    "request_rate",
    "payload",
];

const TABLES_MAX: usize = 256;
const ADDRESSES_MAX: usize = 16;

/// With IP's and UDP's headers, this leaves room for a tunnel's within the usual 1,500 bytes.
const PACKET_BYTES: u64 = 1400;
const REQUESTS_PER_SECOND: u64 = 10_000;

#[derive(Clone, Debug)]
pub(crate) struct MulticastTable {
    /// The file and the line of its header.
    pub(crate) place: String,
    /// The keys that it has.
    pub(super) keys: Vec<&'static str>,
    pub(crate) line: LineConfig,
    /// None, one for all addresses, or one for each.
    interfaces: Vec<Ipv4Addr>,
    pub(crate) ttl: Option<u32>,
    pub(crate) request_port: Option<u16>,
}

impl MulticastTable {
    /// `earlier` are the tables above it, with which it may share no address and no port.
    pub(super) fn read(entry: &Entry<'_>, earlier: &[Self]) -> Result<Self> {
        let place = &entry.place;
        let topic = entry
            .read("topic", topic)?
            .with_context(|| format!("{place}: this table needs a topic"))?;
        let mut request_allow = entry.parse_list("request_allow", shared::request_allow())?;
        if request_allow.is_empty() {
            request_allow.push(IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8));
        }
        let payloads = one_of(&[("data", Payload::Data), ("event", Payload::Event)]);
        let line = LineConfig {
            topic: entry.tenant()?.map_or(topic.clone(), |tenant| topic.within(&tenant)),
            addresses: entry.parse_list("address", shared::line_address())?,
            payload: entry.parse("payload", payloads)?.unwrap_or(Payload::Data),
            packet_bytes: entry.parse("packet_size", shared::packet_size())?.unwrap_or(PACKET_BYTES)
                as usize,
            rate: entry.parse("rate", shared::line_rate())?.flatten(),
            request_rate: entry
                .parse("request_rate", shared::request_rate())?
                .unwrap_or(REQUESTS_PER_SECOND),
            request_allow,
        };
        let table = Self {
            place: place.clone(),
            keys: entry.keys(),
            line,
            interfaces: entry.parse_list("interface", shared::interface())?,
            ttl: entry.parse("ttl", shared::ttl())?,
            request_port: entry.parse("request_port", shared::request_port())?,
        };
        table.check(earlier).with_context(|| place.clone())?;
        Ok(table)
    }

    fn check(&self, earlier: &[Self]) -> Result<()> {
        let addresses = &self.line.addresses;
        ensure!(
            earlier.len() < TABLES_MAX,
            "there may be at most {TABLES_MAX} [[multicast]] tables"
        );
        ensure!(!addresses.is_empty(), "this table needs an address");
        ensure!(
            addresses.len() <= ADDRESSES_MAX,
            "a table may have at most {ADDRESSES_MAX} addresses"
        );
        ensure!(
            [0, 1, addresses.len()].contains(&self.interfaces.len()),
            "interface needs one value, or one for each address"
        );
        if let Some((address, _)) = self.destinations().duplicates().next() {
            bail!("the address {address} is given twice");
        }
        for other in earlier {
            if let Some(address) = addresses.iter().find(|it| other.line.addresses.contains(it)) {
                bail!(
                    "the table at {} sends to {address} too, and a line has one topic",
                    other.place
                );
            }
            if let Some(port) =
                self.request_port.filter(|it| *it != 0 && other.request_port == Some(*it))
            {
                bail!("the table at {} has request_port {port} too", other.place);
            }
        }
        Ok(())
    }

    /// Each address, with the interface to send to it from.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = (SocketAddrV4, Option<Ipv4Addr>)> {
        let mut interfaces = self.interfaces.iter().copied().cycle();
        self.line.addresses.iter().map(move |address| (*address, interfaces.next()))
    }

    pub(super) fn warnings(&self, settings: &Settings) -> impl Iterator<Item = String> {
        let has = |key| self.keys.contains(&key);
        let is_local = self.line.addresses.iter().all(|address| address.ip().is_loopback());
        let problems = [
            (
                has("request_port") && !has("request_allow") && !is_local,
                "without request_allow, only this machine may request gaps",
            ),
            (
                !has("request_port") && (has("request_allow") || has("request_rate")),
                "without request_port, nobody can request gaps",
            ),
            (
                has("tenant") && settings.access_file.is_none(),
                "this line sends nothing, since there are no tenants without millrace.access.file",
            ),
        ];
        let found = problems.into_iter().filter(|(holds, _)| *holds);
        found.map(|(_, problem)| format!("{}: {problem}", self.place))
    }

    /// Each key that has a value.
    pub(super) fn values(&self) -> impl Iterator<Item = (&'static str, Value)> {
        fn texts(all: &[impl ToString]) -> Value {
            json!((!all.is_empty()).then(|| Vec::from_iter(all.iter().map(ToString::to_string))))
        }
        let line = &self.line;
        let values = [
            json!(line.topic.as_str()),
            json!(line.topic.tenant()),
            texts(&line.addresses),
            texts(&self.interfaces),
            json!(self.ttl),
            json!(line.packet_bytes),
            json!(line.rate),
            json!(self.request_port),
            texts(&line.request_allow),
            json!(line.request_rate),
            json!(if line.payload == Payload::Data { "data" } else { "event" }),
        ];
        KEYS.into_iter().zip(values).filter(|(_, value)| !value.is_null())
    }
}

fn topic(text: &str) -> Result<Name> {
    ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "topic is not text in UTF-8");
    ensure!(
        !text.contains(['*', '>']),
        "topic cannot be a pattern, since a line numbers its events by one topic's offsets"
    );
    lint::check_denied("topic", text).map_err(Error::msg)?;
    let topic = Name::topic(text)?;
    ensure!(
        !topic.is_dead_letters(),
        "topic must not end in _DLQ, since a dead letter cannot be refused for its size"
    );
    Ok(topic)
}
