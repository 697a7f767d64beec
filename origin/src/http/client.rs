//! The client's address, as reported by trusted proxies.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;
use ipnet::IpNet;

#[derive(Clone)]
pub struct TrustedProxies(pub Vec<IpNet>);

impl TrustedProxies {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(&address.to_canonical()))
    }

    /// The last address in `X-Forwarded-For` and `peer` that is not a trusted proxy's. The client can forge all
    /// before it.
    pub fn find_client_address(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        if !self.contains(peer) {
            return peer;
        }
        // Split as bytes, so that an invalid character from the client doesn't invalidate the proxy's part of the
        // header.
        let hops = headers
            .get_all("x-forwarded-for")
            .into_iter()
            .rev()
            .flat_map(|list| list.as_bytes().rsplit(|byte| *byte == b','));
        let mut address = peer;
        for hop in hops.map_while(|hop| parse_address(str::from_utf8(hop).ok()?)) {
            address = hop;
            if !self.contains(hop) {
                break;
            }
        }
        address
    }
}

/// Parses an IP address with an optional port, which some proxies add.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    text.trim().parse().or_else(|_| text.trim().parse::<SocketAddr>().map(|socket| socket.ip())).ok()
}
