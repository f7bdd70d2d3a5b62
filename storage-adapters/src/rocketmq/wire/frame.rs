//! Requests and responses.
//!
//! `| length of the rest u32 | header's encoding u8 | header's length u24 | header | body |`

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use ring::hmac;
use serde::Deserialize;
use serde_json::json;

use super::{DecodeError, take, take_counted};

/// A server closes the connection on a longer frame.
pub const REQUEST_BYTES_MAX: usize = 16 << 20;
/// Leaves room for a broker whose own limit was raised.
const RESPONSE_BYTES_MAX: usize = 4 * REQUEST_BYTES_MAX;

const JSON_HEADER: u8 = 0;
const BINARY_HEADER: u8 = 1;
const IS_RESPONSE: i32 = 1;
/// The client version that we report: 5.3.3.
const VERSION: i32 = 479;

/// An account in the brokers' access control list.
#[derive(Clone, PartialEq, Eq)]
pub struct Keys {
    /// The access key, which names the account.
    pub access: String,
    /// The secret key, which signs each request.
    pub secret: String,
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

impl Keys {
    /// Signs the values, in the order of their names, and then the body.
    fn sign(&self, fields: &BTreeMap<&str, &str>, body: &[u8]) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, self.secret.as_bytes());
        let mut signature = hmac::Context::with_key(&key);
        fields.values().for_each(|value| signature.update(value.as_bytes()));
        signature.update(body);
        STANDARD.encode(signature.sign())
    }
}

/// A request to a name server or a broker.
#[derive(Clone, Debug)]
pub struct Request {
    code: i32,
    fields: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

impl Request {
    /// Creates a request without fields or a body.
    pub fn new(code: i32) -> Self {
        Self { code, fields: Vec::new(), body: Vec::new() }
    }

    /// Creates a request that sends to a queue for a producer group. It still needs the fields `c`
    /// and `d`: the template for a missing topic, and that topic's queue count.
    pub fn send(code: i32, group: &str, topic: &str, queue: u32) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self::new(code)
            .with("a", group)
            .with("b", topic)
            .with("e", queue)
            .with("f", 0) // System flags.
            .with("g", now.as_millis())
            .with("h", 0) // The application's flags.
    }

    /// Adds a field. Numbers and booleans travel as text too.
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.fields.push((name, value.to_string()));
        self
    }

    /// Sets the body.
    pub fn with_body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Encodes the frame. Its response will carry the same `id`.
    pub fn encode(&self, id: i32, keys: Option<&Keys>) -> Vec<u8> {
        let signature;
        let mut fields: BTreeMap<_, _> =
            self.fields.iter().map(|(name, value)| (*name, value.as_str())).collect();
        if let Some(keys) = keys {
            fields.insert("AccessKey", &keys.access);
            signature = keys.sign(&fields, &self.body);
            fields.insert("Signature", &signature);
        }
        // Always JSON, since the codes of POP do not fit a binary header.
        let header = json!({
            "code": self.code,
            "language": "OTHER",
            "version": VERSION,
            "opaque": id,
            "flag": 0,
            "extFields": fields,
            "serializeTypeCurrentRPC": "JSON",
        })
        .to_string();
        let len = 4 + header.len() + self.body.len();
        let mut frame = Vec::with_capacity(4 + len);
        frame.put_u32(len as u32);
        frame.put_u8(JSON_HEADER);
        frame.put_uint(header.len() as u64, 3);
        frame.put_slice(header.as_bytes());
        frame.put_slice(&self.body);
        frame
    }
}

/// A server's response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    /// The id of the request.
    pub id: i32,
    /// One of the [`response_code`](super::response_code)s.
    pub code: i32,
    /// The explanation of an error.
    pub remark: String,
    /// The header's extension fields.
    pub fields: BTreeMap<String, String>,
    /// Messages, or JSON.
    pub body: Bytes,
}

#[derive(Deserialize)]
struct Header {
    code: i32,
    #[serde(default)]
    opaque: i32,
    #[serde(default)]
    flag: i32,
    remark: Option<String>,
    #[serde(rename = "extFields")]
    fields: Option<BTreeMap<String, String>>,
}

impl Response {
    /// Removes the next response from `input`, if it is complete. Requests, which brokers send to
    /// the members of a group, are skipped.
    pub fn decode(input: &mut BytesMut) -> Result<Option<Self>, DecodeError> {
        while let Some(len) = input.first_chunk().map(|len| u32::from_be_bytes(*len) as usize) {
            if len > RESPONSE_BYTES_MAX {
                return Err(DecodeError("a frame is too long"));
            }
            if input.len() < 4 + len {
                break;
            }
            // Copy the frame, or a small message that waits would keep the whole input buffer
            // alive.
            let mut frame = Bytes::copy_from_slice(&input[4..4 + len]);
            input.advance(4 + len);
            let header = Header::decode(&mut frame)?;
            if header.flag & IS_RESPONSE != 0 {
                return Ok(Some(Self {
                    id: header.opaque,
                    code: header.code,
                    remark: header.remark.unwrap_or_default(),
                    fields: header.fields.unwrap_or_default(),
                    body: frame,
                }));
            }
        }
        Ok(None)
    }

    /// Parses a field that holds an offset or a time. Brokers send -1 as the offset of an empty
    /// queue, which becomes 0.
    pub fn number(&self, name: &str) -> Result<u64, DecodeError> {
        let number = self.fields.get(name).and_then(|text| text.parse::<i64>().ok());
        number.map(|it| it.max(0) as u64).ok_or(DecodeError("a response lacks a number"))
    }
}

impl Header {
    fn decode(frame: &mut Bytes) -> Result<Self, DecodeError> {
        let encoding = frame.try_get_u8()?;
        let header = take_counted(frame, 3)?;
        match encoding {
            JSON_HEADER => serde_json::from_slice(&header)
                .map_err(|_| DecodeError("a header is not valid JSON")),
            BINARY_HEADER => Self::decode_binary(header),
            _ => Err(DecodeError("a header has an unknown encoding")),
        }
    }

    fn decode_binary(mut header: Bytes) -> Result<Self, DecodeError> {
        let text = |bytes: Bytes| String::from_utf8_lossy(&bytes).into_owned();
        let code = header.try_get_i16()?.into();
        let _language_and_version = take(&mut header, 3)?;
        let (opaque, flag) = (header.try_get_i32()?, header.try_get_i32()?);
        let remark = text(take_counted(&mut header, 4)?);
        let mut entries = take_counted(&mut header, 4)?;
        let mut fields = BTreeMap::new();
        while !entries.is_empty() {
            let name = text(take_counted(&mut entries, 2)?);
            fields.insert(name, text(take_counted(&mut entries, 4)?));
        }
        Ok(Self { code, opaque, flag, remark: Some(remark), fields: Some(fields) })
    }
}
