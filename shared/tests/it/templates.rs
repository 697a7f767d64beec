//! Which URLs a guard may refuse, and by which keys.

use nullgate_shared::guard::{Guard, GuardPolicy, Guards, Settings};
use nullgate_shared::key::{ColumnRule, KeyKind, KeyRule};
use nullgate_shared::problem::Problem;
use proptest::prelude::*;

/// Each template with its key columns. `id` is an integer, `hex` has up to 32 characters, and all others up
/// to 200.
const SITE: [(&str, &str); 11] = [
    ("/products/{id}/", "id"),
    ("/products/{id}/{*rest}", "id"),
    ("/item-{ID}.html", "id"),
    ("/?p={id}", "id"),
    ("/?author_name={name}", "name"),
    ("/shop?route=product&item={id}", "id"),
    ("/u/{name}", "name"),
    ("/u/by-id/{id}", "id"),
    ("/r/{owner}/{name}", "owner name"),
    ("/blog/{year}/{name}/", "name"),
    ("/café/{hex}", "hex"),
];

fn compile(templates: &[(&str, &str)], settings: Settings) -> Result<Guards, String> {
    let guard = |(template, key): &(&str, &str)| Guard {
        template: template.to_string(),
        resource: "things".to_owned(),
        key: key.split(' ').map(String::from).collect(),
    };
    Guards::new(GuardPolicy { guards: templates.iter().map(guard).collect(), settings })
        .map_err(|error| error.to_string())
}

/// `None` if no guard matches.
fn admit(guards: &Guards, method: &str, target: &str) -> Option<Result<Vec<String>, Problem>> {
    let kind = |column: &String| match column.as_str() {
        "id" => KeyKind::Integer { min: i64::MIN.into(), max: i64::MAX.into() },
        "hex" => KeyKind::Text { max_chars: 32, fold_case: true },
        _ => KeyKind::Text { max_chars: 200, fold_case: false },
    };
    let guarded = guards.find(method, target)?;
    let rule = KeyRule(guards.get_guard(&guarded).key.iter().map(|column| kind(column).into()).collect());
    let keys = guards.admit(&guarded, || Err(Problem::unavailable("charged")), Some(&rule));
    Some(keys.map(|keys| keys.iter().flatten().map(ToString::to_string).collect()))
}

fn get_candidate_keys(target: &str) -> Vec<String> {
    admit(&compile(&SITE, Settings::default()).unwrap(), "GET", target)
        .transpose()
        .unwrap()
        .unwrap_or_default()
}

#[test]
fn unambiguous_url_yields_its_key_regardless_of_other_parameters() {
    for (target, key) in [
        ("/products/7/", "7"),
        ("/products/7/reviews/2?page=3&utm_source=a%20b", "7"),
        ("/item-7.html", "7"),
        ("/?p=7", "7"),
        ("/?paged=2&p=%37&p_x=1&", "7"),
        ("/shop?item=7&route=product", "7"),
        ("/u/ada_l-1", "ada_l-1"),
        ("/u/by-id/7", "7"),
        ("/?author_name=123", "123"),
        ("/r/rust-lang/cargo", "rust-lang/cargo"),
        ("/blog/2027/hello/", "hello"),
    ] {
        assert_eq!(get_candidate_keys(target), [key], "{target}");
    }
}

#[test]
fn value_that_applications_normalize_yields_every_candidate_key() {
    let (uuid, hex) = ("550e8400-e29b-41d4-a716-446655440000", "550e8400e29b41d4a716446655440000");
    for (target, expected) in [
        ("/u/Ada", &["Ada", "ada"][..]),
        ("/?author_name=-a.b@c--d%20e", &["-a.b@c--d e", "a-bc-d-e"]),
        ("/?author_name=Ada@X.org", &["Ada@X.org", "ada@x.org", "adax-org"]),
        ("/u/%D0%AF", &["Я", "я", "%d1%8f"]),
        ("/r/A/B", &["A/B", "a/B", "A/b", "a/b"]),
        (&format!("/caf%C3%A9/{uuid}"), &[uuid, hex]),
        ("/?p=1234567890123456789", &["1234567890123456789", "1234567890123456800", "1234567890123456768"]),
    ] {
        assert_eq!(get_candidate_keys(target), expected, "{target}");
    }
    assert!(get_candidate_keys("/?p=9223372036854775999").contains(&i64::MAX.to_string()));
}

#[test]
fn ambiguous_url_yields_no_candidate_keys() {
    let numbers = "007 +7 7.0 7.json 7abc 7-slug 1e3 0x7 %207 7%20 0 -7 me 99999999999999999999 %D9%A7";
    let paths = "/products/7 /Products/7/ /products//7/ /products/7/../8/ /products/7/%2e%2e/8/ /products/7/..;/8/ \
        /products/7/a%2F..%2F..%2F8/ /products/7/a%5C /products/7/a\\b /products/7;x=1/ /products/%37/ \
        /products/7/%252e /products/7/%00 /products/7/%zz /products/7/% /products/7/%C0%AE /products/7/é \
        /products/7/#x /products/7/?id=8 /products/7/?ID[]=8 /products/7/?p=8 http://a/products/7/";
    let names = "/u/ada.json /u/robots.txt /u/a+b /u/a%2Bb /u/%20ada /u/ada%20 /u/a%20%20b /u/ada! /u/a,b /u/a%2Fb \
        /u/me /u/New /u/0 /u/- /u/BY-ID /u/e%CC%81 /u/ada?author_name=bob /r/a/b.git /?author_name=a/b \
        /?author_name=%25d1%258f /?author_name=%FF /?author_name= /blog/2027/01/ /u/123 /u/ada?feed=rss2 /u/ada?s=x /u/ada?cat=1 \
        /?author_name=ada&category_name=news";
    let queries = "p=7&p=8 p=7&p=7 p=7&P=8 p=7&%70=8 p=7&p[]=8 p=7&p%5B0%5D=8 p=7&[p]=8 p=7&+p=8 p=7&p%00x=8 p=7&!p=8 \
        p=7&p p=7;p=8 x=1;p=8&p=7 p=7&author_name=ada author_name=x&author.name=ada author_name=x&author[name=ada \
        p=7&_method=PUT p=7&%5Fmethod=PUT p=7&page_id=2 p=7&attachment_id=5 p=7&rest_route=/ p[]=7 p= p";
    let long = [
        format!("/?{}p=7", "x=1&".repeat(100)),
        format!("/u/{}", "%D1%8F".repeat(40)),
        format!("/?p=7&{}", "x".repeat(9_000)),
    ];
    let targets =
        (numbers.split(' ').flat_map(|number| [format!("/products/{number}/"), format!("/?p={number}")]))
            .chain(paths.split(' ').chain(names.split(' ')).map(String::from))
            .chain(queries.split(' ').map(|query| format!("/?{query}")))
            .chain(["/shop?route=category&item=7", "/shop?route=product&item=7&route=cart"].map(String::from))
            .chain(long);
    for target in targets {
        assert_eq!(get_candidate_keys(&target), [""; 0], "{target}");
    }
}

#[test]
fn pattern_makes_a_numeric_path_segment_a_text_key() {
    let guards = compile(&SITE, Settings::default()).unwrap();
    let kind = KeyKind::Text { max_chars: 13, fold_case: false };
    let rule = ColumnRule { pattern: serde_json::from_str(r#""[0-9]+""#).unwrap(), ..kind.into() };
    let keys = guards.admit(&guards.find("GET", "/u/0123").unwrap(), || Ok(()), Some(&KeyRule(vec![rule])));
    assert_eq!(keys.unwrap().unwrap()[0].to_string(), "0123");
}

#[test]
fn only_reads_are_guarded() {
    let guards = compile(&SITE, Settings::default()).unwrap();
    let guarded = ["GET", "HEAD", "POST", "PUT", "OPTIONS", "get", ""]
        .map(|method| guards.find(method, "/?p=7").is_some());
    assert_eq!(guarded, [true, true, false, false, false, false, false]);
}

#[test]
fn settings_refuse_malformed_keys_reserve_words_and_charge() {
    let strict = Settings {
        refuse_malformed: true,
        reserved: vec!["Latest".into(), "team".into()],
        ..Settings::default()
    };
    let guards = compile(&SITE, strict).unwrap();
    let too_long = format!("/r/a/{}", "b".repeat(201));
    for (target, cause) in
        [("/products/007/", "whole number"), ("/?p=me", "whole number"), (&too_long, "part 2")]
    {
        assert!(admit(&guards, "GET", target).unwrap().unwrap_err().detail.contains(cause), "{target}");
    }
    for target in [
        "/products/latest/",
        "/u/Team",
        "/?p=7&team=1",
        "/?p=x&p=7",
        "/products/x/../7/",
        "/?p=0",
        "/u/ada.json",
    ] {
        assert_eq!(admit(&guards, "GET", target), Some(Ok(Vec::new())), "{target}");
    }
    let limited = compile(&SITE, Settings { rate_limit: true, ..Settings::default() }).unwrap();
    assert_eq!(admit(&limited, "GET", "/?p=007"), Some(Err(Problem::unavailable("charged"))));
    assert_eq!(admit(&limited, "GET", "/about"), None);
}

#[test]
fn invalid_template_error_states_the_cause() {
    for (templates, cause) in [
        (&["products/{id}"][..], "must start with `/`"),
        (&["/products/{idd}"], "no `{id}`"),
        (&["/products/{*id}"], "no `{id}`"),
        (&["/{id}/{id}"], "`{id}` twice"),
        (&["/{id}-{slug}"], "one placeholder"),
        (&["/{id"], "one placeholder"),
        (&["/{*rest}/{id}"], "must end the path"),
        (&["/a//{id}"], "always forwarded"),
        (&["/?p=x{id}"], "whole value"),
        (&["/?p={id}&p=1"], "`p` twice"),
        (&["/?{id}"], "not a valid parameter name"),
        (&["/a/{id}", "/a/{id}"], "conflicts with `/a/{id}`"),
        (&["/a/{id}/{x}", "/a/{x}/{id}"], "conflicts with `/a/{id}/{x}`"),
        (&["/?p={id}", "/?p={id}&lang=en"], "conflicts with `/?p={id}`"),
        (&["/a/{id}/{x}", "/a/{id}/{*rest}"], "conflicts with `/a/{id}/"),
        (&[&format!("/{{id}}{}", "/{x}".repeat(30))], "at most 20"),
    ] {
        let guards: Vec<_> = templates.iter().map(|template| (*template, "id")).collect();
        let error = compile(&guards, Settings::default()).unwrap_err();
        assert!(error.contains(cause), "{templates:?}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: crate::build_seeded_config().cases.max(3_000), ..crate::build_seeded_config() })]

    /// For any suffix, the URL yields either no candidate key or only id 7.
    #[test]
    fn no_suffix_turns_one_key_into_another(suffix in r"([/.;?&=#\[\]+78pé]|%[0-9a-fA-F]{0,2}|id=){0,8}") {
        for start in ["/products/7/", "/?p=7&"] {
            let found = get_candidate_keys(&format!("{start}{suffix}"));
            prop_assert!(found.is_empty() || found == ["7"], "{found:?}");
        }
    }

    #[test]
    fn any_templates_compile_or_are_refused(templates in prop::collection::vec(r"/([/a.?&=*{}é]|\{id\}|\{x\}|\{\*r\}){0,7}", 1..4)) {
        let templates: Vec<_> = templates.iter().map(|template| (template.as_str(), "id")).collect();
        if let Ok(guards) = compile(&templates, Settings::default()) {
            for (template, _) in templates {
                let target = template.replace("{id}", "7").replace("{x}", "7").replace("{*r}", "7");
                let found = admit(&guards, "GET", &target).transpose().unwrap().unwrap_or_default();
                prop_assert!(found.iter().all(|key| key.contains('7')), "{target}: {found:?}");
            }
        }
    }
}
