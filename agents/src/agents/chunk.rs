//! A chunk is one piece of an agent's answer. Agents send it as a frame, and clients get it as
//! JSON.

use millrace_core::lite::StoredEntry;
use millrace_core::{ApiError, Fields, Frame, FrameKind, Json, Parser, Parts};
use millrace_gateway::data_line;
use serde::Serialize;
use serde_json::value::RawValue;

const DONE: u8 = 1;
const HAS_ERROR: u8 = 2;
const HAS_META: u8 = 4;

/// A chunk in its JSON form. The Java SDK fails a stream if a chunk has any other member.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Chunk {
    pub(super) session_id: String,
    seq: i32,
    chunk: String,
    pub(super) done: bool,
    error: Option<String>,
    event_type: Option<String>,
    meta: Option<Box<RawValue>>,
}

impl Chunk {
    pub(super) fn from_fields(session: &str, fields: &Fields<'_>) -> Result<Self, ApiError> {
        fields.object("meta")?;
        Ok(Self {
            session_id: session.into(),
            seq: fields.number("seq", i32::MIN..=i32::MAX)?.unwrap_or(0),
            chunk: fields.text("chunk")?.unwrap_or_default().into(),
            done: fields.flag("done")?.unwrap_or(false),
            error: fields.filled("error")?.map(Into::into),
            event_type: fields.filled("eventType")?.map(Into::into),
            meta: fields.json("meta").and_then(compact_object),
        })
    }

    /// Decodes a stored chunk. Returns `None` if the entry is not a chunk.
    pub(super) fn from_entry(parser: &mut Parser, entry: &StoredEntry) -> Option<Self> {
        let bytes = entry.to_frame(parser).ok()?;
        let frame = Frame::decode(&mut &bytes[..]).ok().filter(|it| it.kind == FrameKind::Chunk)?;
        let filled = |name| frame.parts.get(name).filter(|value| !value.is_empty());
        Some(Self {
            session_id: frame.parts.get("sid").unwrap_or_default().into(),
            seq: frame.sequence,
            chunk: String::from_utf8_lossy(frame.parts.bytes()).into(),
            done: frame.flags & DONE != 0,
            error: filled("err").map(Into::into),
            event_type: filled("etype").map(Into::into),
            meta: filled("meta").and_then(|it| compact_object(parser.parse(it.as_bytes()).ok()?)),
        })
    }

    /// Builds the last chunk of a stream that the broker ends with an error.
    pub(super) fn from_error(session: &str, error: &str) -> Self {
        let (session_id, chunk, error) = (session.into(), String::new(), Some(error.into()));
        Self { session_id, seq: -1, chunk, done: true, error, event_type: None, meta: None }
    }

    pub(super) fn to_frame(&self) -> Frame<'_> {
        let (error, meta) = (self.error.as_deref(), self.meta.as_deref().map(RawValue::get));
        let attributes = [
            ("sid", Some(&*self.session_id)),
            ("etype", self.event_type.as_deref()),
            ("err", error),
            ("meta", meta),
        ];
        let present =
            attributes.into_iter().filter_map(|(name, it)| Some((name.into(), it?.into())));
        let flags = [(self.done, DONE), (error.is_some(), HAS_ERROR), (meta.is_some(), HAS_META)];
        Frame {
            kind: FrameKind::Chunk,
            flags: flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum(),
            sequence: self.seq,
            parts: Parts {
                attributes: present.collect(),
                data: Some(self.chunk.as_bytes().into()),
            },
        }
    }

    pub(super) fn to_line(&self) -> String {
        data_line(serde_json::to_string(self).expect("a chunk is JSON"))
    }
}

/// Returns a non-empty object on one line, with every number as it was written.
fn compact_object(json: Json<'_>) -> Option<Box<RawValue>> {
    json.members()?.next()?;
    let mut line = String::new();
    json.write_compact(&mut line);
    RawValue::from_string(line).ok()
}
