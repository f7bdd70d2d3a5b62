//! Feeding a decoder as a connection does.

use millrace_proto_ws::{Decoder, Error, Message};

/// Each message, then the error that closed the connection, if any.
pub(crate) type Outcome<'a> = Vec<Result<Message<'a>, Error>>;

pub(crate) fn read<'a>(
    decoder: &mut Decoder,
    pieces: impl IntoIterator<Item = &'a mut [u8]>,
) -> Outcome<'a> {
    let mut outcome = Vec::new();
    for mut piece in pieces {
        while let Some(result) = decoder.decode(&mut piece).transpose() {
            outcome.push(result);
            if outcome.last().is_some_and(Result::is_err) {
                return outcome;
            }
        }
        assert!(piece.is_empty(), "input was left over without a message");
    }
    outcome
}
