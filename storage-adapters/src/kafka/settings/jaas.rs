//! Translates Java's SASL properties. No error quotes `sasl.jaas.config`, which holds the password.

use super::{Error, Properties, invalid_property};

const JAAS: &str = "sasl.jaas.config";
const MECHANISM: &str = "sasl.mechanism";
const MECHANISMS: [&str; 5] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "GSSAPI"];
const HANDLER: &str = "sasl.login.callback.handler.class";
const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
const EXTENSIONS: &str = "sasl.oauthbearer.extensions";
const OAUTH_METHOD: &str = "sasl.oauthbearer.method";
/// With 0, librdkafka never runs `kinit`.
pub(super) const RELOGIN: &str = "sasl.kerberos.min.time.before.relogin";

/// The settings for OAuth's client credentials grant.
pub(in crate::kafka) struct OAuthGrant {
    pub url: String,
    pub client_id: String,
    pub secret: String,
    pub scope: Option<String>,
    /// The SASL extensions that go to Kafka with the token, as names and values in turn.
    pub extensions: Vec<String>,
}

/// One of Java's login modules.
struct Module {
    class: &'static str,
    mechanism: Option<&'static str>,
    /// Each required option, with librdkafka's name for it.
    required: &'static [(&'static str, &'static str)],
    optional: &'static [(&'static str, &'static str)],
    /// Options that change nothing here.
    ignored: &'static [&'static str],
}

const PASSWORD: Module = Module {
    class: "ScramLoginModule",
    mechanism: None,
    required: &[("username", "sasl.username"), ("password", "sasl.password")],
    optional: &[],
    // Only Kerberos reads it, but it is often copied along.
    ignored: &["serviceName"],
};

const MODULES: [Module; 4] = [
    PASSWORD,
    Module { class: "PlainLoginModule", mechanism: Some("PLAIN"), ..PASSWORD },
    Module {
        class: "OAuthBearerLoginModule",
        mechanism: Some("OAUTHBEARER"),
        required: &[],
        optional: &[
            ("clientId", "sasl.oauthbearer.client.id"),
            ("clientSecret", "sasl.oauthbearer.client.secret"),
            ("scope", "sasl.oauthbearer.scope"),
        ],
        ignored: &[],
    },
    Module {
        class: "Krb5LoginModule",
        mechanism: Some("GSSAPI"),
        required: &[],
        optional: &[
            ("keyTab", "sasl.kerberos.keytab"),
            ("principal", "sasl.kerberos.principal"),
            ("serviceName", "sasl.kerberos.service.name"),
        ],
        ignored: &[
            "useKeyTab",
            "storeKey",
            "useTicketCache",
            "renewTGT",
            "doNotPrompt",
            "refreshKrb5Config",
            "debug",
        ],
    },
];

/// Rewrites Java's SASL properties as librdkafka's. Those for OAuth are removed and returned, since
/// we fetch the token ourselves.
pub(super) fn translate(properties: &mut Properties) -> Result<Option<OAuthGrant>, Error> {
    if let Some(entry) = properties.remove(JAAS) {
        apply_jaas_entry(&entry, properties).map_err(|problem| invalid_property(JAAS, problem))?;
    }
    let protocol = properties.get("security.protocol").map(|it| it.to_ascii_uppercase());
    if !protocol.is_some_and(|it| it.starts_with("SASL")) {
        return Ok(None);
    }
    match properties.get(MECHANISM).map_or("", String::as_str) {
        "OAUTHBEARER" => take_grant(properties).map(Some),
        "GSSAPI" if !cfg!(feature = "kerberos") => {
            Err(invalid_property(MECHANISM, "GSSAPI needs a build with the Cargo feature kerberos"))
        }
        "GSSAPI" => {
            // Without a keytab, the client uses the ticket of the user that runs the broker.
            if !properties.keys().any(|key| key.ends_with(".keytab") || key.ends_with(".kinit.cmd"))
            {
                properties.insert(RELOGIN.into(), "0".into());
            }
            Ok(None)
        }
        known if MECHANISMS.contains(&known) => Ok(None),
        _ => {
            Err(invalid_property(MECHANISM, format!("it must be one of {}", MECHANISMS.join(", "))))
        }
    }
}

fn take_grant(properties: &mut Properties) -> Result<OAuthGrant, Error> {
    if properties
        .remove(HANDLER)
        .is_some_and(|it| !it.ends_with(".OAuthBearerLoginCallbackHandler"))
    {
        return Err(invalid_property(
            HANDLER,
            "only OAuthBearerLoginCallbackHandler can be translated",
        ));
    }
    if properties.remove(OAUTH_METHOD).is_some_and(|it| !it.eq_ignore_ascii_case("oidc")) {
        return Err(invalid_property(OAUTH_METHOD, "it must be oidc"));
    }
    let mut required = |key: &str| {
        // Kafka 4.1 has longer names for the id and the secret.
        let longer = properties.remove(&key.replace(".client.", ".client.credentials.client."));
        properties
            .remove(key)
            .or(longer)
            .ok_or_else(|| invalid_property(key, "OAUTHBEARER needs it"))
    };
    let url = required(TOKEN_URL)?;
    let client_id = required("sasl.oauthbearer.client.id")?;
    let secret = required("sasl.oauthbearer.client.secret")?;
    if !url.starts_with("https://") && !url.starts_with("http://") {
        return Err(invalid_property(TOKEN_URL, "it must begin with https:// or http://"));
    }
    let mut extensions = Vec::new();
    for pair in properties.remove(EXTENSIONS).iter().flat_map(|all| all.split(',')) {
        let pair = pair
            .split_once('=')
            .ok_or_else(|| invalid_property(EXTENSIONS, "its form is a=1,b=2"))?;
        extensions.extend([pair.0, pair.1].map(|text| text.trim().to_owned()));
    }
    Ok(OAuthGrant {
        url,
        client_id,
        secret,
        scope: properties.remove("sasl.oauthbearer.scope"),
        extensions,
    })
}

fn apply_jaas_entry(entry: &str, properties: &mut Properties) -> Result<(), String> {
    const FORM: &str = r#"its form is: LoginModule required name="value" ...;"#;
    let tokens = tokenize(entry).ok_or(FORM)?;
    let tokens = tokens.strip_suffix(&[Token::End]).unwrap_or(&tokens);
    let [Token::Text(class), Token::Text(_flag), arguments @ ..] = tokens else {
        return Err(FORM.into());
    };
    let Some(module) = MODULES.iter().find(|it| class.rsplit('.').next() == Some(it.class)) else {
        return Err(format!("only {} can be translated", MODULES.map(|it| it.class).join(", ")));
    };
    let (known, mut extensions) = ([module.required, module.optional].concat(), Vec::new());
    for option in arguments.chunks(3) {
        let [Token::Text(name), Token::Equals, Token::Text(value)] = option else {
            return Err(FORM.into());
        };
        let extension =
            name.strip_prefix("extension_").filter(|_| module.mechanism == Some("OAUTHBEARER"));
        match (known.iter().find(|(option, _)| option == name), extension) {
            (Some((_, property)), _) => _ = properties.insert((*property).into(), value.clone()),
            (None, Some(name)) => extensions.push(format!("{name}={value}")),
            (None, None) if module.ignored.contains(&&**name) => {}
            (None, None) => {
                let names = Vec::from_iter(known.iter().map(|(option, _)| *option));
                return Err(format!("only the options {} can be translated", names.join(", ")));
            }
        }
    }
    if let Some((missing, _)) = module.required.iter().find(|(_, it)| !properties.contains_key(*it))
    {
        return Err(format!("it lacks the option {missing}"));
    }
    properties.extend((!extensions.is_empty()).then(|| (EXTENSIONS.into(), extensions.join(","))));
    if let Some(mechanism) = module.mechanism {
        properties.entry(MECHANISM.into()).or_insert_with(|| mechanism.into());
    }
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Token {
    Text(String),
    Equals,
    End,
}

/// Returns `None` if a quote is left open.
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
