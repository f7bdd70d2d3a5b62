//! The syntax of each kind of value. A parser is paired with the description of what it accepts, so
//! that an error message cannot drift from its check.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use ipnet::IpNet;
use millrace_cluster::LagLimit;
use millrace_core::{Name, Topics};
use millrace_gateway::Allowlist;

use super::lint;

/// The size of the kernel's default CPU set, which also bounds shards and logs.
pub(super) const CPUS_MAX: usize = 1024;

// Upper bounds for values without a natural one, low enough that sums of them cannot overflow.
pub(super) const DURATION_MAX: &str = "100y";
pub(super) const SIZE_MAX: &str = "1PiB";

type Parser<T> = Box<dyn Fn(&str) -> Option<T>>;

pub(crate) struct Syntax<T> {
    /// Completes the sentence "expected ...".
    pub allowed: String,
    /// Whether the value is a path. Paths appear in messages, so they cannot be secrets.
    pub is_path: bool,
    parser: Parser<T>,
}

impl<T> Syntax<T> {
    pub(crate) fn parse(&self, text: &str) -> Option<T> {
        (self.parser)(text)
    }
}

impl<T: 'static> Syntax<T> {
    pub(super) fn new(
        allowed: impl Into<String>,
        parser: impl Fn(&str) -> Option<T> + 'static,
    ) -> Self {
        Self { allowed: allowed.into(), is_path: false, parser: Box::new(parser) }
    }

    pub(super) fn map<U: 'static>(self, convert: fn(T) -> U) -> Syntax<U> {
        let is_path = self.is_path;
        Syntax {
            is_path,
            ..Syntax::new(self.allowed, move |text| (self.parser)(text).map(convert))
        }
    }

    /// Also takes an empty value, as `None`.
    pub(super) fn optional(self) -> Syntax<Option<T>> {
        self.none_if(str::is_empty, "")
    }

    /// Also takes `word`, as `None`.
    pub(super) fn or_word(self, word: &'static str) -> Syntax<Option<T>> {
        self.none_if(move |text| text.eq_ignore_ascii_case(word), &format!(", or {word}"))
    }

    /// Also takes any negative number, as `None`.
    pub(super) fn or_negative(self) -> Syntax<Option<T>> {
        self.none_if(is_negative, ", or a negative number")
    }

    fn none_if(self, is_none: impl Fn(&str) -> bool + 'static, suffix: &str) -> Syntax<Option<T>> {
        let (allowed, is_path) = (self.allowed + suffix, self.is_path);
        let parser = move |text: &str| {
            if is_none(text) { Some(None) } else { (self.parser)(text).map(Some) }
        };
        Syntax { is_path, ..Syntax::new(allowed, parser) }
    }
}

impl<T: Default + PartialEq + 'static> Syntax<T> {
    /// Takes zero as `None`.
    pub(super) fn zero_is_off(self) -> Syntax<Option<T>> {
        self.map(|value| (value != T::default()).then_some(value))
    }
}

impl Syntax<Duration> {
    /// Also takes a number without a unit, and reads it in `unit`.
    pub(super) fn default_unit(self, unit: &'static str) -> Self {
        Self::new(format!("{}; a bare number is in {unit}", self.allowed), move |text| {
            self.parse(text).or_else(|| self.parse(&format!("{}{unit}", text.parse::<u64>().ok()?)))
        })
    }
}

pub(super) fn flag() -> Syntax<bool> {
    one_of(&[("true", true), ("false", false), ("on", true), ("off", false)])
}

/// Kafkorama turns an audit on by naming its logger.
pub(super) fn audit_flag() -> Syntax<bool> {
    one_of(&[
        ("true", true),
        ("false", false),
        ("on", true),
        ("off", false),
        ("log4j", true),
        ("none", false),
    ])
}

pub(super) fn names(of: &str) -> Syntax<Vec<String>> {
    Syntax::new(format!("{of}, with commas"), |text| {
        Some(text.split([',', ':', ' ']).filter(|it| !it.is_empty()).map(String::from).collect())
    })
}

pub(super) fn blocks() -> Syntax<Vec<IpNet>> {
    Syntax::new("IPv4 and IPv6 addresses and CIDR blocks, with commas", |text| {
        // A client's address is compared in its IPv4 form, if it has one.
        let address = |item: &str| item.parse::<IpAddr>().map(|it| it.to_canonical().into());
        let blocks = items(text).map(|item| item.parse().or_else(|_| address(item)).ok());
        // A list of only commas, left by empty variables, is refused: an empty list allows
        // everyone.
        blocks.collect::<Option<Vec<_>>>().filter(|all| all.is_empty() == text.is_empty())
    })
}

pub(super) fn allowlist() -> Syntax<Allowlist> {
    Syntax::new("host names, addresses and CIDR blocks, with commas", |text| {
        Allowlist::parse(items(text))
    })
}

pub(super) fn topic() -> Syntax<Name> {
    Syntax::new("a topic", |text| Name::topic(text).ok())
}

/// An HTTP or HTTPS URL. The scheme defaults to `http`.
pub(super) fn url() -> Syntax<Uri> {
    Syntax::new("an http:// or https:// address", |text| {
        let url: Uri =
            if text.contains("://") { text.parse() } else { format!("http://{text}").parse() }
                .ok()?;
        (matches!(url.scheme_str()?, "http" | "https")
            && authority(url.authority()?.as_str()).is_some())
        .then_some(url)
    })
}

pub(super) fn urls() -> Syntax<Vec<String>> {
    Syntax::new("host:port pairs or URLs, with commas", |text| {
        items(&text.replace(';', ","))
            .map(|item| url().parse(item).map(|_| item.to_owned()))
            .collect()
    })
}

pub(super) fn name() -> Syntax<Name> {
    Syntax::new("up to 249 bytes of text", |text| Name::new("", text).ok())
}

pub(super) fn lag_limit() -> Syntax<LagLimit> {
    Syntax::new(r#"a number of events, or JSON such as {"group":{"topic":100}}"#, |text| {
        text.parse().ok()
    })
}

pub(super) fn headers() -> Syntax<HeaderMap> {
    let header = |item: &str| {
        let (name, value) = item.split_once('=')?;
        Some((name.trim().parse::<HeaderName>().ok()?, value.trim().parse::<HeaderValue>().ok()?))
    };
    Syntax::new("name=value pairs, with commas", move |text| items(text).map(header).collect())
}

/// A URL path, normalised to be empty or to have a slash before each part and none at the end.
pub(super) fn path_prefix() -> Syntax<String> {
    Syntax::new("a path such as /mesh, of letters, digits and ._~-", |text| {
        let is_legal = |char: char| char.is_ascii_alphanumeric() || "._~-".contains(char);
        let parts = text.split('/').filter(|part| !part.is_empty());
        parts
            .map(|part| (part.chars().all(is_legal) && part != "..").then(|| format!("/{part}")))
            .collect()
    })
}

/// Bytes per second. The suffix `/s` is optional.
pub(super) fn rate(max: &str) -> Syntax<u64> {
    quantity("a size for each second", "0", max, |text| {
        parse_size(text.strip_suffix("/s").unwrap_or(text))
    })
}

pub(super) fn text() -> Syntax<String> {
    Syntax::new("any text", |text| Some(text.to_owned()))
}

pub(super) fn path() -> Syntax<PathBuf> {
    let syntax = Syntax::new("a path", |text| (!text.is_empty()).then(|| text.into()));
    Syntax { is_path: true, ..syntax }
}

pub(crate) fn one_of<T: Copy>(choices: &'static [(&str, T)]) -> Syntax<T> {
    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
    Syntax::new(format!("one of {}", names.join(", ")), |text| {
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
    })
}

pub(super) fn number<T>(range: RangeInclusive<T>) -> Syntax<T>
where
    T: FromStr + PartialOrd + Display + 'static,
{
    Syntax::new(format!("a whole number from {} to {}", range.start(), range.end()), move |text| {
        text.parse().ok().filter(|number| range.contains(number))
    })
}

pub(super) fn duration(min: &str, max: &str) -> Syntax<Duration> {
    quantity("a duration with its unit", min, max, parse_duration)
}

pub(super) fn size(min: &str, max: &str) -> Syntax<u64> {
    quantity("a size", min, max, parse_size)
}

fn quantity<T>(kind: &str, min: &str, max: &str, parse: fn(&str) -> Option<T>) -> Syntax<T>
where
    T: PartialOrd + 'static,
{
    let bound = |text| parse(text).expect("the table's bounds are well formed");
    let range = bound(min)..=bound(max);
    Syntax::new(format!("{kind} from {min} to {max}"), move |text| {
        parse(text).filter(|value| range.contains(value))
    })
}

pub(super) fn same_duration(a: &str, b: &str) -> bool {
    parse_duration(a).is_some_and(|a| parse_duration(b) == Some(a))
}

pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    // humantime reads `5M` as five months, so the text is put in lower case first.
    humantime::parse_duration(&text.to_ascii_lowercase()).ok()
}

pub(crate) fn parse_size(text: &str) -> Option<u64> {
    text.parse().ok().map(|size: ByteSize| size.as_u64())
}

fn is_negative(text: &str) -> bool {
    text.parse().is_ok_and(i64::is_negative)
}

pub(super) fn ip_address() -> Syntax<IpAddr> {
    Syntax::new("an IPv4 or IPv6 address", |text| text.parse().ok())
}

pub(super) fn host_and_port() -> Syntax<String> {
    Syntax::new("host:port", |text| authority(text)?.port().map(|_| text.to_owned()))
}

/// A list of servers, separated by commas as in Kafka or by semicolons as in RocketMQ.
pub(super) fn servers() -> Syntax<Vec<String>> {
    Syntax::new("host:port pairs, with commas or semicolons", |text| {
        let server = |item: &str| {
            // Kafka's own lists may name a protocol, which its client ignores.
            let address = item.split_once("://").map_or(item, |(_, address)| address);
            authority(address)?.port().map(|_| address.to_owned())
        };
        items(&text.replace(';', ","))
            .map(server)
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty())
    })
}

pub(super) fn topics() -> Syntax<Vec<Topics>> {
    Syntax::new("topics and patterns such as fx/>, with commas", |text| {
        items(text).map(|item| lint::parse_topics("", item).ok()).collect()
    })
}

pub(super) fn namespace() -> Syntax<String> {
    Syntax::new("up to 100 letters, digits and ._/- with no leading / and no ..", |text| {
        let is_legal = |char: char| char.is_ascii_alphanumeric() || "._/-".contains(char);
        let is_plain = text.len() <= 100 && !text.starts_with('/') && !text.contains("..");
        (is_plain && text.chars().all(is_legal)).then(|| text.to_owned())
    })
}

/// Origins in the form in which browsers send them.
pub(super) fn origins() -> Syntax<Vec<String>> {
    let origin = |text: &str| {
        let origin = text.strip_suffix('/').unwrap_or(text).to_ascii_lowercase();
        let (scheme, rest) = origin.split_once("://")?;
        let is_scheme = scheme.starts_with(|it: char| it.is_ascii_lowercase());
        let authority = authority(rest).filter(|_| is_scheme)?;
        Some(match (scheme, authority.port_u16()) {
            ("https", Some(443)) | ("http", Some(80)) => format!("{scheme}://{}", authority.host()),
            _ => origin.clone(),
        })
    };
    Syntax::new("origins such as https://app.example.com:8443, with commas, or *", move |text| {
        items(text).map(|item| if item == "*" { Some(item.into()) } else { origin(item) }).collect()
    })
}

/// Parses a host and an optional port, and refuses the rest of what a URL allows there.
fn authority(text: &str) -> Option<Authority> {
    let authority: Authority = text.parse().ok()?;
    let host = authority.host();
    let plain = !host.is_empty() && !text.contains(['@', '*', ',']);
    let port_is_usable = host == text || authority.port_u16().is_some_and(|port| port != 0);
    (plain && port_is_usable).then_some(authority)
}

pub(super) fn cpu_list() -> Syntax<Vec<usize>> {
    Syntax::new(format!("distinct CPUs below {CPUS_MAX}, such as 0,2-7"), parse_cores)
}

pub(crate) fn parse_cores(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for item in items(text) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = index(first)?..=index(last)?;
        if range.is_empty() || cpus.iter().any(|cpu| range.contains(cpu)) {
            return None;
        }
        cpus.extend(range);
    }
    (!cpus.is_empty()).then_some(cpus)
}

pub(super) fn pins() -> Syntax<Vec<(String, usize)>> {
    let pin = |item: &str| {
        // A pattern may hold `=` itself.
        let (pattern, log) = item.rsplit_once('=').filter(|(pattern, _)| !pattern.is_empty())?;
        lint::parse_subjects("", pattern.trim_end()).ok()?;
        Some((pattern.trim_end().to_owned(), index(log)?))
    };
    Syntax::new("pattern=log pairs such as fx/>=0, with commas", move |text| {
        items(text).map(pin).collect()
    })
}

/// Parses the number of a CPU or a log.
fn index(text: &str) -> Option<usize> {
    text.trim().parse().ok().filter(|&index| index < CPUS_MAX)
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
