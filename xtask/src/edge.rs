//! Building the Worker, and running it or another Worker on workerd.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;
use wasm_bindgen_cli_support::Bindgen;

use crate::http::{Flood, HttpClient};
use crate::origin::EDGE_SECRET;
use crate::process::{Process, Signal, find_free_port};
use crate::{tools, wait};

pub const TARGET: &str = "wasm32-unknown-unknown";
/// The environment variable with the path of a prebuilt bundle.
pub const BUNDLE_VARIABLE: &str = "NULLGATE_EDGE_BUNDLE";

pub fn install_target() -> Result<()> {
    let libraries =
        tools::build_command("rustc").args(["--print", "target-libdir", "--target", TARGET]).output()?.stdout;
    if !Path::new(String::from_utf8(libraries)?.trim()).exists() {
        tools::run_command(tools::build_command("rustup").args(["target", "add", TARGET]))?;
    }
    Ok(())
}

/// Compiles the module and writes its bindings to `edge/build`. The generator is a dependency of
/// this crate, so the lock file keeps it at the version that the module was built with.
pub fn build() -> Result<()> {
    install_target()?;
    tools::run_command(&mut tools::build_cargo_command(&format!(
        "build --package nullgate-edge --profile edge --target {TARGET}"
    )))?;
    let mut bindgen = Bindgen::new();
    bindgen
        .input_path(tools::get_target_directory().join(TARGET).join("edge/nullgate_edge.wasm"))
        .out_name("gate")
        .web(true)?;
    bindgen
        .typescript(true)
        .omit_default_module_path(true)
        .reset_state_function(true)
        .remove_name_section(true);
    bindgen.generate(tools::get_workspace_root().join("edge/build"))
}

/// Returns the directory with the files that `wrangler deploy` would upload. Builds it on first use.
pub fn get_bundle() -> Result<&'static Path> {
    static BUNDLE: OnceLock<Result<PathBuf>> = OnceLock::new();
    let build_bundle = || {
        if let Some(prebuilt_path) = std::env::var_os(BUNDLE_VARIABLE) {
            return Ok(prebuilt_path.into());
        }
        let directory = tools::get_target_directory().join("edge-bundle");
        std::fs::remove_dir_all(&directory).ok();
        tools::run_command(
            tools::build_node_command("wrangler")?.args(["deploy", "--dry-run", "--outdir"]).arg(&directory),
        )?;
        Ok(directory)
    };
    BUNDLE.get_or_init(build_bundle).as_deref().map_err(|error| anyhow!("{error:#}"))
}

/// Copies a bundle's script and WASM modules, and returns the names of those modules.
fn copy_modules(bundle: &Path, directory: &Path) -> Result<Vec<String>> {
    let mut modules = Vec::new();
    for file in std::fs::read_dir(bundle)? {
        let name = file?.file_name().to_string_lossy().into_owned();
        modules.extend(name.ends_with(".wasm").then_some(name));
    }
    for name in modules.iter().map(String::as_str).chain(["worker.js"]) {
        std::fs::copy(bundle.join(name), directory.join(name))?;
    }
    Ok(modules)
}

/// Writes the built Worker to `directory`, with a `wrangler.toml` that has no build step and ends in
/// `extra_config`.
pub fn write_project(directory: &Path, extra_config: &str) -> Result<()> {
    copy_modules(get_bundle()?, directory)?;
    let config = read_wrangler_config()?.replace("edge/worker.ts", "worker.js");
    let sections: Vec<_> = config.split("\n\n").filter(|section| !section.starts_with("[build]")).collect();
    Ok(std::fs::write(directory.join("wrangler.toml"), sections.join("\n\n") + extra_config)?)
}

/// Returns a copy of the bundle, with `edit` applied to its script.
pub fn copy_and_edit_bundle(edit: impl FnOnce(String) -> String) -> Result<TempDir> {
    let copy = tempfile::tempdir()?;
    copy_modules(get_bundle()?, copy.path())?;
    let script = copy.path().join("worker.js");
    std::fs::write(&script, edit(std::fs::read_to_string(&script)?))?;
    Ok(copy)
}

pub type Variables = Vec<(&'static str, String)>;

pub struct Worker {
    pub process: Process,
    pub api: HttpClient,
    _directory: TempDir,
}

impl Worker {
    /// Starts Nullgate's edge in front of the public listener at `origin_port`.
    pub async fn start_edge(origin_port: u16) -> Result<Self> {
        Self::start(get_bundle()?, &Self::build_variables(origin_port, EDGE_SECRET)).await
    }

    /// Starts Nullgate's edge as a guard of the application at `upstream_port`.
    pub async fn start_guard(origin_port: u16, upstream_port: u16) -> Result<Self> {
        Self::start(get_bundle()?, &Self::build_guard_variables(origin_port, upstream_port)).await
    }

    pub fn build_variables(origin_port: u16, secret: &str) -> Variables {
        vec![("ORIGIN_URL", format!("http://127.0.0.1:{origin_port}")), ("EDGE_SECRET", secret.to_owned())]
    }

    pub fn build_guard_variables(origin_port: u16, upstream_port: u16) -> Variables {
        let upstream = ("UPSTREAM_URL", format!("http://127.0.0.1:{upstream_port}"));
        [vec![upstream], Self::build_variables(origin_port, EDGE_SECRET)].concat()
    }

    /// Starts `xtask/peers/{name}-worker.js`.
    pub async fn start_peer(name: &str, origin_port: u16) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let bundle = tools::build_node_command("esbuild")?
            .arg(format!("xtask/peers/{name}-worker.js"))
            .args(["--bundle", "--format=esm"])
            .output()?;
        std::fs::write(directory.path().join("worker.js"), bundle.stdout)?;
        Self::start(directory.path(), &Self::build_variables(origin_port, EDGE_SECRET)).await
    }

    /// Starts `worker.js` and the WASM modules in `bundle` directly on workerd, which can reach only
    /// loopback.
    pub async fn start(bundle: &Path, variables: &[(&str, String)]) -> Result<Self> {
        let (directory, port) = (tempfile::tempdir()?, find_free_port());
        let mut modules = vec![r#"(name = "worker.js", esModule = embed "worker.js")"#.to_owned()];
        for name in copy_modules(bundle, directory.path())? {
            modules.push(format!("(name = {name:?}, wasm = embed {name:?})"));
        }
        let (modules, date) = (modules.join(", "), read_compatibility_date()?);
        let format_binding = |(name, text): &(&str, String)| format!("(name = {name:?}, text = {text:?})");
        let bindings = variables.iter().map(format_binding).collect::<Vec<_>>().join(", ");
        let config = format!(
            r#"using Workerd = import "/workerd/workerd.capnp";
            const config :Workerd.Config = (
              services = [
                (name = "main", worker = (
                  modules = [{modules}],
                  compatibilityDate = "{date}",
                  bindings = [{bindings}],
                )),
                (name = "internet", network = (allow = ["127.0.0.0/8"])),
              ],
              sockets = [(name = "http", address = "127.0.0.1:{port}", http = (), service = "main")],
            );"#
        );
        std::fs::write(directory.path().join("config.capnp"), config)?;
        // Run the binary directly: with the npm package's launcher, this handle would refer to the launcher.
        let binary = tools::build_node_command("node")?
            .args(["--print", "require('workerd').default"])
            .output()?
            .stdout;
        let mut command = tools::build_command(String::from_utf8(binary)?.trim());
        command.args(["serve", "config.capnp"]).current_dir(&directory);
        let mut process = Process::spawn(command, directory.path().join("log"))?;
        process.wait_for_port(port).await?;
        Ok(Self { process, api: HttpClient::new(port), _directory: directory })
    }

    /// Starts the edge under `wrangler dev`, which has the Cache API and the bindings that plain workerd
    /// lacks. `extra_config` is appended to `wrangler.toml`, and the cache is stored in `state_directory`.
    pub async fn start_wrangler_dev(
        origin_port: u16,
        extra_config: &str,
        state_directory: &Path,
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        write_project(directory.path(), extra_config)?;
        Self::start_wrangler_dev_in(directory, origin_port, state_directory).await
    }

    /// Starts the project in `directory` under `wrangler dev`.
    pub async fn start_wrangler_dev_in(
        directory: TempDir,
        origin_port: u16,
        state_directory: &Path,
    ) -> Result<Self> {
        let port = find_free_port();
        let mut command = tools::build_node_command("wrangler")?;
        command
            .current_dir(&directory)
            .args(["dev", "--ip", "127.0.0.1", "--persist-to"])
            .arg(state_directory);
        command.args(["--port", &port.to_string(), "--inspector-port", &find_free_port().to_string()]);
        for (name, value) in Self::build_variables(origin_port, EDGE_SECRET) {
            command.args(["--var", &format!("{name}:{value}")]);
        }
        let mut process = Process::spawn(command, directory.path().join("log"))?;
        process.stop_signal = Signal::SIGTERM;
        let api = HttpClient::new(port);
        process.wait_until(async || api.get("/").await.is_ok_and(|reply| reply.status == 404)).await?;
        Ok(Self { process, api, _directory: directory })
    }

    /// Requests `absent_path` until the edge's filter answers it, and returns the elapsed time.
    pub async fn warm_up(&self, absent_path: &str) -> Result<Duration> {
        self.warm_up_with(|| absent_path.to_owned()).await
    }

    /// Like `warm_up`, but calls `generate_path` for each request.
    pub async fn warm_up_with(&self, generate_path: impl Fn() -> String) -> Result<Duration> {
        const BATCH_SIZE: usize = 16;
        let build_request = |_| {
            let address = std::net::Ipv4Addr::from_bits(fastrand::u32(..)).to_string();
            self.api.with_client_address(&address).build_request("GET", &generate_path())
        };
        let is_warm = async || {
            Flood::run(BATCH_SIZE, (0..BATCH_SIZE).map(build_request))
                .await
                .is_ok_and(|flood| flood.count_by_responder("edge filter") > 0)
        };
        wait::wait_until(Duration::from_secs(60), is_warm)
            .await
            .with_context(|| format!("the edge did not load its filter:\n{}", self.process.read_log()))
    }
}

fn read_wrangler_config() -> Result<String> {
    Ok(std::fs::read_to_string(tools::get_workspace_root().join("wrangler.toml"))?)
}

fn read_compatibility_date() -> Result<String> {
    let config: toml::Table = read_wrangler_config()?.parse()?;
    Ok(config["compatibility_date"].as_str().context("no `compatibility_date`")?.to_owned())
}
