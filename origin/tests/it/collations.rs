//! Text keys, compared with the result of MySQL's `=` operator.

use fastrand::Rng;
use nullgate_shared::key::Key;
use nullgate_shared::snapshot::Snapshot;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::AssertSqlSafe;

use crate::app::*;

const COMMON_COLLATIONS: [&str; 5] = [
    "utf8mb4_0900_ai_ci",
    "utf8mb4_general_ci",
    "utf8mb4_unicode_ci",
    "utf8mb4_unicode_520_ci",
    "utf8mb3_general_ci",
];

/// One collation of each category: multi-level, binary, single-byte, and with contractions.
const OTHER_COLLATIONS: [&str; 12] = [
    "utf8mb4_0900_as_ci",
    "utf8mb4_0900_as_cs",
    "utf8mb4_0900_bin",
    "utf8mb4_bin",
    "latin1_swedish_ci",
    "latin1_german2_ci",
    "ascii_general_ci",
    "utf8mb4_cs_0900_ai_ci",
    "utf8mb4_danish_ci",
    "utf8mb4_hu_0900_as_cs",
    "utf8mb4_vi_0900_ai_ci",
    "utf8mb4_ja_0900_as_cs",
];

/// Each group contains strings that are equal under some collation.
const EQUIVALENCE_GROUPS: &[&[&str]] = &[
    &["e", "E", "é", "É", "e\u{301}", "ｅ"],
    &["ss", "ß", "s", "ẞ", "ſs"],
    &["ae", "ä", "æ", "a", "a\u{308}", "Ä"],
    &["aa", "å", "Aa", "aA", "a\u{30a}", "Å", "a\0a"],
    &["ch", "Ch", "cH", "CH", "c\u{200b}h", "č", "c\u{30c}"],
    &["ccs", "cscs", "Ccs", "ddzs", "dzsdzs", "cs", "ggy", "gygy"],
    &["dž", "ǆ", "Dž", "DŽ", "dz", "lj", "ǉ", "ll", "LL", "l·l", "ŀl"],
    &["i", "I", "ı", "İ", "í", "y", "j", "i\u{307}\u{301}"],
    &["ậ", "a\u{323}\u{302}", "a\u{302}\u{323}", "â", "ạ\u{302}"],
    &["и", "И", "й", "и\u{306}", "е", "Ё"],
    &["かあ", "かー", "カア", "かか", "かゝ", "が", "か\u{3099}", "ｶ"],
    &["เก", "กเ", "เ\0ก", "ก", "กำ", "ก\u{e4d}า"],
    &["ো", "\u{9c7}\u{9be}", "\u{9c7}", "آ", "ا\u{653}", "ا"],
    &["ೋ", "\u{cc6}\u{cc2}\u{cd5}", "\u{cca}\u{cd5}", "\u{f77}", "\u{fb2}\u{f71}\u{f80}", "\u{fb2}\u{f81}"],
    &["一", "⼀", "㊀", "車", "\u{f902}", "\u{20122}", "\u{2f803}"],
    &["한", "\u{1112}\u{1161}\u{11ab}", "ㅎ", "하"],
    &["😀", "😁", "\u{fffd}", "\u{40000}", "\u{10ffff}", "?", "\u{ffff}"],
    &["1", "①", "¹", "10", "⑩", "½", "1⁄2"],
    &["", " ", "  ", "\u{a0}", "\0", "\u{ad}", "\t", "\n", "\u{3000}", "\u{e0100}"],
];

fn format_path(resource: &str, key: &str) -> String {
    format!("/{resource}/{}", utf8_percent_encode(key, NON_ALPHANUMERIC))
}

/// Creates a table named after each collation, and returns the config that serves them.
async fn create_tables(mysql: &Mysql, collations: &[&str], width: usize) -> Result<String> {
    let mut config = HIGH_RATE_LIMIT_CONFIG.to_owned();
    for name in collations {
        let collation = mysql.server.translate_collations(name);
        mysql
            .run_sql(&format!(
                "CREATE TABLE {name} (id SERIAL, k VARCHAR({width}) COLLATE {collation} UNIQUE)"
            ))
            .await?;
        config += &format_resource(name, name, "k", &["id", "k"], "");
    }
    Ok(config)
}

/// Generates `count` variants of one word, from the same sequence of equivalence groups.
fn generate_variants(random: &mut Rng, count: usize) -> Vec<String> {
    let groups: Vec<_> =
        (0..random.usize(1..=3)).map(|_| random.choice(EQUIVALENCE_GROUPS).unwrap()).collect();
    (0..count).map(|_| groups.iter().map(|group| *random.choice(group.iter()).unwrap()).collect()).collect()
}

async fn insert_keys(mysql: &Mysql, table: &str, keys: &[String]) {
    for key in keys {
        let insert = sqlx::query(AssertSqlSafe(format!("INSERT INTO {table} (k) VALUES (?)")));
        // MySQL rejects duplicates and values that the column can't store.
        insert.bind(key).execute(&mysql.pool).await.ok();
    }
}

/// Returns the id of the row with `key`, or `None` if there is none or the column can't store `key`.
async fn select_id(mysql: &Mysql, table: &str, key: &str) -> Option<u64> {
    let select = sqlx::query_scalar(AssertSqlSafe(format!("SELECT id FROM {table} WHERE k = ?")));
    select.bind(key).fetch_optional(&mysql.pool).await.ok()?
}

/// Returns how many lookups of `keys` matched a row that stores a different variant.
async fn assert_matches_mysql(
    apis: &[&HttpClient],
    mysql: &Mysql,
    table: &str,
    keys: &[String],
) -> Result<usize> {
    let mut expected = Vec::new();
    for key in keys {
        expected.push(select_id(mysql, table, key).await);
    }
    let mut variant_match_count = 0;
    for api in apis {
        let replies = keys.iter().map(|key| api.get(format_path(table, key)));
        let replies = futures_util::future::try_join_all(replies).await?;
        for ((key, id), reply) in keys.iter().zip(&expected).zip(replies) {
            let is_definite = [200, 404].contains(&reply.status) || reply.body.contains("characters long");
            assert!(
                is_definite && reply.json()["id"].as_u64() == *id,
                "{table}: {key:?} is {id:?}: {reply:?}"
            );
            variant_match_count += usize::from(id.is_some() && reply.json()["k"] != **key);
        }
    }
    Ok(variant_match_count)
}

async fn assert_collations_match_mysql(stack: Stack, collations: &[&str]) -> Result<()> {
    let mut random = Rng::with_seed(1);
    let words: Vec<_> = (0..60).map(|_| generate_variants(&mut random, 8)).collect();
    let select_variants =
        |index: usize, step| words.iter().step_by(step).map(|word| word[index].clone()).collect::<Vec<_>>();
    let lookup_keys = words.concat();

    // The column is narrow, so that some variants exceed its length.
    let config = create_tables(&stack.mysql, collations, 6).await?;
    for table in collations {
        insert_keys(&stack.mysql, table, &select_variants(0, 2)).await;
    }
    let origin = stack.start_origin(&config).await?;
    let edge = Worker::start_edge(origin.public.port).await?;
    for table in collations {
        edge.warm_up(&format_path(table, "000")).await?;
        let apis = [&edge.api, &origin.public];
        let mut variant_match_count = assert_matches_mysql(&apis, &stack.mysql, table, &lookup_keys).await?;
        // Rows and sentinels are now cached, and these changes must invalidate them for every variant.
        stack.mysql.run_sql(&format!("DELETE FROM {table} WHERE id % 3 = 0")).await?;
        insert_keys(&stack.mysql, table, &[select_variants(1, 1), select_variants(2, 3)].concat()).await;
        assert_eq!(origin.public.get(format_path(table, "000")).await?.get_responder(), "origin filter");
        variant_match_count += assert_matches_mysql(&apis, &stack.mysql, table, &lookup_keys).await?;
        assert!(
            variant_match_count > 0 || !table.ends_with("_ci"),
            "{table}: no row was found by a different variant"
        );
    }
    Ok(())
}

#[tokio::test]
async fn whatever_mysql_finds_is_served_under_the_common_collations() -> Result<()> {
    assert_collations_match_mysql(start_servers().await?, &COMMON_COLLATIONS).await
}

/// `NULLGATE_COLLATIONS`, a `LIKE` pattern, selects other collations of the server.
#[tokio::test]
async fn whatever_mysql_finds_is_served_under_other_collations() -> Result<()> {
    let stack = start_servers().await?;
    let Ok(pattern) = std::env::var("NULLGATE_COLLATIONS") else {
        return assert_collations_match_mysql(stack, &OTHER_COLLATIONS).await;
    };
    let names = "SELECT CAST(COLLATION_NAME AS CHAR) FROM information_schema.COLLATIONS \
        WHERE CHARACTER_SET_NAME IN ('utf8mb4', 'utf8mb3', 'ascii', 'latin1') AND COLLATION_NAME LIKE ?";
    let names: Vec<String> = sqlx::query_scalar(names).bind(pattern).fetch_all(&stack.mysql.pool).await?;
    for names in names.chunks(12) {
        assert_collations_match_mysql(
            start_servers().await?,
            &names.iter().map(String::as_str).collect::<Vec<_>>(),
        )
        .await?;
        println!("matches MySQL under {names:?}");
    }
    Ok(())
}

#[tokio::test]
async fn floods_of_absent_chinese_and_cyrillic_keys_stop_at_the_filter() -> Result<()> {
    let stack = start_servers().await?;
    let config = create_tables(&stack.mysql, &COMMON_COLLATIONS, 20).await?;
    for table in COMMON_COLLATIONS {
        insert_keys(&stack.mysql, table, &["用户".into(), "Иван".into()]).await;
    }
    let origin = stack.start_origin(&config).await?;
    let edge = Worker::start_edge(origin.public.port).await?;
    let mut random = Rng::with_seed(1);
    for table in COMMON_COLLATIONS {
        edge.warm_up(&format_path(table, "000")).await?;
        for (api, layer) in [(&edge.api, "edge filter"), (&origin.public, "origin filter")] {
            let absent = ['一'..='龥', 'А'..='я'].into_iter().cycle().take(512).map(|script| {
                format_path(table, &(0..6).map(|_| random.char(script.clone())).collect::<String>())
            });
            let flood = api.flood(256, absent).await?;
            assert_eq!(flood.count_by_responder(layer), 512, "{table}: {:?}", flood.replies);
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_variants_of_a_key_share_its_row_its_cache_entry_and_its_writes() -> Result<()> {
    const TABLE: &str = "utf8mb4_general_ci";
    let stack = start_servers().await?;
    let config = create_tables(&stack.mysql, &[TABLE], 20).await?;
    insert_keys(&stack.mysql, TABLE, &["José".into(), "Иван".into(), "bob ".into()]).await;
    let origin = stack.start_origin(&config).await?;
    let batch = origin.public.get(format!("/{TABLE}?keys=JOSÉ,nobody,jose,иван,bob")).await?.json();
    let ids: Vec<_> = batch["items"].as_array().unwrap().iter().map(|row| row["id"].as_u64()).collect();
    assert_eq!(ids, [Some(1), None, Some(1), Some(2), Some(3)]);
    assert_eq!(origin.public.get(format_path(TABLE, "Jösè ")).await?.get_responder(), "origin cache");

    assert_eq!(
        origin.internal.send("PATCH", &format_path(TABLE, "jose"), json!({"id": 9})).await?.status,
        200
    );
    assert_eq!(origin.public.get(format_path(TABLE, "JOSÉ")).await?.json(), json!({"id": 9, "k": "José"}));
    assert_eq!(origin.internal.send("DELETE", &format_path(TABLE, "ИВАН"), "").await?.status, 204);
    assert_eq!(origin.public.get(format_path(TABLE, "Иван")).await?.status, 404);
    Ok(())
}

#[tokio::test]
async fn a_published_snapshot_folds_as_its_column_does_and_ascii_keeps_its_form() -> Result<()> {
    let stack = start_servers().await?;
    let printable: String = (' '..='~').collect();
    let cases = COMMON_COLLATIONS.map(|name| (name, printable.to_lowercase()));
    let sensitive =
        ["utf8mb4_0900_as_cs", "utf8mb4_bin", "latin1_general_cs"].map(|name| (name, printable.clone()));
    for (table, canonical) in cases.into_iter().chain(sensitive) {
        let installation = stack.install(&create_tables(&stack.mysql, &[table], 100).await?)?;
        insert_keys(&stack.mysql, table, &[printable.clone(), "José".into()]).await;
        assert_eq!(installation.run_command("publish --out keys").await?.0, 0);
        let snapshot = Snapshot::decode(std::fs::read(installation.directory.path().join("keys"))?)?;
        assert!(snapshot.filter.contains(&Key::text(&canonical, false)), "{table}");
        assert!(
            snapshot.may_contain(&Key::text("José", false))
                && !snapshot.may_contain(&Key::text("Josa", false))
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_cuckoo_filter_is_used_only_where_no_two_rows_share_a_canonical_key() -> Result<()> {
    let stack = start_servers().await?;
    // On MariaDB, even the accent-insensitive `uca1400` collations have contractions.
    let tables =
        [stack.mysql.server.select_variant("utf8mb4_0900_ai_ci", "utf8mb4_general_ci"), "utf8mb4_0900_as_ci"];
    let config = create_tables(&stack.mysql, &tables, 20).await?;
    let origin =
        stack.start_origin(&config.replace("public = true", "public = true\nfilter = \"cuckoo\"")).await?;
    for (table, kind) in tables.into_iter().zip(["cuckoo", "bloom"]) {
        assert_eq!(origin.get_resource_status(table).await["filter"]["kind"], kind);
    }
    insert_keys(&stack.mysql, tables[1], &["resume".into(), "résumé".into()]).await;
    assert_eq!(origin.internal.send("DELETE", &format_path(tables[1], "resume"), "").await?.status, 204);
    assert_eq!(origin.public.get(format_path(tables[1], "résumé")).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn an_ambiguous_spelling_bypasses_the_cache_without_the_rest_of_its_batch() -> Result<()> {
    let (stack, table) = (start_servers().await?, "utf8mb4_cs_0900_ai_ci");
    let config = create_tables(&stack.mysql, &[table], 20).await?;
    insert_keys(&stack.mysql, table, &["chata".into(), "les".into()]).await;
    let origin = stack.start_origin(&config).await?;
    crate::probes::warm_cache(&origin, &format_path(table, "les")).await?;
    let count_selected_keys = async || origin.sum_metric(&["table_keys_total"]).await;
    let count_before = count_selected_keys().await?;
    let reply = post_exists(&origin.internal, table, json!(["chata", "les", "pes"])).await?;
    assert_eq!(reply.json()["exists"], json!([true, true, false]));
    assert_eq!(count_selected_keys().await? - count_before, 1.0);
    Ok(())
}
