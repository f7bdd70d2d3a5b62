//! The request target (RFC 9112, section 3.2). Nothing is percent-decoded here.

use crate::Error;

/// Splits a target into its path and its query.
pub(crate) fn split<'a>(method: &str, target: &'a str) -> Result<(&'a str, &'a str), Error> {
    if target.contains('#') {
        return Err(Error::Target);
    }
    let (resource, query) = target.split_once('?').unwrap_or((target, ""));
    if resource.starts_with('/') || (method, target) == ("OPTIONS", "*") {
        return Ok((resource, query));
    }
    Ok((path_of_url(resource).ok_or(Error::Target)?, query))
}

fn path_of_url(url: &str) -> Option<&str> {
    let (scheme, rest) = url.split_once("://")?;
    let (authority, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
    let is_http = scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https");
    (is_http && !authority.is_empty()).then_some(path)
}
