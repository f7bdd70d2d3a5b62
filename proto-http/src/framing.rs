//! Where a request's body ends (RFC 9112, section 6).
//!
//! If a proxy in front of us reads this differently, a body can pass for a request. So anything
//! ambiguous is refused.

use crate::Error;
use crate::fields::Fields;

/// How the end of a body is marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// By a count of bytes, which is 0 when there is no body.
    Length(u64),
    /// By an empty chunk.
    Chunked,
}

impl Framing {
    pub(crate) fn from_fields(fields: Fields<'_>, http10: bool) -> Result<Self, Error> {
        let length = content_length(fields)?;
        if fields.values("transfer-encoding").next().is_none() {
            Ok(Self::Length(length.unwrap_or(0)))
        } else if length.is_some() {
            Err(Error::LengthAndEncoding)
        } else if http10 {
            Err(Error::EncodingInHttp10)
        } else {
            check_codings(fields).map(|()| Self::Chunked)
        }
    }
}

fn content_length(fields: Fields<'_>) -> Result<Option<u64>, Error> {
    let mut agreed = None;
    for value in fields.values("content-length") {
        let length = decimal(value).ok_or(Error::ContentLength)?;
        if *agreed.get_or_insert(length) != length {
            return Err(Error::ConflictingLengths);
        }
    }
    Ok(agreed)
}

/// Unlike `str::parse`, refuses a leading `+`.
fn decimal(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits.iter().try_fold(0u64, |number, &digit| {
        number.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    })
}

fn check_codings(fields: Fields<'_>) -> Result<(), Error> {
    let count = fields.items("transfer-encoding").count();
    let chunked_at =
        fields.items("transfer-encoding").position(|item| item.eq_ignore_ascii_case(b"chunked"));
    match chunked_at {
        Some(0) if count == 1 => Ok(()),
        Some(at) if at + 1 == count => Err(Error::UnknownCoding),
        _ => Err(Error::ChunkedNotLast),
    }
}
