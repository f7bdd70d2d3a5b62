//! Writes a binary event in the JSON format, and tells beforehand how long that will be.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Data, Encoding, Value};

const DATA: &str = r#""data":"#;
const DATA_BASE64: &str = r#""data_base64":""#;

/// What the braces add to an event's members, each of which is counted with a separator.
pub(crate) const BRACES_BYTES: usize = 1;

pub(crate) fn write_event<'a>(
    out: &mut Vec<u8>,
    attributes: impl Iterator<Item = (&'a str, Value<'a>)>,
    data: Data<'_>,
) {
    out.push(b'{');
    for (name, value) in attributes {
        write_attribute(out, name, value);
        out.push(b',');
    }
    match data.encoding {
        Encoding::None => _ = out.pop_if(|last| *last == b','),
        Encoding::Bytes => {
            out.extend_from_slice(DATA_BASE64.as_bytes());
            let at = out.len();
            out.resize(at + base64_len(data.bytes), 0);
            STANDARD.encode_slice(data.bytes, &mut out[at..]).expect("it has room for the text");
            out.push(b'"');
        }
        Encoding::Text => {
            out.extend_from_slice(DATA.as_bytes());
            write_string(out, &String::from_utf8_lossy(data.bytes));
        }
        Encoding::Json => {
            out.extend_from_slice(DATA.as_bytes());
            out.extend_from_slice(data.bytes);
        }
    }
    out.push(b'}');
}

#[inline]
pub(crate) fn write_attribute(out: &mut Vec<u8>, name: &str, value: Value<'_>) {
    write_string(out, name);
    out.push(b':');
    match value {
        Value::Text(text) => write_string(out, text),
        Value::Integer(it) => out.extend_from_slice(itoa::Buffer::new().format(it).as_bytes()),
        Value::Boolean(it) => out.extend_from_slice(if it { b"true" } else { b"false" }),
    }
}

#[inline]
fn write_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to a vector cannot fail");
}

/// The length of an attribute with a legal name, and of its separator.
#[inline]
pub(crate) fn attribute_len(name: &str, value: Value<'_>) -> usize {
    let value_len = match value {
        Value::Text(text) => string_len(text.as_bytes()),
        Value::Integer(integer) => itoa::Buffer::new().format(integer).len(),
        Value::Boolean(boolean) => "false".len() - usize::from(boolean),
    };
    r#""":,"#.len() + name.len() + value_len
}

/// The length of the member that holds the data, and of its separator.
#[inline]
pub(crate) fn data_len(data: Data<'_>) -> usize {
    match data.encoding {
        Encoding::None => 0,
        Encoding::Bytes => DATA_BASE64.len() + base64_len(data.bytes) + 2,
        Encoding::Text => DATA.len() + string_len(data.bytes) + 1,
        Encoding::Json => DATA.len() + data.bytes.len() + 1,
    }
}

fn base64_len(bytes: &[u8]) -> usize {
    bytes.len().div_ceil(3) * 4
}

#[inline]
fn string_len(text: &[u8]) -> usize {
    /// How many bytes each takes in a string.
    const WIDTHS: [u8; 256] = {
        let (mut widths, mut byte) = ([1; 256], 0_u8);
        while byte < 0x7f {
            widths[byte as usize] = match byte {
                b'"' | b'\\' | b'\x08' | b'\t' | b'\n' | b'\x0c' | b'\r' => 2,
                ..b' ' => 6,
                _ => 1,
            };
            byte += 1;
        }
        widths
    };
    2 + text.iter().map(|byte| usize::from(WIDTHS[usize::from(*byte)])).sum::<usize>()
}
