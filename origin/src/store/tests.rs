//! The contract suite. Each test runs on the in-memory store, and on a real Redis.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use nullgate_shared::filter::{Filter, FilterKind};
use nullgate_shared::folding::KeyFolding;
use nullgate_shared::journal::{Change, Id, Position};
use nullgate_shared::key::Key;
use nullgate_shared::replica::JournalGap;
use nullgate_shared::snapshot::Snapshot;
use xtask::redis::{Redis, Topology};

use super::filters::{FilterReader, Filters, MainForms, upload_filters};
use super::{Commit, CommitRequest, Conflict, Connection, Journal, Store, Target};
use crate::base::id;
use crate::config::{Config, ResourceConfig, Sentinel};
use crate::model::backing::Backing;
use crate::model::cache::{CacheCursor, CacheSpec, Cached, Fill, LookupKind, Tag, VerifiedEpoch};
use crate::model::checkpoint::Checkpoint;
use crate::model::claim::{Claim, SourceIdentity};
use crate::model::generation::Generation;
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::model::state::{ResourceState, State};

const TIMEOUT: Duration = Duration::from_secs(10);
const RESOURCE: &str = "users";
const LEADER: Id = Id(1);
const OTHER_ORIGIN: Id = Id(2);
const KEY_ID: Id = Id(3);
const LAYOUT: Id = Id(4);
const SHAPE: Id = Id(0x50);
const OTHER_SHAPE: Id = Id(0x600);
const ROW: &[u8] = br#"{"name":"@@EMPTY@@"}"#;

macro_rules! run_on_each_store {
    ($($test:ident,)*) => {
        mod memory {
            $(#[tokio::test]
            async fn $test() -> anyhow::Result<()> {
                super::$test(super::Leader::start(crate::config::Config::default()).await?).await
            })*
        }
        mod redis {
            $(#[tokio::test]
            async fn $test() -> anyhow::Result<()> {
                let (_redis, config) = super::start_redis().await?;
                super::$test(super::Leader::start(config).await?).await
            })*
        }
    };
}

run_on_each_store! {
    a_commit_needs_the_lock_and_the_expected_revision,
    readers_see_each_committed_state,
    a_commit_that_needs_a_lost_generation_changes_nothing,
    each_kind_of_filter_is_read_back_at_its_head,
    a_new_snapshot_trims_the_journal_to_the_previous_one,
    a_retired_journal_stays_readable,
    a_fill_needs_its_lease,
    entries_are_valid_only_under_their_epoch_and_progress,
    existence_entries_and_rows_share_a_key,
    a_spelling_has_its_own_tag_if_others_may_differ,
    an_unlisted_shape_is_invalidated_and_a_listed_one_may_stay,
    a_listing_returns_every_entry_of_its_resource,
    requests_reach_the_leader,
    claims_are_kept_by_source,
}

async fn start_redis() -> Result<(Redis, Config)> {
    let redis = Redis::start(Topology::from_env()?, xtask::redis::get_module_path(), false, "").await?;
    let redis_url = Some(xtask::redis::format_url(redis.nodes[0].port).into());
    let settings: toml::Table = redis.format_sentinel_setting().parse()?;
    let redis_sentinel =
        settings.get("redis_sentinel").cloned().map(toml::Value::try_into::<Sentinel>).transpose()?;
    let mut config = Config::default();
    config.redis_url = redis_url;
    config.redis_sentinel = redis_sentinel;
    Ok((redis, config))
}

/// Holds the lock, and tracks the state as the replicator does.
struct Leader {
    store: Arc<Store>,
    connection: Arc<dyn Connection>,
    revision: Option<Id>,
    resource: ResourceState,
    progress: u64,
}

impl Leader {
    async fn start(config: Config) -> Result<Self> {
        let store = Store::new(&config, "app")?;
        let resource = ResourceState {
            key_id: Some(KEY_ID),
            layout_id: Some(LAYOUT),
            shapes: [(SHAPE, None)].into(),
            epoch: Some(id::generate_random()),
            ..ResourceState::default()
        };
        let mut leader =
            Self { connection: store.connect(TIMEOUT).await?, store, revision: None, resource, progress: 10 };
        leader.write_commit(Commit::default()).await?;
        Ok(leader)
    }

    async fn try_commit(
        &self,
        leader: Id,
        expected_revision: Option<Id>,
        commit: Commit,
    ) -> Result<Result<State, Conflict>> {
        let state = State {
            revision: id::generate_random(),
            checkpoint: Checkpoint {
                point: self.progress.to_string(),
                mark: Some(self.progress.into()),
                ..Checkpoint::default()
            },
            store_id: self.connection.get_store_id(),
            resources: [(RESOURCE.to_owned(), self.resource.clone())].into(),
        };
        let request =
            CommitRequest { leader, expected_revision, commit, state: &state, progress: self.progress };
        let outcome = self.connection.commit(request).await?;
        Ok(outcome.map(|()| state))
    }

    async fn write_commit(&mut self, commit: Commit) -> Result<State> {
        assert!(self.connection.acquire_lock(LEADER).await?);
        let state = self.try_commit(LEADER, self.revision, commit).await??;
        self.revision = Some(state.revision);
        Ok(state)
    }

    fn get_generation(&mut self) -> &mut Generation {
        self.resource.generation.as_mut().unwrap()
    }

    fn get_reader(&self) -> FilterReader<'_> {
        FilterReader::new(&*self.connection, RESOURCE)
    }

    /// Adds to `commit` a generation with the key 1 from its scan, and the key 2 from its journal.
    async fn install_generation(&mut self, kind: FilterKind, mut commit: Commit) -> Result<()> {
        let (capacity, error_rate, head) = (1_000, 0.0001, Position::start(id::generate_random()));
        let mut filter = Filter::new(kind, capacity, error_rate);
        filter.insert(&Key::integer(1));
        let filters = Filters { main: Snapshot::new(head, filter, &KeyFolding::default()), compact: None };
        let backing = Backing::choose(kind, self.connection.has_native_filters().await?);
        let forms = MainForms { snapshot: backing.needs_snapshot(kind), native: backing.is_native() };
        let upload = upload_filters(&self.connection, &filters, forms).await?;
        let mut generation = Generation::new(kind, backing, capacity, error_rate, upload.main);
        commit.renew_upload(&upload);
        commit.append_entry(
            Target::Upload(upload.clone()),
            &mut generation,
            &[Change::Add(Key::integer(2))],
        )?;
        commit.delete_generation(RESOURCE, self.resource.generation.take());
        commit.install_generation(RESOURCE, &mut generation, upload);
        self.resource.generation = Some(generation);
        self.write_commit(commit).await.map(drop)
    }

    async fn append_changes(&mut self, changes: &[Change]) -> Result<()> {
        let mut commit = Commit::default();
        commit.append_entry(Target::Resource(RESOURCE.to_owned()), self.get_generation(), changes)?;
        self.write_commit(commit).await.map(drop)
    }

    async fn publish_snapshot(&mut self) -> Result<()> {
        let generation = self.get_generation().clone();
        let filters = self.get_reader().read_filters(&generation, &KeyFolding::default()).await?;
        let forms = MainForms { snapshot: generation.stores_main_snapshot(), native: false };
        let upload = upload_filters(&self.connection, &filters, forms).await?;
        let mut commit = Commit::default();
        commit.replace_snapshots(RESOURCE, self.get_generation(), upload);
        self.write_commit(commit).await.map(drop)
    }

    async fn read_entry(&self, spec: &CacheSpec, key: &Key) -> Result<Option<(Tag, Cached)>> {
        let epoch = VerifiedEpoch { epoch: self.resource.epoch.unwrap(), server_id: Id(0) };
        let read = self.connection.read_entries(spec, &[key], epoch, self.progress).await?;
        Ok(read.map(|(tag, mut entries)| (tag, entries.remove(0))))
    }

    async fn read_content(&self, spec: &CacheSpec, key: &Key) -> Result<Cached> {
        Ok(self.read_entry(spec, key).await?.unwrap().1)
    }

    async fn take_lease<'a>(
        &self,
        spec: &CacheSpec,
        key: &'a Key,
        row: Option<&'static [u8]>,
    ) -> Result<(Tag, Fill<'a>)> {
        let (tag, _) = self.read_entry(spec, key).await?.unwrap();
        let Cached::Lease(lease) =
            self.connection.lease_entries(spec, tag, std::slice::from_ref(key)).await?.remove(0)
        else {
            panic!("the key {key:?} has an entry");
        };
        Ok((tag, Fill { key, lease, row: row.map(Bytes::from_static) }))
    }

    async fn fill_entry(&self, spec: &CacheSpec, key: &Key, row: Option<&'static [u8]>) -> Result<()> {
        let (tag, fill) = self.take_lease(spec, key, row).await?;
        self.connection.fill_entries(spec, tag, &[fill]).await
    }
}

fn build_spec(kind: LookupKind, shape_id: Id) -> CacheSpec {
    CacheSpec {
        resource: RESOURCE.to_owned(),
        kind,
        layout_id: LAYOUT,
        shape_id,
        folding: KeyFolding::default(),
        represents_all_spellings: Arc::new(|_| true),
        row_ttl: Duration::from_secs(1_000),
        absent_ttl: Duration::from_secs(100),
    }
}

async fn a_commit_needs_the_lock_and_the_expected_revision(leader: Leader) -> Result<()> {
    let connection = &leader.connection;
    let get_conflict = async |origin, revision| {
        leader.try_commit(origin, revision, Commit::default()).await.map(Result::err)
    };
    assert!(!connection.acquire_lock(OTHER_ORIGIN).await?);
    connection.release_lock(OTHER_ORIGIN).await?;
    assert_eq!(get_conflict(OTHER_ORIGIN, leader.revision).await?, Some(Conflict::LockLost));
    assert_eq!(get_conflict(LEADER, None).await?, Some(Conflict::RevisionMismatch));
    assert_eq!(get_conflict(LEADER, Some(Id(9))).await?, Some(Conflict::RevisionMismatch));

    connection.release_lock(LEADER).await?;
    assert!(connection.acquire_lock(OTHER_ORIGIN).await?);
    assert_eq!(get_conflict(LEADER, leader.revision).await?, Some(Conflict::LockLost));
    assert_eq!(get_conflict(OTHER_ORIGIN, leader.revision).await?, None);
    Ok(())
}

async fn readers_see_each_committed_state(mut leader: Leader) -> Result<()> {
    let reader = leader.store.connect(TIMEOUT).await?;
    assert_eq!(reader.get_store_id(), leader.connection.get_store_id());
    for count in 0..60 {
        leader.progress += 1;
        leader.resource.builds_finished = count / 2;
        let written = leader.write_commit(Commit::default()).await?;
        assert_eq!(reader.read_state().await?.as_deref(), Some(&written));
    }
    Ok(())
}

async fn a_commit_that_needs_a_lost_generation_changes_nothing(mut leader: Leader) -> Result<()> {
    leader.install_generation(FilterKind::Bloom, Commit::default()).await?;
    let mut generation = leader.get_generation().clone();
    assert!(leader.connection.has_generation(RESOURCE, &generation).await?);
    let mut commit = Commit::default();
    commit.delete_generation(RESOURCE, Some(generation.clone()));
    let state = leader.write_commit(commit).await?;
    assert!(!leader.connection.has_generation(RESOURCE, &generation).await?);

    leader.connection.request_job(Job::Rebuild, RESOURCE).await?;
    let [mut requiring, mut appending] = [Commit::default(), Commit::default()];
    requiring.finish_job(Job::Rebuild, RESOURCE);
    requiring.require_generation(RESOURCE, &generation);
    appending.append_entry(Target::Resource(RESOURCE.to_owned()), &mut generation, &[])?;
    for commit in [requiring, appending] {
        assert!(matches!(
            leader.try_commit(LEADER, leader.revision, commit).await?,
            Err(Conflict::Missing(_))
        ));
    }
    assert_eq!(leader.connection.read_state().await?.as_deref(), Some(&state));
    assert_eq!(leader.connection.list_jobs().await?.len(), 1);
    Ok(())
}

async fn each_kind_of_filter_is_read_back_at_its_head(mut leader: Leader) -> Result<()> {
    for kind in FilterKind::ALL {
        leader.install_generation(kind, Commit::default()).await?;
        leader.append_changes(&[Change::Add(Key::integer(3)), Change::Remove(Key::integer(1))]).await?;
        let snapshot = leader.get_reader().read_current_filter(KEY_ID, &KeyFolding::default()).await?;
        let contains = [1, 2, 3, 4].map(|id| snapshot.filter.contains(&Key::integer(id)));
        assert_eq!(contains, [!kind.supports_deletion(), true, true, false], "{kind:?}");
        assert_eq!(snapshot.position, leader.get_generation().head);
    }
    let other_keys = leader.get_reader().read_current_filter(Id(9), &KeyFolding::default()).await;
    assert!(other_keys.unwrap_err().is::<JournalGap>());
    Ok(())
}

async fn a_new_snapshot_trims_the_journal_to_the_previous_one(mut leader: Leader) -> Result<()> {
    leader.install_generation(FilterKind::Exact, Commit::default()).await?;
    let start = leader.get_generation().snapshot.position;
    leader.publish_snapshot().await?;
    let first = leader.get_generation().snapshot.position;
    leader.append_changes(&[Change::Add(Key::integer(3))]).await?;
    leader.publish_snapshot().await?;

    let head = leader.get_generation().head;
    let replay =
        async |from| leader.get_reader().replay_journal(Journal::Current, from, head, |_| Ok(())).await;
    replay(first).await?;
    assert!(replay(start).await.unwrap_err().is::<JournalGap>());
    let snapshot = leader.get_reader().read_current_filter(KEY_ID, &KeyFolding::default()).await?;
    assert!((1..=3).all(|id| snapshot.filter.contains(&Key::integer(id))));
    Ok(())
}

async fn a_retired_journal_stays_readable(mut leader: Leader) -> Result<()> {
    leader.install_generation(FilterKind::Bloom, Commit::default()).await?;
    let Generation { head, snapshot, .. } = *leader.get_generation();
    let mut commit = Commit::default();
    commit.retire_journal(RESOURCE);
    leader.install_generation(FilterKind::Bloom, commit).await?;
    let replay = async |journal| {
        leader.get_reader().replay_journal(journal, snapshot.position, head, |_| Ok(())).await
    };
    replay(Journal::Previous).await?;
    assert!(replay(Journal::Current).await.unwrap_err().is::<JournalGap>());
    Ok(())
}

async fn a_fill_needs_its_lease(leader: Leader) -> Result<()> {
    let (spec, key, connection) = (build_spec(LookupKind::Row, SHAPE), Key::integer(1), &leader.connection);
    let (tag, stale_fill) = leader.take_lease(&spec, &key, None).await?;
    assert_eq!(leader.take_lease(&spec, &key, None).await?.1.lease, stale_fill.lease, "loads share a lease");
    connection.invalidate_entries(RESOURCE, &leader.resource, std::slice::from_ref(&key)).await?;
    let stale_fills = [stale_fill];
    connection.fill_entries(&spec, tag, &stale_fills).await?;
    assert_eq!(leader.read_content(&spec, &key).await?, Cached::Miss);

    let (_, fill) = leader.take_lease(&spec, &key, Some(ROW)).await?;
    connection.fill_entries(&spec, tag, &stale_fills).await?;
    connection.fill_entries(&spec, tag, &[fill]).await?;
    assert_eq!(leader.read_content(&spec, &key).await?, Cached::Row(ROW.into()));
    assert_eq!(
        connection.lease_entries(&spec, tag, std::slice::from_ref(&key)).await?,
        [Cached::Row(ROW.into())]
    );
    assert!((800..=1_100).contains(&connection.read_entry_ttl(&spec, tag, &key).await?.as_secs()));
    Ok(())
}

async fn entries_are_valid_only_under_their_epoch_and_progress(mut leader: Leader) -> Result<()> {
    let (spec, key) = (build_spec(LookupKind::Row, SHAPE), Key::integer(1));
    leader.fill_entry(&spec, &key, None).await?;
    assert_eq!(leader.read_content(&spec, &key).await?, Cached::Sentinel);
    assert_eq!(leader.read_entry(&build_spec(LookupKind::Row, OTHER_SHAPE), &key).await?, None);
    assert_eq!(
        leader
            .read_entry(&CacheSpec { layout_id: Id(9), ..build_spec(LookupKind::Row, SHAPE) }, &key)
            .await?,
        None
    );

    leader.progress += 1;
    assert_eq!(leader.read_entry(&spec, &key).await?, None, "the store is behind the reader");
    leader.write_commit(Commit::default()).await?;
    assert_eq!(leader.read_content(&spec, &key).await?, Cached::Sentinel);
    leader.resource.epoch = Some(id::generate_random());
    assert_eq!(leader.read_entry(&spec, &key).await?, None, "the reader has verified another epoch");
    leader.write_commit(Commit::default()).await?;
    assert_eq!(leader.read_content(&spec, &key).await?, Cached::Miss);
    Ok(())
}

async fn existence_entries_and_rows_share_a_key(leader: Leader) -> Result<()> {
    let ([rows, existence], key) =
        ([LookupKind::Row, LookupKind::Existence].map(|kind| build_spec(kind, SHAPE)), Key::integer(1));
    leader.fill_entry(&existence, &key, Some(b"")).await?;
    assert_eq!(leader.read_content(&existence, &key).await?, Cached::Row(Bytes::new()));
    assert_eq!(leader.read_content(&rows, &key).await?, Cached::Miss);
    leader.fill_entry(&rows, &key, Some(ROW)).await?;
    assert_eq!(leader.read_content(&existence, &key).await?, Cached::Row(Bytes::new()));
    Ok(())
}

async fn a_spelling_has_its_own_tag_if_others_may_differ(leader: Leader) -> Result<()> {
    let (shared, key) = (build_spec(LookupKind::Row, SHAPE), Key::text("ann", false));
    let specific =
        CacheSpec { represents_all_spellings: Arc::new(|_| false), ..build_spec(LookupKind::Row, SHAPE) };
    leader.fill_entry(&specific, &key, None).await?;
    assert_eq!(leader.read_content(&specific, &key).await?, Cached::Sentinel);
    assert_eq!(leader.read_content(&shared, &key).await?, Cached::Miss);
    Ok(())
}

async fn an_unlisted_shape_is_invalidated_and_a_listed_one_may_stay(mut leader: Leader) -> Result<()> {
    let (spec, keys) = (build_spec(LookupKind::Row, SHAPE), [Key::integer(1)]);
    leader.fill_entry(&spec, &keys[0], Some(ROW)).await?;
    leader.connection.invalidate_unlisted_shapes(RESOURCE, &leader.resource, &keys).await?;
    assert_eq!(leader.read_content(&spec, &keys[0]).await?, Cached::Row(ROW.into()));
    let without_shape = ResourceState { shapes: [(OTHER_SHAPE, None)].into(), ..leader.resource.clone() };
    leader.connection.invalidate_unlisted_shapes(RESOURCE, &without_shape, &keys).await?;
    assert_eq!(leader.read_content(&spec, &keys[0]).await?, Cached::Miss);

    leader.resource.shapes.insert(OTHER_SHAPE, Some(id::generate_random()));
    leader.write_commit(Commit::default()).await?;
    let separate = build_spec(LookupKind::Row, OTHER_SHAPE);
    leader.fill_entry(&separate, &keys[0], Some(ROW)).await?;
    assert_eq!(leader.read_content(&spec, &keys[0]).await?, Cached::Miss);
    assert_eq!(leader.read_content(&separate, &keys[0]).await?, Cached::Row(ROW.into()));
    leader.connection.invalidate_entries(RESOURCE, &leader.resource, &keys).await?;
    assert_eq!(leader.read_content(&separate, &keys[0]).await?, Cached::Miss);
    Ok(())
}

async fn a_listing_returns_every_entry_of_its_resource(leader: Leader) -> Result<()> {
    let (spec, mut expected) =
        (build_spec(LookupKind::Row, SHAPE), Vec::from_iter((0..50).map(Key::integer)));
    for key in &expected {
        leader.fill_entry(&spec, key, None).await?;
    }
    expected.sort();
    for (resource, expected) in [(RESOURCE, expected), ("user", Vec::new())] {
        let mut cursor = CacheCursor::default();
        let mut listed = leader.connection.list_entry_keys(resource, &mut cursor, 7).await?;
        while !cursor.is_at_start() {
            listed.extend(leader.connection.list_entry_keys(resource, &mut cursor, 7).await?);
        }
        listed.sort();
        listed.dedup();
        assert_eq!(listed, expected);
    }
    Ok(())
}

async fn requests_reach_the_leader(mut leader: Leader) -> Result<()> {
    let origin = leader.connection.open_dedicated_connection(TIMEOUT).await?;
    for job in [Job::Rebuild, Job::Publish, Job::Rebuild] {
        origin.request_job(job, RESOURCE).await?;
    }
    let mut commit = Commit::default();
    commit.finish_job(Job::Rebuild, RESOURCE);
    leader.write_commit(commit).await?;
    assert_eq!(leader.connection.list_jobs().await?, [(Job::Publish, RESOURCE.to_owned())].into());

    let specs =
        ["a", "b"].map(|name| ResourceSpec::new(name, &ResourceConfig::new("users", "id", Vec::new())));
    origin.announce_resources(&specs).await?;
    origin.announce_resources(&specs[..1]).await?;
    assert_eq!(leader.connection.list_resources().await?, specs);

    origin.request_checkpoint(9).await?;
    origin.request_checkpoint(7).await?;
    assert_eq!(leader.connection.receive_checkpoint_request().await?, 9);
    let (received, ()) =
        tokio::try_join!(leader.connection.receive_checkpoint_request(), origin.request_checkpoint(3))?;
    assert_eq!(received, 3);
    Ok(())
}

async fn claims_are_kept_by_source(leader: Leader) -> Result<()> {
    let (connection, (_, now)) = (&leader.connection, leader.connection.read_claims().await?);
    let build_claim = |location, renewed_at| Claim {
        source: SourceIdentity { location, server: location, started_at: 0 },
        created_at: now,
        renewed_at,
    };
    let renewed = build_claim(Id(1), now + TIMEOUT);
    for claim in [build_claim(Id(1), now), build_claim(Id(2), now), renewed] {
        connection.write_claim(&claim).await?;
    }
    connection.delete_claim(&build_claim(Id(2), now)).await?;
    assert_eq!(connection.read_claims().await?.0, [renewed]);
    Ok(())
}

#[tokio::test]
async fn the_in_memory_cache_stays_within_max_cache_bytes() -> Result<()> {
    static LARGE_ROW: [u8; 10_000] = [b'{'; 10_000];
    let mut config = Config::default();
    config.max_cache_bytes = bytesize::ByteSize::mb(4);
    let (leader, spec) = (Leader::start(config).await?, build_spec(LookupKind::Row, SHAPE));
    for id in 0..2_000 {
        leader.fill_entry(&spec, &Key::integer(id), Some(&LARGE_ROW)).await?;
    }
    let entry_count =
        leader.connection.list_entry_keys(RESOURCE, &mut CacheCursor::default(), usize::MAX).await?.len();
    assert!((300..=400).contains(&entry_count), "{entry_count}");
    Ok(())
}
