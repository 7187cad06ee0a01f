//! Budgets, reservations, timed drains, racks and expected starts, on virtual time. Times are in seconds.

mod common;

use fairq_common::api::op;
use fairq_common::time::When;
use fairq_replay::{Misses, Stage, Visit};
use serde_json::json;

use self::common::{HOUR, URGENT, job, preemptions, stage, starts};

const DAY: u64 = 24 * HOUR;

fn wish(name: &str, gpus: u32, from: u64, until: u64) -> op::AddReservation {
    let (from, until) = (Some(When::At(from * 1000)), Some(When::At(until * 1000)));
    op::AddReservation {
        name: name.into(),
        users: vec!["ana".into()],
        gpus: Some(gpus),
        from,
        until,
        ..Default::default()
    }
}

fn drain(worker: &str, at: u64) -> op::Drain {
    op::Drain { worker: Some(worker.into()), at: Some(When::At(at * 1000)), ..Default::default() }
}

fn planned(mut stage: Stage, wishes: &[op::AddReservation]) -> Stage {
    wishes.iter().for_each(|wish| stage.plan(wish).unwrap());
    stage
}

fn workers(visit: &Visit) -> String {
    let mut workers = visit.workers.clone();
    workers.sort();
    workers.join(" ")
}

#[test]
fn everyone_has_the_cap_of_every_user_unless_theirs_differs() {
    let config = "[users.'*']\nmax_gpus = 1\n[users.lead]\nmax_gpus = 'none'\n[users.heavy]\nweight = 2";
    let jobs =
        ["new", "new", "lead", "lead", "heavy", "heavy"].map(|user| job(0, 100, json!({"user": user, "gpus": 1})));
    assert_eq!(starts(&stage(config, &[(8, 8)]).play(&jobs)), [0, 100, 0, 0, 0, 100]);
}

#[test]
fn a_spent_budget_lets_running_tasks_finish_and_holds_new_ones_with_cards_until_its_next_period() {
    // 1970 began on a Thursday.
    for (period, returns) in [("day", DAY), ("week", 4 * DAY), ("month", 31 * DAY)] {
        let jobs = [
            job(0, 3 * HOUR, json!({"user": "ana", "gpus": 1})),
            job(2 * HOUR - 1, 1, json!({"user": "ana", "gpus": 1})),
            job(2 * HOUR + 1, 1, json!({"user": "ana", "gpu_memory": "1GiB"})),
            job(2 * HOUR + 1, 1, json!({"user": "ana"})),
            job(2 * HOUR + 1, 1, json!({"user": "bo", "gpus": 1})),
        ];
        let visits = stage(&format!("[users.'*']\ngpu_hours = '2/{period}'"), &[(8, 4)]).play(&jobs);
        assert_eq!(starts(&visits), [0, 2 * HOUR - 1, returns, 2 * HOUR + 1, 2 * HOUR + 1], "{period}");
        assert_eq!(visits[0].ended_at, Some(3 * HOUR * 1000));
    }
}

#[test]
fn a_group_shares_its_budget_and_a_share_of_a_card_counts_by_its_memory() {
    let jobs = [
        job(0, 3 * HOUR, json!({"user": "ana", "gpu_memory": "2.5GiB"})),
        job(3 * HOUR, HOUR, json!({"user": "bo", "gpu_memory": "5GiB"})),
        job(3 * HOUR + 1790, 1, json!({"user": "ana", "gpus": 1})),
        job(3 * HOUR + 1810, 1, json!({"user": "ana", "gpus": 1})),
    ];
    let visits = stage("[user_groups.lab]\nmembers = ['ana', 'bo']\ngpu_hours = '1/day'", &[(8, 4)]).play(&jobs);
    assert_eq!(starts(&visits), [0, 3 * HOUR, 3 * HOUR + 1790, DAY]);
}

#[test]
fn before_a_reservation_only_what_ends_in_time_takes_its_room_and_during_it_only_its_own_jobs() {
    let card = |user, more: serde_json::Value| {
        let mut fields = json!({"user": user, "gpus": 1});
        fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        fields
    };
    let jobs = [
        job(0, 9000, card("bo", json!({}))),
        job(1, 10, card("bo", json!({}))),
        job(2, 10, card("bo", json!({"time_limit": 999}))),
        job(3, 10, card("bo", json!({"time_limit": 900}))),
        job(20, 10, card("bo", json!({"time_limit": 900, "grace": 200}))),
        job(30, 100, card("ana", json!({"reservation": "kept"}))),
        job(1500, 10, card("cy", json!({"time_limit": 10}))),
    ];
    let visits = planned(stage("", &[(8, 2)]), &[wish("kept", 1, 1000, 2000)]).play(&jobs);
    let (starts, later) = (starts(&visits), [1, 2, 4, 6]);
    assert_eq!([starts[0], starts[3], starts[5]], [0, 3, 1000]);
    assert!(later.iter().all(|at| (2000..=2030).contains(&starts[*at])), "{starts:?}");
}

#[test]
fn reserved_cards_keep_their_share_of_the_cores() {
    let jobs = [
        job(0, 5000, json!({"user": "bo", "cpus": 6})),
        job(1, 5000, json!({"user": "bo", "cpus": 1})),
        job(1001, 10, json!({"user": "ana", "gpus": 1, "cpus": 2})),
    ];
    assert_eq!(starts(&planned(stage("", &[(8, 4)]), &[wish("kept", 1, 1000, 2000)]).play(&jobs)), [0, 2000, 1001]);
}

#[test]
fn work_that_may_be_preempted_uses_the_room_and_is_stopped_in_time_for_its_grace() {
    let jobs = [
        job(0, 5000, json!({"user": "bo", "gpus": 1})),
        job(0, 5000, json!({"user": "bo", "gpus": 1, "grace": 330})),
        job(0, 5000, json!({"user": "bo", "gpus": 1, "max_lost": 0})),
        job(800, 10, json!({"user": "cy", "gpus": 2, "time_limit": 10})),
        job(900, 10, json!({"user": "ana", "gpus": 3, "reservation": "kept"})),
    ];
    let visits = planned(stage(URGENT, &[(8, 3)]), &[wish("kept", 3, 1000, 2000)]).play(&jobs);
    assert_eq!((starts(&visits), preemptions(&visits)), (vec![0, 0, 2000, 800, 1000], vec![1, 1, 0, 0, 0]));
}

#[test]
fn a_task_outlasts_its_reservation_unless_the_next_one_needs_the_card() {
    let jobs = [job(0, 5000, json!({"user": "ana", "gpus": 1, "reservation": "first"}))];
    let play = |wishes: &[_]| planned(stage("", &[(8, 1)]), wishes).play(&jobs).remove(0);
    let (alone, followed) =
        (play(&[wish("first", 1, 0, 100)]), play(&[wish("first", 1, 0, 100), wish("next", 1, 200, 300)]));
    assert_eq!([alone, followed].map(|it| (it.preemptions, it.ended_at)), [(0, Some(5_000_000)), (1, Some(5_300_000))]);
}

#[test]
fn a_reservation_that_cannot_be_kept_is_refused_with_each_clash() {
    let mut stage = planned(stage("", &[(8, 2), (8, 1), (8, 1)]), &[wish("first", 2, 100, 200)]);
    assert!(stage.offer(job(0, 0, json!({"user": "bo", "gpus": 1})).spec).unwrap());
    stage.plan(&drain("w2", 150)).unwrap();
    let message = stage.plan(&wish("second", 1, 199, 300)).unwrap_err().message;
    for clash in [
        "it needs 1 GPU, and 0 could be kept",
        "the reservation first has 2 GPUs of w0 from 1970-01-01T00:01:40.000Z",
        "job 1 of bo on w1 has no time_limit",
        "w2 will be drained at 1970-01-01T00:02:30.000Z",
    ] {
        assert!(message.contains(clash), "{message}");
    }
    stage.plan(&wish("second", 2, 200, 300)).unwrap();
    let whole =
        |host: &str| op::AddReservation { gpus: None, hosts: Some(vec![host.into()]), ..wish("third", 0, 400, 500) };
    assert!(stage.plan(&whole("w1")).unwrap_err().message.contains("job 1 of bo"));
    assert_eq!(stage.plan(&whole("x*")).unwrap_err().code, "not_found");
    assert!(stage.plan(&wish("third", 9, 400, 500)).unwrap_err().message.contains("and 2 could be kept"));
    assert!(stage.plan(&wish("third", 1, 500, 400)).unwrap_err().message.contains("no later than it begins"));
    stage.plan(&whole("w0")).unwrap();
}

#[test]
fn a_reservation_is_on_as_few_workers_as_can_be_and_moves_off_one_that_will_be_drained() {
    let mut stage = planned(stage("", &[(8, 1), (8, 4), (8, 2)]), &[wish("kept", 2, 100, 200)]);
    let seen = |stage: &Stage| {
        let it = stage.query().reservation("kept").unwrap();
        (
            Vec::from_iter(it.workers.iter().map(|part| format!("{} of {}", part.gpus.len(), part.name))).join(", "),
            it.warnings.len(),
        )
    };
    assert_eq!(seen(&stage), ("2 of w2".into(), 0));
    stage.plan(&drain("w2", 200)).unwrap();
    assert_eq!(seen(&stage), ("2 of w2".into(), 0));
    stage.plan(&drain("w2", 199)).unwrap();
    assert_eq!(seen(&stage), ("2 of w1".into(), 0));
    stage.plan(&drain("w1", 0)).unwrap();
    assert_eq!(seen(&stage), ("1 of w0, 1 of w1".into(), 1));
}

#[test]
fn until_a_timed_drain_a_worker_takes_only_what_ends_in_time() {
    let jobs = [
        job(0, 5000, json!({"hosts": "w1"})),
        job(1, 10, json!({})),
        job(2, 10, json!({"time_limit": 999})),
        job(3, 10, json!({"time_limit": 997})),
        job(1001, 1, json!({"time_limit": 1})),
    ];
    let mut stage = stage(URGENT, &[(1, 0), (1, 0)]);
    stage.plan(&drain("w0", 1000)).unwrap();
    let visits = stage.play(&jobs);
    assert_eq!(Vec::from_iter(visits.iter().map(workers)), ["w1", "w1", "w1", "w0", "w1"]);
    assert_eq!(starts(&visits)[3], 3);
}

/// The racks of these stages have four workers each: `w0` to `w3`, `w4` to `w7`, and what is left.
#[test]
fn a_gang_waits_for_one_rack_under_same_and_takes_as_few_as_it_can_under_near() {
    let busy = |host: &str| job(0, 100, json!({"hosts": host, "time_limit": 100}));
    let play = |gang| {
        let visits = stage("", &[(1, 0); 10]).play(&[busy("w0"), busy("w4"), busy("w5"), busy("w9"), job(1, 10, gang)]);
        (starts(&visits)[4], workers(&visits[4]))
    };
    assert_eq!(play(json!({"nodes": 2, "same": "rack"})), (1, "w6 w7".into()));
    assert_eq!(play(json!({"nodes": 3, "near": "rack"})), (1, "w1 w2 w3".into()));
    assert_eq!(play(json!({"nodes": 4, "same": "rack"})), (100, "w0 w1 w2 w3".into()));
    assert_eq!(play(json!({"nodes": 5, "near": "rack"})), (1, "w1 w2 w3 w6 w7".into()));
    assert_eq!(play(json!({"nodes": 5, "near": "room"})).0, 1);
    assert_eq!(play(json!({"nodes": "2-8", "same": "rack"})), (1, "w1 w2 w3".into()));
    assert_eq!(
        play(json!({"gang": [{"name": "a"}, {"name": "b", "hosts": "w7"}], "same": "rack"})),
        (1, "w6 w7".into())
    );
}

#[test]
fn a_range_of_nodes_takes_as_many_as_fit_its_caps_and_resources_at_each_launch() {
    let width = |config: &str, fields| stage(config, &[(1, 1); 6]).play(&[job(0, 10, fields)])[0].workers.len();
    assert_eq!([width("", json!({"nodes": "2-4"})), width("", json!({"nodes": "2-8"}))], [4, 6]);
    assert_eq!(width("[users.'*']\nmax_gpus = 3", json!({"nodes": "2-8", "gpus": 1})), 3);
    assert_eq!(width("resources.licence = 5", json!({"nodes": "2-8", "resources": {"licence": 1}})), 5);
    let jobs = [job(0, 500, json!({"nodes": "2-8"})), job(100, 1000, json!({"nodes": 2, "queue": "urgent"}))];
    let visits = stage(URGENT, &[(1, 0); 6]).play(&jobs);
    assert_eq!((visits[0].workers.len(), visits[0].ended_at), (4, Some(600_000)));
}

#[test]
fn with_true_limits_and_no_later_arrival_each_job_starts_when_it_was_told() {
    let limited =
        |at, runs, user: &str, gpus: u32| job(at, runs, json!({"user": user, "gpus": gpus, "time_limit": runs}));
    let queue = [limited(0, 1000, "a", 3), limited(1, 500, "b", 4), limited(2, 2000, "b", 2), limited(3, 700, "b", 3)];
    let cases = [
        ("", limited(4, 100, "b", 4), 4200),
        ("[users.c]\ngpu_hours = '0.001/day'", limited(100, 100, "c", 1), DAY),
        ("[users.c]\nmax_gpus = 1", limited(100, 100, "c", 1), 503),
    ];
    for (config, last, start) in cases {
        let mut stage = stage(config, &[(8, 4)]);
        stage.note_estimates();
        let visits = stage.play(&[&queue[..], &[limited(3, 500, "c", 1), last]].concat());
        assert_eq!(starts(&visits), [0, 1000, 1500, 3500, 3, start], "{config}");
        let told = Vec::from_iter(visits.iter().map(|visit| visit.expected_at.map(|ms| ms / 1000)));
        assert_eq!(told, [None, Some(1000), Some(1500), Some(3500), None, Some(start)], "{config}");
    }
}

#[test]
fn estimates_know_of_reservations_and_there_is_none_with_nothing_to_go_by() {
    let jobs = [
        job(0, 5000, json!({"user": "bo", "gpus": 1})),
        job(1, 10, json!({"user": "ana", "gpus": 1, "reservation": "kept", "time_limit": 10})),
        job(2, 10, json!({"user": "cy", "gpus": 1, "hosts": "w0", "time_limit": 3000})),
        job(3, 10, json!({"user": "di", "gpus": 1, "hosts": "w1"})),
    ];
    let mut stage = planned(stage("", &[(8, 1), (8, 1)]), &[wish("kept", 1, 1000, 2000)]);
    stage.note_estimates();
    let visits = stage.play(&jobs);
    assert_eq!(Vec::from_iter(visits.iter().map(|it| it.expected_at)), [None, Some(1_000_000), Some(2_000_000), None]);
    let misses = Misses::of(jobs.iter().map(|job| job.at).zip(&visits));
    assert_eq!((misses.waited, misses.estimated, misses.p90_error, misses.near), (3, 2, 0.0, 1.0));
}

#[test]
fn a_task_whose_end_nothing_foretells_takes_no_estimate_from_jobs_that_need_not_wait_for_it() {
    let jobs = [
        job(0, 90_000, json!({"user": "bo", "gpus": 1, "hosts": "w0"})),
        job(0, 5000, json!({"user": "cy", "gpus": 1, "time_limit": 5000})),
        job(10, 10, json!({"user": "ana", "gpus": 1, "reservation": "kept"})),
        job(4000, 10, json!({"user": "cy", "gpus": 1})),
    ];
    let on_w0 = op::AddReservation { hosts: Some(vec!["w0".into()]), ..wish("kept", 1, 1000, 1100) };
    let mut stage = planned(stage(&format!("{URGENT}\n[users.cy]\ngpu_hours = '1/day'"), &[(8, 1), (8, 1)]), &[on_w0]);
    stage.note_estimates();
    let told = Vec::from_iter(stage.play(&jobs).iter().map(|visit| visit.expected_at.map(|ms| ms / 1000)));
    assert_eq!(told, [None, None, Some(1000), Some(DAY)]);
}
