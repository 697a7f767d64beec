//! Election, requests and counters in memory.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use nullgate_shared::journal::Id;
use nullgate_shared::limit::{Limits, SubjectCounts};
use tokio::time::Instant;

use super::data::MemoryStore;
use crate::base::clock;
use crate::model::claim::Claim;
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::store::contract::{ANNOUNCEMENT_TTL, Counters, Election, LOCK_TTL, Mailbox};

#[async_trait]
impl Election for MemoryStore {
    async fn acquire_lock(&self, leader: Id) -> Result<bool> {
        let mut records = self.0.records.lock();
        let is_available = records.get_lock_holder().is_none_or(|holder| holder == leader);
        if is_available {
            records.lock = Some((leader, Instant::now() + LOCK_TTL));
        }
        Ok(is_available)
    }

    async fn release_lock(&self, leader: Id) -> Result<()> {
        self.0.records.lock().lock.take_if(|(holder, _)| *holder == leader);
        Ok(())
    }

    async fn read_claims(&self) -> Result<(Vec<Claim>, Duration)> {
        Ok((self.0.records.lock().claims.clone(), clock::get_system_time()))
    }

    async fn write_claim(&self, claim: &Claim) -> Result<()> {
        let claims = &mut self.0.records.lock().claims;
        claims.retain(|other| other.source != claim.source);
        claims.push(*claim);
        Ok(())
    }

    async fn delete_claim(&self, claim: &Claim) -> Result<()> {
        self.0.records.lock().claims.retain(|other| other.source != claim.source);
        Ok(())
    }
}

#[async_trait]
impl Mailbox for MemoryStore {
    async fn request_job(&self, job: Job, resource: &str) -> Result<()> {
        self.0.records.lock().jobs.insert((job, resource.to_owned()));
        Ok(())
    }

    async fn list_jobs(&self) -> Result<BTreeSet<(Job, String)>> {
        Ok(self.0.records.lock().jobs.clone())
    }

    async fn announce_resources(&self, specs: &[ResourceSpec]) -> Result<()> {
        let announcements = &mut self.0.records.lock().announcements;
        let expires_at = Instant::now() + ANNOUNCEMENT_TTL;
        for spec in specs {
            match announcements.iter_mut().find(|(announced, _)| announced == spec) {
                Some((_, expiry)) => *expiry = expires_at,
                None => announcements.push((spec.clone(), expires_at)),
            }
        }
        Ok(())
    }

    async fn list_resources(&self) -> Result<Vec<ResourceSpec>> {
        let announcements = &mut self.0.records.lock().announcements;
        announcements.retain(|(_, expires_at)| Instant::now() < *expires_at);
        Ok(announcements.iter().map(|(spec, _)| spec.clone()).collect())
    }

    async fn request_checkpoint(&self, progress: u64) -> Result<()> {
        let requested = &mut self.0.records.lock().requested_progress;
        *requested = Some(progress).max(*requested);
        self.0.checkpoint_requested.notify_one();
        Ok(())
    }

    async fn receive_checkpoint_request(&self) -> Result<u64> {
        loop {
            let requested = self.0.records.lock().requested_progress.take();
            match requested {
                Some(progress) => return Ok(progress),
                None => self.0.checkpoint_requested.notified().await,
            }
        }
    }
}

/// The only origin already has all counts.
#[async_trait]
impl Counters for MemoryStore {
    async fn exchange_rate_counts(&self, _: &Limits, _: &[SubjectCounts]) -> Result<Vec<SubjectCounts>> {
        Ok(Vec::new())
    }

    async fn publish_traffic(&self, _: Id, _: Vec<Vec<u8>>, _: Duration, _: Vec<u8>) -> Result<()> {
        Ok(())
    }

    async fn read_traffic_reports(&self, _: Id) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }

    async fn read_traffic_samples(&self, _: &mut Option<String>) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }
}
