//! `nullgate serve`.

use std::path::Path;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use crate::app::Origin;
use crate::config::Config;
use crate::http::{Routes, Secrets, Server};
use crate::resp::{RespRoutes, RespServer};
use crate::telemetry::logging::describe_error;

/// Runs the origin until SIGINT or SIGTERM. `config` is the initial content of `path`, which SIGHUP reloads.
pub async fn run(path: &Path, config: Config) -> Result<()> {
    // Registered first, so that a SIGHUP during startup doesn't terminate the process.
    let hangup = signal(SignalKind::hangup())?;
    rlimit::increase_nofile_limit(u64::MAX)?;
    let secrets = Secrets::from_env()?;
    let origin = Origin::start(&config).await?;
    let services = origin.build_services(&config);
    let resp_routes = RespRoutes::new(&config, secrets.tokens.clone(), &services);
    let routes = Routes::new(&config, secrets, services);
    let server = Server::bind(&config, &origin.metrics)?;
    let resp_server = RespServer::bind(&config, &origin.metrics)?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    info!(public = %config.listen, internal = %config.internal_listen, resp = config.resp_listen.map(display), "listening");

    let (stop_listeners, stop_replicator) = (CancellationToken::new(), CancellationToken::new());
    let mut tasks = origin.spawn_tasks();
    let replicator = tokio::spawn(origin.followed.replicator.clone().run(stop_replicator.clone()));
    let until_stopped = async {
        let outcome = tokio::select! {
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => {
                // `/readyz` fails from here on, and a load balancer gets time to notice.
                origin.readiness.mark_stopping();
                sleep(config.shutdown_notice).await;
                Ok(())
            }
            Some(ended) = tasks.join_next() => Err(anyhow!("a background task ended: {ended:?}")),
            () = reload_on_signal(hangup, path, &config, &origin, &routes, &resp_routes) => Ok(()),
        };
        info!("stopping");
        stop_listeners.cancel();
        outcome
    };
    let (outcome, (), ()) = tokio::join!(
        until_stopped,
        server.serve(&routes, &stop_listeners),
        resp_server.serve(&resp_routes, &stop_listeners)
    );
    // The replicator stops last, because in-flight writes wait for it.
    stop_replicator.cancel();
    replicator.await?;
    outcome
}

async fn reload_on_signal(
    mut signal: Signal,
    path: &Path,
    initial_config: &Config,
    origin: &Origin,
    routes: &Routes,
    resp_routes: &RespRoutes,
) {
    while signal.recv().await.is_some() {
        let reload = async {
            let config = Config::load(path)?;
            initial_config.ensure_reloadable_as(&config)?;
            origin.reload(&config).await?;
            let services = origin.build_services(&config);
            resp_routes.replace(&config, &services);
            routes.replace(&config, services);
            anyhow::Ok(())
        };
        let outcome = reload.await;
        origin.metrics.reload_failed.set(outcome.is_err().into());
        match outcome {
            Ok(()) => info!("reloaded the configuration"),
            Err(cause) => error!("keeping the old configuration: {}", describe_error(&cause)),
        }
    }
}
