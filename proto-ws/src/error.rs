//! Why a peer's frames were refused, and which close code says so.

/// A protocol error that ends the connection. Each message is short enough to be a close reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant is described by its message")]
pub enum Error {
    #[error("a reserved bit is set, but no extension that was agreed gives it a meaning here")]
    ReservedBits,
    #[error("opcode {0:#x} is reserved")]
    ReservedOpcode(u8),
    #[error("a client must mask its frames")]
    Unmasked,
    #[error("a server must not mask its frames")]
    Masked,
    #[error("a payload length must use its shortest encoding and fit in 63 bits")]
    Length,
    #[error("a control frame must not be fragmented")]
    ControlFragmented,
    #[error("a control frame must not carry more than 125 bytes")]
    ControlTooLarge,
    #[error("a continuation frame has no message to continue")]
    StrayContinuation,
    #[error("a message began before the previous one ended")]
    UnfinishedMessage,
    #[error("a close frame holds half a status code")]
    CloseTruncated,
    #[error("close code {0} must not be sent")]
    CloseCode(u16),
    #[error("text must be UTF-8")]
    Utf8,
    #[error("a compressed message cannot be inflated")]
    Inflate,
    #[error("the message is larger than {bytes_max} bytes")]
    MessageTooLarge { bytes_max: usize },
}

impl Error {
    /// The code to close the connection with (RFC 6455, section 7.4.1).
    pub fn close_code(&self) -> u16 {
        match self {
            Self::Utf8 | Self::Inflate => 1007,
            Self::MessageTooLarge { .. } => 1009,
            _ => 1002,
        }
    }
}
