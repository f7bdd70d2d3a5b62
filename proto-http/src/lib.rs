//! HTTP/1.1 and server-sent events, bytes in and bytes out.
