//! The archive of `cargo xtask dist`.

use std::process::Command;

use xtask::tools;

use crate::app::*;

#[tokio::test]
async fn the_archive_serves_through_origin_and_edge_from_outside_the_checkout() -> Result<()> {
    let (unpacked, project) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let archive = xtask::dist::create_archive(get_binary_path(), unpacked.path())?;
    let root = unpacked.path();
    tools::run_command(
        Command::new("tar").args(["--strip-components=1", "-xf"]).arg(archive).current_dir(root),
    )?;
    let read_file = |path: &str| std::fs::read_to_string(root.join(path));
    assert!(read_file("deploy/nullgate.service")?.contains("nullgate.toml serve"));
    assert!(read_file("docs/operations.md")?.contains("nullgate.service"));
    for script in ["nullgate.bash", "_nullgate", "nullgate.fish"] {
        assert!(read_file(&format!("completions/{script}"))?.contains("explain"), "{script}");
    }
    tools::run_command(Command::new("bash").args(["-n", "completions/nullgate.bash"]).current_dir(root))?;
    let config: toml::Table = read_file("worker/wrangler.toml")?.parse()?;
    assert!(!config.contains_key("build") && config.contains_key("vars"), "{config}");

    let stack = add_users(Stack::start(&root.join("bin/nullgate"), Topology::Single, &[]).await?).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin filter");
    std::fs::rename(root.join("worker"), project.path())?;
    let edge = Worker::start_wrangler_dev_in(project, origin.public.port, &root.join("state")).await?;
    assert_eq!(edge.api.get("/users/3").await?.json()["name"], "user 3");
    edge.warm_up(ABSENT_USER).await.map(drop)
}
