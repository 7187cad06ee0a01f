use fairq_common::config::{Config, Policy};

use crate::as_saved;

const CLEAN: &str = r#"# Our cluster.
name = "Zażółć lab"
half_life = "12h"
worker_timeout = 45
event_log_size = "1GiB"
require_identity = true
admins = ["root"]

[vars]
THREADS = 4
BANNER = """
two
lines"""

[users."ann.lee"]
weight = 2.5
max_gpus = 8

[user_groups.vision]
members = ["ann.lee", "bob"]

[host_groups]
big = ["gpu-*"]

[resources]
licence = 3

[queues.urgent]
policy = "priority"
rank = -2
max_time = "1h 30m"
defaults = { cpus = 0.5, memory = "1500MB", retries = 2, env = { MODE = "fast" } }
"#;

fn clean() -> Config {
    Config::parse(CLEAN.as_bytes()).unwrap()
}

#[test]
fn a_file_says_what_was_written() {
    let config = clean();
    let (ann, urgent) = (config.settings_of("ann.lee"), &config.queues["urgent"]);
    assert_eq!((config.half_life.0, config.worker_timeout.0, config.event_log_size.0), (43_200_000, 45_000, 1 << 30));
    assert_eq!((ann.weight, ann.max_gpus), (2.5, Some(8)));
    assert_eq!((urgent.policy, urgent.rank.0, urgent.max_time.unwrap().0), (Policy::Priority, -2, 5_400_000));
    assert_eq!((&*config.vars["THREADS"].0, &*config.vars["BANNER"].0), ("4", "two\nlines"));
    assert!(config.queues.contains_key("default"));
}

#[test]
fn a_user_has_what_everyone_has_unless_their_own_table_differs() {
    let text = r#"
        max_pending = 5
        users."*" = { weight = 2, max_gpus = 2, gpu_hours = " 200 / Week" }
        users.ana = { max_gpus = "None", max_pending = 9 }
        users.bo = { weight = 1, gpu_hours = "none" }"#;
    let config = Config::parse(text.as_bytes()).unwrap();
    let of = |user| {
        let it = config.settings_of(user);
        (it.weight, it.max_gpus, it.gpu_hours.map(|budget| budget.hours), it.max_pending)
    };
    assert_eq!(of("stranger"), (2.0, Some(2), Some(200.0), Some(5)));
    assert_eq!(of("ana"), (2.0, None, Some(200.0), Some(9)));
    assert_eq!(of("bo"), (1.0, Some(2), None, Some(5)));
    assert_eq!(Config::parse(config.to_toml().as_bytes()).unwrap(), config);
    for bad in ["200", "'200/year'", "'-1/day'", "'nan/day'"] {
        let message = Config::parse(format!("[users.ana]\ngpu_hours = {bad}").as_bytes()).unwrap_err().message;
        assert!(message.starts_with("line 2: users.ana.gpu_hours: ") && message.contains("200/week"), "{message}");
    }
}

#[test]
fn boms_windows_line_ends_and_utf_16_read_like_a_clean_file() {
    for bytes in as_saved(CLEAN) {
        assert_eq!(Config::parse(&bytes).unwrap(), clean());
    }
}

#[test]
fn quoted_numbers_and_other_letter_case_read_like_a_clean_file() {
    for (plain, other) in [
        ("= 45", "= \"45\""),
        ("= 45", "= '45 S'"),
        ("= 2.5", "= \"2.5\""),
        ("= 8", "= \" 8 \""),
        ("= 8", "= 8.0"),
        ("= -2", "= '-2'"),
        ("= 0.5", "= \"0.5\""),
        ("= true", "= \"True\""),
        ("12h", "12H"),
        ("1GiB", "1 gib"),
        ("1500MB", "1.5gb"),
        ("1h 30m", "1:30:00"),
        ("[\"root\"]", "\"root\""),
    ] {
        assert!(CLEAN.contains(plain));
        assert_eq!(Config::parse(CLEAN.replace(plain, other).as_bytes()).unwrap(), clean(), "{other}");
    }
}

#[test]
fn errors_name_the_line_the_field_and_the_cause() {
    for (good, bad, field, cause) in [
        ("\"12h\"", "0", "half_life", "more than zero"),
        ("\"12h\"", "\"-1h\"", "half_life", "negative"),
        ("= 45", "= 0.5", "worker_timeout", "at least 1s"),
        ("\"1GiB\"", "16", "event_log_size", "no unit"),
        ("2.5", "-1", "users.ann.lee.weight", "not a number from"),
        ("2.5", "0", "users.ann.lee.weight", "not a number from"),
        ("2.5", "nan", "users.ann.lee.weight", "not a number from"),
        ("max_gpus", "max_gpu", "users.ann.lee.max_gpu", "unknown field"),
        ("= 3", "= 1.5", "resources.licence", "whole number"),
        ("\"priority\"", "\"fifo\"", "queues.urgent.policy", "fair"),
        ("retries = 2", "retries = 101", "queues.urgent.defaults.retries", "limit of 100"),
        ("retries = 2", "time_limit = '2h'", "queues.urgent.defaults.time_limit", "max_time"),
    ] {
        let line = CLEAN.lines().position(|line| line.contains(good)).unwrap() + 1;
        for bytes in as_saved(&CLEAN.replace(good, bad)) {
            let refusal = Config::parse(&bytes).unwrap_err();
            assert_eq!(refusal.field.as_deref(), Some(field));
            let message = refusal.message;
            assert!(message.starts_with(&format!("line {line}: {field}: ")) && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn broken_syntax_names_its_line() {
    for bytes in as_saved(&CLEAN.replace("\"12h\"", "“12h”")) {
        let message = Config::parse(&bytes).unwrap_err().message;
        assert!(message.starts_with("line 3: "), "{message}");
    }
}

#[test]
fn what_is_shown_and_what_is_stored_read_back() {
    for config in [clean(), Config::default()] {
        assert_eq!(Config::parse(config.to_toml().as_bytes()).unwrap(), config);
        assert_eq!(serde_json::from_value::<Config>(serde_json::to_value(&config).unwrap()).unwrap(), config);
    }
}
