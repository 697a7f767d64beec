//! The hop and layer that answered a request, shared by `Cache-Status`, the metrics and the tests.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Hop {
    Edge,
    Origin,
}

impl Hop {
    pub const ALL: [Self; 2] = [Self::Edge, Self::Origin];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// In the order in which a request passes through them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Limit,
    Validation,
    Filter,
    Sentinel,
    Cache,
    Mysql,
    /// No layer could answer: 503.
    Shed,
}

macro_rules! impl_layer_names {
    ($($layer:ident $name:literal $outcome:literal,)*) => {
        impl Layer {
            pub const ALL: [Self; 7] = [$(Self::$layer),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$layer => $name,)*
                }
            }

            /// The value of the `Cache-Status` header (RFC 9211).
            pub fn get_cache_status(self, hop: Hop) -> &'static str {
                match (self, hop) {
                    $(
                        (Self::$layer, Hop::Edge) => concat!("nullgate-edge", $outcome, "; detail=", $name),
                        (Self::$layer, Hop::Origin) => concat!("nullgate-origin", $outcome, "; detail=", $name),
                    )*
                }
            }
        }
    };
}

impl Layer {
    /// Parses the origin's layer from a `Cache-Status`, to which intermediate caches may have added entries.
    pub fn from_origin_cache_status(cache_status: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|layer| cache_status.contains(layer.get_cache_status(Hop::Origin)))
    }
}

impl_layer_names! {
    Limit "limit" "",
    Validation "validation" "",
    Filter "filter" "; hit",
    Sentinel "sentinel" "; hit",
    Cache "cache" "; hit",
    Mysql "mysql" "; fwd=miss",
    Shed "shed" "",
}
