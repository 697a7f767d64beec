//! The two HTTP listeners. They parse requests, call the services, and build the responses.

mod auth;
mod body;
mod check;
mod client;
mod connection;
mod edge;
mod exists;
mod internal;
mod jobs;
mod monitoring;
mod openapi;
mod page;
mod public;
mod read;
mod request_id;
mod respond;
mod routes;
mod server;
mod writes;

pub use self::internal::EXPLAIN_PATH;
pub use self::jobs::{EXPORT_PATH, JOBS_PATH};
pub use self::routes::{Routes, Secrets};
pub use self::server::Server;
