//! `cargo xtask mutants`: the history checker against origins that each lack one safeguard.

use std::fs::File;

use anyhow::{Result, ensure};
use xtask::origin::BINARY_VARIABLE;
use xtask::tools;

use crate::suite;

/// One occurrence of a mutant's fault may miss the race that it needs.
const FAULT_REPETITIONS: &str = "8";

struct Mutant {
    safeguard: &'static str,
    file: &'static str,
    code: &'static str,
    replacement: &'static str,
    /// The history checker's fault to repeat, if only that one needs the safeguard. Otherwise each runs once.
    fault: Option<&'static str>,
}

const MUTANTS: [Mutant; 4] = [
    Mutant {
        safeguard: "the read barrier",
        file: "shared/src/replica.rs",
        code: "number > arrival.rounds_started",
        replacement: "number > 0 * arrival.rounds_started",
        fault: None,
    },
    Mutant {
        safeguard: "the fill lease",
        file: "origin/src/store/redis/lua/fill.lua",
        code: "== lease then",
        replacement: "then",
        fault: None,
    },
    Mutant {
        safeguard: "the read barrier's comparison of the checkpoint",
        file: "origin/src/mysql/binlog/mark.rs",
        code: "position.includes(self)",
        replacement: "position.is_comparable_to(self)",
        fault: None,
    },
    Mutant {
        safeguard: "the leader's comparison of the stored checkpoint",
        file: "origin/src/store/redis/lua/commit.lua",
        code: "~= expected_revision",
        replacement: "== nil",
        fault: Some("RedisRolledBack"),
    },
];

/// Tests each mutant whose safeguard name contains `name_filter`. Fails if the history checker misses one.
pub async fn run(name_filter: &str) -> Result<()> {
    let workspace_copy = tools::get_target_directory().join("mutant");
    let log_path = workspace_copy.join("log");
    for Mutant { safeguard, file, code, replacement, fault } in
        MUTANTS.into_iter().filter(|mutant| mutant.safeguard.contains(name_filter))
    {
        eprintln!("== without {safeguard}");
        tools::copy_workspace(&workspace_copy)?;
        let source = std::fs::read_to_string(workspace_copy.join(file))?;
        ensure!(source.contains(code), "{file} no longer contains `{code}`");
        std::fs::write(workspace_copy.join(file), source.replace(code, replacement))?;
        // The distinct profile setting keeps Cargo from confusing the copy's artefacts with the workspace's.
        let binary =
            suite::build_origin(&workspace_copy, "profile.dev.package.nullgate-shared.codegen-units=255")?;

        let mut test = suite::build_integration_test_command();
        test.arg("history::bloom").env(BINARY_VARIABLE, &binary).stdout(File::create(&log_path)?);
        if let Some(fault) = fault {
            test.env("NULLGATE_HISTORY_ONLY_FAULT", fault).env("NULLGATE_HISTORY_FAULTS", FAULT_REPETITIONS);
        }
        suite::run_isolated(test).await?;
        let output = std::fs::read_to_string(&log_path)?;
        let violation_line = output.lines().find(|line| line.contains("violations of the promise"));
        ensure!(violation_line.is_some(), "the checker found no violation without {safeguard}:\n{output}");
        println!(
            "Detected the removal of {safeguard}: {}",
            violation_line.unwrap_or_default().trim_suffix(", such as:")
        );
    }
    Ok(())
}
