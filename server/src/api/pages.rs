//! The files that are built into the binary: the console and, for `millrace.examples`, the price board.

use super::{Action, Failure, Reply, Site};

/// Each file of a folder, by its name. The folder itself is the first.
pub(super) type Folder = &'static [(&'static str, &'static str)];

macro_rules! folder {
    ($path:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../", $path, "/", $name)))),*]
    };
}

pub(super) const CONSOLE: Folder = folder!("server/console": "index.html", "console.css", "console.js", "api.js", "charts.js", "cluster.js", "overview.js", "tables.js", "tools.js", "icon.svg");
pub(super) const BOARD: Folder =
    folder!("examples/price-board": "index.html", "board.css", "board.js");
pub(super) const CLIENT: Folder = folder!("clients/js": "millrace.js");

const HEADERS: &[(&str, &str)] = &[
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
    ("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'"),
];

/// The file that `path` ends in.
pub(super) fn file(folder: Folder, path: &str) -> Result<Action, Failure> {
    let wanted = path.rsplit('/').next().unwrap_or_default();
    let found = folder.iter().find(|(name, _)| wanted.is_empty() || *name == wanted);
    let (name, text) =
        found.ok_or_else(|| Failure::new(404, "not_found", "there is no such file"))?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(Action::Respond(Reply {
        headers: HEADERS,
        content_type,
        ..Reply::json(200, (*text).into())
    }))
}

/// An example is to be copied and changed, so it has no policy to trip over.
pub(super) fn example(site: &Site, action: Result<Action, Failure>) -> Result<Action, Failure> {
    match action {
        _ if !site.settings.examples => {
            Err(Failure::new(404, "not_found", "start the broker with -Dmillrace.examples=true"))
        }
        Ok(Action::Respond(reply)) => {
            Ok(Action::Respond(Reply { headers: &HEADERS[..2], ..reply }))
        }
        other => other,
    }
}

/// A page's links are relative, and so need the final slash.
pub(super) fn redirect(location: impl Into<String>) -> Result<Action, Failure> {
    Ok(Action::Respond(Reply {
        header: Some(("Location", location.into())),
        ..Reply::json(302, b"{}".into())
    }))
}
