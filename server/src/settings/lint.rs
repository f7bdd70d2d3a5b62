//! Lints for text that is well formed but probably not what its author meant: a shell's quotes, a
//! stray blank, another broker's wildcard. Taken literally such text would match nothing, so a rule
//! that denies it would deny nothing.
//!
//! Each error completes a sentence about the key, and never quotes the text, which may be secret.

use millrace_core::{Pattern, Topics};

const QUOTES: [(char, char); 5] = [('"', '"'), ('\'', '\''), ('`', '`'), ('“', '”'), ('‘', '’')];

/// If `value` has quotes or a trailing comment, returns it without them, and the problem to report.
pub(super) fn strip_quotes_and_comment(value: &str) -> Option<(&str, &'static str)> {
    match (strip_comment(value), strip_quotes(value)) {
        (Some(rest), _) => Some((
            strip_quotes(rest).unwrap_or(rest),
            "a # after a value is part of it; put the comment on a line of its own",
        )),
        (None, Some(inner)) => {
            Some((inner, "quotes around a value are part of it; leave them out"))
        }
        (None, None) => None,
    }
}

fn strip_quotes(text: &str) -> Option<&str> {
    QUOTES.iter().find_map(|&(open, close)| text.strip_prefix(open)?.strip_suffix(close))
}

/// Returns the text before a trailing comment, if there is one. Not every `#` starts a comment: a
/// password may contain one, and JAAS and JSON may have one between quotes.
fn strip_comment(value: &str) -> Option<&str> {
    let starts_comment = |&at: &usize| match &value[..at] {
        "" => value[1..].chars().next().is_none_or(char::is_whitespace),
        before => {
            before.ends_with(char::is_whitespace) && before.matches('"').count().is_multiple_of(2)
        }
    };
    let at = value.match_indices('#').map(|(at, _)| at).find(starts_comment)?;
    Some(value[..at].trim_end())
}

/// Refuses a path that only a shell would understand.
pub(super) fn check_path(text: &str) -> Result<(), &'static str> {
    if text.starts_with('~') {
        Err("~ is not expanded; write ${HOME}, or ./~ for a folder of that name")
    } else if text.starts_with('$') && !text.starts_with("${") && !text.starts_with("$${") {
        Err("a variable is written ${NAME}; write ./$ for a name that begins with $")
    } else {
        Ok(())
    }
}

/// Includes zero-width characters, which come with text that is copied from a web page.
pub(crate) fn is_blank(char: char) -> bool {
    char.is_whitespace() || matches!(char, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}

fn has_unescaped(text: &str, wanted: char) -> bool {
    text.match_indices(wanted).any(|(at, _)| !text[..at].ends_with('\\'))
}

fn has_stray_blank(text: &str) -> bool {
    text.starts_with(is_blank) || text.strip_suffix(is_blank).is_some_and(|it| !it.ends_with('\\'))
}

/// Drops each `\` that escapes a character which a lint would refuse. Any other `\` is kept.
fn unescape(text: &str) -> String {
    let is_escape = |at: usize, char: char| {
        char == '\\'
            && text[at + 1..].starts_with(|it| is_blank(it) || "#+$%{,/*>\"'`“‘".contains(it))
    };
    text.char_indices().filter(|&(at, char)| !is_escape(at, char)).map(|(_, char)| char).collect()
}

/// Lints text that is compared byte for byte with what a client sends.
pub(crate) fn check_exact(key: &str, text: &str) -> Result<(), String> {
    if has_stray_blank(text) {
        Err(format!("{key} begins or ends with a blank"))
    } else if strip_quotes(text).is_some() {
        Err(format!("{key} has a second pair of quotes around it"))
    } else {
        Ok(())
    }
}

fn with_escape_hint(problem: String) -> String {
    format!("{problem}; if that is meant, write \\ before the character")
}

fn check_levels(key: &str, text: &str) -> Result<(), String> {
    check_exact(key, text).map_err(with_escape_hint)?;
    let problem = text.split('/').find_map(|level| match level {
        "#" => Some("has MQTT's wildcard #, which is > here"),
        "+" => Some("has MQTT's wildcard +, which is * here"),
        ".*" => Some("has a regular expression's .*, which is > here"),
        _ if level.ends_with(".#") || level.contains(".#.") || level.starts_with("#.") => {
            Some("has AMQP's wildcard #; here / separates levels, and > is all further ones")
        }
        _ if has_stray_blank(level) => Some("has a blank beside a /"),
        _ => None,
    });
    problem.map_or(Ok(()), |problem| Err(with_escape_hint(format!("{key} {problem}"))))
}

/// Lints a deny rule more strictly than an allow rule, since nobody notices a deny rule that
/// matches nothing.
pub(crate) fn check_denied(key: &str, text: &str) -> Result<(), String> {
    let is_folder = text.ends_with('/') && !text.ends_with("\\/");
    if has_unescaped(text, ',') {
        Err(with_escape_hint(format!(
            "{key} has a comma, but is no list: each needs a table of its own"
        )))
    } else if is_folder {
        Err(with_escape_hint(format!("{key} ends with /, but what lies below needs />")))
    } else {
        Ok(())
    }
}

/// Lints and parses a topic, or a pattern over topics.
pub(crate) fn parse_topics(key: &str, text: &str) -> Result<Topics, String> {
    check_levels(key, text)?;
    // The pattern parser removes escapes itself.
    let plain = (!text.contains(['*', '>'])).then(|| unescape(text));
    Topics::parse(plain.as_deref().unwrap_or(text)).map_err(|error| error.to_string())
}

/// Lints and parses a pattern over subjects.
pub(crate) fn parse_subjects(key: &str, text: &str) -> Result<Pattern, String> {
    check_levels(key, text)?;
    Pattern::parse(key, text).map_err(|error| error.to_string())
}

/// Lints and unescapes the name of one user.
pub(crate) fn parse_user(key: &str, text: &str) -> Result<String, String> {
    check_exact(key, text).map_err(with_escape_hint)?;
    if has_unescaped(text, '*') || ["#", "+", ">"].contains(&text) {
        let problem = "is a name and no pattern: only a rule's \"*\" stands for everyone";
        return Err(with_escape_hint(format!("{key} {problem}")));
    }
    Ok(unescape(text))
}
