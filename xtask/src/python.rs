//! The virtual environment with the Python packages of `pyproject.toml`.

use std::process::Command;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::tools::{self, UV, build_command, create_once, run_command};

/// Builds a command for `program` in the environment, which it creates if `pyproject.toml` has changed.
pub fn build_python_command(program: &str) -> Result<Command> {
    let version = xxh3_64(&std::fs::read(tools::get_workspace_root().join("pyproject.toml"))?);
    let environment = create_once(&format!("python-{version:x}"), |directory| {
        let uv = UV.resolve_path()?;
        run_command(build_command(&uv).arg("venv").arg(directory))?;
        run_command(
            build_command(&uv).args(["pip", "install", "--group", "dev"]).env("VIRTUAL_ENV", directory),
        )
    })?;
    let mut command = build_command(environment.join("bin").join(program));
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    Ok(command)
}
