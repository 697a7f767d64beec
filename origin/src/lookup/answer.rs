//! The result of a lookup for one key.

use bytes::Bytes;
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::Problem;

/// A key's row, if it has one, and the layer that answered.
#[derive(Debug, Clone)]
pub struct Answer {
    pub row: Option<Bytes>,
    pub layer: Layer,
}

/// A key's answer, or why no layer could give one.
pub type KeyResult = Result<Answer, Problem>;
