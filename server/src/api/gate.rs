//! What a request's head says about who is asking: its page, its credential, the admin port's token.

use std::net::IpAddr;

use millrace_core::{ApiError, Caller, Fields};
use millrace_proto_http::Head;

use super::{Failure, Port, Reply, Site, Target};
use crate::access::{Credential, check_tenant};

pub(super) fn check_origin(site: &Site, port: Port, head: &Head<'_>) -> Result<(), Failure> {
    match is_foreign(head) && allowed_origin(site, port, head).is_none() {
        true => Err(Failure::new(
            403,
            "origin_not_allowed",
            format!(
                "the page's origin, {:?}, is not in millrace.cors.origins",
                text(head, "origin").unwrap_or("unknown")
            ),
        )),
        false => Ok(()),
    }
}

pub(crate) fn credential<'a>(head: &Head<'a>) -> Credential<&'a [u8]> {
    let in_query = || head.query.split('&').find_map(|pair| pair.strip_prefix("access_token="));
    let in_header = head.header("authorization").map(Credential::Header);
    in_header
        .or_else(|| in_query().map(|token| Credential::Query(token.as_bytes())))
        .or_else(|| {
            let password = head.header("passwd").filter(|password| !password.is_empty())?;
            Some(Credential::Pair(head.header("username").unwrap_or_default(), password))
        })
        .unwrap_or(Credential::Absent)
}

/// On a broker without access rules.
pub(crate) fn check_gateway_token(site: &Site, head: &Head<'_>) -> Result<(), Failure> {
    let mut token = site.settings.mesh.a2a_token.iter();
    token.try_for_each(|token| check_token(head, token, "eventmesh.a2a.token"))
}

fn check_token(head: &Head<'_>, token: &str, key: &str) -> Result<(), Failure> {
    let refuse =
        || Failure::unauthorized("unauthorized", format!("send Authorization: Bearer with {key}"));
    credential(head).bears(token).then_some(()).ok_or_else(refuse)
}

/// Who a request on the admin port is from, in the tenant that it names.
pub(crate) fn operator(site: &Site, target: Target<'_>) -> Result<Caller, Failure> {
    check_admin(site, target)?;
    let tenant =
        Fields::of_query(target.head.query).text("tenant")?.filter(|name| !name.is_empty());
    tenant.iter().try_for_each(|name| check_tenant(name)).map_err(ApiError::parameter)?;
    Ok(Caller::operator(tenant.map(|name| site.broker.tenant(&name))))
}

/// The origin to name in `Access-Control-Allow-BackendOffset`, if the request has one that is listed.
pub(crate) fn allowed_origin<'a>(site: &Site, port: Port, head: &Head<'a>) -> Option<&'a str> {
    let origin = text(head, "origin").filter(|_| port != Port::Admin)?;
    site.settings
        .cors_origins
        .iter()
        .any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin))
        .then_some(origin)
}

pub(super) fn preflight() -> Reply {
    let headers = &[
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", "*, Authorization"),
        ("Access-Control-Max-Age", "600"),
    ];
    Reply { headers, ..Reply::json(200, b"{}".into()) }
}

fn text<'a>(head: &Head<'a>, name: &str) -> Option<&'a str> {
    head.header(name).map(|value| std::str::from_utf8(value).unwrap_or_default())
}

/// Whether a browser sent the request for a page that this server did not serve.
fn is_foreign(head: &Head<'_>) -> bool {
    // A webhook sender such as Azure Event Grid names itself there, without the scheme that a page has.
    let is_of_page = |origin: &&str| origin.contains("://") || matches!(*origin, "" | "null");
    match text(head, "origin").filter(is_of_page) {
        Some(origin) => {
            let authority = origin.split_once("://").map(|(_, authority)| authority);
            !authority
                .zip(text(head, "host"))
                .is_some_and(|(authority, host)| authority.eq_ignore_ascii_case(host))
        }
        // An image or script tag sends no origin, and its poll would still take deliveries.
        None => {
            text(head, "sec-fetch-site") == Some("cross-site")
                && text(head, "sec-fetch-dest") != Some("document")
        }
    }
}

/// Why the admin port needs a token for this request, if it does.
fn reason_to_lock(site: &Site, target: Target<'_>) -> Option<&'static str> {
    if !site.settings.bind.is_loopback() {
        Some("it is not bound to loopback")
    } else if target.is_for_monitoring() {
        None
    } else if site.settings.access_file.is_some() {
        Some("its users would pass by the rules of millrace.access.file")
    } else if site.cluster.as_ref().is_some_and(|it| !it.rules().trim().is_empty()) {
        Some("its users would pass by the cluster's shared rules")
    } else {
        None
    }
}

fn check_admin(site: &Site, target: Target<'_>) -> Result<(), Failure> {
    let head = target.head;
    let Some(token) = &site.settings.admin_token else {
        if let Some(reason) = reason_to_lock(site, target) {
            let message =
                format!("set eventmesh.admin.token to use the admin port, since {reason}");
            return Err(Failure::new(503, "admin_locked", message));
        }
        // Another site can point its own name at loopback, and would then pass for the same origin.
        let is_local = |host: &str| {
            let Ok(authority) = host.parse::<http::uri::Authority>() else { return false };
            authority.host().eq_ignore_ascii_case("localhost")
                || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        };
        return match text(head, "host").is_none_or(is_local) {
            true => Ok(()),
            false => Err(Failure::new(
                403,
                "host_not_allowed",
                "without eventmesh.admin.token, Host must be localhost or an address",
            )),
        };
    };
    check_token(head, token, "eventmesh.admin.token")
}
