//! Whatever an agent posts as a frame is refused, or is read back from a lite topic byte for byte.

#![no_main]

use libfuzzer_sys::fuzz_target;
use millrace_core::lite::{Content, Entry};
use millrace_core::{Frame, Parser};

fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    let Ok(frame) = Frame::decode(&mut rest) else { return };
    assert_eq!(frame.encode().unwrap(), input[..input.len() - rest.len()]);

    let mut parser = Parser::default();
    if let Ok(entry) = Entry::of_frame(&mut parser, "lite", input, usize::MAX) {
        let content = Entry::unwrap(&mut parser, entry.into_envelope().view()).unwrap();
        assert!(matches!(content, Content::Frame(bytes) if bytes == input));
    }
});
