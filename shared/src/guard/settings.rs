//! The guards' configuration, and the response to a refused request.

use std::borrow::Cow;

use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use crate::layer::Hop;
use crate::problem::Problem;

/// The origin's route at which a proxy checks a request.
pub const CHECK_PATH: &str = "/_nullgate/check";
/// Marks a guard's refusal, so that a proxy can distinguish it from another server's 404.
const CHECK_HEADER: &str = "nullgate-check";

/// The body is sent to every isolate and embedded in the nginx configuration.
const MAX_BODY_BYTES: usize = 16 * 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuardPolicy {
    pub guards: Vec<Guard>,
    pub settings: Settings,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    /// Unique among the guards, so it also serves as the guard's name.
    pub template: String,
    pub resource: String,
    /// The names of the key's columns, in order.
    pub key: Vec<String>,
}

/// The `[guard]` section.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    pub observe: bool,
    pub refuse_malformed: bool,
    pub rate_limit: bool,
    pub not_found: NotFound,
    /// Key values that the application serves although no row has them, and parameters that make it ignore
    /// the key.
    pub reserved: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "UncheckedNotFound")]
pub struct NotFound {
    pub content_type: String,
    pub body: String,
}

/// The fields must match [`NotFound`]'s in type and order, because postcard decodes them by position.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UncheckedNotFound {
    #[serde(default = "get_default_content_type")]
    content_type: String,
    body: String,
}

fn get_default_content_type() -> String {
    "text/plain; charset=utf-8".to_owned()
}

impl Default for NotFound {
    fn default() -> Self {
        Self { content_type: get_default_content_type(), body: "Not Found\n".to_owned() }
    }
}

impl TryFrom<UncheckedNotFound> for NotFound {
    type Error = String;

    fn try_from(UncheckedNotFound { content_type, body }: UncheckedNotFound) -> Result<Self, String> {
        if !HeaderValue::from_str(&content_type)
            .is_ok_and(|value| value.to_str().is_ok() && value.len() < 256)
        {
            return Err("`content_type` must be at most 255 printable ASCII characters".to_owned());
        }
        if body.len() > MAX_BODY_BYTES {
            return Err(format!("`body` must be at most {MAX_BODY_BYTES} bytes"));
        }
        Ok(Self { content_type, body })
    }
}

impl Settings {
    /// Returns the outcome to count for a request that meets the conditions for a refusal.
    pub fn get_refusal_outcome(&self) -> Outcome {
        if self.observe { Outcome::WouldRefuse } else { Outcome::Refused }
    }

    /// The headers and the body of a refusal. An absent key gets the application's own 404.
    pub fn build_refusal(
        &self,
        problem: &Problem,
        hop: Hop,
    ) -> (Vec<(&'static str, Cow<'static, str>)>, String) {
        let mut headers = problem.build_headers(hop);
        let (reason, body) = match problem.status {
            StatusCode::NOT_FOUND => {
                headers.retain(|(name, _)| *name != "content-type");
                headers.push(("content-type", self.not_found.content_type.clone().into()));
                ("absent", self.not_found.body.clone())
            }
            StatusCode::TOO_MANY_REQUESTS => ("limited", problem.build_body()),
            _ => ("malformed", problem.build_body()),
        };
        headers.push((CHECK_HEADER, reason.into()));
        (headers, body)
    }
}
