//! The server's proof that it understood an upgrade request (RFC 6455, section 4.2.2), and its answer to
//! an offer of compression (RFC 7692, section 7.1).

use base64::engine::general_purpose::{GeneralPurpose, PAD};
use base64::{Engine, alphabet};
use sha1::{Digest, Sha1};

const GUID: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const NONCE_BYTES: usize = 16;

/// The key is hashed as text, so stray bits in its last symbol are no reason to refuse a client.
const BASE64: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

/// The `Sec-WebSocket-Accept` for a `Sec-WebSocket-Key`, unless that is not base64 of 16 bytes.
pub fn accept_key(key: &[u8]) -> Option<String> {
    let is_nonce = BASE64.decode_slice(key, &mut [0; NONCE_BYTES]) == Ok(NONCE_BYTES);
    is_nonce.then(|| BASE64.encode(Sha1::new().chain_update(key).chain_update(GUID).finalize()))
}

/// The `Sec-WebSocket-Extensions` that accepts one offer of that header, unless it has to be declined.
///
/// Neither side keeps its window from one message to the next. A compressed message then suits every
/// reader, and a connection holds no state.
pub fn accept_deflate(offer: &[u8]) -> Option<&'static str> {
    const LONGEST: &str = "permessage-deflate; server_no_context_takeover; client_no_context_takeover; server_max_window_bits=15";
    let mut parts = str::from_utf8(offer).ok()?.split(';').map(str::trim);
    parts.next().filter(|name| name.eq_ignore_ascii_case("permessage-deflate"))?;
    let mut names = Vec::new();
    for part in parts {
        let (name, bits) = match part.split_once('=') {
            Some((name, value)) => {
                (name.trim_end(), Some(value.trim().trim_matches('"').parse::<u8>().ok()?))
            }
            None => (part, None),
        };
        let is_acceptable = matches!(
            (name, bits),
            ("server_no_context_takeover" | "client_no_context_takeover", None)
                | ("server_max_window_bits", Some(15))
                | ("client_max_window_bits", None | Some(8..=15))
        );
        (is_acceptable && !names.contains(&name)).then(|| names.push(name))?;
    }
    // The size of the window is named only to a client that has asked about it.
    if names.contains(&"server_max_window_bits") {
        Some(LONGEST)
    } else {
        Some(LONGEST.rsplit_once(';')?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_accepted_only_if_it_allows_the_whole_window_and_is_understood() {
        let accept =
            |parameters| accept_deflate(format!("permessage-deflate{parameters}").as_bytes());
        for parameters in [
            "",
            "; client_max_window_bits",
            r#" ;client_max_window_bits="9"; server_no_context_takeover"#,
        ] {
            assert!(
                accept(parameters).unwrap().ends_with("; client_no_context_takeover"),
                "{parameters}"
            );
        }
        assert!(
            accept("; server_max_window_bits=15").unwrap().ends_with("; server_max_window_bits=15")
        );
        let twice = "; client_max_window_bits".repeat(2);
        for parameters in
            ["2", "; server_max_window_bits=10", "; server_max_window_bits", "; x", &twice]
        {
            assert_eq!(accept(parameters), None, "{parameters}");
        }
    }
}
