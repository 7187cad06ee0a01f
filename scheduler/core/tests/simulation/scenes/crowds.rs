//! One user's many jobs that can't start cost the others nothing, and start when they can.

use std::collections::BTreeSet;

use fairq_common::protocol::{Capability, End, Heartbeat, Outcome};
use fairq_common::request::Update;
use fairq_common::spec;
use fairq_core::{JobChange, Message, Sender};
use fairq_state::MANY_JOBS;
use fairq_state::backlog::WINDOW;

use super::{Lab, ending};

const CROWD: usize = 8 * WINDOW;

fn awake(lab: &Lab) -> usize {
    lab.cluster.query().state.backlog.awake_shapes().count()
}

/// Takes turns until no sweep is due.
fn rest(lab: &mut Lab) {
    for _ in 0..100 {
        lab.pass(20);
    }
}

#[test]
fn plans_pass_over_a_capped_users_jobs_which_still_start_in_order() {
    let mut lab = Lab::new("users.ann.max_gpus = 1", &[(8, &[&[], &[]])]);
    let ids = lab.submit_all((1..=CROWD).map(|kib| format!(r#""user": "ann", "gpus": 1, "memory": "{kib}KiB""#)));
    rest(&mut lab);
    assert!(lab.running() == [ids[0]] && awake(&lab) <= WINDOW, "{} are awake", awake(&lab));
    let other = lab.submit(r#""user": "bob", "gpus": 1"#);
    assert_eq!(lab.running(), [ids[0], other]);
    lab.end(1, || ending(End::Succeeded));
    for next in &ids[1..100] {
        lab.end(0, || ending(End::Succeeded));
        lab.pass(1);
        assert_eq!(lab.running(), [*next]);
    }
}

#[test]
fn a_parked_job_starts_when_a_worker_for_it_comes() {
    let mut lab = Lab::new("", &[(8, &[])]);
    let ids = lab.submit_all((0..CROWD).map(|at| format!(r#""labels": {{"rack": "r{at}"}}"#)));
    assert_eq!((lab.running(), awake(&lab)), (vec![], 0));
    let own = lab.submit(r#""cpus": 1"#);
    assert_eq!(lab.running(), [own]);
    lab.offers[0].labels.insert("rack".into(), format!("r{}", CROWD - 1));
    lab.beat(0, Heartbeat::default());
    rest(&mut lab);
    assert_eq!(lab.running(), [own, ids[CROWD - 1]]);
}

#[test]
fn a_small_job_behind_more_blocked_ones_than_the_window_holds_finds_its_room() {
    let mut lab = Lab::new("", &[(2, &[&[]])]);
    lab.submit(r#""gpus": 1"#);
    lab.submit_all((1..=CROWD).map(|kib| format!(r#""gpus": 1, "memory": "{kib}KiB""#)));
    let filler = lab.submit(r#""user": "bob", "cpus": 1"#);
    let small = lab.submit(r#""cpus": 1"#);
    rest(&mut lab);
    assert!(lab.running()[1] == filler && awake(&lab) <= WINDOW, "{} are awake", awake(&lab));
    lab.end(1, || ending(End::Succeeded));
    rest(&mut lab);
    assert_eq!(lab.running()[1], small);
}

#[test]
fn jobs_that_fit_nowhere_keep_nobody_from_preempting() {
    for hopeless in [63, 64, CROWD] {
        let config = "queues.default.min_run_time = '0s'\nqueues.urgent = { rank = 1, preempts = ['default'] }";
        let mut lab = Lab::new(config, &[(1, &[])]);
        lab.submit(r#""user": "cy""#);
        lab.submit_all((0..hopeless).map(|at| format!(r#""user": "ann", "queue": "urgent", "cpus": {}"#, at + 2)));
        assert_eq!(lab.stopped, []);
        lab.submit(r#""user": "bob", "queue": "urgent""#);
        assert_eq!(lab.stopped, [lab.held[0].1.token], "behind {hopeless}");
    }
}

#[test]
fn a_job_waits_for_a_worker_with_its_capability_and_says_so() {
    let (mut lab, capability) = (Lab::new("", &[(1, &[]), (1, &[])]), Capability::Other("terminals".into()));
    let mut submission = spec::parse(br#"{"command": "x"}"#).unwrap();
    std::sync::Arc::make_mut(&mut submission.jobs[0].0.task).needs.insert(capability.clone());
    let id = lab.send(submission, Message::default()).unwrap()[0];
    lab.pass(1);
    let why = lab.cluster.query().why(id, &Sender::default()).unwrap().unwrap();
    assert!(lab.held.is_empty() && why.reasons[0].message.contains("terminals"), "{why:?}");
    lab.offers[1].capabilities.insert(capability);
    lab.beat(1, Heartbeat::default());
    lab.pass(1);
    assert_eq!(lab.held[0].0, 1);
}

#[test]
fn a_capped_users_shares_of_cards_are_parked_too() {
    let mut lab = Lab::new("users.ann.max_gpus = 1", &[(8, &[&[], &[]])]);
    lab.submit_all((1..=CROWD).map(|kib| format!(r#""user": "ann", "gpu_memory": "8GiB", "memory": "{kib}KiB""#)));
    lab.submit(r#""user": "bob""#);
    assert_eq!((lab.held.len(), awake(&lab)), (3, 0));
}

#[test]
fn a_job_outside_the_window_starts_when_the_earmark_that_kept_it_out_ends() {
    let mut lab = Lab::new("", &[(4, &[&[]])]);
    lab.submit(r#""user": "ann", "gpus": 1"#);
    let earmarked = lab.submit(r#""user": "bob", "cpus": 4"#);
    lab.submit_all((1..=2 * WINDOW).map(|kib| format!(r#""user": "ann", "gpus": 1, "memory": "{kib}KiB""#)));
    let small = lab.submit(r#""user": "ann", "cpus": 1"#);
    rest(&mut lab);
    assert_eq!(lab.held.len(), 1);
    lab.change(earmarked, JobChange::Cancel(None)).unwrap();
    rest(&mut lab);
    assert_eq!(lab.running()[1..], [small]);
}

#[test]
fn very_many_jobs_are_packed_and_stay_so_until_they_start() {
    let mut lab = Lab::new("", &[(1, &[])]);
    let running = lab.submit(r#""name": "running""#);
    for _ in 0..MANY_JOBS.div_ceil(5000) {
        lab.submit_all((0..5000).map(|_| r#""user": "ann""#.into()));
    }
    let jobs = [r#""user": "bob", "env": {"A": "b"}"#, r#""user": "bob", "hold": true"#].map(|it| lab.submit(it));
    let are_packed = |lab: &Lab| jobs.map(|id| lab.cluster.query().state.jobs[id].spec.is_packed());
    assert_eq!((lab.running(), are_packed(&lab)), (vec![running], [true; 2]));

    let mut views = jobs.map(|id| lab.record(id).view(id));
    lab.cluster.query().explain(&mut views);
    assert_eq!(views.map(|view| view.reason.unwrap().code), ["resources", "held"]);
    assert_eq!(are_packed(&lab), [true; 2]);

    lab.change(jobs[0], JobChange::Update(Update { priority: Some(1), ..Update::default() })).unwrap();
    while lab.running() != [jobs[0]] {
        assert!(lab.running() <= vec![running + 1], "{:?}", lab.running());
        lab.pass(300);
        lab.end(0, || ending(End::Succeeded));
        lab.pass(300);
    }
    assert_eq!(lab.held[0].1.legs[0].spec.env.get("A").unwrap(), "b");
}

/// A debug build's planner checks each choice against all the users that the ranking let it leave out.
#[test]
fn many_users_are_served_in_order_as_their_scores_rise_and_fall_and_their_jobs_age() {
    for (seed, half_life) in [(1, "10m"), (2, "7d")] {
        let config = format!(
            "half_life = '{half_life}'\nusers.u1.weight = 4\nusers.u2.max_gpus = 1\n\
             user_groups.lab.members = ['u3', 'u4', 'u5']"
        );
        let cards: &[&[u32]] = &[&[], &[], &[], &[]];
        let (mut lab, mut random) = (Lab::new(&config, &[(8, cards); 3]), fastrand::Rng::with_seed(seed));
        let mut served = BTreeSet::new();
        for step in 0..1200 {
            let (user, gpus, priority) = (random.u32(..40), random.u32(..3), random.u32(..3));
            lab.submit(&format!(r#""user": "u{user}", "gpus": {gpus}, "priority": {priority}"#));
            if step % 5 > 0 {
                let micros = 1_000_000 << random.u32(..14);
                served.insert(lab.record(lab.running()[0]).user);
                lab.end(random.usize(..lab.held.len()), || Outcome { micros, ..ending(End::Succeeded) });
            }
            lab.pass(if step % 100 == 99 { 5 * 3_600_000 } else { 1 << random.u32(..16) });
        }
        assert_eq!(lab.crashes, 0);
        assert!(served.len() > 20, "only {served:?} were served");
    }
}
