//! Which deployment owns a Redis namespace, when origins of several MySQL servers share one.
//!
//! Each origin renews a claim for the server that it reads from, while that server takes writes. The oldest
//! live claim wins, and the other origins don't use the namespace. After a failover nobody renews the old
//! server's claim. This protects the owner's filters; `VerifiedEpoch` alone keeps the rows apart.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use crate::base::clock;
use crate::model::claim::{Claim, SourceIdentity};
use crate::mysql::Source;
use crate::store::Connection;

pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// Outlasts the restart of an origin. Origins that restart with a new primary's URL wait this long.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);
/// For a claim that was renewed long after the other was made, which rules out a failover.
const CONCURRENT_CLAIM_TIMEOUT: Duration = Duration::from_mins(5);
/// A deployment that returns within this time keeps the age of its claim.
const CLAIM_RETENTION: Duration = Duration::from_hours(7 * 24);

pub struct Ownership {
    source: Arc<dyn Source>,
    /// The claims as last read, so that a store that loses them changes no owner.
    known_claims: Vec<Claim>,
    own_claim: Option<Claim>,
}

impl Ownership {
    pub fn new(source: Arc<dyn Source>) -> Self {
        Self { source, known_claims: Vec::new(), own_claim: None }
    }

    /// Reads the claims, and returns whether another deployment owns the namespace. It writes nothing to the
    /// store, and synchronizes this process's clock with the store's.
    pub async fn check_is_taken(&mut self, connection: &dyn Connection) -> Result<bool> {
        let identity = self.source.read_identity().await;
        let requested_at = Instant::now();
        let (stored, now) = connection.read_claims().await?;
        clock::synchronize_wall_time(now, requested_at.elapsed());
        if !stored.is_empty() {
            self.known_claims = stored;
        }
        match identity {
            Ok(identity) => {
                let own = make_claim(identity.source, self.own_claim, &self.known_claims, now);
                let ancestors =
                    self.known_claims.iter().filter(|other| identity.is_descendant_of(&other.source));
                self.own_claim = Some(ancestors.fold(own, inherit_age));
            }
            Err(error) if self.own_claim.is_none() => return Err(error),
            // The claim expires while MySQL is down or demoted.
            Err(_) => {}
        }
        let own = self.own_claim;
        Ok(own.is_some_and(|own| self.known_claims.iter().any(|other| takes_precedence(other, &own, now))))
    }

    /// Stores this origin's claim, and returns whether another deployment owns the namespace.
    pub(super) async fn renew_claim(&mut self, connection: &dyn Connection) -> Result<bool> {
        let previous = self.own_claim;
        let is_taken = self.check_is_taken(connection).await?;
        if let Some(own) = self.own_claim.filter(|own| Some(*own) != previous) {
            connection.write_claim(&own).await?;
            for obsolete in self.known_claims.iter().filter(|other| is_obsolete(other, &own)) {
                connection.delete_claim(obsolete).await?;
            }
        }
        Ok(is_taken)
    }
}

/// The claim for `source` at `now`. `previous` is the one that this process made last.
fn make_claim(source: SourceIdentity, previous: Option<Claim>, claims: &[Claim], now: Duration) -> Claim {
    let same_source_claims = claims.iter().chain(&previous).filter(|claim| claim.source == source);
    let is_from_earlier_run = |claim: &&Claim| {
        claim.source.location == source.location && claim.renewed_at.as_secs() <= source.started_at
    };
    let predecessor = same_source_claims
        .min_by_key(|claim| claim.created_at)
        .or(previous.as_ref())
        .or_else(|| claims.iter().find(is_from_earlier_run));
    Claim { source, created_at: predecessor.map_or(now, |claim| claim.created_at), renewed_at: now }
}

/// Gives `own` the creation time of an expired `ancestor`, since origins that restart with a promoted replica's URL
/// are the same deployment. A copy that has run concurrently with its ancestor is not.
fn inherit_age(own: Claim, ancestor: &Claim) -> Claim {
    let has_expired = own.renewed_at >= ancestor.renewed_at + CLAIM_TIMEOUT;
    if has_expired && !was_concurrent(ancestor, &own) {
        Claim { created_at: own.created_at.min(ancestor.created_at), ..own }
    } else {
        own
    }
}

fn was_concurrent(other: &Claim, own: &Claim) -> bool {
    other.renewed_at > own.created_at + CLAIM_TIMEOUT
}

/// Whether `other` owns the namespace instead of `own` at `now`.
fn takes_precedence(other: &Claim, own: &Claim, now: Duration) -> bool {
    if other.source == own.source || other.created_at == own.created_at {
        return false;
    }
    let is_older = other.created_at < own.created_at;
    let timeout =
        if is_older && was_concurrent(other, own) { CONCURRENT_CLAIM_TIMEOUT } else { CLAIM_TIMEOUT };
    let is_live = now.abs_diff(other.renewed_at) < timeout;
    is_live && (is_older || now.abs_diff(own.renewed_at) >= CONCURRENT_CLAIM_TIMEOUT)
}

fn is_obsolete(other: &Claim, own: &Claim) -> bool {
    let max_age = if other.created_at == own.created_at { CLAIM_TIMEOUT } else { CLAIM_RETENTION };
    other.source != own.source && own.renewed_at.abs_diff(other.renewed_at) > max_age
}

#[cfg(test)]
mod tests {
    use nullgate_shared::journal::Id;

    use super::*;

    fn build_claim(location: u64, created_at: u64, renewed_at: u64) -> Claim {
        let [created_at, renewed_at] = [created_at, renewed_at].map(Duration::from_secs);
        Claim {
            source: SourceIdentity { location: Id(location), server: Id(location), started_at: 0 },
            created_at,
            renewed_at,
        }
    }

    #[test]
    fn the_older_live_claim_wins_and_a_failed_primary_times_out_quickly() {
        let is_blocked = |first_renewed_at, now| {
            let (first, second) = (build_claim(1, 100, first_renewed_at), build_claim(2, 200, now));
            takes_precedence(&first, &second, Duration::from_secs(now))
        };
        assert_eq!([is_blocked(199, 208), is_blocked(199, 209)], [true, false], "a failover");
        assert_eq!([is_blocked(300, 599), is_blocked(300, 600)], [true, false], "both ran concurrently");
        let now = Duration::from_secs(9_000);
        assert!(!takes_precedence(&build_claim(2, 200, 9_000), &build_claim(1, 100, 9_000), now));
        assert!(takes_precedence(&build_claim(2, 200, 9_000), &build_claim(1, 100, 300), now));
    }

    #[test]
    fn a_descendant_inherits_the_age_of_an_expired_claim_unless_they_ran_concurrently() {
        let get_age = |ancestor_renewed_at, now| {
            inherit_age(build_claim(2, 200, now), &build_claim(1, 100, ancestor_renewed_at))
                .created_at
                .as_secs()
        };
        assert_eq!([get_age(199, 208), get_age(199, 209), get_age(300, 9_000)], [200, 100, 200]);
    }

    #[test]
    fn a_deployment_keeps_its_age_through_a_failover_a_restart_and_a_flush() {
        let (old, now) = (build_claim(1, 100, 500), Duration::from_secs(600));
        let get_age = |location, started_at, previous, claims: &[Claim]| {
            let source = SourceIdentity { location: Id(location), server: Id(location), started_at };
            make_claim(source, previous, claims, now).created_at.as_secs()
        };
        assert_eq!(get_age(2, 0, Some(old), &[old]), 100, "a failover");
        assert_eq!(get_age(1, 550, None, &[old]), 100, "MySQL and the origin restarted");
        assert_eq!(get_age(1, 0, Some(old), &[build_claim(1, 599, 599)]), 100, "a flush");
        assert_eq!(get_age(1, 450, None, &[old]), 600, "a copy that runs beside the original");
        assert_eq!(
            get_age(2, 0, Some(old), &[old, build_claim(2, 200, 599)]),
            200,
            "another deployment's server"
        );
    }
}
