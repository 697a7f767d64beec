//! Observing one origin's filters and cache.

use crate::app::*;

/// Waits until the origin has applied all commits and its filter answers for `absent_path`.
pub async fn wait_for_replication(origin: &Origin, absent_path: &str) -> Result<()> {
    let is_current = async || {
        origin.internal.get(absent_path).await.is_ok_and(|reply| reply.get_responder() == "origin filter")
    };
    wait_until(TIMEOUT, is_current).await.map(drop).map_err(|error| error.context(origin.process.read_log()))
}

pub async fn get_generation(origin: &Origin, resource: &str) -> serde_json::Value {
    origin.get_resource_status(resource).await["filter"]["generation"].clone()
}

pub async fn get_build_count(origin: &Origin, resource: &str) -> serde_json::Value {
    origin.get_resource_status(resource).await["builds_finished"].clone()
}

/// Requests `path` until the cache serves it.
pub async fn warm_cache(origin: &Origin, path: &str) -> Result<Reply> {
    wait_until(TIMEOUT, async || {
        origin.internal.get(path).await.is_ok_and(|reply| reply.get_responder() == "origin cache")
    })
    .await?;
    origin.internal.get(path).await
}
