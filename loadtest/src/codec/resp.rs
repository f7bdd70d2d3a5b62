//! The protocol of Redis, version 2.

use anyhow::{Context, Result, bail};

use super::{line, number, write_counted};

#[derive(Debug)]
pub(crate) enum Reply<'a> {
    /// For an array this is the last element, which in a pub/sub message is the payload.
    Value(&'a [u8]),
    Error(&'a [u8]),
}

/// The reply at the start of `input` and its length, once all of it is there.
pub(crate) fn parse(input: &[u8]) -> Result<Option<(Reply<'_>, usize)>> {
    let (mut length, mut awaited, mut last) = (0, 1_usize, Reply::Value(&[]));
    while awaited > 0 {
        let Some((head, head_bytes)) = line(&input[length..]) else { return Ok(None) };
        let count = |digits| {
            number(digits).filter(|it| *it <= u32::MAX as usize).context("a bad length in RESP")
        };
        length += head_bytes;
        awaited -= 1;
        match head {
            [b'*', digits @ ..] => awaited += count(digits)?,
            [b'$', digits @ ..] => {
                let bytes = count(digits)?;
                let Some(rest) = input.get(length..length + bytes + 2) else { return Ok(None) };
                (last, length) = (Reply::Value(&rest[..bytes]), length + rest.len());
            }
            [b':' | b'+', value @ ..] => last = Reply::Value(value),
            [b'-', reason @ ..] => last = Reply::Error(reason),
            _ => bail!("the server's answer is not RESP: {}", String::from_utf8_lossy(head)),
        }
    }
    Ok(Some((last, length)))
}

pub(crate) fn write_command(words: &[&[u8]], output: &mut Vec<u8>) {
    output.push(b'*');
    output.extend_from_slice(itoa::Buffer::new().format(words.len()).as_bytes());
    output.extend_from_slice(b"\r\n");
    for word in words {
        output.push(b'$');
        write_counted(word, output);
    }
}
