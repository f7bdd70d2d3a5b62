//! Translates Java's SASL properties. No error quotes `sasl.jaas.config`, which holds the password.

use super::{Error, Properties, refuse};

const JAAS: &str = "sasl.jaas.config";
const MECHANISM: &str = "sasl.mechanism";
const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

pub(super) fn translate(properties: &mut Properties) -> Result<(), Error> {
    if let Some(entry) = properties.remove(JAAS) {
        let (module, username, password) = parse(&entry).map_err(|it| refuse(JAAS, it))?;
        properties.insert("sasl.username".into(), username);
        properties.insert("sasl.password".into(), password);
        if module == Module::Plain {
            properties.entry(MECHANISM.into()).or_insert_with(|| "PLAIN".into());
        }
    }
    let protocol = properties.get("security.protocol").map(|it| it.to_ascii_uppercase());
    let is_known = properties.get(MECHANISM).is_some_and(|it| MECHANISMS.contains(&&**it));
    if protocol.is_some_and(|it| it.starts_with("SASL")) && !is_known {
        return Err(refuse(MECHANISM, format!("it must be one of {}", MECHANISMS.join(", "))));
    }
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Module {
    Plain,
    Scram,
}

#[derive(PartialEq, Eq)]
enum Token {
    Text(String),
    Equals,
    End,
}

/// Returns the module, the user's name and the password.
fn parse(entry: &str) -> Result<(Module, String, String), &'static str> {
    const FORM: &str = r#"its form is: LoginModule required username="..." password="...";"#;
    let tokens = tokenize(entry).ok_or(FORM)?;
    let tokens = tokens.strip_suffix(&[Token::End]).unwrap_or(&tokens);
    let [Token::Text(class), Token::Text(_flag), options @ ..] = tokens else { return Err(FORM) };
    let module = match class.rsplit('.').next() {
        Some("PlainLoginModule") => Module::Plain,
        Some("ScramLoginModule") => Module::Scram,
        _ => return Err("only PlainLoginModule and ScramLoginModule can be translated"),
    };
    let (mut username, mut password) = (None, None);
    for option in options.chunks(3) {
        let [Token::Text(name), Token::Equals, Token::Text(value)] = option else {
            return Err(FORM);
        };
        match &**name {
            "username" => username = Some(value.clone()),
            "password" => password = Some(value.clone()),
            // Only Kerberos reads it, but it is often copied along.
            "serviceName" => {}
            _ => return Err("only the options username and password can be translated"),
        }
    }
    Ok((module, username.ok_or(FORM)?, password.ok_or(FORM)?))
}

/// `None` if a quote is left open.
fn tokenize(entry: &str) -> Option<Vec<Token>> {
    let mut chars = entry.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(first) = chars.next() {
        let mut text = String::new();
        tokens.push(match first {
            _ if first.is_whitespace() => continue,
            '=' => Token::Equals,
            ';' => Token::End,
            '"' | '\'' => loop {
                match chars.next()? {
                    '\\' => text.push(unescape(chars.next()?)),
                    char if char == first => break Token::Text(text),
                    char => text.push(char),
                }
            },
            _ => {
                let is_in_word = |char: &char| !char.is_whitespace() && !"=;\"'".contains(*char);
                text.push(first);
                text.extend(std::iter::from_fn(|| chars.next_if(is_in_word)));
                Token::Text(text)
            }
        });
    }
    Some(tokens)
}

fn unescape(char: char) -> char {
    match char {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        other => other,
    }
}
