//! Checks the grammar of one JSON value in a single pass, and notes where each value within it lies.
//!
//! The input is neither changed nor copied, and no number or string is converted. Whether it is
//! UTF-8 is up to the caller.

use wide::u8x16;

/// One value or member name. Those within an array or object follow it directly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub(super) start: u32,
    pub(super) end: u32,
    /// How many nodes lie within it. Until it is closed, the index of the one around it.
    pub(super) inner: u32,
    /// For a string, that it has no escape. For an array or object, that it has no white space.
    pub(super) is_plain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScanError {
    /// The input ends before the value does.
    Incomplete,
    Malformed,
    TooDeep,
}

struct Scanner<'a> {
    input: &'a [u8],
    at: usize,
    /// Where white space was last skipped.
    last_space: usize,
    nodes: &'a mut Vec<Node>,
}

/// Replaces `nodes` with those of the value at the start of `input`.
pub(super) fn scan(input: &[u8], depth_max: usize, nodes: &mut Vec<Node>) -> Result<(), ScanError> {
    nodes.clear();
    let mut scanner = Scanner { input, at: 0, last_space: 0, nodes };
    let error = |scanner: &Scanner<'_>| match scanner.at < input.len() {
        true => ScanError::Malformed,
        false => ScanError::Incomplete,
    };
    match scanner.run(depth_max) {
        Some(result) => result,
        None => Err(error(&scanner)),
    }
}

/// A method that returns `None` has stopped at a byte that cannot be there, or at the end.
impl Scanner<'_> {
    #[inline(always)]
    fn run(&mut self, depth_max: usize) -> Option<Result<(), ScanError>> {
        // The innermost array or object, and the bracket that will close it.
        let (mut open, mut closer, mut depth) = (0, 0, 0);
        loop {
            match self.peek_token()? {
                b'"' => self.string()?,
                b'{' | b'[' if depth == depth_max => return Some(Err(ScanError::TooDeep)),
                opener @ (b'{' | b'[') => {
                    let start = self.at as u32;
                    self.nodes.push(Node { start, end: 0, inner: open as u32, is_plain: true });
                    (open, closer, depth) = (self.nodes.len() - 1, closer_of(opener), depth + 1);
                    self.at += 1;
                    if self.peek_token()? != closer {
                        self.name_if(closer)?;
                        continue;
                    }
                }
                _ => self.scalar()?,
            }
            loop {
                if depth == 0 {
                    return Some(Ok(()));
                }
                match self.peek_token()? {
                    b',' => break,
                    byte if byte == closer => {
                        (open, depth) = (self.close(open), depth - 1);
                        closer = closer_of(self.input[self.nodes[open].start as usize]);
                    }
                    _ => return None,
                }
            }
            self.at += 1;
            self.name_if(closer)?;
        }
    }

    /// Ends an array or object at its bracket. Returns the one around it.
    #[inline(always)]
    fn close(&mut self, index: usize) -> usize {
        self.at += 1;
        let inner = (self.nodes.len() - index - 1) as u32;
        let node = &mut self.nodes[index];
        (node.end, node.is_plain) = (self.at as u32, self.last_space <= node.start as usize);
        std::mem::replace(&mut node.inner, inner) as usize
    }

    /// In an object, reads a member's name and its colon.
    #[inline(always)]
    fn name_if(&mut self, closer: u8) -> Option<()> {
        if closer == b'}' {
            (self.peek_token()? == b'"').then_some(())?;
            self.string()?;
            (self.peek_token()? == b':').then_some(())?;
            self.at += 1;
        }
        Some(())
    }

    /// Skips white space, and returns the byte after it.
    #[inline(always)]
    fn peek_token(&mut self) -> Option<u8> {
        loop {
            let byte = self.peek()?;
            if byte > b' ' || !is_space(byte) {
                return Some(byte);
            }
            self.last_space = self.at;
            self.at += 1;
        }
    }

    #[inline(always)]
    fn peek(&self) -> Option<u8> {
        self.input.get(self.at).copied()
    }

    #[inline(always)]
    fn take_if(&mut self, is_wanted: impl FnOnce(u8) -> bool) -> Option<u8> {
        let byte = self.peek().filter(|byte| is_wanted(*byte))?;
        self.at += 1;
        Some(byte)
    }

    #[inline(always)]
    fn push(&mut self, start: usize, is_plain: bool) {
        self.nodes.push(Node { start: start as u32, end: self.at as u32, inner: 0, is_plain });
    }

    #[inline(always)]
    fn string(&mut self) -> Option<()> {
        let (start, mut is_plain) = (self.at, true);
        self.at += 1;
        loop {
            self.at += plain_len(&self.input[self.at..]);
            if self.take_if(|byte| byte >= b' ')? == b'"' {
                self.push(start, is_plain);
                return Some(());
            }
            self.escape()?;
            is_plain = false;
        }
    }

    /// Reads what follows a backslash. Half of a surrogate pair is refused, since it is no text.
    #[inline(always)]
    fn escape(&mut self) -> Option<()> {
        if self.take_if(|byte| br#""\/bfnrtu"#.contains(&byte))? != b'u' {
            return Some(());
        }
        match self.code_unit()? {
            0xD800..=0xDBFF => {
                self.word(br"\u")?;
                matches!(self.code_unit()?, 0xDC00..=0xDFFF).then_some(())
            }
            0xDC00..=0xDFFF => None,
            _ => Some(()),
        }
    }

    #[inline(always)]
    fn code_unit(&mut self) -> Option<u32> {
        (0..4).try_fold(0, |unit, _| {
            let digit = self.take_if(|byte| byte.is_ascii_hexdigit())?;
            Some(unit << 4 | char::from(digit).to_digit(16)?)
        })
    }

    #[inline(always)]
    fn scalar(&mut self) -> Option<()> {
        let start = self.at;
        match self.peek()? {
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => self.number(),
        }?;
        self.push(start, true);
        Some(())
    }

    #[inline(always)]
    fn word(&mut self, word: &[u8]) -> Option<()> {
        word.iter().try_for_each(|letter| self.take_if(|byte| byte == *letter).map(drop))
    }

    #[inline(always)]
    fn number(&mut self) -> Option<()> {
        self.take_if(|byte| byte == b'-');
        if self.take_if(|byte| byte == b'0').is_none() {
            self.digits()?;
        }
        if self.take_if(|byte| byte == b'.').is_some() {
            self.digits()?;
        }
        if self.take_if(|byte| matches!(byte, b'e' | b'E')).is_some() {
            self.take_if(|byte| matches!(byte, b'+' | b'-'));
            self.digits()?;
        }
        Some(())
    }

    #[inline(always)]
    fn digits(&mut self) -> Option<()> {
        let count = self.input[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        (count > 0).then_some(())
    }
}

/// In ASCII, each closing bracket comes two after its opening one.
#[inline(always)]
fn closer_of(opener: u8) -> u8 {
    opener + 2
}

#[inline(always)]
pub(crate) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// How many bytes come before the first quote, backslash or control character.
#[inline(always)]
pub(super) fn plain_len(text: &[u8]) -> usize {
    let (chunks, rest) = text.as_chunks::<16>();
    for (index, chunk) in chunks.iter().enumerate() {
        let bytes = u8x16::from_array(*chunk);
        let is_control = bytes.min(u8x16::splat(b' ' - 1)).simd_eq(bytes);
        let is_mark = bytes.simd_eq(u8x16::splat(b'"')) | bytes.simd_eq(u8x16::splat(b'\\'));
        let found = (is_control | is_mark).to_bitmask();
        if found != 0 {
            return 16 * index + found.trailing_zeros() as usize;
        }
    }
    let is_plain = |byte: &&u8| !matches!(byte, ..b' ' | b'"' | b'\\');
    16 * chunks.len() + rest.iter().take_while(is_plain).count()
}
