//! W3C Trace Context's `traceparent`: `00-<trace id>-<parent id>-<flags>`, in hex.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TraceParent {
    pub(crate) trace_id: [u8; 16],
    pub(crate) parent_id: [u8; 8],
    pub(crate) is_sampled: bool,
}

impl TraceParent {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let [version] = field(parts.next()?)?;
        let (trace_id, parent_id) = (field(parts.next()?)?, field(parts.next()?)?);
        let [flags] = field(parts.next()?)?;
        // A later version may have more fields.
        let is_valid = version != 0xff
            && (version > 0 || parts.next().is_none())
            && trace_id != [0; 16]
            && parent_id != [0; 8];
        is_valid.then_some(Self { trace_id, parent_id, is_sampled: flags & 1 == 1 })
    }
}

fn field<const BYTES: usize>(text: &str) -> Option<[u8; BYTES]> {
    const_hex::decode_to_array(text).ok().filter(|_| text.len() == 2 * BYTES)
}
