//! A commit as the commands of one guarded script.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;
use nullgate_shared::journal::Id;
use redis::{Arg, Cmd, Script, ToRedisArgs, cmd};

use super::connection_set::ConnectionSet;
use super::epochs::{Epochs, PROGRESS_FIELD};
use super::layout::{KeyNames, format_job};
use super::redisbloom::build_change_commands;
use super::staging::{StagedGeneration, TTL_SECONDS};
use crate::model::generation::Slot;
use crate::store::commit::{Conflict, Operation, Target};
use crate::store::contract::PREVIOUS_JOURNAL_TTL;

pub struct CommitScript<'a> {
    names: &'a KeyNames,
    /// The keys that must exist before the first command.
    required: BTreeSet<String>,
    written: BTreeSet<String>,
    commands: Vec<Cmd>,
}

impl<'a> CommitScript<'a> {
    pub fn new(names: &'a KeyNames) -> Self {
        Self { names, required: BTreeSet::new(), written: BTreeSet::new(), commands: Vec::new() }
    }

    pub fn add_operation(&mut self, operation: &Operation) -> Result<()> {
        let names = self.names;
        match operation {
            Operation::RequireGeneration { resource, generation } => {
                for key in names.list_generation_keys(resource, generation) {
                    self.require_key(&key);
                }
            }
            Operation::AppendEntry { target, sequence, encoded, native } => {
                let (journal, filter) = match target {
                    Target::Resource(resource) => (names.journal(resource), Some(names.filter(resource))),
                    Target::Upload(upload) => {
                        let staged: &StagedGeneration = upload.get_handle()?;
                        (staged.journal.name.clone(), staged.filter.as_ref().map(|key| key.name.clone()))
                    }
                };
                if let (Some(filter), Some((kind, changes))) = (filter, native) {
                    self.require_key(&filter);
                    self.commands.extend(build_change_commands(&filter, *kind, changes));
                }
                if *sequence > 1 {
                    self.require_key(&journal);
                }
                self.add_command("XADD", &journal, (sequence, "entry", &encoded[..]));
                if let Target::Upload(_) = target {
                    self.add_command("EXPIRE", &journal, TTL_SECONDS);
                }
            }
            Operation::RenewUpload(upload) => {
                let staged: &StagedGeneration = upload.get_handle()?;
                for key in staged.main_parts.iter().chain(&staged.compact_parts).chain(&staged.filter) {
                    self.require_key(&key.name);
                    self.add_command("EXPIRE", &key.name, TTL_SECONDS);
                }
            }
            Operation::InstallGeneration { resource, upload } => {
                let staged: &StagedGeneration = upload.get_handle()?;
                if let Some(filter) = &staged.filter {
                    self.install_key(&filter.name, &names.filter(resource));
                }
                self.install_key(&staged.journal.name, &names.journal(resource));
                self.install_snapshots(resource, staged);
            }
            Operation::ReplaceSnapshots { resource, replaced, upload } => {
                let first_kept = replaced.snapshot.position.sequence + 1;
                self.add_command("XTRIM", &names.journal(resource), ("MINID", first_kept));
                self.delete_keys(names.list_snapshot_keys(resource, replaced));
                self.install_snapshots(resource, upload.get_handle()?);
            }
            Operation::RetireJournal { resource } => {
                let previous = names.previous_journal(resource);
                self.rename_key(&names.journal(resource), &previous);
                self.add_command("EXPIRE", &previous, PREVIOUS_JOURNAL_TTL.as_secs());
            }
            Operation::DeleteGeneration { resource, generation } => {
                self.delete_keys(
                    generation.iter().flat_map(|generation| names.list_snapshot_keys(resource, generation)),
                );
                self.delete_keys([names.filter(resource), names.journal(resource)]);
            }
            Operation::FinishJob { job, resource } => {
                self.add_command("SREM", &names.jobs(), format_job(*job, resource))
            }
        }
        Ok(())
    }

    /// Records `progress`, and replaces all epochs if `epochs` has new ones.
    pub fn set_epochs(&mut self, epochs: Option<Epochs>, progress: u64) {
        let key = self.names.epochs();
        if let Some(epochs) = epochs {
            self.delete_keys([key.clone()]);
            for field_and_value in epochs {
                self.add_command("HSET", &key, field_and_value);
            }
        }
        self.require_key(&key);
        self.add_command("HSET", &key, (PROGRESS_FIELD, progress));
    }

    /// Runs the commands and sets `fields` of the state, if `leader` has the lock and the revision is as expected.
    pub async fn execute(
        mut self,
        redis: &ConnectionSet,
        leader: Id,
        expected_revision: Option<Id>,
        fields: &[(&str, String)],
    ) -> Result<Result<(), Conflict>> {
        static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/commit.lua")));
        self.commands.push(cmd("HSET").arg(self.names.unfinished_state()).arg(fields).take());
        let mut script = SCRIPT.key(self.names.lock());
        script.key(self.names.state()).key(self.names.unfinished_state()).key(&self.required);
        script.key(self.written.difference(&self.required).collect::<Vec<_>>());
        script
            .arg(leader.to_string())
            .arg(expected_revision.map_or_default(String::from))
            .arg(self.required.len());
        for command in &self.commands {
            script.arg(command.args_iter().len());
            for argument in command.args_iter() {
                if let Arg::Simple(bytes) = argument {
                    script.arg(bytes);
                }
            }
        }
        let (outcome, key): (String, String) = redis.run_script(&script).await?;
        Ok(match outcome.as_str() {
            "done" => Ok(()),
            "lock_lost" => Err(Conflict::LockLost),
            "missing" => Err(Conflict::Missing(key)),
            _ => Err(Conflict::RevisionMismatch),
        })
    }

    /// Fails the commit if `key` is lost, since many commands would silently create it again.
    fn require_key(&mut self, key: &str) {
        if !self.written.contains(key) {
            self.required.insert(key.to_owned());
        }
    }

    fn add_command(&mut self, name: &str, key: &str, arguments: impl ToRedisArgs) {
        self.written.insert(key.to_owned());
        self.commands.push(cmd(name).arg(key).arg(arguments).take());
    }

    fn delete_keys(&mut self, keys: impl IntoIterator<Item = String>) {
        for key in keys {
            self.add_command("UNLINK", &key, None::<&str>);
        }
    }

    fn rename_key(&mut self, old: &str, new: &str) {
        self.require_key(old);
        self.add_command("RENAME", old, new);
        self.written.insert(new.to_owned());
    }

    /// Renames a staging key to `key`, and removes its TTL.
    fn install_key(&mut self, staging_key: &str, key: &str) {
        self.rename_key(staging_key, key);
        self.add_command("PERSIST", key, None::<&str>);
    }

    fn install_snapshots(&mut self, resource: &str, staged: &StagedGeneration) {
        for (slot, parts) in [(Slot::Main, &staged.main_parts), (Slot::Compact, &staged.compact_parts)] {
            // A reader would take a part that an earlier leader left there for the next one.
            self.delete_keys([self.names.snapshot(resource, slot, parts.len())]);
            for (index, part) in parts.iter().enumerate() {
                self.install_key(&part.name, &self.names.snapshot(resource, slot, index));
            }
        }
    }
}
