//! The kinds of problem that a client can distinguish by `type`.

use http::StatusCode;
use strum::{IntoStaticStr, VariantArray};

/// Each variant's name is part of a `type` URI, so renaming one breaks clients.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(prefix = "urn:nullgate:problem:", serialize_all = "kebab-case")]
pub enum ProblemKind {
    InvalidKey,
    InvalidBatch,
    InvalidBody,
    InvalidRequest,
    Unauthorized,
    ReadOnlyToken,
    WriteDenied,
    RowNotFound,
    /// Also a private resource on a public listener, which must be indistinguishable from an unknown one.
    RouteNotFound,
    MethodNotAllowed,
    RowsNotServed,
    BodyTimeout,
    DuplicateKey,
    RowReferenced,
    BodyTooLarge,
    TargetTooLong,
    InvalidValue,
    RateLimited,
    Overloaded,
    Unavailable,
    WriteOutcomeUnknown,
}

impl ProblemKind {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn get_type_uri(self) -> &'static str {
        self.into()
    }

    pub const fn get_status(self) -> StatusCode {
        match self {
            Self::InvalidKey | Self::InvalidBatch | Self::InvalidBody | Self::InvalidRequest => {
                StatusCode::BAD_REQUEST
            }
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::ReadOnlyToken | Self::WriteDenied => StatusCode::FORBIDDEN,
            Self::RowNotFound | Self::RouteNotFound => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed | Self::RowsNotServed => StatusCode::METHOD_NOT_ALLOWED,
            Self::BodyTimeout => StatusCode::REQUEST_TIMEOUT,
            Self::DuplicateKey | Self::RowReferenced => StatusCode::CONFLICT,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TargetTooLong => StatusCode::URI_TOO_LONG,
            Self::InvalidValue => StatusCode::UNPROCESSABLE_ENTITY,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Self::Overloaded | Self::Unavailable | Self::WriteOutcomeUnknown => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        }
    }
}
