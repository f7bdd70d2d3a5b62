//! Looking up headers by name. A request has few, so a scan beats building a map.

use httparse::Header;

/// The headers of one request, in the order they were sent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub(crate) &'a [Header<'a>]);

impl<'a> Fields<'a> {
    /// The value of every header called `name`.
    pub(crate) fn values(self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(|field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value)
    }

    /// The items of a comma-separated list, which may be spread over repeated headers.
    pub(crate) fn items(self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name).flat_map(|list| list.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
    }

    pub(crate) fn has_token(self, name: &str, token: &str) -> bool {
        self.items(name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
    }
}
