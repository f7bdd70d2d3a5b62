//! The syntaxes of the policy file's keys. A setting shares that of the key that replaces it.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use ipnet::IpNet;

use super::syntax::{DURATION_MAX, SIZE_MAX, Syntax, blocks, duration, number, rate, size};

pub(crate) fn sync() -> Syntax<Option<Duration>> {
    duration("1ms", DURATION_MAX).or_word("always")
}

pub(crate) fn retention_size() -> Syntax<u64> {
    size("64KiB", SIZE_MAX)
}

pub(crate) fn retention_age() -> Syntax<Duration> {
    duration("100ms", DURATION_MAX)
}

pub(crate) fn snapshot_size() -> Syntax<u64> {
    size("0", SIZE_MAX)
}

pub(crate) fn history() -> Syntax<usize> {
    number(0..=1_000_000)
}

pub(crate) fn dedup_window() -> Syntax<Option<Duration>> {
    duration("0", DURATION_MAX).zero_is_off()
}

pub(crate) fn line_address() -> Syntax<SocketAddrV4> {
    let is_usable =
        |it: &SocketAddrV4| it.port() != 0 && !it.ip().is_unspecified() && !it.ip().is_broadcast();
    Syntax::new("an IPv4 address and a port, such as 233.252.0.1:30001", move |text| {
        text.parse().ok().filter(is_usable)
    })
}

pub(crate) fn interface() -> Syntax<Ipv4Addr> {
    Syntax::new("the IPv4 address that this machine has on the interface", |text| {
        text.parse().ok().filter(|it: &Ipv4Addr| !it.is_multicast())
    })
}

pub(crate) fn ttl() -> Syntax<u32> {
    number(1..=255)
}

pub(crate) fn packet_size() -> Syntax<u64> {
    size("64", "65507")
}

pub(crate) fn line_rate() -> Syntax<Option<u64>> {
    rate("1TB").zero_is_off()
}

pub(crate) fn request_port() -> Syntax<u16> {
    number(0..=u16::MAX)
}

pub(crate) fn request_rate() -> Syntax<u64> {
    number(1..=1_000_000)
}

pub(crate) fn request_allow() -> Syntax<IpNet> {
    Syntax::new("an IPv4 address or a CIDR block, such as 192.0.2.0/24", |text| {
        blocks().parse(text)?.pop().filter(|block| block.addr().is_ipv4())
    })
}
