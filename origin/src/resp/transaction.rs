//! The commands between `MULTI` and `EXEC`.

use super::parser::{Limits, Request};
use super::reply::Reply;

pub enum Transaction {
    Open {
        /// The commands as they were received.
        encoded: Vec<u8>,
        command_count: usize,
        argument_count: usize,
    },
    /// A command was rejected, so `EXEC` fails.
    Aborted,
}

impl Transaction {
    pub fn new() -> Self {
        Self::Open { encoded: Vec::new(), command_count: 0, argument_count: 0 }
    }

    /// Fails if the transaction would exceed the limits of one command.
    pub fn queue_request(&mut self, request: Request) -> Result<Reply, Reply> {
        let Limits { max_bytes, max_arguments } = Limits::AUTHENTICATED;
        if let Self::Open { encoded, command_count, argument_count } = self {
            *command_count += 1;
            *argument_count += request.get_argument_count();
            if encoded.len() + request.bytes.len() > max_bytes || *argument_count > max_arguments {
                let message =
                    format!("the transaction exceeds {max_bytes} bytes or {max_arguments} arguments");
                return Err(Reply::from_error("ERR", message));
            }
            encoded.extend_from_slice(request.bytes);
        }
        Ok(Reply::Status("QUEUED"))
    }
}
