//! Validates a frame's header against the role, the size limit and the unfinished message.

use crate::Error;
use crate::header::{CONTROL_BYTES_MAX, Header, Opcode};

/// Which end of the connection is decoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Reads a client's frames, which must be masked.
    Server,
    /// Reads a server's frames, which must not be.
    Client,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Validator {
    pub(crate) role: Role,
    pub(crate) allows_compression: bool,
    pub(crate) message_bytes_max: usize,
}

impl Validator {
    /// `unfinished_bytes` is the size so far of a message that waits for more fragments.
    pub(crate) fn validate(
        self,
        header: Header,
        unfinished_bytes: Option<usize>,
    ) -> Result<(), Error> {
        let may_be_compressed =
            self.allows_compression && matches!(header.opcode, Opcode::Text | Opcode::Binary);
        match (self.role, header.mask) {
            _ if header.is_compressed && !may_be_compressed => Err(Error::ReservedBits),
            (Role::Server, None) => Err(Error::Unmasked),
            (Role::Client, Some(_)) => Err(Error::Masked),
            _ if header.opcode.is_control() => validate_control(header),
            _ => self.validate_data(header, unfinished_bytes),
        }
    }

    fn validate_data(self, header: Header, unfinished_bytes: Option<usize>) -> Result<(), Error> {
        let bytes_max = self.message_bytes_max;
        let room = match (header.opcode, unfinished_bytes) {
            (Opcode::Continuation, Some(received)) => bytes_max - received,
            (Opcode::Continuation, None) => return Err(Error::StrayContinuation),
            (_, Some(_)) => return Err(Error::UnfinishedMessage),
            (_, None) => bytes_max,
        };
        if header.payload_bytes > room { Err(Error::MessageTooLarge { bytes_max }) } else { Ok(()) }
    }
}

fn validate_control(header: Header) -> Result<(), Error> {
    if !header.fin {
        Err(Error::ControlFragmented)
    } else if header.payload_bytes > CONTROL_BYTES_MAX {
        Err(Error::ControlTooLarge)
    } else {
        Ok(())
    }
}
