//! The formatter, linter and type checker of each language in the tree.

use anyhow::{Result, ensure};
use xtask::edge::{self, TARGET};
use xtask::python::build_python_command;
use xtask::tools::{
    self, CARGO_DENY, GO, LUA_LANGUAGE_SERVER, PROMTOOL, SELENE, UV, build_cargo_command, build_node_command,
};

use crate::imports;

const TRAEFIK_PLUGIN: &str = "origin/src/cli/proxy_config/traefik_plugin.go";

pub fn run() -> Result<()> {
    eprintln!("== the direction of imports");
    imports::check_imports()?;
    // The Worker's types come from its module.
    edge::build()?;
    let wasm_arguments =
        format!("--package nullgate-edge --package nullgate-shared --target {TARGET} -- --deny warnings");
    let mut checks = vec![
        ("rustfmt", build_cargo_command("fmt"), "--all --check"),
        ("clippy", build_cargo_command("clippy"), "--workspace --all-targets --locked -- --deny warnings"),
        ("clippy for wasm32", build_cargo_command("clippy"), &wasm_arguments),
        ("Biome", build_node_command("biome")?, "ci --error-on-warnings"),
        ("TypeScript for Workers", build_node_command("tsc")?, "--project tsconfig.json"),
        ("TypeScript for the status page", build_node_command("tsc")?, "--project origin/src/http/page"),
        ("TypeScript for Node.js", build_node_command("tsc")?, "--project examples"),
    ];
    if UV.check_available_for("Ruff and mypy") {
        checks.extend([
            ("Ruff's formatter", build_python_command("ruff")?, "format --check"),
            ("Ruff", build_python_command("ruff")?, "check"),
            ("mypy", build_python_command("mypy")?, "--no-error-summary"),
        ]);
    }
    for (name, tool, arguments) in [
        ("cargo-deny", CARGO_DENY, "check --hide-inclusion-graph licenses bans"),
        ("Selene", SELENE, "origin/src xtask/src"),
        ("the Lua type checker", LUA_LANGUAGE_SERVER, "--check . --checklevel Warning"),
        ("the check of the alert rules", PROMTOOL, "check rules deploy/alerts.yml"),
    ] {
        if tool.check_available_for(name) {
            checks.push((name, tools::build_command(tool.resolve_path()?), arguments));
        }
    }
    if GO.check_available_for("the checks of Traefik's plugin") {
        check_go()?;
    }
    for (name, mut command, arguments) in checks {
        eprintln!("== {name}");
        tools::run_command(command.args(arguments.split(' ')))?;
    }
    Ok(())
}

fn check_go() -> Result<()> {
    eprintln!("== gofmt and go vet");
    let go = GO.resolve_path()?;
    let diff = tools::build_command(go.with_file_name("gofmt")).args(["-d", TRAEFIK_PLUGIN]).output()?.stdout;
    ensure!(diff.is_empty(), "gofmt would change:\n{}", String::from_utf8_lossy(&diff));
    tools::run_command(tools::build_command(go).args(["vet", TRAEFIK_PLUGIN]).env("CGO_ENABLED", "0"))
}
