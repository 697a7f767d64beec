//! Finding the programs that development needs, and installing the missing ones under `.tools/`.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Conda,
    Debian,
    /// Neither conda-forge nor Debian packages the program, so it must be on `PATH`.
    None,
}

/// A program, the package that provides it, and the version check that a copy on `PATH` must pass.
pub struct Tool {
    program: &'static str,
    package: &'static str,
    /// Packages that `package` needs but doesn't declare as dependencies.
    libraries: &'static [&'static str],
    source: Source,
    /// An environment variable that names a package to use instead of `PATH`, such as `mysql-server=8.0`.
    override_variable: Option<&'static str>,
    is_supported_version: fn(version: &str) -> bool,
}

impl Tool {
    /// A conda-forge tool of which every version is supported.
    const fn new(program: &'static str, package: &'static str) -> Self {
        Self {
            program,
            package,
            libraries: &[],
            source: Source::Conda,
            override_variable: None,
            is_supported_version: |_| true,
        }
    }

    /// Returns whether the program is on `PATH` or can be installed. If not, prints that `step` is skipped.
    pub fn check_available_for(&self, step: &str) -> bool {
        let is_available = self.find_on_path().is_some() || self.find_installer().is_some();
        if !is_available {
            eprintln!("== SKIPPED: {step}. It needs {} on PATH.", self.program);
        }
        is_available
    }

    /// Returns the program's location on `PATH`, if its version is supported.
    fn find_on_path(&self) -> Option<PathBuf> {
        let read_version =
            |path: &PathBuf| Command::new(path).arg("--version").output().map(|output| output.stdout);
        which::which(self.program).ok().filter(|path| {
            read_version(path).is_ok_and(|text| (self.is_supported_version)(&String::from_utf8_lossy(&text)))
        })
    }

    /// Returns the program's path. Installs it under `.tools/` if it isn't on `PATH` or its package is
    /// overridden.
    pub fn resolve_path(&self) -> Result<PathBuf> {
        let package_override = self.override_variable.and_then(|variable| std::env::var(variable).ok());
        if let Some(path) = self.find_on_path().filter(|_| package_override.is_none()) {
            return Ok(path);
        }
        let package = package_override.as_deref().unwrap_or(self.package);
        let prefix = create_once(&package.replace('=', "-"), |prefix| {
            let format_error =
                || format!("put {} on PATH, or install micromamba, mamba or conda", self.program);
            let installer = self.find_installer().with_context(format_error)?;
            eprintln!("Installing {package} into {}", prefix.display());
            if self.source == Source::Debian {
                return unpack_debian_packages(&installer, &[&[package], self.libraries].concat(), prefix);
            }
            let create = ["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
            run_command(build_command(installer).args(create).arg(prefix).arg(package).args(self.libraries))
        })?;
        let candidates =
            ["bin", "usr/bin", "usr/sbin"].map(|directory| prefix.join(directory).join(self.program));
        candidates
            .into_iter()
            .find(|path| path.exists())
            .with_context(|| format!("{package} has no {}", self.program))
    }

    fn find_installer(&self) -> Option<PathBuf> {
        let names = match self.source {
            Source::Conda => &["micromamba", "mamba", "conda"][..],
            Source::Debian => &["apt-get"],
            Source::None => &[],
        };
        names.iter().find_map(|name| which::which(name).ok())
    }
}

/// Unpacks `packages`, and the dependencies that this machine lacks, into `prefix`. It uses private package
/// lists, so it needs no root and changes nothing outside `prefix`.
fn unpack_debian_packages(apt_get: &Path, packages: &[&str], prefix: &Path) -> Result<()> {
    let temp_directory = tempfile::tempdir()?;
    let (lists, archives) = (temp_directory.path().join("lists"), temp_directory.path().join("archives"));
    std::fs::create_dir_all(lists.join("partial")).and(std::fs::create_dir_all(archives.join("partial")))?;
    let options = [
        format!("-oDir::State::Lists={}", lists.display()),
        format!("-oDir::Cache={}", temp_directory.path().display()),
        format!("-oDir::Cache::Archives={}", archives.display()),
        "-oDebug::NoLocking=true".to_owned(),
    ];
    let download = ["install", "--yes", "--download-only", "--reinstall", "--no-install-recommends"];
    for step in [&["update"][..], &[&download, packages].concat()] {
        run_command(build_command(apt_get).args(&options).args(step))?;
    }
    for entry in std::fs::read_dir(archives)? {
        let archive = entry?.path();
        if archive.extension().is_some_and(|extension| extension == "deb") {
            run_command(build_command("dpkg-deb").arg("--extract").arg(archive).arg(prefix))?;
        }
    }
    Ok(())
}

pub const MYSQLD: Tool = Tool {
    override_variable: Some("NULLGATE_MYSQL_PACKAGE"),
    is_supported_version: |version| {
        !version.contains("MariaDB") && (version.contains("Ver 8.") || version.contains("Ver 9."))
    },
    ..Tool::new("mysqld", "mysql-server=8.4")
};
/// Its directory also has the `mysql` client.
pub const MYSQLDUMP: Tool = Tool {
    is_supported_version: |version| !version.contains("MariaDB"),
    ..Tool::new("mysqldump", "mysql-client=8.4")
};
pub const GO: Tool = Tool::new("go", "go-nocgo");
pub const MARIADBD: Tool = Tool {
    source: Source::Debian,
    libraries: &["mariadb-client-core"],
    ..Tool::new("mariadbd", "mariadb-server-core")
};
pub const REDIS: Tool = Tool {
    override_variable: Some("NULLGATE_REDIS_PACKAGE"),
    is_supported_version: |version| parse_major_version(version, "v=") >= 7,
    ..Tool::new("redis-server", "redis-server=8.8")
};
pub const NODE: Tool = Tool {
    is_supported_version: |version| parse_major_version(version, "v") >= 26,
    ..Tool::new("node", "nodejs=26")
};
pub const WRK: Tool = Tool::new("wrk", "wrk");
/// From Debian, because conda-forge's `prometheus` omits it.
pub const PROMTOOL: Tool = Tool { source: Source::Debian, ..Tool::new("promtool", "prometheus") };
pub const FAKETIME: Tool =
    Tool { source: Source::Debian, libraries: &["libfaketime"], ..Tool::new("faketime", "faketime") };
pub const CARGO_DENY: Tool = Tool::new("cargo-deny", "cargo-deny");
pub const SELENE: Tool = Tool::new("selene", "selene");
pub const LUA_LANGUAGE_SERVER: Tool = Tool::new("lua-language-server", "lua-language-server");
/// Even in headless mode, Firefox links to desktop libraries that a server lacks.
pub const FIREFOX: Tool = Tool {
    libraries: if cfg!(target_os = "linux") { &["gtk3", "alsa-lib", "dbus"] } else { &[] },
    ..Tool::new("firefox", "firefox")
};
pub const GECKODRIVER: Tool = Tool::new("geckodriver", "geckodriver");
pub const NGINX: Tool = Tool::new("nginx", "nginx");
pub const CADDY: Tool = Tool::new("caddy", "caddy");
pub const TRAEFIK: Tool = Tool::new("traefik", "traefik");
pub const ENVOY: Tool = Tool { source: Source::None, ..Tool::new("envoy", "") };
pub const UV: Tool = Tool::new("uv", "uv");

/// Parses the major version that follows `marker` in `version`, or returns 0.
fn parse_major_version(version: &str, marker: &str) -> u32 {
    version.split_once(marker).and_then(|(_, rest)| rest.split('.').next()?.parse().ok()).unwrap_or(0)
}

pub fn get_workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn get_target_directory() -> PathBuf {
    get_workspace_root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Replaces `destination` with a copy of the workspace's current files, except those that Git ignores.
pub fn copy_workspace(destination: &Path) -> Result<()> {
    std::fs::remove_dir_all(destination).ok();
    let listing = build_command("git")
        .args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
        .output()?
        .stdout;
    for file in String::from_utf8(listing)?
        .split_terminator('\0')
        .filter(|file| get_workspace_root().join(file).exists())
    {
        std::fs::create_dir_all(
            destination.join(file).parent().context("the file has no parent directory")?,
        )?;
        std::fs::copy(get_workspace_root().join(file), destination.join(file))?;
    }
    Ok(())
}

/// Returns the directory `.tools/{name}`. Calls `create` to create it, unless an earlier call completed.
pub fn create_once(name: &str, create: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let tools = get_workspace_root().join(".tools");
    std::fs::create_dir_all(&tools)?;
    let lock = File::create(tools.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (directory, done_marker) = (tools.join(name), tools.join(format!("{name}.done")));
    if !(done_marker.exists() && directory.exists()) {
        std::fs::remove_dir_all(&directory).ok();
        create(&directory)?;
        File::create(done_marker)?;
    }
    Ok(directory)
}

/// Builds a command that runs in the workspace root, without this process's Cargo package variables. Some
/// build scripts watch those variables, and would run again under a nested Cargo.
pub fn build_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(get_workspace_root());
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// Builds a Cargo command from whitespace-separated `arguments`.
pub fn build_cargo_command(arguments: &str) -> Command {
    let mut cargo = build_command("cargo");
    cargo.args(arguments.split_whitespace());
    cargo
}

/// Runs `command` to completion, and fails unless it exits successfully.
pub fn run_command(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("can't start {:?}", command.get_program()))?;
    ensure!(
        status.success(),
        "{:?} {:?} failed: {status}",
        command.get_program(),
        command.get_args().collect::<Vec<_>>()
    );
    Ok(())
}

/// Runs `command` to completion, and returns its standard output. The error includes both of its outputs.
pub async fn capture_output(command: Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    ensure!(output.status.success(), "{program:?} failed: {}\n{stdout}{stderr}", output.status);
    Ok(stdout)
}

/// Builds a command for a Node.js or npm package `program`. Installs the npm packages if they are outdated.
pub fn build_node_command(program: &str) -> Result<Command> {
    let node = NODE.resolve_path()?;
    let directories = [
        get_workspace_root().join("node_modules/.bin"),
        node.parent().context("the path of node has no parent directory")?.to_owned(),
    ];
    let inherited_path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(directories.into_iter().chain(std::env::split_paths(&inherited_path)))?;
    let build_command_with_path = |program: &str| {
        let mut command = build_command(program);
        command
            .env("PATH", &path)
            .env("WRANGLER_SEND_METRICS", "false")
            .env("CLOUDFLARE_CF_FETCH_ENABLED", "false");
        command
    };
    let get_modified_time =
        |file: &str| get_workspace_root().join(file).metadata().and_then(|file| file.modified()).ok();
    if get_modified_time("node_modules/.package-lock.json") < get_modified_time("package-lock.json") {
        eprintln!("Installing the npm packages into node_modules");
        run_command(build_command_with_path("npm").arg("ci"))?;
    }
    Ok(build_command_with_path(program))
}
