//! Replies, and their encoding in RESP2 and RESP3.

use std::fmt::Display;

use bytes::Bytes;
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::Problem;

/// An error shows at most this much of a caller's argument.
const MAX_QUOTED_BYTES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Resp2 = 2,
    Resp3 = 3,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    Status(&'static str),
    /// One line, which starts with a code such as `ERR`.
    Error(String),
    Integer(usize),
    Boolean(bool),
    Bulk(Bytes),
    Null,
    Array(Vec<Self>),
    Map(Vec<(&'static str, Self)>),
}

impl Reply {
    pub const OK: Self = Self::Status("OK");

    pub fn from_error(code: &str, message: impl Display) -> Self {
        Self::Error(format!("{code} {message}").replace(['\r', '\n'], " "))
    }

    /// An error whose `message` is followed by the start of `argument`, quoted and escaped.
    pub fn from_invalid_argument(message: &str, argument: &[u8]) -> Self {
        let start = &argument[..argument.len().min(MAX_QUOTED_BYTES)];
        Self::from_error("ERR", format_args!("{message} '{}'", start.escape_ascii()))
    }

    pub fn from_text(text: &'static str) -> Self {
        Self::Bulk(Bytes::from_static(text.as_bytes()))
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Error(_))
    }

    pub fn encode(&self, protocol: Protocol, output: &mut Vec<u8>) {
        match (self, protocol) {
            (Self::Status(text), _) => encode_line(b'+', text.as_bytes(), output),
            (Self::Error(text), _) => encode_line(b'-', text.as_bytes(), output),
            (Self::Integer(value), _) => encode_number(b':', *value, output),
            (Self::Boolean(value), Protocol::Resp2) => {
                output.extend_from_slice(if *value { b":1\r\n" } else { b":0\r\n" });
            }
            (Self::Boolean(value), Protocol::Resp3) => {
                output.extend_from_slice(if *value { b"#t\r\n" } else { b"#f\r\n" });
            }
            (Self::Bulk(bytes), _) => {
                encode_number(b'$', bytes.len(), output);
                output.extend_from_slice(bytes);
                output.extend_from_slice(b"\r\n");
            }
            (Self::Null, Protocol::Resp2) => output.extend_from_slice(b"$-1\r\n"),
            (Self::Null, Protocol::Resp3) => output.extend_from_slice(b"_\r\n"),
            (Self::Array(items), _) => encode_array(items, protocol, output),
            (Self::Map(entries), _) => {
                match protocol {
                    Protocol::Resp2 => encode_array_header(2 * entries.len(), output),
                    Protocol::Resp3 => encode_number(b'%', entries.len(), output),
                }
                for (name, value) in entries {
                    Self::from_text(name).encode(protocol, output);
                    value.encode(protocol, output);
                }
            }
        }
    }
}

impl From<Problem> for Reply {
    /// `UNAVAILABLE` is the equivalent of a 503. Clients retry Redis's own codes, such as `TRYAGAIN`, by themselves.
    fn from(problem: Problem) -> Self {
        Self::from_error(if problem.layer == Layer::Shed { "UNAVAILABLE" } else { "ERR" }, problem.detail)
    }
}

pub fn encode_array(items: &[Reply], protocol: Protocol, output: &mut Vec<u8>) {
    encode_array_header(items.len(), output);
    for item in items {
        item.encode(protocol, output);
    }
}

pub fn encode_array_header(item_count: usize, output: &mut Vec<u8>) {
    encode_number(b'*', item_count, output);
}

fn encode_number(marker: u8, value: usize, output: &mut Vec<u8>) {
    encode_line(marker, value.format_into(&mut core::fmt::NumBuffer::new()).as_bytes(), output);
}

fn encode_line(marker: u8, line: &[u8], output: &mut Vec<u8>) {
    output.push(marker);
    output.extend_from_slice(line);
    output.extend_from_slice(b"\r\n");
}
