//! The price board and the JavaScript client, built into the binary for `millrace.examples`.

use super::{Action, Failure, Reply, Site};

pub(super) const BOARD: &str = include_str!("../../../examples/price-board/index.html");
pub(super) const BOARD_SCRIPT: &str = include_str!("../../../examples/price-board/board.js");
pub(super) const BOARD_STYLE: &str = include_str!("../../../examples/price-board/board.css");
pub(super) const CLIENT: &str = include_str!("../../../clients/js/millrace.js");

pub(super) const HTML: &str = "text/html; charset=utf-8";
pub(super) const SCRIPT: &str = "text/javascript; charset=utf-8";
pub(super) const STYLE: &str = "text/css; charset=utf-8";

pub(super) fn file(site: &Site, content_type: &'static str, text: &str) -> Result<Action, Failure> {
    let headers = &[("X-Content-Type-Options", "nosniff"), ("Cache-Control", "no-cache")];
    respond(site, Reply { headers, content_type, ..Reply::json(200, text.into()) })
}

/// The board's links are relative, and so need the final slash.
pub(super) fn redirect(site: &Site) -> Result<Action, Failure> {
    respond(
        site,
        Reply { headers: &[("Location", "price-board/")], ..Reply::json(302, b"{}".into()) },
    )
}

fn respond(site: &Site, reply: Reply) -> Result<Action, Failure> {
    match site.settings.examples {
        true => Ok(Action::Respond(reply)),
        false => {
            Err(Failure::new(404, "not_found", "start the broker with -Dmillrace.examples=true"))
        }
    }
}
