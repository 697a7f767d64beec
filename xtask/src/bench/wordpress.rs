//! Debian's WordPress on a private php-fpm, with its tables in the database `app`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;
use xtask::http::HttpClient;
use xtask::mysql::Mysql;
use xtask::process::{Process, Signal, find_free_port};
use xtask::tools;
use xtask::web_server::WebServer;

const PACKAGES: &str = "Debian's wordpress, wordpress-theme-twentytwentythree, php-fpm and php-mysql";
const PASSWORD: &str = "local-admin-password";
const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

pub struct WordPress {
    pub php: Process,
    port: u16,
    directory: TempDir,
}

impl WordPress {
    pub async fn install(mysql: &Mysql) -> Result<Self> {
        let site = Self::start(mysql).await.with_context(|| format!("this part needs {PACKAGES}"))?;
        let frontend = site.start_nginx(&Default::default()).await?;
        let form = format!(
            "weblog_title=Blog&user_name=admin&admin_email=admin@example.com\
             &admin_password={PASSWORD}&admin_password2={PASSWORD}"
        );
        let reply = frontend
            .api
            .with_header("content-type", FORM_CONTENT_TYPE)
            .send("POST", "/wp-admin/install.php?step=2", form)
            .await?;
        ensure!(reply.body.contains("Success!"), "{reply:?}\n{}", site.php.read_log());
        // The installer turns pretty permalinks on, under which `/?p=1` is only a redirect.
        mysql
            .run_sql("UPDATE wp_options SET option_value = '' WHERE option_name = 'permalink_structure'")
            .await?;
        Ok(site)
    }

    async fn start(mysql: &Mysql) -> Result<Self> {
        let (directory, port) = (tempfile::tempdir()?, find_free_port());
        let root = directory.path().join("site");
        tools::run_command(tools::build_command("cp").args(["-RL", "/usr/share/wordpress"]).arg(&root))?;
        let constants = [
            ("DB_HOST", format!("'127.0.0.1:{}'", mysql.port)),
            ("DB_NAME", "'app'".to_owned()),
            ("DB_USER", "'root'".to_owned()),
            ("DB_PASSWORD", "''".to_owned()),
            ("DB_CHARSET", "'utf8mb4'".to_owned()),
            // The site is served on several ports, and would otherwise redirect to the first.
            ("WP_HOME", "'http://' . $_SERVER['HTTP_HOST']".to_owned()),
            ("WP_SITEURL", "WP_HOME".to_owned()),
            ("WP_HTTP_BLOCK_EXTERNAL", "true".to_owned()),
            ("DISABLE_WP_CRON", "true".to_owned()),
        ];
        let constants = constants.map(|(name, value)| format!("define('{name}', {value});\n")).concat();
        let config =
            format!("<?php\n{constants}$table_prefix = 'wp_';\nrequire ABSPATH . 'wp-settings.php';\n");
        std::fs::write(root.join("wp-config.php"), config)?;

        let pool = format!(
            "error_log = /dev/stderr\n[site]\nlisten = 127.0.0.1:{port}\npm = static\npm.max_children = {}\n\
             php_admin_value[sendmail_path] = /bin/true\n",
            2 * std::thread::available_parallelism()?.get()
        );
        std::fs::write(directory.path().join("fpm.conf"), format!("[global]\n{pool}"))?;
        let mut command = tools::build_command(find_php_fpm()?);
        command.args(["--nodaemonize", "--allow-to-run-as-root", "--fpm-config"]);
        command.arg(directory.path().join("fpm.conf"));
        let mut php = Process::spawn(command, directory.path().join("log"))?;
        php.stop_signal = Signal::SIGTERM;
        php.wait_for_port(port).await?;
        Ok(Self { php, port, directory })
    }

    /// Starts nginx with the standard WordPress `server` block and the three parts of a `proxy-config`
    /// snippet.
    pub async fn start_nginx(
        &self,
        [http_directives, server_directives, location_directives]: &[String; 3],
    ) -> Result<WebServer> {
        let parameters = [
            ("SCRIPT_FILENAME", "$document_root$fastcgi_script_name"),
            ("SCRIPT_NAME", "$fastcgi_script_name"),
            ("QUERY_STRING", "$query_string"),
            ("REQUEST_METHOD", "$request_method"),
            ("REQUEST_URI", "$request_uri"),
            ("CONTENT_TYPE", "$content_type"),
            ("CONTENT_LENGTH", "$content_length"),
            ("SERVER_PROTOCOL", "$server_protocol"),
            ("SERVER_NAME", "$host"),
            ("REMOTE_ADDR", "$remote_addr"),
        ];
        let locations = format!(
            "root {}; index index.php;
            location / {{ try_files $uri $uri/ /index.php?$args; }}
            location ~ \\.php$ {{ {location_directives} {} fastcgi_pass 127.0.0.1:{}; }}",
            self.directory.path().join("site").display(),
            parameters.map(|(name, value)| format!("fastcgi_param {name} {value};")).concat(),
            self.port,
        );
        WebServer::start_nginx(http_directives, server_directives, &locations).await
    }
}

/// Finds the php-fpm executable, whose name on Debian includes the PHP version.
fn find_php_fpm() -> Result<PathBuf> {
    let programs = std::fs::read_dir("/usr/sbin")?.flatten();
    let mut matches = programs.filter(|file| file.file_name().to_string_lossy().starts_with("php-fpm"));
    Ok(matches.next().context("no php-fpm in /usr/sbin")?.path())
}

/// An administrator's session, authenticated like the browser editor: by cookie and REST nonce.
pub struct Editor(HttpClient);

impl Editor {
    pub async fn sign_in(frontend: &HttpClient) -> Result<Self> {
        let form = format!("log=admin&pwd={PASSWORD}");
        let reply = frontend
            .with_header("content-type", FORM_CONTENT_TYPE)
            .send("POST", "/wp-login.php", form)
            .await?;
        let cookies = reply.headers.get_all("set-cookie").into_iter();
        let pairs: Vec<_> = cookies.filter_map(|cookie| cookie.to_str().ok()?.split(';').next()).collect();
        let signed_in = frontend.with_header("cookie", &pairs.join("; "));
        let nonce = signed_in.get("/wp-admin/admin-ajax.php?action=rest-nonce").await?.body;
        Ok(Self(signed_in.with_header("x-wp-nonce", &nonce).with_header("content-type", "application/json")))
    }

    /// Publishes a post with `title`, and returns its id.
    pub async fn publish_post(&self, title: &str) -> Result<u64> {
        let post = json!({"title": title, "status": "publish"});
        let reply = self.0.send("POST", "/?rest_route=/wp/v2/posts", post).await?;
        reply.json()["id"].as_u64().with_context(|| format!("{reply:?}"))
    }
}
