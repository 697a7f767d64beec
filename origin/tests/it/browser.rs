//! A minimal WebDriver client for headless Firefox.

use serde_json::Value;
use xtask::process::{Process, find_free_port};
use xtask::tools::{self, FIREFOX, GECKODRIVER};

use crate::app::*;

pub struct Browser {
    api: HttpClient,
    session: String,
    _processes: [Process; 2],
    _profile: tempfile::TempDir,
}

impl Browser {
    pub async fn start() -> Result<Self> {
        let (profile, marionette, port) = (tempfile::tempdir()?, find_free_port(), find_free_port());
        // A proxy on an unused port confines the browser's background requests to loopback.
        let preferences = [
            ("marionette.port", json!(marionette)),
            ("network.proxy.type", json!(1)),
            ("network.proxy.socks", json!("127.0.0.1")),
            ("network.proxy.socks_port", json!(find_free_port())),
            ("network.proxy.failover_direct", json!(false)),
            ("network.dns.disabled", json!(true)),
        ];
        std::fs::write(
            profile.path().join("user.js"),
            preferences.map(|(name, value)| format!("user_pref({name:?}, {value});\n")).concat(),
        )?;
        // Spawned here instead of by the driver, so that dropping `Browser` stops it.
        let program = FIREFOX.resolve_path()?;
        // Bypasses conda-forge's launcher, so that the handle refers to the Firefox process itself.
        let unwrapped_program = program.with_file_name("FirefoxApp/firefox");
        let mut firefox =
            tools::build_command(if unwrapped_program.exists() { &unwrapped_program } else { &program });
        firefox
            .args(["--headless", "--marionette", "--no-remote", "--profile"])
            .arg(profile.path())
            .env("LD_LIBRARY_PATH", program.with_file_name("../lib"))
            .env("HOME", profile.path());
        let mut firefox = Process::spawn(firefox, profile.path().join("firefox.log"))?;
        firefox.wait_for_port(marionette).await?;

        let mut driver = tools::build_command(GECKODRIVER.resolve_path()?);
        driver.args([
            "--connect-existing",
            "--marionette-port",
            &marionette.to_string(),
            "--port",
            &port.to_string(),
        ]);
        let mut driver = Process::spawn(driver, profile.path().join("driver.log"))?;
        driver.wait_for_port(port).await?;
        let api = HttpClient::new(port).with_header("content-type", "application/json");
        let created = api.send("POST", "/session", json!({"capabilities": {}})).await?;
        let session =
            format!("/session/{}", created.json()["value"]["sessionId"].as_str().expect(&created.body));
        Ok(Self { api, session, _processes: [driver, firefox], _profile: profile })
    }

    async fn send_command(&self, command: &str, body: Value) -> Result<Value> {
        let reply = self.api.send("POST", &format!("{}/{command}", self.session), body).await?;
        anyhow::ensure!(reply.status == 200, "{}", reply.body);
        Ok(reply.json()["value"].take())
    }

    pub async fn open(&self, url: &str) -> Result<()> {
        self.send_command("url", json!({"url": url})).await.map(drop)
    }

    pub async fn evaluate(&self, script: &str) -> Result<Value> {
        self.send_command("execute/sync", json!({"script": script, "args": []})).await
    }

    /// Waits until the text of the element at `selector` contains `expected`.
    pub async fn wait_for_text(&self, selector: &str, expected: &str) -> Result<()> {
        let is_shown = async || self.get_text(selector).await.is_ok_and(|text| text.contains(expected));
        if wait_until(TIMEOUT, is_shown).await.is_err() {
            anyhow::bail!("{selector} lacks {expected:?}:\n{}", self.get_text("body").await?);
        }
        Ok(())
    }

    /// Waits for the browser's own prompt, such as for a password, and cancels it.
    pub async fn dismiss_prompt(&self) -> Result<()> {
        wait_until(TIMEOUT, async || self.send_command("alert/dismiss", json!({})).await.is_ok())
            .await
            .map(drop)
    }

    pub async fn resize(&self, width: u32, height: u32) -> Result<()> {
        self.send_command("window/rect", json!({"width": width, "height": height})).await.map(drop)
    }

    pub async fn get_text(&self, selector: &str) -> Result<String> {
        let text = self.evaluate(&format!("return document.querySelector({selector:?}).innerText")).await?;
        Ok(text.as_str().unwrap_or_default().to_owned())
    }
}
