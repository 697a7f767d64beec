//! A child process that stops when its handle is dropped.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::wait;

const START_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Process {
    child: Child,
    command: Command,
    log_path: PathBuf,
    is_paused: bool,
    /// The signal sent on drop. A process with child processes needs time to stop them.
    pub stop_signal: Signal,
}

/// Returns an unused port below the kernel's ephemeral range. It never returns the same port twice.
pub fn find_free_port() -> u16 {
    static ALLOCATED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    loop {
        let port = fastrand::u16(10_000..32_000);
        if ALLOCATED_PORTS.lock().unwrap().insert(port) && TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Spawns `command` with its stdout and stderr appended to the file `log_path`.
fn spawn_child(command: &mut Command, log_path: &Path) -> Result<Child> {
    let log = File::options().create(true).append(true).open(log_path)?;
    let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
    child.with_context(|| format!("can't start {:?}", command.get_program()))
}

impl Process {
    pub fn spawn(mut command: Command, log_path: PathBuf) -> Result<Self> {
        Ok(Self {
            child: spawn_child(&mut command, &log_path)?,
            command,
            log_path,
            is_paused: false,
            stop_signal: Signal::SIGKILL,
        })
    }

    /// Waits until `is_ready` returns true. Fails with the log if the process exits or `START_TIMEOUT`
    /// elapses first.
    pub async fn wait_until(&mut self, is_ready: impl AsyncFn() -> bool) -> Result<()> {
        wait::wait_until(START_TIMEOUT, async || !self.is_running() || is_ready().await).await.ok();
        if !self.is_running() || !is_ready().await {
            bail!("{:?} did not become ready:\n{}", self.command.get_program(), self.read_log());
        }
        Ok(())
    }

    pub async fn wait_for_port(&mut self, port: u16) -> Result<()> {
        self.wait_until(async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `signal`. For SIGSTOP it waits until the process has stopped, because until then its threads
    /// still respond.
    pub fn send_signal(&mut self, signal: Signal) {
        // The PID of a reaped process may have been reused.
        if !self.is_running() {
            return;
        }
        let id = Pid::from_raw(self.id() as i32);
        kill(id, signal).ok();
        if signal == Signal::SIGSTOP && !self.is_paused {
            waitpid(id, Some(WaitPidFlag::WUNTRACED)).ok();
            self.is_paused = true;
        } else if signal == Signal::SIGCONT {
            self.is_paused = false;
        }
    }

    /// Sends SIGTERM, and waits until the process exits.
    pub async fn stop(&mut self) -> Result<()> {
        self.send_signal(Signal::SIGTERM);
        wait::wait_until(START_TIMEOUT, async || !self.is_running()).await.map(drop)
    }

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }

    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        self.is_paused = false;
        self.child = spawn_child(&mut self.command, &self.log_path)?;
        Ok(())
    }

    /// The command that the next restart runs.
    pub fn command_mut(&mut self) -> &mut Command {
        &mut self.command
    }

    pub fn read_log(&self) -> String {
        String::from_utf8_lossy_owned(std::fs::read(&self.log_path).unwrap_or_default())
    }

    /// Returns the CPU time that the process and its children have used. Linux only.
    pub fn get_cpu_time(&self) -> Result<Duration> {
        let mut nanos = 0;
        for process in self.list_proc_directories()? {
            for task in std::fs::read_dir(process.join("task"))? {
                // A thread may exit while the directory is read.
                let stat = std::fs::read_to_string(task?.path().join("schedstat")).unwrap_or_default();
                nanos += stat.split(' ').next().and_then(|run_time| run_time.parse().ok()).unwrap_or(0);
            }
        }
        Ok(Duration::from_nanos(nanos))
    }

    /// Returns the summed peak resident memory of the process and its children, in bytes. Linux only.
    pub fn get_peak_memory(&self) -> Result<u64> {
        let read_peak_bytes = |process: &PathBuf| {
            let status = std::fs::read_to_string(process.join("status"))?;
            let kilobytes = status.lines().find_map(|line| line.strip_circumfix("VmHWM:", "kB"));
            Ok(kilobytes.context("the process status has no VmHWM line")?.trim().parse::<u64>()? * 1024)
        };
        self.list_proc_directories()?.iter().map(read_peak_bytes).sum()
    }

    pub fn reset_peak_memory(&self) -> Result<()> {
        Ok(self
            .list_proc_directories()?
            .iter()
            .try_for_each(|process| std::fs::write(process.join("clear_refs"), "5"))?)
    }

    /// Returns the `/proc` directories of the process and its direct children.
    fn list_proc_directories(&self) -> Result<Vec<PathBuf>> {
        let id = self.id().to_string();
        let children = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children"))?;
        Ok([id.as_str()]
            .into_iter()
            .chain(children.split_whitespace())
            .map(|id| Path::new("/proc").join(id))
            .collect())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.send_signal(self.stop_signal);
        self.child.wait().ok();
    }
}
