//! The request line and the headers. `httparse` reads the syntax; this module validates the meaning.

use std::fmt;
use std::mem::MaybeUninit;

use bytes::Buf;
use httparse::{Header, Request, Status};

use crate::fields::Fields;
use crate::limits::{HEAD_BYTES_MAX, HEADERS_MAX};
use crate::{Coding, Error, Framing, host, target};

/// Stack space for the headers of one request. It is uninitialised, so creating it costs nothing.
pub struct HeaderSlots<'a>([MaybeUninit<Header<'a>>; HEADERS_MAX]);

impl HeaderSlots<'_> {
    /// Empty slots.
    #[inline]
    pub fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; HEADERS_MAX])
    }
}

impl Default for HeaderSlots<'_> {
    #[inline]
    fn default() -> Self {
        Self::new()
    }
}

/// All of a request that comes before its body, borrowed from the input.
pub struct Head<'a> {
    /// The method, as sent.
    pub method: &'a str,
    /// Still percent-encoded. Starts with `/`, except in `OPTIONS *`.
    pub path: &'a str,
    /// Still percent-encoded, without the `?`. Empty if there is none.
    pub query: &'a str,
    /// The client speaks HTTP/1.0, and so cannot read a chunked answer.
    pub http10: bool,
    /// The client is willing to send another request on this connection.
    pub keep_alive: bool,
    /// The client waits for `100 Continue` before it sends the body.
    pub expects_continue: bool,
    /// Where the body ends.
    pub framing: Framing,
    fields: Fields<'a>,
}

impl<'a> Head<'a> {
    /// Reads one head and advances `input` past it.
    ///
    /// While the head is incomplete, returns `None` and leaves `input` alone: keep those bytes,
    /// which are fewer than [`HEAD_BYTES_MAX`], and call again with more appended.
    pub fn parse<'b: 'a>(
        input: &mut &'b [u8],
        slots: &'a mut HeaderSlots<'b>,
    ) -> Result<Option<Head<'a>>, Error> {
        // Never looking past the limit makes the result independent of how much has arrived.
        let window = input.get(..HEAD_BYTES_MAX).unwrap_or(input);
        let mut request = Request::new(&mut []);
        match request.parse_with_uninit_headers(window, &mut slots.0) {
            Ok(Status::Complete(length)) => {
                let head = Self::from_request(request)?;
                input.advance(length);
                Ok(Some(head))
            }
            Ok(Status::Partial) if window.len() == HEAD_BYTES_MAX => Err(Error::HeadTooLarge),
            Ok(Status::Partial) => Ok(None),
            Err(cause) => Err(map_parse_error(cause, window)),
        }
    }

    /// The value of the first header called `name`, in any letter case.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.fields.values(name).next()
    }

    /// Every header's name and value, in the order they were sent.
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        self.fields.0.iter().map(|field| (field.name, field.value))
    }

    /// Whether any `header` has `token` in its comma-separated list, in any letter case.
    pub fn has_token(&self, header: &str, token: &str) -> bool {
        self.fields.has_token(header, token)
    }

    /// The items of a header that is a list, from all its lines.
    pub fn items(&self, header: &str) -> impl Iterator<Item = &'a [u8]> {
        self.fields.items(header)
    }

    /// Whether `Accept-Encoding` lets the answer be in gzip.
    pub fn accepts_gzip(&self) -> bool {
        Coding::accepts_gzip(self.fields)
    }

    /// How the body is compressed, or `None` if it is empty or not compressed.
    pub fn coding(&self) -> Result<Option<Coding>, Error> {
        match self.framing {
            Framing::Length(0) => Ok(None),
            _ => Coding::from_fields(self.fields),
        }
    }

    fn from_request(request: Request<'a, '_>) -> Result<Self, Error> {
        let Request { method: Some(method), path: Some(target), version, headers } = request else {
            return Err(Error::RequestLine);
        };
        let (path, query) = target::split(method, target)?;
        let http10 = version == Some(0);
        let fields = Fields(headers);
        let framing = Framing::from_fields(fields, http10)?;
        let keep_alive = !fields.has_token("connection", "close")
            && (!http10 || fields.has_token("connection", "keep-alive"));
        // An HTTP/1.0 client would take the interim answer for the final one.
        let expects_continue = expects_continue(fields)? && !http10;
        host::check(fields, http10)?;
        Ok(Self { method, path, query, http10, keep_alive, expects_continue, framing, fields })
    }
}

/// Leaves out the query and the headers, which may hold credentials.
impl fmt::Debug for Head<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head")
            .field("method", &self.method)
            .field("path", &self.path)
            .field("framing", &self.framing)
            .finish_non_exhaustive()
    }
}

fn expects_continue(fields: Fields<'_>) -> Result<bool, Error> {
    let mut expected = false;
    for item in fields.items("expect").filter(|item| !item.is_empty()) {
        if !item.eq_ignore_ascii_case(b"100-continue") {
            return Err(Error::Expectation);
        }
        expected = true;
    }
    Ok(expected)
}

fn map_parse_error(cause: httparse::Error, head: &[u8]) -> Error {
    use httparse::Error::*;
    match cause {
        TooManyHeaders => Error::TooManyHeaders,
        HeaderName | HeaderValue => Error::Header,
        // A space inside the target is also reported as a bad version, but deserves no 505.
        Version if has_version_token(head) => Error::Version,
        Version | Token | NewLine | Status => Error::RequestLine,
    }
}

fn has_version_token(head: &[u8]) -> bool {
    head.splitn(3, |&byte| byte == b' ').nth(2).is_some_and(|rest| rest.starts_with(b"HTTP/"))
}
