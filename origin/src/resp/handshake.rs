//! A connection's settings, and the commands that clients send to set them up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use super::parser::Request;
use super::reply::{Protocol, Reply};
use crate::config::secrets::Tokens;

/// Clients enable features by the version. This is the first release of Redis that includes the `BF` commands.
const REDIS_VERSION: &str = "8.0.0";
/// `CLIENT` subcommands that only describe the client, or set an option that has no meaning here.
const IGNORED_CLIENT_SUBCOMMANDS: [&[u8]; 4] = [b"SETINFO", b"MAINT_NOTIFICATIONS", b"NO-EVICT", b"NO-TOUCH"];

pub struct Handshake {
    pub is_authenticated: bool,
    pub protocol: Protocol,
    tokens: Arc<Tokens>,
    id: usize,
    name: Option<Bytes>,
}

pub fn build_unauthenticated_error() -> Reply {
    Reply::from_error(
        "NOAUTH",
        "Authentication required. The password is the internal token or the read token.",
    )
}

impl Handshake {
    pub fn new(tokens: Arc<Tokens>) -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { is_authenticated: false, protocol: Protocol::Resp2, tokens, id, name: None }
    }

    /// `AUTH [user] password`. Any user name is accepted.
    pub fn handle_auth(&mut self, request: Request) -> Result<Reply, Reply> {
        self.authenticate(request.iter_arguments_from(1).last().unwrap_or_default())?;
        Ok(Reply::OK)
    }

    /// `HELLO [version [AUTH user password] [SETNAME name]]`.
    pub fn handle_hello(&mut self, request: Request) -> Result<Reply, Reply> {
        let arguments: Vec<_> = request.iter_arguments_from(1).collect();
        let (protocol, mut options) = match arguments[..] {
            [] => (self.protocol, &[][..]),
            [b"2", ref options @ ..] => (Protocol::Resp2, options),
            [b"3", ref options @ ..] => (Protocol::Resp3, options),
            _ => return Err(Reply::from_error("NOPROTO", "unsupported protocol version; use 2 or 3")),
        };
        loop {
            match options {
                [] => break,
                [option, _user, password, rest @ ..] if option.eq_ignore_ascii_case(b"AUTH") => {
                    self.authenticate(password)?;
                    options = rest;
                }
                [option, name, rest @ ..] if option.eq_ignore_ascii_case(b"SETNAME") => {
                    self.name = Some(Bytes::copy_from_slice(name));
                    options = rest;
                }
                // It is not quoted, since it may be a misplaced password.
                _ => {
                    return Err(Reply::from_error(
                        "ERR",
                        "HELLO takes `AUTH user password` and `SETNAME name`",
                    ));
                }
            }
        }
        if !self.is_authenticated {
            return Err(build_unauthenticated_error());
        }
        self.protocol = protocol;
        Ok(Reply::Map(vec![
            ("server", Reply::from_text("nullgate")),
            ("version", Reply::from_text(REDIS_VERSION)),
            ("proto", Reply::Integer(protocol as usize)),
            ("id", Reply::Integer(self.id)),
            ("mode", Reply::from_text("standalone")),
            ("role", Reply::from_text("master")),
            ("modules", Reply::Array(Vec::new())),
        ]))
    }

    /// `CLIENT subcommand …`. `TRACKING` is refused, since no invalidation would ever be sent.
    pub fn handle_client(&mut self, request: Request) -> Result<Reply, Reply> {
        let subcommand = request.get_argument(1).unwrap_or_default().to_ascii_uppercase();
        match (&subcommand[..], request.get_argument(2)) {
            (b"ID", None) => Ok(Reply::Integer(self.id)),
            (b"GETNAME", None) => Ok(self.name.clone().map_or(Reply::Null, Reply::Bulk)),
            (b"SETNAME", Some(name)) => {
                self.name = Some(Bytes::copy_from_slice(name));
                Ok(Reply::OK)
            }
            (ignored, _) if IGNORED_CLIENT_SUBCOMMANDS.contains(&ignored) => Ok(Reply::OK),
            _ => Err(Reply::from_invalid_argument(
                "unknown subcommand or wrong arguments for CLIENT",
                &subcommand,
            )),
        }
    }

    fn authenticate(&mut self, password: &[u8]) -> Result<(), Reply> {
        if !self.tokens.internal.accepts(password) && !self.tokens.read.accepts(password) {
            return Err(Reply::from_error(
                "WRONGPASS",
                "the password is neither the internal token nor the read token",
            ));
        }
        self.is_authenticated = true;
        Ok(())
    }
}

/// `SELECT index`. Every database has the same keys.
pub fn handle_select(request: Request) -> Result<Reply, Reply> {
    let index = request.get_argument(1).unwrap_or_default();
    match str::from_utf8(index).map(str::parse::<u32>) {
        Ok(Ok(_)) => Ok(Reply::OK),
        _ => Err(Reply::from_invalid_argument("invalid database index", index)),
    }
}

/// The reply to `INFO`, with the fields that clients' ready checks read.
pub fn build_info_reply() -> Reply {
    let info = format!(
        "# Server\r\nredis_version:{REDIS_VERSION}\r\nredis_mode:standalone\r\nnullgate_version:{}\r\n\r\n\
         # Persistence\r\nloading:0\r\n\r\n# Replication\r\nrole:master\r\n\r\n# Cluster\r\ncluster_enabled:0\r\n",
        env!("CARGO_PKG_VERSION")
    );
    Reply::Bulk(info.into())
}
