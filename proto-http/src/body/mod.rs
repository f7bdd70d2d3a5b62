//! Collecting a request's body. Memory follows the bytes received, never a declared length.

mod chunks;

use std::borrow::Cow;
use std::mem;

use crate::{Error, Framing};
use chunks::ChunkParser;

/// The decoder of one body.
#[derive(Debug)]
pub struct Body {
    /// Bytes still to come of the current run of data: a chunk, or all of a counted body.
    remaining: usize,
    /// Parses the framing between runs, if the body is chunked.
    chunks: Option<ChunkParser>,
    received: Vec<u8>,
    bytes_max: usize,
}

impl Body {
    /// Prepares for a body of at most `bytes_max` decoded bytes.
    ///
    /// A larger `Content-Length` is refused at once, before the client is told to continue.
    pub fn new(framing: Framing, bytes_max: usize) -> Result<Body, Error> {
        let mut body = Self { remaining: 0, chunks: None, received: Vec::new(), bytes_max };
        match framing {
            Framing::Length(length) => body.begin_run(length, 0)?,
            Framing::Chunked => body.chunks = Some(ChunkParser::new()),
        }
        Ok(body)
    }

    /// Advances `input` past the end of the body and returns it, or consumes all of `input` and
    /// returns `None`.
    ///
    /// The body is borrowed if `input` holds all of it in one run, counted or as a single chunk.
    pub fn decode<'b>(&mut self, input: &mut &'b [u8]) -> Result<Option<Cow<'b, [u8]>>, Error> {
        let mut body: Cow<[u8]> = Cow::Owned(mem::take(&mut self.received));
        loop {
            let data;
            (data, *input) = input.split_at(self.remaining.min(input.len()));
            self.remaining -= data.len();
            if body.is_empty() {
                body = Cow::Borrowed(data);
            } else if !data.is_empty() {
                body.to_mut().extend_from_slice(data);
            }
            if self.remaining > 0 {
                break;
            }
            let Some(chunks) = &mut self.chunks else { return Ok(Some(body)) };
            match chunks.next_size(input)? {
                Some(0) => return Ok(Some(body)),
                Some(size) => self.begin_run(size, body.len())?,
                None => break,
            }
        }
        self.received = body.into_owned();
        Ok(None)
    }

    /// How many bytes of an unfinished body are held.
    pub fn buffered(&self) -> usize {
        self.received.len()
    }

    /// Starts a run of `size` bytes, if it fits behind the `received` ones.
    fn begin_run(&mut self, size: u64, received: usize) -> Result<(), Error> {
        self.remaining = usize::try_from(size)
            .ok()
            .filter(|&size| size <= self.bytes_max - received)
            .ok_or(Error::BodyTooLarge { bytes_max: self.bytes_max })?;
        Ok(())
    }
}
