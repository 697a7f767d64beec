//! Request bodies, within limits on size, depth and time.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use nullgate_shared::problem::{Problem, ProblemKind};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

pub const MAX_BODY_BYTES: usize = 1 << 20;

pub async fn read_bytes(body: Body, body_timeout: Duration) -> Result<Bytes, Problem> {
    let build_too_large =
        || Problem::new(ProblemKind::BodyTooLarge, format!("a body holds at most {MAX_BODY_BYTES} bytes"));
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(build_too_large());
    }
    match timeout(body_timeout, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(build_too_large()),
        Ok(Err(_)) => Err(Problem::new(ProblemKind::InvalidBody, "the body is incomplete")),
        Err(_) => Err(Problem::new(
            ProblemKind::BodyTimeout,
            format!("the body took over {body_timeout:?} to arrive"),
        )),
    }
}

pub async fn read_json<T: DeserializeOwned>(body: Body, body_timeout: Duration) -> Result<T, Problem> {
    let bytes = read_bytes(body, body_timeout).await?;
    let json = bytes.trim_prefix("\u{feff}".as_bytes());
    // The first pass applies serde_json's depth limit of 128, which raw values would skip.
    serde_json::from_slice::<serde_json::Value>(json).and_then(|_| serde_json::from_slice(json)).map_err(
        |error| Problem::new(ProblemKind::InvalidBody, format!("the body must be a JSON object: {error}")),
    )
}
