//! The `Host` header (RFC 9112, section 3.2).

use std::net::Ipv6Addr;

use crate::Error;
use crate::fields::Fields;

/// Validates the `Host` header. HTTP/1.1 needs exactly one, and HTTP/1.0 may have none.
pub(crate) fn check(fields: Fields<'_>, http10: bool) -> Result<(), Error> {
    let mut hosts = fields.values("host");
    match (hosts.next().unwrap_or_default(), hosts.next()) {
        (_, Some(_)) => Err(Error::RepeatedHost),
        ([], None) if http10 => Ok(()),
        ([], None) => Err(Error::MissingHost),
        (host, None) => is_valid(host).then_some(()).ok_or(Error::Host),
    }
}

fn is_valid(authority: &[u8]) -> bool {
    let digits = authority.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    match authority[..authority.len() - digits].strip_suffix(b":").unwrap_or(authority) {
        [b'[', literal @ .., b']'] => str::from_utf8(literal).is_ok_and(|literal| {
            // A link-local address may name its interface (RFC 6874).
            let (address, zone) = literal.split_once('%').unwrap_or((literal, ""));
            address.parse::<Ipv6Addr>().is_ok() && zone.bytes().all(is_name_char)
        }),
        name => !name.is_empty() && name.iter().copied().all(is_name_char),
    }
}

/// RFC 3986's `reg-name`, less the comma, with which a proxy joins repeated headers.
fn is_name_char(byte: u8) -> bool {
    byte.is_ascii_alphanumeric()
        || matches!(byte, b'-' | b'.' | b'_' | b'~' | b'!' | b'$'..=b'+' | b';' | b'=')
}
