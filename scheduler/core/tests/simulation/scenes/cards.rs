//! Decisions about cards and failing workers.

use fairq_common::protocol::{CardState, CardUse, Condition, End, Heartbeat, Outcome, Report};
use fairq_common::reason::Code;
use fairq_common::units::GIB;
use fairq_common::{Reason, State};
use fairq_core::{Command, Notice};

use super::{Lab, ending};

const IDLE_QUEUE: &str = "[queues.default]\nmax_gpu_idle = '10m'";

fn idle(minutes: u64) -> CardUse {
    CardUse { idle_ms: minutes * 60_000, ..CardUse::default() }
}

#[test]
fn an_idle_task_gives_way_once_and_returns_behind_the_job_that_waited() {
    let mut lab = Lab::new(IDLE_QUEUE, &[(8, &[&[]])]);
    let holder = lab.submit(r#""gpus": 1, "priority": 9, "max_lost": 1"#);
    for state in [Some(State::Pending), None] {
        let waiter = lab.submit(r#""gpus": 1"#);
        lab.measure(0, idle(9));
        assert_eq!(lab.stopped, []);
        lab.measure(0, idle(10));
        assert_eq!(std::mem::take(&mut lab.stopped), [lab.held[0].1.token]);
        lab.end(0, || ending(End::Stopped));
        lab.pass(1);
        assert_eq!(
            (lab.held[0].1.legs[0].job, lab.cluster.query().job(holder).map(|job| job.record.state)),
            (waiter, state)
        );
        lab.end(0, || ending(End::Succeeded));
        lab.pass(60_000);
    }
}

#[test]
fn an_idle_task_stays_for_its_own_array_for_work_without_cards_and_once_it_computes_again() {
    let mut lab = Lab::new(IDLE_QUEUE, &[(1, &[&[]])]);
    lab.submit(r#""gpus": 1, "array": "1-5""#);
    lab.measure(0, idle(60));
    lab.submit(r#""cpus": 1"#);
    lab.measure(0, idle(0));
    lab.submit(r#""gpus": 1"#);
    assert_eq!(lab.stopped, []);
}

#[test]
fn a_gang_is_idle_only_when_all_its_members_are() {
    let mut lab = Lab::new(IDLE_QUEUE, &[(8, &[&[]]), (8, &[&[]])]);
    lab.submit(r#""gpus": 1, "nodes": 2"#);
    lab.submit(r#""gpus": 1"#);
    lab.measure(0, idle(60));
    assert_eq!(lab.stopped, []);
    lab.measure(1, idle(60));
    assert_eq!(lab.stopped.len(), 2);
}

#[test]
fn use_is_entered_once_and_a_new_leader_counts_from_what_it_first_hears() {
    let mut lab = Lab::new("", &[(8, &[&[]])]);
    let used = |ms| CardUse { measured_ms: ms, used_ms: ms, ..CardUse::default() };
    lab.submit(r#""gpus": 1"#);
    [100, 100, 700].into_iter().for_each(|ms| lab.measure(0, used(ms)));
    assert_eq!(lab.used_ms, 0);
    lab.pass(60_000);
    assert_eq!(lab.used_ms, 700);

    lab.take_over();
    lab.measure(0, used(1000));
    lab.end(0, || Outcome { cards: Some(Box::new(used(1050))), ..Outcome::default() });
    lab.pass(1);
    assert_eq!(lab.used_ms, 750);
}

#[test]
fn a_job_that_an_outsider_keeps_out_leaves_the_earmark_to_the_next() {
    let mut lab = Lab::new("", &[(8, &[&[], &[], &[]])]);
    let taken = CardState { condition: Condition { outside: 2 * GIB, fault: None }, reading: None };
    lab.beat(0, Heartbeat { cards: vec![taken], ..Heartbeat::default() });
    let [_, _, next] = [1, 3, 2].map(|gpus| lab.submit(&format!(r#""gpus": {gpus}"#)));
    lab.submit(r#""gpus": 1"#);
    assert_eq!((lab.held.len(), lab.cluster.query().state.backlog.earmark().map(|held| held.job)), (1, Some(next)));
}

#[test]
fn a_pair_of_cards_goes_to_the_worker_where_it_is_linked() {
    let mut lab = Lab::new("", &[(8, &[&[], &[]]), (8, &[&[], &[2], &[1]])]);
    lab.submit(r#""gpus": 2"#);
    assert_eq!(lab.held[0].1.booking.cards, [("1/1".into(), 16 * GIB), ("1/2".into(), 16 * GIB)]);
}

/// Plays an array of 20,000 tasks, a millisecond a turn, and gives the turns.
fn turns_for(lab: &mut Lab, fields: &str, mut fails: impl FnMut(usize) -> bool) -> u64 {
    let (id, mut turns) = (lab.submit(&format!(r#""array": "1-20000", {fields}"#)), 0);
    while lab.cluster.query().job(id).is_some() {
        while let Some((worker, _)) = lab.held.first() {
            let worker = *worker;
            lab.end(0, || {
                ending(if fails(worker) { End::Failed(Reason::new(Code::ExitCode, "")) } else { End::Succeeded })
            });
        }
        lab.pass(1);
        turns += 1;
    }
    turns
}

#[test]
fn an_array_in_which_most_tasks_fail_keeps_its_pace_and_its_cards() {
    for (seed, fields) in (0..).zip([r#""cpus": 1"#, r#""gpus": 1"#].repeat(2)) {
        let (mut lab, mut random) =
            (Lab::new("", &[(2, &[&[], &[]]), (2, &[&[], &[]])]), fastrand::Rng::with_seed(seed));
        let turns = turns_for(&mut lab, fields, |_| random.u8(..10) < 7);
        assert!(turns < 100, "{turns} turns for {fields}");
    }
}

#[test]
fn a_card_that_only_pauses_counts_as_free_as_it_would_for_the_next_leader() {
    let mut lab = Lab::new("", &[(2, &[&[], &[]])]);
    lab.submit(r#""array": "1-1000", "gpus": 1"#);
    for _ in 0..fairq_policy::health::SUSPICIOUS {
        if lab.held.len() == 2 {
            lab.end(1, || ending(End::Failed(Reason::new(Code::ExitCode, ""))));
            lab.pass(1);
        }
    }
    assert_eq!(lab.held.len(), 1, "the second card has paused");
    let gpus = lab.cluster.query().summary().gpus;
    assert_eq!((gpus.in_use, gpus.free, gpus.withdrawn), (1, 1, 0));
}

#[test]
fn a_hosts_fault_costs_a_task_nothing_and_runs_no_member_of_a_gang_twice_against_max_lost() {
    for (fields, state) in [(r#""max_lost": 0"#, State::Starting), (r#""max_lost": 0, "nodes": 2"#, State::Failed)] {
        let mut lab = Lab::new("", &[(1, &[]), (1, &[])]);
        let id = lab.submit(fields);
        lab.pass(1);
        let (worker, held) = lab.held.remove(0);
        let outcomes = vec![ending(End::Faulted(Reason::new(Code::ScratchFailed, "the disk is full")))];
        lab.say(worker, vec![Report { token: held.token, revision: 2, keep: 1, outcomes, ..Report::default() }], None);
        while !lab.held.is_empty() {
            lab.end(0, || ending(End::Succeeded));
        }
        lab.pass(1);
        assert_eq!(lab.record(id).state, state, "{fields}");
    }
}

#[test]
fn a_withdrawn_card_is_told_once_and_a_letter_that_never_arrives_is_given_up() {
    let mut lab =
        Lab::new("[channels.admins]\nwebhook = 'http://chat.example/x'\non = 'gpu_withdrawn'", &[(8, &[&[]])]);
    let fault = Some(Reason::new(Code::GpuXid, "Xid 79"));
    let cards = vec![CardState { condition: Condition { outside: 0, fault }, reading: None }];
    let mut tries = Vec::new();
    for _ in 0..20 {
        lab.beat(0, Heartbeat { cards: cards.clone(), ..Heartbeat::default() });
        lab.pass(600_000);
        for notice in std::mem::take(&mut lab.notices) {
            let Notice::Letter(letter) = notice else { continue };
            lab.cluster.apply(Command::Sent { channel: letter.channel, error: Some("refused".into()) }).unwrap();
            tries.push(letter.body);
        }
    }
    assert_eq!(tries, ["fairq: card 0 of worker `w0` is withdrawn: `Xid 79`. See `fairq workers`"; 10]);
    let channel = lab.cluster.query().channels().remove(0);
    assert_eq!((channel.waiting, channel.sent, channel.dropped), (0, 0, 1));
}

#[test]
fn a_task_whose_limit_is_lifted_is_stopped_in_time_for_a_reservation() {
    use fairq_common::request::{Length, Update, Wish};
    use fairq_core::{AdminChange, Command, JobChange, Sender};

    let mut lab = Lab::new("[queues.urgent]\nrank = 1\npreempts = ['default']", &[(1, &[&[]])]);
    let id = lab.submit(r#""gpus": 1, "time_limit": 100, "grace": 600"#);
    let (from, length) = (fairq_common::time::When::DelayMs(700_000), Length::Ms(1000));
    let wish = Wish { users: vec!["ana".into()], from, length, gpus: Some(1), gpu_model: None, hosts: Vec::new() };
    let change = AdminChange::Reserve { name: "kept".into(), wish: Some(wish) };
    lab.cluster.apply(Command::Admin { sender: Sender::default(), change }).unwrap();
    lab.change(id, JobChange::Update(Update { time_limit_ms: Some(None), ..Update::default() })).unwrap();
    lab.pass(129_000);
    assert_eq!(lab.stopped, []);
    lab.pass(2000);
    assert_eq!(lab.stopped.len(), 1);
}

#[test]
fn a_task_that_its_reservation_has_moved_away_from_is_in_the_way_of_another() {
    use fairq_common::request::{Length, Wish};
    use fairq_core::{AdminChange, Command, Sender};

    let mut lab = Lab::new("", &[(1, &[&[]]), (1, &[&[]])]);
    let reserve = |lab: &mut Lab, name: &str, host: &str| {
        let (from, length, hosts) = (fairq_common::time::When::DelayMs(0), Length::Ms(60_000), vec![host.into()]);
        let wish = Some(Wish { users: vec!["ana".into()], from, length, gpus: Some(1), gpu_model: None, hosts });
        let change = AdminChange::Reserve { name: name.into(), wish };
        lab.cluster.apply(Command::Admin { sender: Sender::default(), change })
    };
    reserve(&mut lab, "own", "w0").unwrap();
    lab.submit(r#""gpus": 1, "user": "ana", "reservation": "own""#);
    reserve(&mut lab, "own", "w1").unwrap();
    assert!(reserve(&mut lab, "other", "w0").unwrap_err().message.contains("job 1 of ana on w0"));
}
