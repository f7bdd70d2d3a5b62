//! Reads the access file. A mistake is reported with its line, and never with its value, which may
//! be secret.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use foldhash::{HashMap, HashSet};
use millrace_core::{Name, Quota, Rule, Topics, Verb};
use ring::hmac;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Spanned, Table, Value};

use super::jwt::{Jwt, Signers};
use super::passwords::Password;
use super::{AccessPolicy, Deployment, Jwks, Keys, Source, User, check_tenant, digest_of};
use crate::settings::{References, lint, parse_duration, parse_size, read_text};

const RULES_MAX: usize = 100_000;
const JWKS_REFRESH: Duration = Duration::from_secs(60);

/// Each entry is parsed later, from its table, so that a mistake in it can be reported with its
/// line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default, alias = "User", alias = "USER")]
    user: Vec<Spanned<Table>>,
    #[serde(default, alias = "Rule", alias = "RULE")]
    rule: Vec<Spanned<Table>>,
    #[serde(default, alias = "Tenant", alias = "TENANT")]
    tenant: BTreeMap<String, Spanned<Table>>,
    #[serde(alias = "Jwt", alias = "JWT")]
    jwt: Option<Spanned<Table>>,
    #[serde(alias = "Signature", alias = "SIGNATURE")]
    signature: Option<Spanned<Table>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shared {
    #[serde(default, alias = "Rule", alias = "RULE")]
    rule: Vec<Spanned<Table>>,
}

/// The keys of one table that have not been read yet, in lower case.
struct Entry<'a> {
    fields: BTreeMap<String, Value>,
    references: &'a References,
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    references: &'a References,
}

/// Loads the access file. `shared` is the text of the cluster's shared rules, which may be empty.
pub(crate) fn load(
    path: &Path,
    shared: &str,
    references: &References,
    deployment: Deployment,
) -> Result<AccessPolicy> {
    let text = read_text(path).context("millrace.access.file")?;
    let reader = Reader { path, text: &text, references };
    let shared = Reader { path: Path::new("the shared rules"), text: shared, references };
    let (file, Shared { rule: shared_rules }): (File, _) = (reader.parse()?, shared.parse()?);
    ensure!(
        file.rule.len() + shared_rules.len() <= RULES_MAX,
        "{} may have {RULES_MAX} rules",
        path.display()
    );

    let mut policy = AccessPolicy {
        users: Vec::new(),
        by_token: HashMap::default(),
        by_name: HashMap::default(),
        by_uid: HashMap::default(),
        jwt: file.jwt.map(|table| reader.read(table, |entry| jwt(entry, path))).transpose()?,
        signature: file.signature.map(|table| reader.read(table, signature)).transpose()?,
        rules: HashMap::default(),
        quotas: HashMap::default(),
        deployment,
    };
    for (name, table) in file.tenant {
        let quota = reader.read(table, |entry| quota(&name, entry))?;
        policy.quotas.insert(name, quota);
    }
    for table in file.user {
        reader.read(table, |entry| add_user(&mut policy, entry))?;
    }
    let declared = DeclaredNames {
        users: Spellings::of(policy.by_name.keys()),
        tenants: Spellings::of(policy.quotas.keys()),
    };
    let mut rules: HashMap<_, Vec<Rule>> = HashMap::default();
    for (reader, tables) in [(&reader, file.rule), (&shared, shared_rules)] {
        for table in tables {
            let (scope, more) = reader.read(table, |entry| rule(&declared, entry))?;
            rules.entry(scope).or_default().extend(more);
        }
    }
    if deployment.has_backend {
        let backend_denials = policy.quotas.keys().flat_map(|tenant| backend_denials(tenant));
        rules.entry((Some(String::new()), None)).or_default().extend(backend_denials);
    }
    policy.rules = rules
        .into_iter()
        .map(|(scope, list)| (scope, Arc::new(list.into_iter().collect())))
        .collect();
    Ok(policy)
}

impl Reader<'_> {
    fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(self.text).map_err(|error| {
            // The rest of this message quotes the value, so it is cut off.
            let problem = error.message().split("invalid type").next().filter(|it| !it.is_empty());
            anyhow!(
                "{}: {}",
                self.place(error.span().unwrap_or_default()),
                problem.unwrap_or("a table is expected")
            )
        })
    }

    fn place(&self, span: Range<usize>) -> String {
        let line = self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        format!("{}:{line}", self.path.display())
    }

    fn read<T>(
        &self,
        table: Spanned<Table>,
        read: impl FnOnce(&mut Entry<'_>) -> Result<T>,
    ) -> Result<T> {
        let (span, table) = (table.span(), table.into_inner());
        let keys = table.len();
        let fields: BTreeMap<_, _> =
            table.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
        let (is_ambiguous, mut entry) =
            (fields.len() < keys, Entry { fields, references: self.references });
        let read_all = || {
            ensure!(!is_ambiguous, "a key is given twice, in different letter case");
            let found = read(&mut entry)?;
            // A misspelt `subject` would otherwise allow every subject.
            entry
                .fields
                .keys()
                .next()
                .map_or(Ok(found), |key| bail!("{key:?} is not a key of this table"))
        };
        read_all().with_context(|| self.place(span))
    }
}

impl Entry<'_> {
    fn text(&mut self, key: &str) -> Result<Option<String>> {
        match self.fields.remove(key) {
            Some(Value::String(text)) => {
                let resolved = self
                    .references
                    .resolve(&text)
                    .map_err(|problem| anyhow!("{key}: {problem}"))?;
                Ok(Some(resolved.text))
            }
            Some(_) => bail!("{key} must be text in quotes"),
            None => Ok(None),
        }
    }

    fn required(&mut self, key: &str) -> Result<String> {
        self.secret(key)?.with_context(|| format!("{key} is required"))
    }

    fn secret(&mut self, key: &str) -> Result<Option<String>> {
        let text = self.text(key)?;
        ensure!(text.as_ref().is_none_or(|text| !text.is_empty()), "{key} must not be empty");
        Ok(text)
    }

    /// Reads text that is compared byte for byte with what a client sends.
    fn exact(&mut self, key: &str) -> Result<Option<String>> {
        let text = self.secret(key)?;
        text.iter().try_for_each(|text| lint::check_exact(key, text)).map_err(Error::msg)?;
        Ok(text)
    }

    fn flag(&mut self, key: &str) -> Result<bool> {
        let flag = match self.fields.get(key) {
            Some(Value::Boolean(_)) => self.fields.remove(key).and_then(|it| it.as_bool()),
            Some(Value::String(_)) => self.required(key)?.trim().to_lowercase().parse().ok(),
            Some(_) => None,
            None => Some(false),
        };
        flag.with_context(|| format!("{key} must be true or false"))
    }

    fn number<T: TryFrom<i64>>(
        &mut self,
        key: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let number = match self.fields.get(key) {
            Some(&Value::Integer(number)) => self.fields.remove(key).and(T::try_from(number).ok()),
            Some(_) => self.text(key).ok().flatten().and_then(|text| parse(&text)),
            None => return Ok(None),
        };
        number.map(Some).with_context(|| format!("{key} must be a whole number in its range"))
    }

    /// The empty name is the default tenant's.
    fn tenant(&mut self) -> Result<Option<String>> {
        let name = self.text("tenant")?;
        name.iter().try_for_each(|name| check_tenant(name)).map_err(Error::msg)?;
        Ok(name)
    }
}

fn add_user(policy: &mut AccessPolicy, entry: &mut Entry<'_>) -> Result<()> {
    let (name, index) = (entry.required("name")?, policy.users.len());
    ensure!(name != "*", "name must not be *, which rules take for everyone");
    let name = lint::parse_user("name", &name).map_err(Error::msg)?;
    let (token, password) = (entry.exact("token")?, entry.secret("password")?);
    let attribute = |part: &str| {
        let (name, value) = part
            .split_once('=')
            .filter(|(name, _)| !name.contains('/'))
            .context("certificate must be attributes such as CN=desk-a, with commas")?;
        Ok(format!("{}={}", name.trim().to_ascii_uppercase(), value.trim()))
    };
    let certificate = entry.secret("certificate")?;
    let uid = entry.number::<u32>("uid", |text| text.trim().parse().ok())?;
    let user = User {
        name: Name::new("name", &name)?,
        tenant: entry.tenant()?.filter(|name| !name.is_empty()),
        password: password.as_deref().map(Password::parse).transpose()?,
        certificate: certificate
            .iter()
            .flat_map(|it| it.split(','))
            .map(attribute)
            .collect::<Result<_>>()?,
        takes_jwt: entry.flag("jwt")?,
    };
    ensure!(
        token.is_some()
            || password.is_some()
            || certificate.is_some()
            || uid.is_some()
            || user.takes_jwt,
        "a user needs a token, a password, a certificate, a uid or jwt = true"
    );
    ensure!(policy.by_name.insert(name, index).is_none(), "another user has this name");
    ensure!(
        uid.is_none_or(|uid| policy.by_uid.insert(uid, index).is_none()),
        "another user has this uid"
    );
    if let Some(token) = token {
        ensure!(
            policy.by_token.insert(digest_of(token.as_bytes()), index).is_none(),
            "another user has this token"
        );
    }
    user.tenant.iter().for_each(|name| _ = policy.quotas.entry(name.clone()).or_default());
    policy.users.push(user);
    Ok(())
}

/// The tenant and the user that a rule is for. `None` is everyone.
type Scope = (Option<String>, Option<String>);

/// The names that the file declares, as they are and in lower case.
struct Spellings(HashSet<String>, HashSet<String>);

struct DeclaredNames {
    users: Spellings,
    tenants: Spellings,
}

impl Spellings {
    fn of<'a>(names: impl Iterator<Item = &'a String>) -> Self {
        let (exact, lower) = names.map(|name| (name.clone(), name.to_lowercase())).unzip();
        Self(exact, lower)
    }

    /// Refuses a name that differs from a declared one only in case. Any other unknown name is
    /// accepted: otherwise removing a user would make the reload fail, and that user would keep
    /// their access.
    fn check(&self, key: &str, name: &str) -> Result<()> {
        let is_miswritten = !self.0.contains(name) && self.1.contains(&name.to_lowercase());
        ensure!(!is_miswritten, "{key} differs in letter case from the {key} that the file has");
        Ok(())
    }
}

fn rule(declared: &DeclaredNames, entry: &mut Entry<'_>) -> Result<(Scope, Vec<Rule>)> {
    const ACTIONS: &str = "actions must be a list of publish, subscribe, watch and request";
    let (tenant, user) = (entry.tenant()?, Some(entry.required("user")?).filter(|it| it != "*"));
    let (topic, subject) = (entry.required("topic")?, entry.text("subject")?);
    let allows = match &*entry.required("effect")?.trim().to_ascii_lowercase() {
        "allow" => true,
        "deny" => false,
        _ => bail!("effect must be allow or deny"),
    };
    if !allows {
        let texts =
            [("user", user.as_ref()), ("topic", Some(&topic)), ("subject", subject.as_ref())];
        for (key, text) in texts {
            text.iter().try_for_each(|text| lint::check_denied(key, text)).map_err(Error::msg)?;
        }
        user.iter().try_for_each(|name| declared.users.check("user", name))?;
        tenant.iter().try_for_each(|name| declared.tenants.check("tenant", name))?;
    }
    let user = user.map(|text| lint::parse_user("user", &text)).transpose().map_err(Error::msg)?;
    let scope = (tenant, user);
    let topics = lint::parse_topics("topic", &topic).map_err(Error::msg)?;
    let subject =
        subject.map(|it| lint::parse_subjects("subject", &it)).transpose().map_err(Error::msg)?;
    let priority = entry.number::<i32>("priority", |text| text.parse().ok())?.unwrap_or(0).into();
    let rule = |action: &Value| {
        let verb = match &*action.as_str().context(ACTIONS)?.trim().to_ascii_lowercase() {
            "publish" => Verb::Publish,
            "subscribe" => Verb::Subscribe,
            "watch" => Verb::Watch,
            "request" => Verb::Request,
            _ => bail!(ACTIONS),
        };
        Ok(Rule { verb, topics: topics.clone(), subject: subject.clone(), allows, priority })
    };
    let actions = entry.fields.remove("actions");
    let actions = actions.as_ref().and_then(Value::as_array).filter(|all| !all.is_empty());
    Ok((scope, actions.context(ACTIONS)?.iter().map(rule).collect::<Result<_>>()?))
}

/// Returns rules that deny the default tenant the topics whose names in a backend are those of
/// `tenant`'s topics.
fn backend_denials(tenant: &str) -> impl Iterator<Item = Rule> {
    let patterns = itertools::iproduct!([".", "%"], ["*", "*/>"], ["", "_DLQ"]);
    let patterns =
        patterns.map(move |(separator, rest, suffix)| format!("{tenant}{separator}{rest}{suffix}"));
    itertools::iproduct!(patterns, [Verb::Publish, Verb::Subscribe, Verb::Request]).map(
        |(pattern, verb)| {
            let topics = Topics::parse(&pattern).expect("a tenant's name has no wildcard");
            Rule { verb, topics, subject: None, allows: false, priority: i64::MAX }
        },
    )
}

fn quota(name: &str, entry: &mut Entry<'_>) -> Result<Quota> {
    check_tenant(name).map_err(Error::msg)?;
    ensure!(!name.is_empty(), "the default tenant has no quotas");
    let count = |text: &str| text.parse().ok();
    Ok(Quota {
        connections: entry.number("connections", count)?,
        subscriptions: entry.number("subscriptions", count)?,
        events_per_second: entry.number("events_per_second", count)?,
        backlog_bytes: entry.number("backlog_bytes", parse_size)?,
    })
}

/// A key's path is relative to the access file.
fn jwt(entry: &mut Entry<'_>, file: &Path) -> Result<Jwt> {
    let beside = |path| file.parent().map_or_else(PathBuf::new, Path::to_owned).join(path);
    let signers =
        match (entry.secret("secret")?, entry.secret("public_key")?, entry.secret("jwks")?) {
            (Some(secret), None, None) => Signers::Fixed(Keys::of_secret(&secret)?),
            (None, Some(pem), None) if pem.contains("-----BEGIN") => {
                Signers::Fixed(Keys::of_pem(&pem)?)
            }
            (None, Some(path), None) => Signers::Fixed(Keys::of_pem(&read_text(&beside(path))?)?),
            (None, None, Some(place)) => {
                let place = place.trim();
                ensure!(
                    !place.starts_with('{'),
                    "jwks takes a path, not a file's text; leave out file:"
                );
                let source = if place.contains("://") {
                    let url = place
                        .parse::<http::Uri>()
                        .ok()
                        .filter(|it| it.scheme_str() == Some("https"));
                    Source::Url(url.context("jwks must be a file or an https URL")?)
                } else {
                    Source::File(beside(place.to_owned()))
                };
                let refresh = entry.text("jwks_refresh")?;
                let refresh = refresh.map_or(Some(JWKS_REFRESH), |it| parse_duration(&it));
                let refresh = refresh.filter(|it| (1..=86_400).contains(&it.as_secs()));
                let refresh = refresh.context("jwks_refresh must be a duration from 1s to 1d")?;
                Signers::Published(Jwks { source, refresh })
            }
            _ => bail!("give one of secret, public_key and jwks"),
        };
    Ok(Jwt::new(signers, entry.exact("issuer")?, entry.exact("audience")?))
}

fn signature(entry: &mut Entry<'_>) -> Result<hmac::Key> {
    Ok(hmac::Key::new(hmac::HMAC_SHA256, entry.required("secret")?.as_bytes()))
}
