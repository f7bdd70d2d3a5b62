//! The files that are built into the binary: the console and, for `millrace.examples`, the price board.

use millrace_core::{ApiError, ErrorCode};
use millrace_frontend::Response;

/// The name and the text of each file in a folder. The first is served for the folder itself.
pub(crate) type Folder = &'static [(&'static str, &'static str)];

macro_rules! folder {
    ($path:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../", $path, "/", $name)))),*]
    };
}

pub(crate) const CONSOLE: Folder = folder!("server/console": "index.html", "console.css", "console.js", "api.js", "charts.js", "cluster.js", "overview.js", "tables.js", "tools.js", "icon.svg");
pub(crate) const BOARD: Folder = folder!("examples/price-board": "index.html", "board.css", "board.js", "book.js", "page.js", "watch-list.js");
pub(crate) const CLIENT: Folder = folder!("clients/js": "millrace.js");

const HEADERS: &[(&str, &str)] = &[
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
    ("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'"),
];

/// Serves the file that `path` ends in.
pub(crate) fn file(folder: Folder, path: &str) -> Result<Response, ApiError> {
    let wanted = path.rsplit('/').next().unwrap_or_default();
    let found = folder.iter().find(|(name, _)| wanted.is_empty() || *name == wanted);
    let (name, text) =
        found.ok_or_else(|| ApiError::new(ErrorCode::NotFound, "there is no such file"))?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(Response { headers: HEADERS, content_type, ..Response::json(200, (*text).into()) })
}

/// Serves a page of an example, if those are on. An example is there to be copied and changed, so it
/// has no content security policy to get in the way.
pub(crate) fn example(is_on: bool, page: Result<Response, ApiError>) -> Result<Response, ApiError> {
    if !is_on {
        return Err(ApiError::new(
            ErrorCode::NotFound,
            "start the broker with -Dmillrace.examples=true",
        ));
    }
    Ok(Response { headers: &HEADERS[..2], ..page? })
}

/// Redirects to a folder. Its page's links are relative, and so need the final slash.
pub(crate) fn redirect(location: &str) -> Response {
    Response { header: Some(("Location", location.into())), ..Response::json(302, b"{}".into()) }
}
