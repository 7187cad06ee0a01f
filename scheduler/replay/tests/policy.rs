//! The scheduling policy, on virtual time. Times are in seconds.

mod common;

use fairq_replay::Arrival;
use serde_json::{Value, json};

use self::common::{HOUR, URGENT, job, preemptions, stage, starts};

fn limited(mut fields: Value, limit: Option<u64>) -> Value {
    if let Some(limit) = limit {
        fields["time_limit"] = json!(limit);
    }
    fields
}

#[test]
fn a_whole_host_job_and_a_gang_start_amid_an_endless_stream_of_small_jobs() {
    for large in [json!({"user": "big", "cpus": 4}), json!({"user": "big", "cpus": 4, "nodes": 2})] {
        // No limits, and run times that mislead every forecast.
        let mut jobs: Vec<_> =
            (0..3000).map(|n| job(n, [7, 31, 13, 59, 3][n as usize % 5], json!({"user": "small"}))).collect();
        jobs.push(job(500, 10, large));
        let start = *starts(&stage("", &[(4, 0), (4, 0)]).play(&jobs)).last().unwrap();
        // What ran at its arrival, the gap that was guessed from that, and one job that passed.
        assert!(start <= 500 + 3 * 59, "it started at {start}");
    }
}

/// One-card jobs that would keep 20 cards busy for a day, with this time limit.
fn stream(user: &str, limit: Option<u64>) -> Vec<Arrival> {
    let mut random = fastrand::Rng::with_seed(1);
    let fields = json!({"user": user, "gpus": 1});
    (0..2000).map(|n| job(n * 40, random.u64(120..1500), limited(fields.clone(), limit))).collect()
}

#[test]
fn generous_limits_do_not_let_small_jobs_pass_for_long() {
    for limit in [HOUR / 2, 24 * HOUR] {
        let mut jobs = vec![job(3 * HOUR, HOUR, json!({"user": "big", "gpus": 4, "nodes": 3}))];
        jobs.extend(stream("small", Some(limit)));
        let wait = starts(&stage("", &[(32, 4); 4]).play(&jobs))[0] - 3 * HOUR;
        assert!(wait < 3 * HOUR / 2, "with a limit of {limit} s, it waited {wait} s");
    }
}

#[test]
fn a_gang_is_not_passed_for_long_by_its_own_users_later_jobs() {
    for limit in [None, Some(HOUR / 2), Some(24 * HOUR)] {
        for other_cards in [None, Some(1), Some(2)] {
            let mut jobs = vec![job(HOUR, HOUR, json!({"user": "ann", "gpus": 4, "nodes": 3}))];
            jobs.extend(stream("ann", limit));
            // Bob uses less than Ann's small jobs would, so he comes first for as long as those start.
            if let Some(gpus) = other_cards {
                let fields = limited(json!({"user": "bob", "gpus": gpus}), limit);
                jobs.extend((0..250).map(|n| job(n * 320, 600 + n * 37 % 1200, fields.clone())));
            }
            let wait = starts(&stage("", &[(32, 4); 4]).play(&jobs))[0] - HOUR;
            assert!(wait < 4 * HOUR, "with {limit:?} and {other_cards:?}, it waited {wait} s");
        }
    }
}

#[test]
fn a_job_passes_if_it_ends_before_the_limits_of_the_work_in_the_way() {
    let jobs = [
        job(0, 10, json!({"user": "a", "time_limit": 1000})),
        // Its forecast is 10 s.
        job(20, 900, json!({"user": "a", "time_limit": 1000})),
        job(21, 50, json!({"user": "b", "cpus": 2})),
        job(22, 500, json!({"user": "c", "time_limit": 500})),
    ];
    assert_eq!(starts(&stage("", &[(2, 0)]).play(&jobs)), [0, 20, 920, 22]);
}

#[test]
fn brief_work_goes_before_an_old_job_but_not_for_ever() {
    let config = "half_life = '100d'\n[users.heavy]\nweight = 0.001";
    let long = |hours| json!({"user": "heavy", "cpus": 2, "time_limit": hours * HOUR});
    let mut jobs = vec![job(0, 80 * HOUR, long(80)), job(1, 10 * HOUR, long(10))];
    jobs.extend((0..100).map(|_| job(79 * HOUR, HOUR, json!({"user": "light", "time_limit": HOUR}))));
    let starts = starts(&stage(config, &[(2, 0)]).play(&jobs));
    assert_eq!(starts[2], 80 * HOUR);
    assert!((81 * HOUR..=88 * HOUR).contains(&starts[1]), "it started at {}", starts[1]);
}

#[test]
fn only_work_that_ends_in_time_passes_the_first_blocked_job() {
    let jobs = [
        job(0, 100, json!({"user": "a", "gpus": 1, "time_limit": 100})),
        job(1, 50, json!({"user": "b", "gpus": 2})),
        job(2, 500, json!({"user": "c", "gpus": 1, "time_limit": 500})),
        job(3, 500, json!({"user": "d", "gpus": 1})),
        job(4, 60, json!({"user": "e", "gpus": 1, "time_limit": 60})),
    ];
    assert_eq!(starts(&stage("", &[(8, 2)]).play(&jobs)), [0, 100, 150, 150, 4]);
}

#[test]
fn a_learned_run_time_lets_work_without_a_limit_pass() {
    let quick = |at| job(at, 10, json!({"user": "c", "gpus": 1}));
    let jobs = [
        quick(0),
        job(20, 100, json!({"user": "a", "gpus": 1, "time_limit": 100})),
        job(21, 50, json!({"user": "b", "gpus": 2})),
        quick(30),
    ];
    assert_eq!(starts(&stage("", &[(8, 2)]).play(&jobs)), [0, 20, 120, 30]);
}

#[test]
fn idle_cores_are_used_while_the_first_job_waits_for_cards_or_fits_nowhere() {
    let jobs = [
        job(0, 100, json!({"user": "a", "gpus": 1})),
        job(1, 10, json!({"user": "b", "gpus": 9})),
        job(2, 10, json!({"user": "c", "gpus": 2, "cpus": 4})),
        job(3, 900, json!({"user": "d", "cpus": 4})),
        job(4, 900, json!({"user": "e", "cpus": 1})),
    ];
    let visits = stage("", &[(8, 2)]).play(&jobs);
    let starts: Vec<_> = visits.iter().map(|visit| visit.started_at.map(|ms| ms / 1000)).collect();
    // The last would take a core that the earmark needs.
    assert_eq!(starts, [Some(0), None, Some(100), Some(3), Some(110)]);
}

#[test]
fn an_earmark_takes_only_the_worker_that_is_free_soonest() {
    let jobs = [
        job(0, 900, json!({"user": "a", "gpus": 1, "hosts": "w0", "time_limit": 900})),
        job(0, 100, json!({"user": "a", "gpus": 1, "hosts": "w1", "time_limit": 100})),
        job(1, 10, json!({"user": "b", "gpus": 2})),
        job(2, 5000, json!({"user": "c", "gpus": 1})),
        job(3, 5000, json!({"user": "c", "gpus": 1})),
    ];
    assert_eq!(starts(&stage("", &[(8, 2), (8, 2)]).play(&jobs)), [0, 0, 100, 2, 110]);
}

#[test]
fn a_long_wait_outweighs_past_usage_but_an_old_backlog_shuts_nobody_out() {
    let config = "half_life = '100d'\n[users.heavy]\nweight = 0.001";
    let mut jobs =
        vec![job(0, HOUR, json!({"user": "heavy", "cpus": 2})), job(1, HOUR, json!({"user": "heavy", "cpus": 2}))];
    jobs.push(job(0, HOUR, json!({"user": "light", "array": "0-399"})));
    // It needs the whole cluster, so it is old after one day.
    assert_eq!(starts(&stage(config, &[(2, 0)]).play(&jobs))[1], 25 * HOUR);

    let mut jobs: Vec<_> = (0..400).map(|_| job(0, HOUR, json!({"user": "sweep"}))).collect();
    jobs.push(job(100 * HOUR + 1, HOUR, json!({"user": "newcomer"})));
    assert_eq!(starts(&stage("", &[(2, 0)]).play(&jobs))[400], 101 * HOUR);
}

#[test]
fn work_without_limits_passes_a_job_that_has_waited_long_if_its_kind_has_always_been_short() {
    let jobs = [
        job(0, HOUR, json!({"user": "quick"})),
        job(0, 30 * HOUR, json!({"user": "uneven"})),
        job(30 * HOUR, HOUR, json!({"user": "uneven"})),
        job(0, 90 * HOUR, json!({"user": "long", "time_limit": 90 * HOUR})),
        job(31 * HOUR, HOUR, json!({"user": "wide", "cpus": 3})),
        job(80 * HOUR, HOUR, json!({"user": "quick"})),
        job(80 * HOUR, HOUR, json!({"user": "uneven"})),
    ];
    assert_eq!(starts(&stage("", &[(3, 0)]).play(&jobs))[4..], [90 * HOUR, 80 * HOUR, 91 * HOUR]);
}

#[test]
fn users_who_always_wait_get_gpu_time_by_their_weights() {
    let config = "[users.a]\nweight = 1\n[users.b]\nweight = 2\n[users.c]\nweight = 4";
    // Each user's cards for a job, and its length in minutes.
    let mixes = [
        [(1, 20), (2, 180), (4, 45)],
        [(8, 240), (1, 10), (2, 90)],
        [(1, 15), (4, 300), (8, 60)],
        [(1, 600), (2, 60), (4, 10)],
        [(1, 120), (3, 60), (8, 30)],
    ];
    // Limits widen the gaps that small jobs may fill, so one mix is also run with them.
    for (kinds, has_limits) in mixes.map(|kinds| (kinds, false)).into_iter().chain([(mixes[2], true)]) {
        let (mut random, mut jobs, mut sizes) = (fastrand::Rng::with_seed(1), Vec::new(), Vec::new());
        let end = 14 * 24 * HOUR;
        for (user, (gpus, minutes)) in kinds.into_iter().enumerate() {
            for _ in 0..end * 16 * [2, 3, 5][user] / 7 / (gpus * minutes * 60) {
                let fields = json!({"user": (["a", "b", "c"][user]), "gpus": gpus});
                jobs.push(job(0, random.u64(30..90) * minutes, limited(fields, has_limits.then_some(minutes * 180))));
                sizes.push((user, gpus));
            }
        }
        let mut held = [0.0; 3];
        for (visit, (user, gpus)) in stage(config, &[(32, 8), (32, 8)]).play(&jobs).iter().zip(sizes) {
            held[user] +=
                (gpus * (visit.ended_at.unwrap().min(end * 1000) - visit.started_at.unwrap().min(end * 1000))) as f64;
        }
        let percents = held.map(|own| 100.0 * own / held.iter().sum::<f64>());
        let busy = 100.0 * held.iter().sum::<f64>() / (16 * end * 1000) as f64;
        println!("{kinds:?}: {percents:.2?}% of the GPU time, with the cards {busy:.0}% busy");
        assert!(busy > 85.0, "{kinds:?}: the cards were {busy}% busy");
        for (percent, weight) in percents.into_iter().zip([1.0, 2.0, 4.0]) {
            assert!((percent / (100.0 * weight / 7.0) - 1.0).abs() < 0.03, "{kinds:?}: {percents:?}");
        }
    }
}

#[test]
fn work_without_cards_keeps_off_the_cores_that_cards_need() {
    let mut stage = stage("", &[(8, 1), (16, 1)]);
    let mut offer = |fields| stage.offer(job(0, 0, fields).spec).unwrap();
    assert!(!offer(json!({"gpus": 1, "cpus": 8, "hosts": "elsewhere"})));
    assert!(offer(json!({"cpus": 4})) && offer(json!({"cpus": 4})));
    assert!(offer(json!({"gpus": 1, "cpus": 8})) && offer(json!({"gpus": 1, "cpus": 8})));
}

#[test]
fn a_share_goes_where_it_leaves_room_for_the_usual_requests() {
    let mut stage = stage("", &[(8, 2)]);
    let mut offer = |gib: u64, hosts| {
        stage.offer(job(0, 0, json!({"gpu_memory": format!("{gib}GiB"), "hosts": hosts})).spec).unwrap()
    };
    assert!(offer(6, "w0") && offer(5, "w0"));
    (0..20).for_each(|_| assert!(!offer(4, "elsewhere")));
    // The tightest card has 4 GiB left, which the usual request needs whole.
    assert!(offer(1, "w0") && offer(4, "w0") && offer(4, "w0"));
}

#[test]
fn preemption_stops_the_least_work_after_the_minimum_run_time_and_uses_no_retry() {
    let jobs = [
        job(0, 5000, json!({"gpus": 2, "hosts": "w0"})),
        job(900, 5000, json!({"gpus": 1, "hosts": "w1"})),
        job(980, 5000, json!({"gpus": 1, "hosts": "w1"})),
        job(1000, 100, json!({"gpus": 1, "queue": "urgent"})),
        job(2000, 100, json!({"gpus": 1, "queue": "urgent"})),
    ];
    let visits = stage(URGENT, &[(8, 2), (8, 2)]).play(&jobs);
    // At 1000 the third has done the least, but has not run its minute.
    assert_eq!(preemptions(&visits), [0, 2, 0, 0, 0]);
    assert_eq!(starts(&visits)[3..], [1000, 2000]);
    assert_eq!(visits[1].ended_at, Some(7_100_000));
}

#[test]
fn preemption_waits_for_its_time_and_spares_what_would_not_help_or_must_not_rerun() {
    let jobs = [
        job(0, 500, json!({"gpus": 1, "max_lost": 0})),
        job(0, 500, json!({"gpus": 1})),
        job(0, 500, json!({})),
        job(10, 100, json!({"gpus": 1, "queue": "urgent"})),
        job(200, 100, json!({"gpus": 2, "queue": "urgent"})),
    ];
    let visits = stage(URGENT, &[(8, 2)]).play(&jobs);
    assert_eq!(starts(&visits)[3..], [60, 500]);
    assert_eq!(preemptions(&visits), [0, 2, 0, 0, 0]);
}

#[test]
fn a_gang_is_preempted_and_requeued_as_one() {
    let jobs = [job(0, 500, json!({"gpus": 1, "nodes": 2})), job(100, 50, json!({"gpus": 1, "queue": "urgent"}))];
    let visits = stage(URGENT, &[(8, 1), (8, 1)]).play(&jobs);
    assert_eq!((preemptions(&visits), starts(&visits), visits[0].ended_at), (vec![2, 0], vec![0, 100], Some(650_000)));
}

#[test]
fn a_large_fleet_is_filled_to_its_last_worker_and_keeps_whole_hosts_free() {
    let mut jobs = Vec::from_iter((0..200).map(|_| job(0, 100, json!({"gpus": 1}))));
    jobs.push(job(1, 10, json!({"gpus": 2, "hosts": "w1599"})));
    let visits = stage("", &[(2, 2); 1600]).play(&jobs);
    let used = std::collections::BTreeSet::from_iter(visits.iter().flat_map(|visit| &visit.workers));
    assert_eq!((used.len(), starts(&visits)[200]), (101, 1));
}
