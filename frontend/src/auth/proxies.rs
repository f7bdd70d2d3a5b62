//! Finds the client behind the proxies that the operator trusts.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

/// The networks whose `X-Forwarded-For` is believed.
#[derive(Clone, Copy, Debug)]
pub struct Proxies<'a>(pub &'a [IpNet]);

impl Proxies<'_> {
    /// The header in which each proxy appends the address that it was called from.
    pub const HEADER: &'static str = "x-forwarded-for";

    /// Whether this is the address of a trusted proxy.
    pub(crate) fn include(self, address: SocketAddr) -> bool {
        let address = address.ip().to_canonical();
        self.0.iter().any(|network| network.contains(&address))
    }

    /// Returns the client of a request from `peer`, given the values of [`Self::HEADER`] in their
    /// order.
    ///
    /// That is the last address that is not a trusted proxy's, since the client may have forged any
    /// before it. If all are trusted, it is the first.
    pub fn client<'v>(
        self,
        peer: SocketAddr,
        values: impl Iterator<Item = &'v [u8]>,
    ) -> SocketAddr {
        if !self.include(peer) {
            return peer;
        }
        let entries = values.flat_map(|value| value.split(|byte| *byte == b','));
        let addresses = entries.map(<[u8]>::trim_ascii).filter(|it| !it.is_empty()).map(address);
        addresses.reduce(|before, it| if self.include(it) { before } else { it }).unwrap_or(peer)
    }
}

/// Parses one entry. The port is 0 unless the proxy gave one. An entry that is not an address, such
/// as `unknown`, becomes 0.0.0.0, so that it gains the rights of neither the proxy nor an earlier
/// entry.
fn address(entry: &[u8]) -> SocketAddr {
    let text = str::from_utf8(entry).unwrap_or_default();
    text.parse().unwrap_or_else(|_| {
        let ip = text.trim_matches(['[', ']']).parse::<IpAddr>();
        SocketAddr::new(ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0)
    })
}
