//! The settings in `nullgate.toml`, and the secrets in the environment.

pub mod secrets;

mod condition;
mod duration;
mod file;
mod resource;
mod resp;

pub use self::condition::{AllowedValues, Conditions, Literal};
pub use self::file::{Config, LogFormat, MYSQL_URL, REDIS_URL, Sentinel, to_connect_address};
pub use self::resource::{KeyFormat, ResourceConfig, is_available_name, is_reserved_name};
