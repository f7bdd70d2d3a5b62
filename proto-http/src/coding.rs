//! Compressed bodies (RFC 9110, section 8.4).
//!
//! A few bytes can expand to very many, and other input can take long and yield nothing. So a body
//! is decompressed in steps, each of which reads and writes a bounded amount.

use std::io::{self, BufRead, ErrorKind, Read};
use std::mem;

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use crate::Error;
use crate::fields::Fields;

const STEP_INPUT_BYTES: usize = 8 << 10;
const STEP_OUTPUT_BYTES: usize = 64 << 10;

/// How a body is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// `gzip` or `x-gzip`.
    Gzip,
    /// `deflate`, with or without zlib's wrapper.
    Deflate,
}

impl Coding {
    /// The value of `Accept-Encoding` for the answer that refuses another coding.
    pub const ACCEPTED: &str = "gzip, deflate";

    /// Whether `Accept-Encoding` lets an answer be in gzip.
    pub(crate) fn accepts_gzip(fields: Fields<'_>) -> bool {
        let is_accepted = |wanted: &str| {
            fields.items("accept-encoding").find_map(|item| {
                let item = str::from_utf8(item).ok()?;
                let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
                let is_liked =
                    || weight.split_once('=')?.1.trim().parse().ok().map(|q: f32| q > 0.0);
                name.trim_end().eq_ignore_ascii_case(wanted).then(|| is_liked() == Some(true))
            })
        };
        ["gzip", "x-gzip", "*"].into_iter().find_map(is_accepted).unwrap_or(false)
    }

    pub(crate) fn from_fields(fields: Fields<'_>) -> Result<Option<Self>, Error> {
        let mut found = None;
        for item in fields.items("content-encoding") {
            let is = |name: &str| item.eq_ignore_ascii_case(name.as_bytes());
            let coding = match item {
                _ if is("gzip") || is("x-gzip") => Self::Gzip,
                _ if is("deflate") => Self::Deflate,
                // Programs mistake this header for the place to name their charset.
                _ if item.is_empty() || is("identity") || is("utf-8") => continue,
                _ => return Err(Error::ContentCoding),
            };
            if found.replace(coding).is_some() {
                return Err(Error::ContentCoding);
            }
        }
        Ok(found)
    }
}

/// Decompresses one body that has arrived whole.
#[derive(Debug)]
pub struct Decompressor {
    decoder: Decoder,
    input_len: usize,
    output: Vec<u8>,
    bytes_max: usize,
    /// How many bytes at the end of the input may be left unread.
    spare_len: usize,
}

#[derive(Debug)]
enum Decoder {
    Gzip(Box<MultiGzDecoder<Input>>),
    Zlib(ZlibDecoder<Input>),
    Raw(DeflateDecoder<Input>),
}

impl Decompressor {
    /// Prepares for a body that may expand to `bytes_max`.
    pub fn new(coding: Coding, body: Vec<u8>, bytes_max: usize) -> Self {
        // .NET and PHP send `deflate` without the two bytes that RFC 1950 puts first.
        let has_wrapper = matches!(body[..], [method, flags, ..]
            if method & 0x0f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31));
        let (input_len, input) = (body.len(), Input { bytes: body, at: 0, step_end: 0 });
        let decoder = match coding {
            Coding::Gzip => Decoder::Gzip(Box::new(MultiGzDecoder::new(input))),
            Coding::Deflate if has_wrapper => Decoder::Zlib(ZlibDecoder::new(input)),
            Coding::Deflate => Decoder::Raw(DeflateDecoder::new(input)),
        };
        Self { decoder, input_len, output: Vec::new(), bytes_max, spare_len: 0 }
    }

    /// Prepares for a compressed message of a WebSocket (RFC 7692, section 7.2.2).
    pub fn of_message(mut payload: Vec<u8>, bytes_max: usize) -> Self {
        /// The end of the sender's flush, and an empty last block.
        const END: [u8; 9] = [0, 0, 0xff, 0xff, 1, 0, 0, 0xff, 0xff];
        payload.extend_from_slice(&END);
        let (input_len, input) = (payload.len(), Input { bytes: payload, at: 0, step_end: 0 });
        // A sender may have written a last block itself, and one byte after that.
        let (decoder, spare_len) = (Decoder::Raw(DeflateDecoder::new(input)), END.len() + 1);
        Self { decoder, input_len, output: Vec::new(), bytes_max, spare_len }
    }

    /// Decompresses some more, and returns the body once it is complete.
    pub fn step(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let input = self.input();
        input.step_end = input.bytes.len().min(input.at + STEP_INPUT_BYTES);
        let decoder: &mut dyn Read = match &mut self.decoder {
            Decoder::Gzip(decoder) => decoder,
            Decoder::Zlib(decoder) => decoder,
            Decoder::Raw(decoder) => decoder,
        };
        let result = decoder.take(STEP_OUTPUT_BYTES as u64).read_to_end(&mut self.output);
        if self.output.len() > self.bytes_max {
            return Err(Error::DecompressedTooLarge { bytes_max: self.bytes_max });
        }
        match result {
            Ok(STEP_OUTPUT_BYTES) => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Ok(_) if self.input().at + self.spare_len >= self.input_len => {
                Ok(Some(mem::take(&mut self.output)))
            }
            Ok(_) | Err(_) => Err(Error::Decompression),
        }
    }

    /// How many bytes are held, compressed and decompressed.
    pub fn buffered(&self) -> usize {
        self.input_len + self.output.len()
    }

    fn input(&mut self) -> &mut Input {
        match &mut self.decoder {
            Decoder::Gzip(decoder) => decoder.get_mut(),
            Decoder::Zlib(decoder) => decoder.get_mut(),
            Decoder::Raw(decoder) => decoder.get_mut(),
        }
    }
}

/// The decoder's input, which says `WouldBlock` at the end of a step.
#[derive(Debug)]
struct Input {
    bytes: Vec<u8>,
    at: usize,
    step_end: usize,
}

impl BufRead for Input {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match &self.bytes[self.at..self.step_end] {
            [] if self.at < self.bytes.len() => Err(ErrorKind::WouldBlock.into()),
            rest => Ok(rest),
        }
    }

    fn consume(&mut self, count: usize) {
        self.at += count;
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
