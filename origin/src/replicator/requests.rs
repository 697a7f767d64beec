//! What the origins ask of the leader: the resources to replicate, and jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use futures_util::{Stream, stream};
use tokio::time::{MissedTickBehavior, interval};

use super::context::{ReplicatorContext, SessionContext};
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::store::Connection;

/// Each poll is followed by the leader's maintenance, whose commit is also its heartbeat.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// By name, each variant in which origins serve a resource. The first decides its table, key and filter.
pub(super) type Plan = BTreeMap<String, Vec<ResourceSpec>>;

/// The pending jobs, each with its resource.
pub(super) type Jobs = BTreeSet<(Job, String)>;

pub(super) struct LeaderRequests {
    pub plan: Plan,
    pub jobs: Jobs,
}

/// Reads the requests periodically. A read starts only when the stream is polled again, so it never lists a job that
/// was finished in response to the previous one.
pub(super) fn poll_requests(context: SessionContext) -> impl Stream<Item = Result<LeaderRequests>> {
    let mut ticks = interval(POLL_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    stream::unfold((context, ticks), |(context, mut ticks)| async move {
        ticks.tick().await;
        let SessionContext { replicator, connection, .. } = &context;
        let requests = tokio::try_join!(read_plan(replicator, &**connection), connection.list_jobs());
        Some((requests.map(|(plan, jobs)| LeaderRequests { plan, jobs }), (context, ticks)))
    })
}

/// The leader's own resources, and those that other origins have announced.
pub(super) async fn read_plan(replicator: &ReplicatorContext, connection: &dyn Connection) -> Result<Plan> {
    let announced = connection.list_resources().await?;
    let mut plan = Plan::new();
    for spec in replicator.resources.load().iter().cloned().chain(announced) {
        let variants = plan.entry(spec.name.clone()).or_default();
        // A name has one filter, so an origin with other keys under that name gets none.
        if variants.first().is_none_or(|first| first.has_same_keys_as(&spec)) && !variants.contains(&spec) {
            variants.push(spec);
        }
    }
    Ok(plan)
}
