//! Requests to the leader: a set of jobs, and sorted sets of announced resources and of awaited progress.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use redis::cmd;
use tokio::time::Instant;

use super::connection_set::{Announcements, ConnectionSet};
use super::layout::format_job;
use super::out_of_memory::run_even_if_full;
use crate::base::clock;
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::store::contract::{ANNOUNCEMENT_INTERVAL, ANNOUNCEMENT_TTL, Mailbox};

/// Far fewer than Lua can unpack.
const RESOURCES_PER_COMMAND: usize = 500;
/// Well within the timeout of the leader's commands.
const BLOCK_SECONDS: u32 = 1;
const MAX_CLOCK_LEAD: Duration = Duration::from_hours(1);

#[async_trait]
impl Mailbox for ConnectionSet {
    async fn request_job(&self, job: Job, resource: &str) -> Result<()> {
        run_even_if_full(self, "SADD", &self.names().jobs(), format_job(job, resource)).await
    }

    async fn list_jobs(&self) -> Result<BTreeSet<(Job, String)>> {
        let members: Vec<String> = self.run_command(cmd("SMEMBERS").arg(self.names().jobs())).await?;
        let parse_member = |member: &String| {
            let (job, resource) = member.split_once(':')?;
            Some((job.parse().ok()?, resource.to_owned()))
        };
        Ok(members.iter().filter_map(parse_member).collect())
    }

    async fn announce_resources(&self, specs: &[ResourceSpec]) -> Result<()> {
        let (key, now) = (self.names().announcements(), clock::get_wall_time());
        for specs in specs.chunks(RESOURCES_PER_COMMAND) {
            let encode = |spec| Ok(((now + ANNOUNCEMENT_TTL).as_secs(), serde_json::to_string(spec)?));
            let members: Vec<_> = specs.iter().map(encode).collect::<Result<_>>()?;
            run_even_if_full(self, "ZADD", &key, members).await?;
        }
        // The second range is from a clock that was far ahead.
        for range in [(0, now.as_secs()), ((now + MAX_CLOCK_LEAD).as_secs(), u64::MAX)] {
            self.run_command::<()>(cmd("ZREMRANGEBYSCORE").arg(&key).arg(range)).await?;
        }
        Ok(())
    }

    /// Omits those of a later release that this one can't parse or serve.
    async fn list_resources(&self) -> Result<Vec<ResourceSpec>> {
        let (key, now) = (self.names().announcements(), clock::get_wall_time().as_secs());
        let count: usize = self.run_command(cmd("ZCOUNT").arg(&key).arg(now).arg("+inf")).await?;
        if let Some(last) = &*self.announcements.lock()
            && last.count == count
            && last.read_at.elapsed() < ANNOUNCEMENT_INTERVAL
        {
            return Ok(last.specs.clone());
        }
        let members: BTreeSet<String> =
            self.run_command(cmd("ZRANGEBYSCORE").arg(&key).arg(now).arg("+inf")).await?;
        let specs = members.iter().filter_map(|member| serde_json::from_str::<ResourceSpec>(member).ok());
        let specs: Vec<_> = specs.filter(|spec| spec.to_config().validate(&spec.name).is_ok()).collect();
        *self.announcements.lock() =
            Some(Announcements { specs: specs.clone(), count: members.len(), read_at: Instant::now() });
        Ok(specs)
    }

    async fn request_checkpoint(&self, progress: u64) -> Result<()> {
        run_even_if_full(self, "ZADD", &self.names().checkpoint_requests(), ("GT", progress, "progress"))
            .await
    }

    async fn receive_checkpoint_request(&self) -> Result<u64> {
        let pop = cmd("BZPOPMAX").arg(self.names().checkpoint_requests()).arg(BLOCK_SECONDS).take();
        loop {
            let popped: Option<(String, String, f64)> = self.run_command(&pop).await?;
            if let Some((_key, _member, progress)) = popped {
                return Ok(progress as u64);
            }
        }
    }
}
