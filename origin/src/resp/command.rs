//! The supported commands, by name.

use std::ops::RangeInclusive;

use super::parser::Request;
use super::reply::Reply;

const UNBOUNDED: usize = usize::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Key(KeyCommand),
    Auth,
    Hello,
    Quit,
    Ping,
    Echo,
    Select,
    Client,
    Info,
    /// `COMMAND`, by which a client asks for the server's command table.
    Describe,
    Multi,
    Exec,
    Discard,
}

/// A command that names a resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyCommand {
    CheckOne,
    CheckMany,
    Exists,
    GetOne,
    GetMany,
    Delete,
    /// This and the remaining ones change nothing, since the binlog maintains the filter.
    UpdateOne,
    AddMany,
    Insert,
    Reserve,
}

/// Each name, with its command and the number of arguments after the name. The most frequent come first.
const COMMANDS: &[(&str, Command, RangeInclusive<usize>)] = &[
    ("BF.EXISTS", Command::Key(KeyCommand::CheckOne), 2..=2),
    ("GET", Command::Key(KeyCommand::GetOne), 1..=1),
    ("EXISTS", Command::Key(KeyCommand::Exists), 1..=UNBOUNDED),
    ("MGET", Command::Key(KeyCommand::GetMany), 1..=UNBOUNDED),
    ("BF.MEXISTS", Command::Key(KeyCommand::CheckMany), 2..=UNBOUNDED),
    ("CF.EXISTS", Command::Key(KeyCommand::CheckOne), 2..=2),
    ("CF.MEXISTS", Command::Key(KeyCommand::CheckMany), 2..=UNBOUNDED),
    ("DEL", Command::Key(KeyCommand::Delete), 1..=UNBOUNDED),
    ("UNLINK", Command::Key(KeyCommand::Delete), 1..=UNBOUNDED),
    ("BF.ADD", Command::Key(KeyCommand::UpdateOne), 2..=2),
    ("CF.ADD", Command::Key(KeyCommand::UpdateOne), 2..=2),
    ("CF.DEL", Command::Key(KeyCommand::UpdateOne), 2..=2),
    ("BF.MADD", Command::Key(KeyCommand::AddMany), 2..=UNBOUNDED),
    ("BF.INSERT", Command::Key(KeyCommand::Insert), 3..=UNBOUNDED),
    ("BF.RESERVE", Command::Key(KeyCommand::Reserve), 3..=6),
    ("MULTI", Command::Multi, 0..=0),
    ("EXEC", Command::Exec, 0..=0),
    ("DISCARD", Command::Discard, 0..=0),
    ("PING", Command::Ping, 0..=1),
    ("ECHO", Command::Echo, 1..=1),
    ("AUTH", Command::Auth, 1..=2),
    ("HELLO", Command::Hello, 0..=6),
    ("SELECT", Command::Select, 1..=1),
    ("CLIENT", Command::Client, 1..=UNBOUNDED),
    ("INFO", Command::Info, 0..=UNBOUNDED),
    ("COMMAND", Command::Describe, 0..=UNBOUNDED),
    ("QUIT", Command::Quit, 0..=0),
];

impl Command {
    /// The command of `request`, or the error for an unsupported name or a wrong argument count.
    pub fn identify(request: Request) -> Result<Self, Reply> {
        let name = request.get_argument(0).unwrap_or_default();
        // Most clients send upper case, and an exact comparison is several times faster.
        let is_match = |known_name: &[u8]| known_name == name || known_name.eq_ignore_ascii_case(name);
        let entry = COMMANDS.iter().find(|(known_name, ..)| is_match(known_name.as_bytes()));
        match entry {
            Some((_, command, arity)) if arity.contains(&(request.get_argument_count() - 1)) => Ok(*command),
            Some(_) => Err(Reply::from_invalid_argument("wrong number of arguments for", name)),
            None => Err(Reply::from_invalid_argument(
                "unknown command: Nullgate only reads rows, which are written in MySQL, and does not support",
                name,
            )),
        }
    }
}
