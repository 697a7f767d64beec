//! The client identities that requests are counted against.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use strum::IntoStaticStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    Address,
    User,
    Misses,
}

impl Scope {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub(crate) fn get_error_message(self) -> &'static str {
        match self {
            Self::Address => "too many requests from this address",
            Self::User => "too many requests for this user or API key",
            Self::Misses => "too many requests for missing keys from this address",
        }
    }
}

/// The key of one rate-limit counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub scope: Scope,
    pub id: u64,
}

/// An IPv4 address, or the /64 of an IPv6 address, since one subscriber controls the whole prefix.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Network(u64);

impl From<IpAddr> for Network {
    /// No routed /64 starts with 32 zero bits, as IPv4 does here.
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V4(v4) => v4.to_bits().into(),
            IpAddr::V6(v6) => (v6.to_bits() >> 64) as u64,
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match u32::try_from(self.0) {
            // IPv6's loopback, or a request that came without an address.
            Ok(0) => f.write_str("::/64"),
            Ok(v4) => Ipv4Addr::from_bits(v4).fmt(f),
            Err(_) => write!(f, "{}/64", Ipv6Addr::from_bits(u128::from(self.0) << 64)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Client {
    pub network: Network,
    user: Option<u64>,
    is_limited: bool,
}

impl Client {
    /// `user` is the value of the header that [`UserLimit`](super::UserLimit) names.
    pub fn new(allow: &[IpNet], address: IpAddr, user: Option<&[u8]>) -> Self {
        if allow.iter().any(|range| range.contains(&address.to_canonical())) {
            return Self::unlimited(address);
        }
        let digest = |user| Sha256::digest(user).first_chunk().copied().map(u64::from_be_bytes);
        Self { network: address.into(), user: user.and_then(digest), is_limited: true }
    }

    /// Creates a client that is exempt from all limits.
    pub fn unlimited(address: IpAddr) -> Self {
        Self { network: address.into(), user: None, is_limited: false }
    }

    /// `None` if the client is exempt from all limits.
    pub fn get_address_subject(&self) -> Option<Subject> {
        self.is_limited.then_some(Subject { scope: Scope::Address, id: self.network.0 })
    }

    /// `None` if the client is exempt from all limits.
    pub(super) fn get_miss_subject(&self) -> Option<Subject> {
        self.is_limited.then_some(Subject { scope: Scope::Misses, id: self.network.0 })
    }

    /// Returns the subjects that each request is counted against.
    pub(super) fn get_subjects(&self) -> impl Iterator<Item = Subject> + use<> {
        self.get_address_subject().into_iter().chain(self.user.map(|id| Subject { scope: Scope::User, id }))
    }
}
