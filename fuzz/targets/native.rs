//! Whatever a client sends in the native protocol is refused or understood. An event that is accepted is
//! the same CloudEvent by the fast way and by the slow one, and its JSON has the length that was foreseen.

#![no_main]

use std::sync::Arc;

use libfuzzer_sys::fuzz_target;
use millrace_event::{AttributeSet, EventBuf, EventRef, Events, Parser, Value};
use millrace_protocol::native::{Decoded, Decoder, Frame, Head, Malformed};

const EVENT_BYTES_MAX: usize = 4096;

/// The order of attributes has no meaning, and the slow way puts those with escapes last.
fn sorted_attributes(event: EventRef<'_>) -> Vec<(&str, Value<'_>)> {
    let mut attributes = Vec::from_iter(event.attributes());
    attributes.sort_by_key(|(name, _)| *name);
    attributes
}

fn check_event(event: &Decoded<'_>, parser: &mut Parser) {
    let slow = EventBuf::through_json(parser, event.attributes(), event.data, EVENT_BYTES_MAX);
    let assert_same = |fast: Option<EventRef<'_>>| {
        assert_eq!(fast.is_some(), slow.is_ok());
        if let (Some(fast), Ok(slow)) = (fast, &slow) {
            assert_eq!(sorted_attributes(fast), sorted_attributes(slow.view()));
            assert_eq!((fast.binary, fast.json_len), (slow.view().binary, slow.json_len()));
            assert_eq!(fast.json().len(), fast.json_len);
        }
    };
    let alone = EventBuf::from_attributes(parser, event.attributes(), event.data, EVENT_BYTES_MAX);
    assert_same(alone.as_ref().ok().map(EventBuf::view));
    if let Some(set) = AttributeSet::new(event.shared.iter()) {
        let mut events = Events::with_capacity(0);
        let fast = events.push_binary(
            parser,
            &Arc::new(set),
            event.unshared(),
            event.data,
            EVENT_BYTES_MAX,
        );
        assert_same(fast.ok().and(events.last()));
    }
    if let Ok(event) = slow {
        let json = event.json();
        assert_eq!(json.len(), event.json_len());
        let again = EventBuf::new(parser.parse(json.as_bytes()).expect("it is JSON"), usize::MAX)
            .expect("it is valid");
        assert_eq!((again.json(), again.is_repaired()), (json, false));
    }
}

fn run(mut input: &[u8]) -> Result<(), Malformed> {
    let (mut decoder, mut head, mut parser) =
        (Decoder::default(), Head::default(), Parser::default());
    while let Ok(Some(frame)) = Frame::read(&mut input, 1 << 20) {
        let mut written = Vec::new();
        frame.write(&mut written);
        assert_eq!(Frame::read(&mut &written[..], usize::MAX), Ok(Some(frame)));
        match frame {
            Frame::DefineText { slot, text } => decoder.define_text(slot, text)?,
            Frame::DefineAttributes { slot, attributes } => {
                decoder.define_attributes(slot, attributes)?
            }
            Frame::Forget => decoder.forget(),
            Frame::Publish { mut events, .. }
            | Frame::Events { mut events, .. }
            | Frame::Deliveries { mut events, .. } => {
                while !events.is_empty() {
                    check_event(&decoder.decode(&mut events, &mut head)?, &mut parser);
                }
            }
            Frame::Ack { ranges, .. } => {
                ranges.iter().for_each(|range| assert!(range.start <= range.end))
            }
            _ => {}
        }
    }
    Ok(())
}

fuzz_target!(|input: &[u8]| {
    let _refused = run(input);
});
