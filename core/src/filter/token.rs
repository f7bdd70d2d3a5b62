//! Splits SQL into tokens. This cannot fail: invalid text becomes a token that the parser never
//! expects, and that can describe itself in the error message.

const QUOTES: [char; 2] = ['\'', '"'];
const TYPOGRAPHIC_QUOTES: &str = "‘’‚‛“”„‟«»‹›′″´＇＂";
const PAIRS: [&str; 7] = ["<=", ">=", "<>", "!=", "==", "&&", "||"];

/// Habits from other languages, and what to do instead.
const HINTS: [(&[&str], &str); 9] = [
    (&["'", "\""], "this string needs a closing straight quote"),
    (&["`"], "strings go in ' or \", and attribute names in nothing"),
    (&["=="], "write ="),
    (&["&&", "&", "||", "|", "!"], "write AND, OR or NOT"),
    (&["IS"], "test for an attribute with EXISTS"),
    (&["BETWEEN"], "write two comparisons"),
    (&["["], "a list goes in parentheses"),
    (&["."], "strings go in quotes, and a number has digits after its point"),
    (&["–", "—", "−"], "write a plain -"),
];

/// A word, a number, a string with its quotes, or a symbol. Empty at the end of the source.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    /// The index of the token's first byte in the source.
    pub(super) at: usize,
}

impl<'a> Token<'a> {
    /// The first token at or after byte `from`.
    pub(super) fn read(source: &'a str, from: usize) -> Self {
        let rest = source[from..].trim_start();
        let len = match rest.chars().next() {
            None => 0,
            Some(_) if let Some(len) = number_len(rest) => len,
            Some(first) if is_in_word(first) => {
                rest.find(|it| !is_in_word(it)).unwrap_or(rest.len())
            }
            Some(first) if QUOTES.contains(&first) => unquote(rest).map_or(1, |(_, len)| len),
            Some(_) if PAIRS.iter().any(|pair| rest.starts_with(pair)) => 2,
            Some(first) => first.len_utf8(),
        };
        Self { text: &rest[..len], at: source.len() - rest.len() }
    }

    pub(super) fn is(self, word: &str) -> bool {
        self.text.eq_ignore_ascii_case(word)
    }

    pub(super) fn is_word(self) -> bool {
        self.text.starts_with(is_in_word)
    }

    pub(super) fn is_number(self) -> bool {
        number_len(self.text).is_some()
    }

    pub(super) fn as_string(self) -> Option<String> {
        unquote(self.text).map(|(content, _)| content)
    }

    /// Describes the token for an error message, with the likely mistake if there is one.
    pub(super) fn describe(self) -> String {
        let shown = match self.text.chars().next() {
            None => return "the end".to_owned(),
            Some(first) if first.is_ascii_graphic() => excerpt(self.text),
            Some(first) => name(first),
        };
        let hint = HINTS.iter().find(|(tokens, _)| tokens.iter().any(|token| self.is(token)));
        match hint {
            Some((_, hint)) => format!("{shown}; {hint}"),
            None if TYPOGRAPHIC_QUOTES.contains(self.text) => {
                format!("{shown}; write a straight quote for this typographic one")
            }
            None => shown,
        }
    }
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The bytes of the number that `text` starts with. A name may start with digits too, as `5g` does.
fn number_len(text: &str) -> Option<usize> {
    fn after_digits(text: &str) -> Option<&str> {
        let rest = text.trim_start_matches(|it: char| it.is_ascii_digit());
        (rest.len() < text.len()).then_some(rest)
    }
    let whole = after_digits(text);
    let rest = whole.unwrap_or(text).strip_prefix('.').and_then(after_digits).or(whole)?;
    let exponent = rest.strip_prefix(['e', 'E']);
    let exponent = exponent.map(|it| it.strip_prefix(['+', '-']).unwrap_or(it));
    let rest = exponent.and_then(after_digits).unwrap_or(rest);
    (!rest.starts_with(is_in_word)).then_some(text.len() - rest.len())
}

/// The content of the string that `text` starts with, and its bytes with the quotes. Its own quote
/// is escaped by a backslash or by doubling. Any other backslash stays, for `LIKE` to read.
fn unquote(text: &str) -> Option<(String, usize)> {
    let mut chars = text.chars();
    let quote = chars.next().filter(|first| QUOTES.contains(first))?;
    let mut content = String::new();
    loop {
        match chars.next()? {
            '\\' => match chars.next()? {
                escaped if escaped == quote => content.push(quote),
                other => content.extend(['\\', other]),
            },
            other if other != quote => content.push(other),
            _ if chars.as_str().starts_with(quote) => content.extend(chars.next()),
            _ => return Some((content, text.len() - chars.as_str().len())),
        }
    }
}

/// Shortens a client's text to one line that is enough to recognise it by.
pub(super) fn excerpt(text: &str) -> String {
    const CHARS_MAX: usize = 40;
    let more = if text.chars().nth(CHARS_MAX).is_some() { "..." } else { "" };
    format!("`{}{more}`", format!("{text:.CHARS_MAX$}").replace(char::is_control, " "))
}

/// Shows a character with its code point, since it may be invisible or look like another.
fn name(character: char) -> String {
    format!("`{}` (U+{:04X})", character.escape_debug(), u32::from(character))
}

/// For text that is not JSON, describes the first character that a word processor is likely to have
/// inserted.
pub(super) fn typography(text: &str) -> Option<String> {
    text.chars().zip(1..).find_map(|(character, number)| {
        let what = match character {
            _ if TYPOGRAPHIC_QUOTES.contains(character) => "a typographic quote",
            _ if character.is_whitespace() && !character.is_ascii() => "no plain space",
            _ => return None,
        };
        Some(format!("; character {number}, {}, is {what}", name(character)))
    })
}
