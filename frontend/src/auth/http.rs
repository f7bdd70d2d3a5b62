//! The credential in an HTTP request, and the tokens of the admin port and the A2A port.

use std::net::IpAddr;

use millrace_core::{ApiError, Caller, ErrorCode, Fields};
use millrace_proto_http::Head;

use super::{Credential, check_tenant};
use crate::config::Config;

pub(crate) fn credential<'a>(head: &Head<'a>) -> Credential<&'a [u8]> {
    if let Some(value) = head.header("authorization") {
        Credential::Header(value)
    } else if let Some(token) =
        head.query.split('&').find_map(|it| it.strip_prefix("access_token="))
    {
        Credential::Query(token.as_bytes())
    } else if let Some(password) = head.header("passwd").filter(|it| !it.is_empty()) {
        Credential::Pair(head.header("username").unwrap_or_default(), password)
    } else {
        Credential::Absent
    }
}

/// Checks a request to the A2A port of a broker that has no access file.
pub(crate) fn check_a2a_token(config: &Config, head: &Head<'_>) -> Result<(), ApiError> {
    config
        .a2a_token
        .as_ref()
        .map_or(Ok(()), |token| check_token(head, token, "eventmesh.a2a.token"))
}

/// Checks a request to the admin port, and returns an operator of the tenant that it names.
pub(crate) fn operator(
    config: &Config,
    has_policy: bool,
    head: &Head<'_>,
    is_for_monitoring: bool,
) -> Result<Caller, ApiError> {
    if let Some(token) = &config.admin_token {
        check_token(head, token, "eventmesh.admin.token")?;
    } else if let Some(reason) = reason_to_lock(config, has_policy, is_for_monitoring) {
        let message = format!("set eventmesh.admin.token to use the admin port, since {reason}");
        return Err(ApiError::new(ErrorCode::AdminLocked, message));
    } else if !head.header("host").is_none_or(is_local_host) {
        let message = "without eventmesh.admin.token, Host must be localhost or an address";
        return Err(ApiError::new(ErrorCode::HostNotAllowed, message));
    }
    let tenant = Fields::of_query(head.query).text("tenant")?.filter(|name| !name.is_empty());
    tenant.iter().try_for_each(|name| check_tenant(name)).map_err(ApiError::parameter)?;
    Ok(Caller::operator(tenant.map(|name| config.broker.tenant(&name))))
}

/// `key` is the setting that holds the token.
fn check_token(head: &Head<'_>, token: &str, key: &str) -> Result<(), ApiError> {
    if credential(head).is_bearer_of(token) {
        Ok(())
    } else {
        Err(ApiError::unauthorized(format!("send Authorization: Bearer with {key}")))
    }
}

/// Why the admin port needs a token for this request, if it does.
fn reason_to_lock(
    config: &Config,
    has_policy: bool,
    is_for_monitoring: bool,
) -> Option<&'static str> {
    if !config.is_bound_to_loopback {
        Some("it is not bound to loopback")
    } else if is_for_monitoring {
        None
    } else if has_policy {
        Some("its users would pass by the rules of millrace.access.file")
    } else if (config.has_shared_rules)() {
        Some("its users would pass by the cluster's shared rules")
    } else {
        None
    }
}

/// Another site can point its own name at loopback, and its pages would then pass for the same origin.
fn is_local_host(host: &[u8]) -> bool {
    let Ok(authority) = http::uri::Authority::try_from(host) else { return false };
    authority.host().eq_ignore_ascii_case("localhost")
        || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
