//! `fairq usage` and `fairq users`.

use redis::Commands;

use crate::harness::*;
use crate::queues::row;
use crate::scheduling::{all_end, column, without_workers};

#[test]
fn usage_adds_up_by_user_group_and_day_in_every_format() {
    let (cluster, _) = without_workers("[user_groups.vision]\nmembers = ['ana', 'bo']");
    // 2020-01-01 and the day after, as the ledger stores them.
    for (day, user, hours) in [(18262, "ana", 2), (18262, "=1+1", 1), (18263, "ana", 3), (18263, "bo", 5)] {
        let totals = json!({"gpu_seconds": hours * 3600, "cpu_seconds": hours * 7200, "jobs": 1}).to_string();
        let () = cluster.redis().hset(format!("{}:usage:{day}", cluster.namespace), user, totals).unwrap();
        let () = cluster.redis().zadd(format!("{}:usage", cluster.namespace), day, day).unwrap();
    }
    let usage = |flags: &str| cluster.cli(&["usage"]).args(flags.split(' ')).run();
    assert_eq!(
        usage("--to 2020-01-01 --csv").success(),
        "user,gpu_hours,core_hours,jobs,gpu_hours_measured,gpu_hours_used\n\
         '=1+1,1.000000,2.000000,1,0.000000,0.000000\nana,2.000000,4.000000,1,0.000000,0.000000\n"
    );
    assert_eq!(row(&usage("--by group").success(), "vision"), "vision 10 20 3");
    assert_eq!(row(&usage("--from 2020-01-02 --to 2020-01-02").success(), "ana"), "ana 3 6 1");
    assert!(usage("--from 1/2/2020").failure().contains("is not a date"));
    assert!(usage("--from 2020-01-02 --to 2020-01-01").failure().contains("before from"));

    cluster.worker("w1").args(["--fake-gpus", "2x24GiB"]).start();
    let began = std::time::Instant::now();
    let id = cluster.submit(json!({"command": "sleep 0.5", "user": "bo", "gpus": 2, "cpus": 3}));
    all_end(&cluster, &[id], "succeeded");
    let rows = usage("--json --from 2020-01-03").json()["usage"].take();
    assert_eq!((column(rows.as_array().unwrap(), "name"), &rows[0]["jobs"]), (json!(["bo"]), &json!(1)));
    let [card, core] = ["gpu_hours", "core_hours"].map(|field| rows[0][field].as_f64().unwrap() * 3600.0);
    assert!(card >= 0.99 && card <= 2.0 * began.elapsed().as_secs_f64() && (core / card - 1.5).abs() < 1e-6, "{rows}");
    let users = cluster.run(&["users"]).success();
    assert!(row(&users, "ana").ends_with(" 1") && row(&users, "bo").ends_with(" 2"), "{users}");
}
