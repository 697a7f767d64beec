//! Installation from Git and from the crates. Each binary must serve from outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use xtask::redis::Topology;
use xtask::server::Server;
use xtask::stack::{Stack, USERS_CONFIG};
use xtask::tools::{self, build_cargo_command};

fn get_install_target_directory() -> PathBuf {
    tools::get_target_directory().join("install")
}

/// Unoptimised and with a shared target directory, so that the second install reuses the artifacts.
fn build_install_command(root: &Path) -> Command {
    let mut install = build_cargo_command(
        "install --debug --config profile.dev.debug=false --config profile.dev.package.\"*\".opt-level=0",
    );
    install.arg("--root").arg(root).arg("--target-dir").arg(get_install_target_directory()).current_dir(root);
    install
}

async fn assert_serves(root: &Path) -> Result<()> {
    let stack = Stack::start_on(Server::NoGtids, &root.join("bin/nullgate"), Topology::Single, &[])
        .await?
        .without_redis();
    stack.mysql.create_users(3).await?;
    let origin = stack.start_origin(USERS_CONFIG).await?;
    assert_eq!(origin.public.get("/users/3").await?.json()["name"], "user 3");
    assert_eq!(origin.public.get("/users/4").await?.get_responder(), "origin filter");
    assert!(
        origin
            .internal
            .with_header("accept", "text/html")
            .get("/status")
            .await?
            .body
            .contains("Nullgate status")
    );
    Ok(())
}

#[tokio::test]
async fn an_install_from_git_or_from_the_packages_serves() -> Result<()> {
    let (sources, from_git, from_packages) =
        (tempfile::tempdir()?, tempfile::tempdir()?, tempfile::tempdir()?);
    let repository = sources.path().join("nullgate");
    tools::copy_workspace(&repository)?;
    for step in [
        "init --quiet",
        "add --all",
        "-c user.name=test -c user.email=test@example.com commit --quiet --message test",
    ] {
        tools::run_command(Command::new("git").args(step.split(' ')).current_dir(&repository))?;
    }
    // Cargo would take an earlier run's build of these for current.
    let mut clean =
        build_cargo_command("clean --quiet --package nullgate --package nullgate-shared --target-dir");
    tools::run_command(clean.arg(get_install_target_directory()))?;
    let mut from_repository = build_install_command(from_git.path());
    from_repository.args(["--locked", "nullgate", "--git"]).arg(format!("file://{}", repository.display()));
    tools::run_command(&mut from_repository)?;

    tools::run_command(
        build_cargo_command(
            "package --no-verify --package nullgate-shared --package nullgate --target-dir target",
        )
        .current_dir(&repository),
    )?;
    let [shared, origin] =
        ["nullgate-shared", "nullgate"].map(|name| format!("{name}-{}", env!("CARGO_PKG_VERSION")));
    for package in [&shared, &origin] {
        tools::run_command(
            Command::new("tar")
                .arg("xf")
                .arg(repository.join(format!("target/package/{package}.crate")))
                .current_dir(&sources),
        )?;
    }
    // The unpacked crate replaces the registry's copy.
    let patch = format!("patch.crates-io.nullgate-shared.path = {:?}", sources.path().join(shared));
    tools::run_command(
        build_install_command(from_packages.path())
            .args(["--config", &patch, "--path"])
            .arg(sources.path().join(origin)),
    )?;

    drop(sources);
    assert_serves(from_git.path()).await?;
    assert_serves(from_packages.path()).await
}
