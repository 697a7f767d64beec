//! What Nullgate requires of a server.

pub mod only_writer;
pub mod preflight;
pub mod requirements;
pub mod variables;

mod hosting;
mod process_grant;
mod retention;
