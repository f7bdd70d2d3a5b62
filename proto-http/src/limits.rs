//! The fixed limits on a request. The caller sets the limit on its body.

/// The most bytes in a head, counting any blank lines before it.
pub const HEAD_BYTES_MAX: usize = 64 * 1024;

/// The most headers in a request.
pub const HEADERS_MAX: usize = 256;

/// The most bytes of chunk extensions in one body. A limit per chunk would let each byte of data
/// bring kilobytes along.
pub(crate) const EXTENSION_BYTES_MAX: u16 = 16 * 1024;

/// The most bytes in all trailers together, not counting their line ends.
pub(crate) const TRAILER_BYTES_MAX: u16 = 16 * 1024;
