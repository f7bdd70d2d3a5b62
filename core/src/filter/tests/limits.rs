//! The largest filters and events that are allowed, and the smallest that are not.

use std::thread;

use millrace_event::Attribute;
use millrace_wal::Value::Text;

use super::{EVENT, compile, error_of, evaluate, matches};
use crate::filter::{DEPTH_MAX, EvalError, SOURCE_BYTES_MAX};

/// A quarter of what a thread gets by default.
fn on_a_small_stack(test: fn()) {
    thread::Builder::new().stack_size(512 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn the_source_length_is_limited() {
    let sql = format!("TRUE{}", " ".repeat(SOURCE_BYTES_MAX - 4));
    assert!(matches(&sql, EVENT));
    assert_eq!(error_of(&(sql + " ")), "filter may have 65536 bytes, and has 65537");
}

#[test]
fn a_list_of_1000_subjects_compiles_in_every_form() {
    for (open, each, separator, close) in [
        ("subject IN (", "'#'", ", ", ")"),
        ("", "subject = '#'", " OR ", ""),
        (r#"{"any":["#, r##"{"exact":{"subject":"#"}}"##, ",", "]}"),
    ] {
        let list = (0..1000).map(|number| each.replace('#', &format!("equities.XNAS.{number}")));
        let source = [open, &list.collect::<Vec<_>>().join(separator), close].concat();
        assert!(matches(&source, &[("subject", Text("equities.XNAS.999"))]), "{each}");
        assert!(!matches(&source, &[("subject", Text("equities.XNAS.1000"))]), "{each}");
        assert_eq!(compile(&source).index_keys().unwrap().len(), 1000);
    }
}

#[test]
fn chains_of_any_length_need_no_stack() {
    on_a_small_stack(|| {
        for (start, link, end) in [
            ("5g", " AND 5g", ""),
            ("5g", " AND (5g OR 5g)", ""),
            ("0", "+1*1", " > 0"),
            ("5g", "=5g", ""),
            ("5g", " LIKE 't%' IN (TRUE)", ""),
            ("", "NOT NOT ", "5g"),
            ("", "--", "qty = 7"),
        ] {
            let links = link.repeat((SOURCE_BYTES_MAX * 2 / 3) / link.len());
            let source = [start, &links, end].concat();
            assert!(matches(&source, EVENT), "{link}");
            assert_eq!(compile(&source).index_keys(), None);
        }
    });
}

#[test]
fn the_nesting_depth_is_limited() {
    on_a_small_stack(|| {
        for (open, middle, close, levels) in [
            ("(", "5g", ")", DEPTH_MAX),
            ("5g AND 1 = 0 + 1 * BOOL(", "5g", ")", DEPTH_MAX),
            ("5g IN (", "5g", ")", DEPTH_MAX),
            (r#"{"all":[{"sql":"5g"},"#, r#"{"sql":"(5g)"}"#, "]}", DEPTH_MAX - 2),
            (r#"{"any":["#, r#"{"exact":{"qty":"7"}}"#, "]}", DEPTH_MAX - 1),
        ] {
            let nest = |levels| [&open.repeat(levels), middle, &close.repeat(levels)].concat();
            assert!(matches(&nest(levels), EVENT), "{open}");
            assert!(error_of(&nest(levels + 1)).contains("at most 32 levels of nesting"), "{open}");
        }
    });
}

#[test]
fn work_on_the_longest_attribute_is_bounded() {
    let zeros = "0".repeat(Attribute::VALUE_BYTES_MAX);
    let many = |test: &str| vec![test; 300].join(" AND ");
    let costly_like = format!("a LIKE '%{}1%'", "0_".repeat(100));
    for (source, expected) in [
        (format!("a LIKE '{}'", "%0".repeat(10_000)), Ok(true)),
        (format!("a LIKE '{}%1%'", "%0".repeat(10_000)), Ok(false)),
        (format!("a LIKE '%{}1%'", "0".repeat(10_000)), Ok(false)),
        ("a LIKE '%0_1%'".to_owned(), Ok(false)),
        (many("a != 'x' AND a LIKE '0%0' AND a NOT IN ('x')"), Ok(true)),
        ("LENGTH(CONCAT(a, a, a, a)) > 0".to_owned(), Ok(true)),
        ("LENGTH(CONCAT(a, a, a, a, a)) > 0".to_owned(), Err(EvalError::Limit)),
        (format!("CONCAT_WS(a{}) = ''", ",1".repeat(30_000)), Err(EvalError::Limit)),
        (format!("a{} > 0", "+a".repeat(30_000)), Err(EvalError::Limit)),
        (many("LENGTH(RIGHT(a, 1)) = 1"), Err(EvalError::Limit)),
        (many("a IN (0)"), Err(EvalError::Limit)),
        (format!("1e199{} > 0", "*1.0".repeat(10_000)), Err(EvalError::Limit)),
        // Every byte of the text is a place where the search has to stop and compare.
        (vec!["a LIKE '%00 %'"; 20].join(" OR "), Err(EvalError::Limit)),
        (many("a = a"), Err(EvalError::Limit)),
        (many("a = 0"), Err(EvalError::Limit)),
        (many("UPPER(a) != ''"), Err(EvalError::Limit)),
        (many("a NOT LIKE '%1%'"), Err(EvalError::Limit)),
        (format!(r#"{{"not":{{"sql":"{costly_like}"}}}}"#), Err(EvalError::Limit)),
        (costly_like, Err(EvalError::Limit)),
    ] {
        assert_eq!(evaluate(&source, &[("a", Text(&zeros))]), expected, "{source:.60}");
    }
}

#[test]
fn ordinary_searches_of_a_long_attribute_are_within_the_limit() {
    for filler in ["x", "word ", "Some words. ", "word1 word2, "] {
        let note = filler.repeat(60_000 / filler.len()) + "word19.";
        for searched in ["note", "LOWER(note)", "TRIM(note)", "SUBSTRING(note, 2)"] {
            let tests: Vec<_> = (0..20).map(|n| format!("{searched} LIKE '%word{n}.%'")).collect();
            let result = evaluate(&tests.join(" OR "), &[("note", Text(&note))]);
            assert_eq!(result, Ok(true), "{searched} of {filler}");
        }
    }
}

#[test]
fn memory_grows_with_a_list_but_the_work_of_a_match_hardly_does() {
    let measure = |values: usize| {
        let list = Vec::from_iter((0..values).map(|n| format!("'s{n}'"))).join(",");
        let filter = crate::Filter::parse(&format!("subject IN ({list})")).unwrap();
        let stats = crate::Stats::default();
        assert!(filter.matches(|_| Some(millrace_wal::Value::Text("s1")), &stats));
        (filter.memory_bytes(), stats.work.get())
    };
    let ((few_bytes, few_work), (many_bytes, many_work)) = (measure(2), measure(8000));
    assert!(few_bytes < 2000 && (300_000..1_000_000).contains(&many_bytes), "{many_bytes}");
    assert!(many_work < 3 * few_work, "{few_work} and {many_work}");
}
