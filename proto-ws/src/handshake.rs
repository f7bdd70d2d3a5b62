//! The server's proof that it understood an upgrade request (RFC 6455, section 4.2.2).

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
