//! Error responses: RFC 9457 problem documents with their headers.

mod kind;

use std::borrow::Cow;

use http::StatusCode;
use serde::Serialize;

pub use self::kind::ProblemKind;
use crate::layer::{Hop, Layer};
use crate::limit::LimitExceeded;

/// The methods of a read-only route.
pub const READ_METHODS: &str = "GET, HEAD";
/// The prefix of the existence route, which a resource's name follows.
pub const EXISTS_PATH: &str = "/_nullgate/exists/";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Problem {
    pub kind: ProblemKind,
    pub status: StatusCode,
    pub layer: Layer,
    pub detail: Cow<'static, str>,
    hint: RetryHint,
}

/// What the client can do about a problem, sent as headers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum RetryHint {
    None,
    RetrySoon,
    RateLimited(LimitExceeded),
    Allow(&'static str),
}

impl Problem {
    pub const NO_ROUTE: Self = Self::from_parts(
        ProblemKind::RouteNotFound,
        Layer::Validation,
        Cow::Borrowed("there is no such resource or route"),
        RetryHint::None,
    );

    const fn from_parts(kind: ProblemKind, layer: Layer, detail: Cow<'static, str>, hint: RetryHint) -> Self {
        Self { kind, status: kind.get_status(), layer, detail, hint }
    }

    pub const fn row_not_found(layer: Layer) -> Self {
        Self::from_parts(
            ProblemKind::RowNotFound,
            layer,
            Cow::Borrowed("no row has this key"),
            RetryHint::None,
        )
    }

    /// A 503 counts as shed and has `Retry-After`. Any other status counts as failed validation.
    pub fn new(kind: ProblemKind, detail: impl Into<Cow<'static, str>>) -> Self {
        match kind.get_status() {
            StatusCode::SERVICE_UNAVAILABLE => {
                Self::from_parts(kind, Layer::Shed, detail.into(), RetryHint::RetrySoon)
            }
            _ => Self::from_parts(kind, Layer::Validation, detail.into(), RetryHint::None),
        }
    }

    pub fn bad_request(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ProblemKind::InvalidRequest, detail)
    }

    pub fn method_not_allowed(allow: &'static str) -> Self {
        let problem = Self::new(ProblemKind::MethodNotAllowed, format!("this route takes {allow}"));
        Self { hint: RetryHint::Allow(allow), ..problem }
    }

    /// For a resource without `columns`. It reveals that the resource exists, so it is for internal callers only.
    pub fn rows_not_served(resource: &str) -> Self {
        let detail = format!(
            "resource `{resource}` has no `columns`, so it serves no rows; use POST {EXISTS_PATH}{resource} to check keys"
        );
        // RFC 9110 requires `Allow` on a 405, and an empty value means that no method is allowed.
        Self { hint: RetryHint::Allow(""), ..Self::new(ProblemKind::RowsNotServed, detail) }
    }

    pub fn unavailable(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ProblemKind::Unavailable, detail)
    }

    pub fn overloaded(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ProblemKind::Overloaded, detail)
    }

    pub fn rate_limited(exceeded: LimitExceeded) -> Self {
        let detail = exceeded.scope.get_error_message().into();
        Self::from_parts(ProblemKind::RateLimited, Layer::Limit, detail, RetryHint::RateLimited(exceeded))
    }

    pub fn build_body(&self) -> String {
        #[derive(Serialize)]
        struct Document<'a> {
            r#type: &'a str,
            title: Option<&'a str>,
            status: u16,
            detail: &'a str,
        }
        let document = Document {
            r#type: self.kind.get_type_uri(),
            title: self.status.canonical_reason(),
            status: self.status.as_u16(),
            detail: &self.detail,
        };
        serde_json::to_string(&document).expect("strings and a number are always JSON")
    }

    pub fn build_headers(&self, hop: Hop) -> Vec<(&'static str, Cow<'static, str>)> {
        let mut headers = vec![
            ("content-type", "application/problem+json".into()),
            // A CDN that cached a 404 would hide the row once it exists.
            ("cache-control", "no-store".into()),
            ("cache-status", self.layer.get_cache_status(hop).into()),
        ];
        match &self.hint {
            RetryHint::None => {}
            RetryHint::RetrySoon => headers.push(("retry-after", "1".into())),
            RetryHint::Allow(methods) => headers.push(("allow", (*methods).into())),
            RetryHint::RateLimited(exceeded) => {
                headers.extend(exceeded.build_headers().map(|(name, value)| (name, value.into())))
            }
        }
        headers
    }
}
