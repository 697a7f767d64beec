//! Which web pages may read the public API.

use serde::{Deserialize, Serialize};

use crate::problem::READ_METHODS;

/// The allowed page origins, or `*`. Empty, the default, turns CORS off.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Cors(Vec<String>);

impl TryFrom<Vec<String>> for Cors {
    type Error = String;

    fn try_from(origins: Vec<String>) -> Result<Self, String> {
        let is_origin = |text: &str| {
            text.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains('/'))
        };
        match origins.iter().find(|origin| *origin != "*" && !is_origin(origin)) {
            Some(invalid) => Err(format!(
                "`{invalid}` is neither `*` nor an origin such as `https://app.example`, with no path"
            )),
            None => Ok(Self(origins)),
        }
    }
}

impl Cors {
    pub fn is_enabled(&self) -> bool {
        !self.0.is_empty()
    }

    /// Returns the CORS headers for `origin`, or `None` if it is not allowed. They also serve a preflight.
    pub fn get_headers(&self, origin: &str) -> Option<[(&'static str, &str); 5]> {
        let allowed =
            self.0.iter().find(|allowed| *allowed == "*" || allowed.eq_ignore_ascii_case(origin))?;
        Some([
            ("access-control-allow-origin", allowed),
            ("access-control-allow-methods", READ_METHODS),
            // The wildcard excludes `Authorization`, which often carries an API key.
            ("access-control-allow-headers", "*, authorization"),
            ("access-control-expose-headers", "*"),
            ("access-control-max-age", "7200"),
        ])
    }
}
