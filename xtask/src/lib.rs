//! Private MySQL, Redis, origin and workerd processes on loopback, for the tests, the demo and the
//! benchmark. Each stops when its handle is dropped.

pub mod application;
pub mod counted;
pub mod dist;
pub mod distance;
pub mod edge;
pub mod generated;
pub mod http;
pub mod isolate;
pub mod mysql;
pub mod origin;
pub mod process;
pub mod proxy;
pub mod python;
pub mod redis;
pub mod resp;
pub mod server;
pub mod stack;
pub mod tools;
pub mod wait;
pub mod web_server;
