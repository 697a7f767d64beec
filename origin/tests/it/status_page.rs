//! The status page, in Firefox.

use xtask::origin::INTERNAL_TOKEN;

use crate::app::*;
use crate::browser::Browser;

const CHART_HEIGHT: &str =
    "return Math.max(...[...document.querySelectorAll('#chart .area')].map((area) => area.getBBox().height))";

fn format_page_url(origin: &Origin, password: &str, path: &str) -> String {
    origin.internal.format_url(path).replace("://", &format!("://operator:{password}@"))
}

async fn open_status_page(origin: &Origin) -> Result<Browser> {
    let browser = Browser::start().await?;
    browser.open(&format_page_url(origin, INTERNAL_TOKEN, "/status")).await?;
    browser.wait_for_text("#health", "Healthy").await?;
    Ok(browser)
}

/// Runs `assertions` while flooding `api` with `paths`.
async fn run_during_flood(
    api: &HttpClient,
    paths: impl Iterator<Item = String>,
    assertions: impl Future<Output = Result<()>>,
) -> Result<()> {
    tokio::select! {
        _ = api.flood(64, paths.take(3_000_000)) => panic!("the flood ended before the assertions"),
        result = assertions => result,
    }
}

#[tokio::test]
async fn the_status_page_names_a_flood_its_resource_and_its_client_then_and_later() -> Result<()> {
    let config = [
        TRUST_LOOPBACK_CONFIG,
        USERS_CONFIG,
        "guards = ['/<b>/{id}']",
        &format_resource("others", "users", "id", &["id"], ""),
        HIGH_RATE_LIMIT_CONFIG,
    ]
    .concat();
    let app = App::start_on_stack(start_servers_with_users().await?, &config).await?;
    // This origin receives no traffic.
    let other = app.stack.start_origin(&config).await?;
    let browser = open_status_page(&other).await?;
    browser.wait_for_text("#about", "follows the leader · traffic of all 2 origins").await?;
    browser.wait_for_text("#resources", "protected").await?;
    send_check(&app.origin.public, "/<b>/150").await?;
    browser.wait_for_text("#guards", "/<b>/{id}\tusers\trefuses\t0\t0\t1\t0\t0").await?;

    let absent =
        (1_000_000..).map(|id| if id % 4 == 0 { ABSENT_USER.to_owned() } else { format!("/users/{id}") });
    run_during_flood(&app.edge.api.with_client_address("192.0.2.77"), absent, async {
        browser.wait_for_text("#traffic", "Flood\n\non users").await?;
        browser.wait_for_text("#stopper", "Edge filter").await?;
        browser.wait_for_text("#rates", "others\tNo traffic\t0").await?;
        browser.wait_for_text("#rates", "users\tFlood").await?;
        browser.wait_for_text("#clients tr", "192.0.2.77").await?;
        browser.wait_for_text("#keys tr", "users\t150").await?;

        browser.evaluate("getSelection().selectAllChildren(document.querySelector('#clients td'))").await?;
        let rate = browser.get_text("#rates").await?;
        wait_until(TIMEOUT, async || browser.get_text("#rates").await.is_ok_and(|later| later != rate))
            .await?;
        assert_eq!(browser.evaluate("return getSelection().toString()").await?, "192.0.2.77");
        Ok(())
    })
    .await?;

    // An origin that starts after the flood also reports it.
    let late_origin = app.stack.start_origin(&config).await?;
    browser.open(&format_page_url(&late_origin, INTERNAL_TOKEN, "/")).await?;
    browser.wait_for_text("#flood", "Last flood on users").await?;
    browser.wait_for_text("#traffic", "No traffic").await?;
    assert!(browser.evaluate(CHART_HEIGHT).await?.as_f64().unwrap() > 50.0);
    assert_output(
        &late_origin.installation,
        "status",
        0,
        &["all 3 origins", "The last flood on `users` ended"],
    )
    .await?;

    let mixed = (0..).map(|n| if n % 5 < 2 { ABSENT_USER } else { "/others/1" }.to_owned());
    run_during_flood(&late_origin.public, mixed, browser.wait_for_text("#traffic", "Flood\n\non users")).await
}

#[tokio::test]
async fn the_status_page_names_each_fault() -> Result<()> {
    let mut app = App::start_on_single_redis().await?;
    let browser = open_status_page(&app.origin).await?;

    app.stack.redis.nodes[0].process.send_signal(Signal::SIGSTOP);
    browser.wait_for_text("#health", "Redis is down").await?;
    browser.wait_for_text("#about", "sees no active leader").await?;
    app.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    run_during_flood(
        &app.origin.public,
        format_user_paths(1_000..),
        browser.wait_for_text("#traffic", "Flood reaches MySQL"),
    )
    .await?;
    app.stack.redis.nodes[0].process.send_signal(Signal::SIGCONT);
    browser.wait_for_text("#health", "Healthy").await?;

    app.stack.mysql.process.kill();
    browser.wait_for_text("#health", "MySQL is down").await?;
    run_during_flood(&app.origin.public, format_user_paths(1_000..), async {
        browser.wait_for_text("#traffic", "Failing with 503").await?;
        browser.wait_for_text("#traffic", " 0/s turned away, 100% get 503").await
    })
    .await
}

#[tokio::test]
async fn the_status_page_reports_when_it_is_stale_and_leaves_a_gap() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    let browser = open_status_page(&origin).await?;
    let is_drawn =
        async || browser.evaluate(CHART_HEIGHT).await.is_ok_and(|height| height.as_f64() > Some(50.0));
    run_during_flood(&origin.public, format_user_paths(1_000..), async {
        wait_until(TIMEOUT, is_drawn).await.map(drop)
    })
    .await?;

    origin.process.kill();
    browser.wait_for_text("#stale", "Stale since").await?;
    browser.wait_for_text("#health", "Unknown").await?;
    let filter = browser.evaluate("return getComputedStyle(document.querySelector('main')).filter").await?;
    assert_eq!(filter, "grayscale(1)");
    // The gap before the first start ends left of the traffic.
    let has_gap_after_traffic = "const [gap, area] = ['.gap', '.area:nth-of-type(3)'].map((s) => document.querySelector(s).getBBox()); \
        return area.width > 0 && gap.x + gap.width > area.x + area.width + 6";
    wait_until(TIMEOUT, async || browser.evaluate(has_gap_after_traffic).await.is_ok_and(|has| has == true))
        .await?;

    origin.restart().await?;
    browser.wait_for_text("#health", "Healthy").await?;
    browser.wait_for_text("#traffic", "No traffic\n\n0/s, 0/s turned away").await?;
    assert_eq!(browser.evaluate(has_gap_after_traffic).await?, true);
    assert_eq!(browser.evaluate("return document.querySelector('#stale').hidden").await?, true);
    assert!(!regex_lite::Regex::new(r"[-−]\d")?.is_match(&browser.get_text("#legend").await?));
    Ok(())
}

#[tokio::test]
async fn the_status_page_offers_a_sign_in_and_fits_a_phone_and_a_screen_reader() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let (origin, browser) = (stack.start_origin(&build_users_config()).await?, Browser::start().await?);
    // The driver sees no prompt over Firefox's own start page.
    browser.open(&origin.internal.format_url("/healthz")).await?;
    for path in ["/", "/status/"] {
        browser.open(&format_page_url(&origin, "wrong", path)).await?;
        browser.dismiss_prompt().await?;
        browser.wait_for_text("#sign-in", "Sign in").await?;
    }
    browser.open(&format_page_url(&origin, INTERNAL_TOKEN, "/status/")).await?;
    browser.wait_for_text("#resources", " kB, ").await?;
    let live = "return [...document.querySelectorAll('[aria-live], [role=status]')].map((region) => region.innerText)";
    assert_eq!(browser.evaluate(live).await?, json!(["Healthy", "No traffic"]));

    // Firefox's minimum window width is larger, so the page's width is set directly.
    browser.resize(500, 844).await?;
    browser
        .evaluate("document.documentElement.style.width = '390px'; dispatchEvent(new Event('resize'))")
        .await?;
    let layout = "const box = (selector) => document.querySelector(selector).getBoundingClientRect(); \
        return [box('#chart text').height >= 12, box('#health').bottom <= box('#traffic').top, \
        [...document.querySelectorAll('section, #chart text')].every((part) => part.getBoundingClientRect().right <= 390)]";
    assert_eq!(browser.evaluate(layout).await?, json!([true, true, true]));
    Ok(())
}
