//! `cargo xtask dist`: an archive from which both the origin and the edge can be deployed without Rust.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{edge, tools};

const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "nullgate.bash"), ("zsh", "_nullgate"), ("fish", "nullgate.fish")];
const MANUAL_PATHS: [&str; 5] = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT", "docs"];
const DEPLOYMENT_PATHS: [&str; 2] = ["deploy/nullgate.service", "deploy/alerts.yml"];

pub fn run() -> Result<()> {
    tools::run_command(&mut tools::build_cargo_command("build --release --locked --package nullgate"))?;
    let archive = create_archive(
        &tools::get_target_directory().join("release/nullgate"),
        &tools::get_target_directory().join("dist"),
    )?;
    println!("{}", archive.display());
    Ok(())
}

/// Writes the release archive for `binary` into `output_directory`, and returns the archive's path.
pub fn create_archive(binary: &Path, output_directory: &Path) -> Result<PathBuf> {
    let (name, staging_directory) =
        (format!("nullgate-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION")), tempfile::tempdir()?);
    let root = staging_directory.path().join(&name);
    for subdirectory in ["bin", "completions", "deploy", "worker"] {
        fs::create_dir_all(root.join(subdirectory))?;
    }
    fs::copy(binary, root.join("bin/nullgate"))?;
    for (shell, file) in COMPLETIONS {
        let script = fs::File::create(root.join("completions").join(file))?;
        tools::run_command(tools::build_command(binary).args(["completions", shell]).stdout(script))?;
    }
    for path in MANUAL_PATHS.iter().chain(&DEPLOYMENT_PATHS) {
        tools::run_command(tools::build_command("cp").args(["-R", path]).arg(root.join(path)))?;
    }
    edge::write_project(&root.join("worker"), "")?;

    fs::create_dir_all(output_directory)?;
    let archive = output_directory.join(format!("{name}.tar.gz"));
    tools::run_command(
        tools::build_command("tar")
            .arg("-czf")
            .arg(&archive)
            .arg("-C")
            .arg(staging_directory.path())
            .arg(name),
    )?;
    Ok(archive)
}
