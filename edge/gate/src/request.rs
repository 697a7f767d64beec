//! The parts of a request that the edge reads.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

pub struct Request<'a> {
    pub method: &'a str,
    /// The path with its query.
    pub target: &'a str,
    /// `CF-Connecting-IP`, if it has been read already.
    pub address: Option<&'a str>,
    pub header: &'a dyn Fn(&str) -> Option<String>,
}

impl Request<'_> {
    /// Requests that lack an address count as one client.
    pub(crate) fn parse_address(&self) -> IpAddr {
        self.address().parse().unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED))
    }

    pub fn address(&self) -> Cow<'_, str> {
        self.address.map_or_else(|| (self.header)("cf-connecting-ip").unwrap_or_default().into(), Cow::from)
    }
}
