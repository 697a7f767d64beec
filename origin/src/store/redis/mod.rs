//! The store that origins share. `docs/formats.md` has the layout of its keys.

mod cache;
mod checks;
mod commit;
mod connection;
mod connection_set;
mod counters;
mod election;
mod epochs;
mod filters;
mod layout;
mod mailbox;
mod out_of_memory;
mod redisbloom;
mod staging;
mod state;
mod topology;

pub(super) use self::topology::Endpoint;
