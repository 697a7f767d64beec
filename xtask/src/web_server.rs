//! nginx, Caddy, Traefik or Envoy in front of an application, with each part of the `nullgate proxy-config`
//! snippet inserted where its heading specifies.

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use tempfile::TempDir;

use crate::http::HttpClient;
use crate::origin::Installation;
use crate::process::{Process, Signal, find_free_port};
use crate::tools::{self, CADDY, ENVOY, NGINX, TRAEFIK};

/// The internal port that the nginx and Caddy snippets listen on.
const SNIPPET_PORT: &str = "18079";

/// The response headers that the sites behind Caddy, Traefik and Envoy add.
pub const SITE_HEADERS: [(&str, &str); 2] =
    [("strict-transport-security", "max-age=600"), ("access-control-allow-origin", "https://app.example")];

/// A site's own Traefik settings, in YAML.
pub struct TraefikSite<'a> {
    /// Top-level keys of the static configuration.
    pub static_options: &'a str,
    /// Entries of the entry point `web`, besides its address.
    pub entry_point_options: &'a str,
    /// Entries of the router, besides its middlewares and service.
    pub router_options: &'a str,
}

impl Default for TraefikSite<'_> {
    fn default() -> Self {
        let router_options = "entryPoints: [web], rule: 'PathPrefix(`/`)'";
        Self { static_options: "", entry_point_options: "", router_options }
    }
}

/// Concatenates `format_header(name, value)` for each of [`SITE_HEADERS`].
pub fn format_site_headers(format_header: impl Fn(&str, &str) -> String) -> String {
    SITE_HEADERS.map(|(name, value)| format_header(name, value)).concat()
}

pub struct WebServer {
    pub process: Process,
    pub api: HttpClient,
    _directory: TempDir,
}

/// Runs `nullgate proxy-config {proxy}`, and splits the output at its headings into `N` parts.
pub async fn generate_snippet<const N: usize>(
    installation: &Installation,
    proxy: &str,
) -> Result<[String; N]> {
    let (exit_code, text) = installation.run_command(&format!("proxy-config {proxy}")).await?;
    ensure!(exit_code == 0, "{text}");
    let text = format!("\n{text}").replace(SNIPPET_PORT, &find_free_port().to_string());
    let headings = regex_lite::Regex::new(r"\n## \d\.")?;
    let parts: Vec<_> = headings.split(&text).skip(1).map(|part| format!("#{part}\n")).collect();
    parts.try_into().map_err(|_| anyhow!("expected {N} parts in the snippet:\n{text}"))
}

impl WebServer {
    /// Starts nginx. `http_directives` and `server_directives` correspond to the snippet's first two parts,
    /// and `locations` is the rest of the `server` block.
    pub async fn start_nginx(
        http_directives: &str,
        server_directives: &str,
        locations: &str,
    ) -> Result<Self> {
        let port = find_free_port();
        let user = if nix::unistd::geteuid().is_root() { "user root;" } else { "" };
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|module| format!("{module}_temp_path {module};"));
        let config = format!(
            "{user} daemon off; pid nginx.pid; error_log stderr; worker_processes auto; worker_rlimit_nofile 8192;
            events {{ worker_connections 8192; }}
            http {{
                access_log off; {}
                {http_directives}
                server {{
                    listen 127.0.0.1:{port} backlog=4096;
                    {server_directives}
                    {locations}
                }}
            }}",
            temp_paths.concat()
        );
        let directory = create_directory_with([("nginx.conf", config)])?;
        let arguments =
            ["-e", "stderr", "-c", "nginx.conf", "-p", &directory.path().to_string_lossy()].map(String::from);
        Self::start(NGINX.resolve_path()?, arguments, directory, port).await
    }

    pub async fn start_caddy(installation: &Installation, application_port: u16) -> Result<Self> {
        let ([global_part, site_part], port) =
            (generate_snippet(installation, "caddy").await?, find_free_port());
        let headers = format_site_headers(|name, value| format!("header {name} {value}\n"));
        let config = format!(
            "{{\nadmin off\n}}\n{global_part}http://:{port} {{\nbind 127.0.0.1\n{site_part}{headers}reverse_proxy 127.0.0.1:{application_port}\n}}\n"
        );
        Self::start(CADDY.resolve_path()?, ["run"], create_directory_with([("Caddyfile", config)])?, port)
            .await
    }

    pub async fn start_default_traefik(installation: &Installation, application_port: u16) -> Result<Self> {
        Self::start_traefik(installation, application_port, &TraefikSite::default()).await
    }

    pub async fn start_traefik(
        installation: &Installation,
        application_port: u16,
        site: &TraefikSite<'_>,
    ) -> Result<Self> {
        let TraefikSite { static_options, entry_point_options, router_options } = site;
        let [plugin_script, static_part, dynamic_part] = generate_snippet(installation, "traefik").await?;
        let port = find_free_port();
        let static_config = static_part
            + &format!("entryPoints:\n  web: {{ address: '127.0.0.1:{port}', {entry_point_options} }}\n")
            + "providers: { file: { directory: dynamic } }\nglobal: { checkNewVersion: false, sendAnonymousUsage: false }\n"
            + static_options;
        let headers = format_site_headers(|name, value| format!("{name}: '{value}', "));
        let site_config = format!(
            "http:
              middlewares: {{ site-headers: {{ headers: {{ customResponseHeaders: {{ {headers} }} }} }} }}
              routers: {{ site: {{ {router_options}, middlewares: [site-headers, nullgate@file], service: site }} }}
              services: {{ site: {{ loadBalancer: {{ servers: [{{ url: 'http://127.0.0.1:{application_port}' }}] }} }} }}"
        );
        let directory = create_directory_with([
            ("traefik.yml", static_config),
            ("dynamic/nullgate.yml", dynamic_part),
            ("dynamic/site.yml", site_config),
        ])?;
        let output = tokio::process::Command::new("sh")
            .args(["-ec", &plugin_script])
            .current_dir(&directory)
            .output()
            .await?;
        ensure!(output.status.success(), "the plugin script failed: {output:?}");
        Self::start(TRAEFIK.resolve_path()?, ["--configFile=traefik.yml"], directory, port).await
    }

    pub async fn start_envoy(installation: &Installation, application_port: u16) -> Result<Self> {
        let ([filter, cluster], port) = (generate_snippet(installation, "envoy").await?, find_free_port());
        let indent =
            |text: String| text.lines().map(|line| format!("            {line}\n")).collect::<String>();
        let headers =
            format_site_headers(|name, value| format!("{{ header: {{ key: {name}, value: '{value}' }} }}, "));
        let config = include_str!("envoy.template")
            .replace("SITE_HEADERS", &headers)
            .replace("FILTER\n", &indent(filter))
            .replace("CLUSTER\n", &indent(cluster))
            .replace("LISTENER_PORT", &port.to_string())
            .replace("APPLICATION_PORT", &application_port.to_string());
        let arguments = ["--config-path", "envoy.yaml", "--disable-hot-restart", "--log-level", "warn"];
        Self::start(ENVOY.resolve_path()?, arguments, create_directory_with([("envoy.yaml", config)])?, port)
            .await
    }

    async fn start(
        program: PathBuf,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        directory: TempDir,
        port: u16,
    ) -> Result<Self> {
        let mut command = tools::build_command(program);
        command.args(arguments).current_dir(&directory).env("HOME", directory.path());
        let mut process = Process::spawn(command, directory.path().join("log"))?;
        process.stop_signal = Signal::SIGTERM;
        // Traefik listens before it has read its routes.
        let api = HttpClient::new(port);
        process.wait_until(async || api.get("/").await.is_ok_and(|reply| reply.status != 404)).await?;
        Ok(Self { process, api, _directory: directory })
    }
}

/// Creates a temporary directory with `files`, given as (relative path, contents).
fn create_directory_with<const N: usize>(files: [(&str, String); N]) -> Result<TempDir> {
    let directory = tempfile::tempdir()?;
    for (name, text) in files {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.with_file_name(""))?;
        std::fs::write(path, text)?;
    }
    Ok(directory)
}
