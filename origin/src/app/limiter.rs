//! The public listener's rate limiter, and its exchange of counts with the edge and the other origins.

use anyhow::Result;
use nullgate_shared::limit::{Client, Limiter, Limits, SubjectCounts};
use nullgate_shared::problem::Problem;
use parking_lot::Mutex;

use crate::base::{clock, id};
use crate::store::StoreClient;

pub struct FleetLimiter {
    pub limits: Limits,
    limiter: Mutex<Limiter>,
}

impl FleetLimiter {
    pub fn new(limits: Limits) -> Self {
        Self { limiter: Mutex::new(Limiter::new(limits.clone(), id::generate_random().0)), limits }
    }

    /// Charges `cost` to `client`, or fails with 429 if that exceeds a limit.
    pub fn admit(&self, client: &Client, cost: u32) -> Result<(), Problem> {
        let now = clock::get_wall_time();
        self.limiter.lock().admit(client, cost, now)
    }

    pub fn record_misses(&self, client: &Client, misses: u32) {
        if misses > 0 && self.limits.misses.is_some() {
            self.limiter.lock().record_misses(client, misses, clock::get_wall_time());
        }
    }

    /// Merges an isolate's subject counts, and returns the totals to send back to it.
    pub fn merge_edge_counts(&self, reports: &[SubjectCounts]) -> Vec<SubjectCounts> {
        self.limiter.lock().merge_reports(reports, clock::get_wall_time())
    }

    /// Adds this origin's new counts to the store, and merges the totals that it returns.
    pub async fn exchange_counts(&self, client: &StoreClient) -> Result<()> {
        let reports = self.limiter.lock().take_report(clock::get_wall_time());
        if !reports.is_empty() {
            let totals = client.get_connection()?.exchange_rate_counts(&self.limits, &reports).await?;
            self.limiter.lock().merge(&totals, clock::get_wall_time());
        }
        Ok(())
    }
}
