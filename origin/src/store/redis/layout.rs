//! The names of Nullgate's keys in Redis.

use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use nullgate_shared::limit::Subject;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::model::generation::{Generation, Slot};
use crate::model::job::Job;

/// The layout's version is in every name, so two layouts never read each other's keys.
const PREFIX: &str = "nullgate:v1";

const SPECIAL: &AsciiSet = &CONTROLS.add(b'{').add(b'}').add(b':').add(b'%').add(b' ');

/// A member of the set of jobs.
pub fn format_job(job: Job, resource: &str) -> String {
    format!("{job}:{resource}")
}

/// Each method that is a noun returns the name of that key.
pub struct KeyNames {
    /// The braces put all of the leader's keys in one cluster slot, where one script reaches them.
    leader: String,
    /// For rows and rate-limit counts, which go to every slot.
    any_slot: String,
}

impl KeyNames {
    pub fn new(namespace: &str) -> Self {
        let namespace = utf8_percent_encode(namespace, SPECIAL);
        Self { leader: format!("{PREFIX}:{{{namespace}}}"), any_slot: format!("{PREFIX}:{namespace}") }
    }

    pub fn is_leader_key(&self, name: &str) -> bool {
        name.starts_with(&self.leader)
    }

    pub fn lock(&self) -> String {
        format!("{}:lock", self.leader)
    }

    pub fn claims(&self) -> String {
        format!("{}:claims", self.leader)
    }

    pub fn state(&self) -> String {
        format!("{}:state", self.leader)
    }

    /// The state's name while a commit runs.
    pub fn unfinished_state(&self) -> String {
        format!("{}:unfinished", self.leader)
    }

    pub fn announcements(&self) -> String {
        format!("{}:wanted", self.leader)
    }

    pub fn checkpoint_requests(&self) -> String {
        format!("{}:waiting", self.leader)
    }

    pub fn epochs(&self) -> String {
        [&self.leader, ":epochs"].concat()
    }

    pub fn jobs(&self) -> String {
        format!("{}:requests", self.leader)
    }

    pub fn traffic(&self) -> String {
        format!("{}:traffic", self.leader)
    }

    pub fn reports(&self, period: u64) -> String {
        format!("{}:reports:{period}", self.leader)
    }

    pub fn filter(&self, resource: &str) -> String {
        format!("{}:{resource}:filter", self.leader)
    }

    pub fn journal(&self, resource: &str) -> String {
        format!("{}:{resource}:journal", self.leader)
    }

    pub fn previous_journal(&self, resource: &str) -> String {
        format!("{}:{resource}:previous-journal", self.leader)
    }

    pub fn snapshot(&self, resource: &str, slot: Slot, part: usize) -> String {
        let name = if slot == Slot::Main { "snapshot" } else { "compact" };
        let first = format!("{}:{resource}:{name}", self.leader);
        if part == 0 { first } else { format!("{first}:{part}") }
    }

    /// The keys of the parts of the snapshots of `generation`.
    pub fn list_snapshot_keys(&self, resource: &str, generation: &Generation) -> Vec<String> {
        let main_count =
            if generation.stores_main_snapshot() { generation.later_snapshot_parts + 1 } else { 0 };
        let compact_count = generation.compact.map_or(0, |compact| compact.parts);
        let list_parts = |slot, count| (0..count).map(move |index| self.snapshot(resource, slot, index));
        list_parts(Slot::Main, main_count).chain(list_parts(Slot::Compact, compact_count)).collect()
    }

    /// All keys of `generation`, once it is in service.
    pub fn list_generation_keys(&self, resource: &str, generation: &Generation) -> Vec<String> {
        let mut keys = self.list_snapshot_keys(resource, generation);
        keys.push(self.journal(resource));
        keys.extend(generation.backing.is_native().then(|| self.filter(resource)));
        keys
    }

    /// A key of an upload. It expires unless a commit installs it.
    pub fn staging(&self, id: Id) -> String {
        format!("{}:staging:{id}", self.leader)
    }

    /// The caller's text comes last, so it can't be mistaken for another part of the name.
    pub fn row(&self, resource: &str, separate_shape: Option<Id>, key: &Key) -> String {
        let shape = separate_shape.map_or_default(|shape| format!("@{shape}"));
        [&self.any_slot, ":row:", resource, &shape, ":", key.as_str()].concat()
    }

    /// The key in the name of a cache entry.
    pub fn parse_row(&self, name: &str) -> Option<Key> {
        let (_resource, key) = name.strip_prefix(&self.any_slot)?.strip_prefix(":row:")?.split_once(':')?;
        Some(Key::text(key, false))
    }

    /// A pattern for `SCAN`.
    pub fn build_namespace_row_pattern(&self) -> String {
        self.build_row_pattern("*")
    }

    /// A pattern for `SCAN` that matches the entries of `resource` in every shape.
    pub fn build_resource_row_pattern(&self, resource: &str) -> String {
        self.build_row_pattern(&format!("{resource}[:@]*"))
    }

    fn build_row_pattern(&self, suffix: &str) -> String {
        let escaped: String = self.any_slot.chars().flat_map(|character| ['\\', character]).collect();
        format!("{escaped}:row:{suffix}")
    }

    pub fn rate_counts(&self, subject: Subject, window: u64) -> String {
        format!("{}:tally:{}:{:x}:{window}", self.any_slot, subject.scope.name(), subject.id)
    }
}
