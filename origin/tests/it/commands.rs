//! `publish`, `rebuild`, and the startup errors of `serve`.

use nullgate_shared::key::Key;
use nullgate_shared::snapshot::Snapshot;
use xtask::process::find_free_port;

use crate::app::*;

#[tokio::test]
async fn a_startup_failure_names_its_cause() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let unused_port = find_free_port();
    for (variable, value, expected_message) in [
        (
            "NULLGATE_MYSQL_URL",
            format!("mysql://app:hunter2@127.0.0.1:{unused_port}/app"),
            format!("can't connect to MySQL at 127.0.0.1:{unused_port}"),
        ),
        (
            "NULLGATE_MYSQL_URL",
            format!("mysql://root:hunter2@127.0.0.1:{}/app", stack.mysql.port),
            "Access denied".into(),
        ),
        ("NULLGATE_MYSQL_URL", "app:hunter2@host".into(), "must look like mysql://".into()),
        (
            "NULLGATE_REDIS_URL",
            format!("redis://nobody:hunter2@127.0.0.1:{}", stack.redis.nodes[0].port),
            "Redis".into(),
        ),
        ("NULLGATE_EDGE_SECRET", "hunter2".into(), "NULLGATE_EDGE_SECRET".into()),
        ("NULLGATE_INTERNAL_TOKEN", String::new(), "NULLGATE_INTERNAL_TOKEN".into()),
    ] {
        let output = assert_output(
            &stack.install(USERS_CONFIG)?.with_variable(variable, &value),
            "serve",
            2,
            &[&expected_message],
        )
        .await?;
        assert!(!output.contains("hunter2"), "{output}");
    }
    assert_output(
        &stack.install(&USERS_CONFIG.replace("public", "pubilc"))?,
        "serve",
        2,
        &["nullgate.toml: line ", "`pubilc`"],
    )
    .await?;
    assert_output(
        &Installation::empty(get_binary_path())?,
        "serve",
        2,
        &["can't read nullgate.toml", "nullgate init"],
    )
    .await?;
    Ok(())
}

#[tokio::test]
async fn both_servers_can_be_reached_over_verified_tls() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let write_pem = |name: &str, pem: String| {
        std::fs::write(directory.path().join(name), pem)
            .map(|()| directory.path().join(name).display().to_string())
    };
    let create_authority = |name: &str| {
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)
    };
    let (trusted, key) = (create_authority("trusted")?, rcgen::KeyPair::generate()?);
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &trusted)?;
    let (ca, untrusted_ca) =
        (write_pem("ca", trusted.pem())?, write_pem("stranger", create_authority("stranger")?.pem())?);
    let (certificate, key) =
        (write_pem("certificate", certificate.pem())?, write_pem("key", key.serialize_pem())?);

    let tls_port = find_free_port();
    let redis_tls =
        format!("tls-port {tls_port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no");
    let mysql_tls =
        [format!("--ssl-ca={ca}"), format!("--ssl-cert={certificate}"), format!("--ssl-key={key}")];
    let (mysql, redis) = tokio::try_join!(
        Mysql::start(&mysql_tls),
        Redis::start(Topology::Single, xtask::redis::get_module_path(), false, &redis_tls)
    )?;
    let stack = add_users(Stack::new(get_binary_path(), mysql, redis)).await?;
    stack.mysql.run_sql("CREATE USER gate IDENTIFIED BY 'secret' REQUIRE SSL; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT /*M! , SLAVE MONITOR */ ON *.* TO gate").await?;
    let install = |parameters: &str, ca: &str| {
        let mysql_url = format!("mysql://gate:secret@127.0.0.1:{}/app{parameters}", stack.mysql.port);
        let installation = stack
            .install(USERS_CONFIG)?
            .with_variable("NULLGATE_MYSQL_URL", &mysql_url)
            .with_variable("SSL_CERT_FILE", ca);
        anyhow::Ok(
            installation.with_variable("NULLGATE_REDIS_URL", &format!("rediss://127.0.0.1:{tls_port}")),
        )
    };

    let format_tls_parameters = |ca: &str| format!("?ssl-mode=verify_identity&ssl-ca={ca}");
    assert_output(
        &install(&format_tls_parameters(&untrusted_ca), &untrusted_ca)?,
        "doctor",
        1,
        &["FAIL  MySQL connection", "FAIL  Redis connection"],
    )
    .await?;
    assert_output(&install("", &untrusted_ca)?, "serve", 2, &["Redis connection"]).await?;
    for parameters in [format_tls_parameters(&ca), String::new()] {
        assert_follows_mysql(&stack, install(&parameters, &ca)?).await?;
    }
    Ok(())
}

#[tokio::test]
async fn mysql_can_be_reached_over_a_unix_socket() -> Result<()> {
    let stack = start_servers_with_users().await?;
    // Nothing listens on that port, so no connection can fall back on TCP.
    let url = format!(
        "mysql://root@127.0.0.1:{}/app?socket={}",
        find_free_port(),
        stack.mysql.get_socket_path().display()
    );
    assert_follows_mysql(&stack, stack.install(USERS_CONFIG)?.with_variable("NULLGATE_MYSQL_URL", &url)).await
}

async fn assert_follows_mysql(stack: &Stack, installation: Installation) -> Result<()> {
    let origin = Origin::start(installation).await?;
    origin.wait_until_protected().await?;
    let id = stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?.last_insert_id();
    assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200);
    wait_until(TIMEOUT, async || {
        origin.public.get(ABSENT_USER).await.is_ok_and(|reply| reply.get_responder() == "origin filter")
    })
    .await
    .map(drop)
}

#[tokio::test]
async fn publish_writes_a_snapshot_with_all_committed_keys_even_with_no_origin_running() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let installation = stack.install(USERS_CONFIG)?;
    for _first_build_then_journal in 0..2 {
        let id = stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?.last_insert_id();
        assert_output(&installation, "publish --out users.snapshot", 0, &["users: generation"]).await?;
        let filter =
            Snapshot::decode(std::fs::read(installation.directory.path().join("users.snapshot"))?)?.filter;
        assert!((1..=id).all(|id| filter.contains(&Key::integer(id)) == (id != 150)));
    }
    assert_output(&installation, "publish nothing", 2, &["no resource `nothing`"]).await?;
    assert_output(&installation, "publish --out missing/file", 2, &["can't write missing/file"])
        .await
        .map(drop)
}

#[tokio::test]
async fn rebuild_includes_writes_that_bypassed_the_binlog() -> Result<()> {
    let app = App::start().await?;
    app.warm_cache("/users/1").await?;
    app.run_sql("SET sql_log_bin = 0; ALTER TABLE users ADD a INT DEFAULT 7 FIRST; REPLACE INTO users (id, name) VALUES (1, 'new'), (150, 'unlogged')")
        .await?;
    assert_eq!(app.get(ABSENT_USER).await?.status, 404);
    assert_output(&app.origin.installation, "rebuild", 0, &["holds 200 keys"]).await?;
    assert_eq!(
        (app.get(ABSENT_USER).await?.status, app.get("/users/1").await?.json()["name"].as_str()),
        (200, Some("new"))
    );
    let id = app.run_sql("INSERT INTO users (name) VALUES ('in the new layout')").await?;
    assert_eq!(app.get(&format!("/users/{id}")).await?.status, 200);
    Ok(())
}
